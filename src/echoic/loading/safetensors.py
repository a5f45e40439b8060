"""Reads safetensors files a few megabytes at a time.

The `safetensors` library maps a whole file and copies whole tensors, which would double the memory
that loading takes; and its numpy interface has no bfloat16.
"""

import hashlib
import json
import math
import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from echoic.errors import CheckpointError

_MAX_HEADER_BYTES = 100_000_000
ELEMENT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


class StoredTensor(NamedTuple):
    file: "SafetensorsFile"
    dtype: str
    shape: tuple[int, ...]
    offset: int


class SafetensorsFile:
    """Keeps the file open, so that its digest is of what was loaded even if it is replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._identity = self._read_identity()
            self.tensors = self._read_header()
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None

    def read_into(self, array: NDArray[Any], offset: int) -> None:
        view = array.data.cast("B")
        while view:
            count = os.preadv(self._descriptor, [view], offset)
            if count == 0:
                raise CheckpointError(f"{self.path} was truncated while it was being read")
            view, offset = view[count:], offset + count

    def digest(self) -> str:
        """SHA-256 of the file, remembered under the file's identity."""
        if self._read_identity() != self._identity:
            raise CheckpointError(f"{self.path} has changed since it was loaded")
        # Unlike the modification time, no tool can set the change time back.
        identity = (*self._identity, os.fstat(self._descriptor).st_ctime_ns)
        caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        note = caches / "echoic" / "digests" / "-".join(map(str, identity))
        with suppress(OSError, ValueError):
            if len(known := bytes.fromhex(note.read_text())) == hashlib.sha256().digest_size:
                return known.hex()
        hasher, offset = hashlib.sha256(), 0
        while data := os.pread(self._descriptor, 1 << 20, offset):
            hasher.update(data)
            offset += len(data)
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(hasher.hexdigest())
        return hasher.hexdigest()

    def _read_identity(self) -> tuple[int, int, int, int]:
        status = os.fstat(self._descriptor)
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns

    def _read_header(self) -> dict[str, StoredTensor]:
        size = self._identity[2]
        prefix = os.pread(self._descriptor, 8, 0)
        if prefix == b"version ":
            raise CheckpointError(f"{self.path} is a Git LFS pointer; run `git lfs pull`")
        length = int.from_bytes(prefix, "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise CheckpointError(f"{self.path} is truncated, or is no safetensors file")
        start, tensors, used = 8 + length, {}, 0
        try:
            header = json.loads(os.pread(self._descriptor, length, 8))
            header.pop("__metadata__", None)
            for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                dtype, shape = str(entry["dtype"]), tuple(entry["shape"])
                begin, end = entry["data_offsets"]
                if not all(type(n) is int and n >= 0 for n in (*shape, begin, end, end - begin)):
                    raise ValueError(f"the shape or the offsets of {name} are no sizes")
                element = ELEMENT_BYTES.get(dtype)
                if element and end - begin != math.prod(shape) * element:
                    raise ValueError(f"the offsets of {name} do not match its shape")
                if begin != used:  # The format allows neither overlaps nor gaps.
                    raise ValueError(f"{name} does not begin where the tensor before it ends")
                tensors[name], used = StoredTensor(self, dtype, shape, start + begin), end
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{self.path} has a damaged header: {error}") from None
        if size != start + used:
            # A download that was resumed at the wrong place leaves too many.
            fault = "truncated" if size < start + used else "damaged"
            raise CheckpointError(
                f"{self.path} is {fault}: it has {size} bytes, and its header says {start + used}"
            )
        return tensors
