"""Where the bytes of a picture, a video or a clip may come from."""

import base64
import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote_to_bytes, urlsplit

from echoic.errors import ArgumentError, RequestError

MAX_FILE_BYTES = 1 << 30
# `b64decode` would drop these two in silence, and so shift all the bits that follow.
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def read_bytes(source: Any, name: str) -> bytes:
    """From bytes, a path, or a `data:` or `file:` URL. Nothing is fetched from the network."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"{name} cannot be read from a value of type {type(source).__name__}")
    if isinstance(source, str):
        if source.startswith("data:"):
            return _read_data_url(source, name)
        if source.lower().startswith(("http://", "https://")):
            raise RequestError(f"{name} is a URL, and echoic downloads none; give a path or bytes")
    try:
        if isinstance(source, str) and source.startswith("file://"):
            if (url := urlsplit(source)).netloc.lower() not in ("", "localhost"):
                raise ValueError("it names a host; a file's URL begins with file:///")
            source = os.fsdecode(unquote_to_bytes(url.path))
        path = Path(source).expanduser()
        if path.stat().st_size <= MAX_FILE_BYTES:
            with path.open("rb") as file:
                # A pipe or a device has no size.
                data = file.read() if path.is_file() else file.read(MAX_FILE_BYTES + 1)
            if len(data) <= MAX_FILE_BYTES:
                return data
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise RequestError(f"cannot read {name} from {str(source)[:200]}: {reason}") from None
    raise RequestError(f"{name} is past the limit of {MAX_FILE_BYTES:,} bytes")


def open_bytes(source: Any, name: str) -> BinaryIO:
    """The same, but an ordinary file is read as it is needed, and may have any size."""
    if isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError, RuntimeError):  # `read_bytes` names the cause.
            if (path := Path(source).expanduser()).is_file():
                # Without its name, so that the content alone decides what it is.
                return open(os.open(path, os.O_RDONLY), "rb")
    return io.BytesIO(read_bytes(source, name))


def _read_data_url(url: str, name: str) -> bytes:
    header, _, body = url.partition(",")
    try:
        data, is_base64 = unquote_to_bytes(body), header.endswith(";base64")
        return base64.b64decode(data.translate(_URL_SAFE) + b"==") if is_base64 else data
    except ValueError as error:
        raise RequestError(f"{name} is not valid base64: {error}") from None
