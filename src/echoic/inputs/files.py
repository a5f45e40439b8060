"""Reading text files as people save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from echoic.errors import CheckpointError

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def detect_encoding(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, from the first bytes."""
    encoding = next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")
    head = start[:64]
    if encoding == "utf-8-sig" and head.count(0) > len(head) // 4:
        return "utf-16-be" if head[::2].count(0) > head[1::2].count(0) else "utf-16-le"
    return encoding


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Without a byte order mark, and with every line end as `\\n`."""
    return data.decode(detect_encoding(data), errors).replace("\r\n", "\n").replace("\r", "\n")


def read_model_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None


def read_any_json(path: Path) -> Any:
    text = read_model_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None


def read_model_json(path: Path) -> dict[str, Any]:
    """The object in one of a model's JSON files, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    if not isinstance(value := read_any_json(path), dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value
