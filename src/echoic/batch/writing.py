"""Writing the files that commands make."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A reader, or a run after a crash, finds all of it or none. An old file's mode stays."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".echoic-{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            copy_mode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def copy_mode(source: Path, destination: Path) -> None:
    with suppress(OSError):  # There is no such file, or the file system has no modes.
        destination.chmod(source.stat().st_mode & 0o777)
