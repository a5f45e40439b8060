"""Reading the files that commands are given."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

from echoic.errors import ConfigError
from echoic.inputs.files import detect_encoding

T = TypeVar("T")
_MOST_CHARACTERS = 1 << 30
_NOT_TEXT = {
    b"PK\3\4": "a zip archive or an Excel workbook; save it as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook or another Office file; save it as CSV UTF-8",
}

Line = tuple[int, dict[str, Any] | str]
"""A row's line number, and its fields or what is wrong with it."""


def read_text(path: Path | None, errors: str = "strict") -> str:
    """A file's text, or that of the standard input for None or `-`."""
    with _open_text(path, errors) as file:
        pieces = []
        while piece := file.read(1 << 20):
            pieces.append(piece)
            if len(pieces) << 20 > _MOST_CHARACTERS:
                raise OSError(f"it is past the limit of {_MOST_CHARACTERS:,} characters")
        return "".join(pieces)


def text_lines(path: Path, errors: str = "surrogateescape") -> Iterator[str]:
    """As they are needed, each with its end. By default a bad byte spoils only its own line."""
    with _open_text(path, errors) as file:
        while line := file.readline(_MOST_CHARACTERS):
            if len(line) == _MOST_CHARACTERS:
                raise OSError(f"a line is past the limit of {_MOST_CHARACTERS:,} characters")
            yield line


@contextmanager
def _open_text(path: Path | None, errors: str) -> Iterator[TextIO]:
    piped = path is None or str(path) == "-"
    name = "the standard input" if piped else path
    try:
        with ExitStack() as stack:
            file: Any = (
                sys.stdin.buffer if piped or not path else stack.enter_context(path.open("rb"))
            )
            file = file if hasattr(file, "peek") else io.BufferedReader(file)
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = gzip.GzipFile(fileobj=file)
            if kind := _NOT_TEXT.get((start := file.peek(64))[:4]):
                raise OSError(f"it is {kind}")
            text = io.TextIOWrapper(file, detect_encoding(start), errors)
            stack.callback(text.detach)
            yield text
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read {name}: {reason}") from None
    except UnicodeError as error:
        raise ConfigError(f"{name} is neither UTF-8 nor UTF-16 text: {error}") from None


def json_lines(lines: Iterable[str]) -> Iterator[Line]:
    for number, line in enumerate(lines, 1):
        if line := line.strip().removeprefix("\ufeff"):
            yield number, _parse(line)


def read_records(path: Path, convert: Callable[[dict[str, Any]], T]) -> list[T]:
    """Converts every line, and stops at the first bad one."""
    records = []
    for number, fields in json_lines(text_lines(path)):
        try:
            if isinstance(fields, str):
                raise ConfigError(fields)
            records.append(convert(fields))
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
    if not records:
        raise ConfigError(f"{path} holds no JSON lines")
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
    if isinstance(fields, list) and fields and isinstance(fields[0], dict):
        return 'not a JSON object; in pandas, use to_json(orient="records", lines=True)'
    return fields if isinstance(fields, dict) else "not a JSON object"
