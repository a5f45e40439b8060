"""Writing the files that commands make."""

import os
from contextlib import suppress
from pathlib import Path


def write_whole(path: Path, content: str | bytes) -> None:
    """A reader, or a run after a crash, finds all of it or none. An old file's mode stays."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".echoic-{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            with suppress(OSError):  # There is no old file, or the file system has no modes.
                partial.chmod(path.stat().st_mode & 0o777)
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
