"""What FFmpeg would get wrong about a recording's header, most of it without a word."""

import io
import os
import re
import struct
from typing import Any, BinaryIO, cast

from echoic.errors import RequestError

_UNKNOWN_WAV_SIZE = 0x7F00_0000  # What is written to a pipe claims about 2 or 4 GB.
_SLACK = 128  # Some programs count the header in.
_SHORTEST_REST = 1024
_CHUNK_NAME = re.compile(rb"[\w ]{4}")
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_NEVER_TAGGED = (b"RIFF", b"RF64", b"BW64", b"riff", b"FORM", b"OggS", b"caff")


def without_leading_tag(file: BinaryIO) -> BinaryIO:
    """Some taggers put ID3 before any file, also where its format has no place for it."""
    file.seek(0)
    head = file.read(10)
    if len(head) == 10 and head.startswith(b"ID3"):
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[:5:-1]))
        start = file.seek(10 + size + 10 * bool(head[5] & 0x10))  # That flag is for a footer.
        if file.read(4) in _NEVER_TAGGED:
            file = cast(BinaryIO, _Rest(file, start))
    file.seek(0)
    return file


def understates_length(file: BinaryIO, name: str) -> bool:
    """Whether a WAV's sound goes on past its stated end, as a crashed recorder leaves it.

    One that ends before that is an error.
    """
    size, place = file.seek(0, os.SEEK_END), 12
    if size == 0:
        raise RequestError(f"{name} is empty")
    file.seek(0)
    head = file.read(place)
    is_wav = head.startswith((b"RIFF", b"RF64", b"BW64")) and head.endswith(b"WAVE")
    long_length, goes_on = 0, False
    while is_wav and place + 8 <= size:
        file.seek(place)
        kind, length = struct.unpack("<4sI", file.read(8))
        if kind == b"ds64":  # It has the length of the data, which may not fit in 32 bits.
            long_length = int.from_bytes(file.read(16)[8:], "little", signed=True)
        elif kind == b"data" and length >= _UNKNOWN_WAV_SIZE:
            length = long_length
        place += 8 + length + length % 2
        if kind == b"data":
            if place > size + _SLACK:
                raise RequestError(f"{name} is truncated: {place - size:,} bytes are missing")
            goes_on = length > 0 and _is_sound(file, place, size)
        is_wav = kind not in (b"data", b"\0\0\0\0")
    file.seek(0)
    return goes_on


def _is_sound(file: BinaryIO, start: int, end: int) -> bool:
    """Whether this is neither a chunk, nor a tag, nor padding."""
    if end - start < _SHORTEST_REST:
        return False
    for place in start, start - 1:  # Not every program pads a chunk of an odd length.
        file.seek(place)
        head = file.read(8)
        fits = int.from_bytes(head[4:], "little") <= end - place
        if head.startswith(_TAGS) or (_CHUNK_NAME.match(head) and fits):
            return False
    file.seek(start)
    return any(piece.strip(b"\0") for piece in iter(lambda: file.read(1 << 16), b""))


class _Rest(io.RawIOBase):
    """A file from some place on."""

    def __init__(self, file: BinaryIO, start: int) -> None:
        self._file, self._start = file, start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset + self._start * (whence == os.SEEK_SET), whence) - self._start
