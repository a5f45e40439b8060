"""Reading the files that commands are given."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from echoic.errors import ConfigError
from echoic.inputs.files import decode_text

T = TypeVar("T")
_MOST_UNZIPPED = 1 << 30

Line = tuple[int, dict[str, Any] | str]
"""A JSONL line's number, and its fields or what is wrong with it."""


def read_text(path: Path | None, errors: str = "strict") -> str:
    """A file's text, or that of the standard input for None or `-`."""
    piped = path is None or str(path) == "-"
    try:
        data = sys.stdin.buffer.read() if piped or not path else path.read_bytes()
        return decode_text(_unzipped(data), errors)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read {path}: {reason}") from None
    except UnicodeError as error:
        name = "the standard input" if piped else path
        raise ConfigError(f"{name} is neither UTF-8 nor UTF-16 text: {error}") from None


def _unzipped(data: bytes) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MOST_UNZIPPED + 1)
    if len(data) > _MOST_UNZIPPED:
        raise OSError(f"it unzips to over {_MOST_UNZIPPED:,} bytes")
    return data


def read_lines(path: Path) -> list[Line]:
    lines: list[Line] = []
    # Not `splitlines`, which also splits at characters that JSON strings may hold.
    for number, line in enumerate(read_text(path, "surrogateescape").split("\n"), 1):
        if line := line.strip().removeprefix("\ufeff"):
            lines.append((number, _parse(line)))
    if not lines:
        raise ConfigError(f"{path} holds no JSON lines")
    return lines


def read_records(path: Path, convert: Callable[[dict[str, Any]], T]) -> list[T]:
    """Converts every line, and stops at the first bad one."""
    records = []
    for number, fields in read_lines(path):
        try:
            if isinstance(fields, str):
                raise ConfigError(fields)
            records.append(convert(fields))
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
    return records


def _parse(line: str) -> dict[str, Any] | str:
    try:
        line.encode()
        fields = json.loads(line)
    except UnicodeError:
        return "not valid UTF-8"
    except (ValueError, RecursionError) as error:
        return f"not valid JSON: {getattr(error, 'msg', error)}"
    if isinstance(fields, str):
        return {"prompt": fields}
    return fields if isinstance(fields, dict) else "not a JSON object"
