"""Where the bytes of a picture, a video or a clip may come from."""

import base64
import binascii
import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from echoic.errors import ArgumentError, RequestError

MAX_FILE_BYTES = 1 << 30


def read_bytes(source: Any, name: str) -> bytes:
    """From bytes, a path, or a `data:` or `file:` URL. Nothing is fetched from the network."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"{name} cannot be read from a value of type {type(source).__name__}")
    if isinstance(source, str):
        if source.startswith("data:"):
            return _read_data_url(source, name)
        if source.startswith("file://"):
            source = unquote(urlsplit(source).path)
        elif source.lower().startswith(("http://", "https://")):
            raise RequestError(f"{name} is a URL, and echoic downloads none; give a path or bytes")
    try:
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
    data = unquote_to_bytes(body)
    try:
        return base64.b64decode(data + b"==") if header.endswith(";base64") else data
    except binascii.Error as error:
        raise RequestError(f"{name} is not valid base64: {error}") from None
