"""A file of weights that stays open."""

import hashlib
import mmap
import os
import weakref
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from echoic.errors import CheckpointError


class WeightFile:
    """Keeps the file open, so that its digest is of what was loaded even if it is replaced."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute = path, path.absolute()
        self._identity: tuple[int, ...] = ()
        try:
            self._identity = _identity_of(self._descriptor)
            start = self.read(0, 8)
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
        self.size = self._identity[2]
        if start == b"version ":
            raise CheckpointError(f"{path} is a Git LFS pointer; run `git lfs pull`")

    def __getstate__(self) -> dict[str, Any]:
        """Another process opens the file for itself, if it needs to."""
        return {name: value for name, value in vars(self).items() if name != "_descriptor"}

    @cached_property
    def _descriptor(self) -> int:
        opened = os.open(self._absolute, os.O_RDONLY | os.O_NONBLOCK)  # Or a pipe would wait.
        weakref.finalize(self, os.close, opened)
        if self._identity not in ((), _identity_of(opened)):
            raise CheckpointError(f"{self.path} has changed since it was loaded")
        return opened

    def read(self, offset: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, offset)

    def read_into(self, array: NDArray[Any], offset: int) -> None:
        view = array.data.cast("B")
        while view:
            count = os.preadv(self._descriptor, [view], offset)
            if count == 0:
                raise CheckpointError(f"{self.path} was truncated while it was being read")
            view, offset = view[count:], offset + count

    def map(self, size: int) -> mmap.mmap:
        return mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ)

    def digest(self) -> str:
        """SHA-256 of the file, remembered under the file's identity."""
        if _identity_of(self._descriptor) != self._identity:
            raise CheckpointError(f"{self.path} has changed since it was loaded")
        # Unlike the modification time, no tool can set the change time back.
        identity = (*self._identity, os.fstat(self._descriptor).st_ctime_ns)
        caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        note = caches / "echoic" / "digests" / "-".join(map(str, identity))
        with suppress(OSError, ValueError):
            if len(known := bytes.fromhex(note.read_text())) == hashlib.sha256().digest_size:
                return known.hex()
        hasher, offset = hashlib.sha256(), 0
        while data := self.read(offset, 1 << 20):
            hasher.update(data)
            offset += len(data)
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(hasher.hexdigest())
        return hasher.hexdigest()


def _identity_of(descriptor: int) -> tuple[int, ...]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def joint_digest(*digests: str) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()
