"""The disk as a `Tier`: a file for each entry, and an index that processes can share.

An entry is in the index before its file is written, and its file is gone before it leaves the
index. So the index never counts too little, wherever a process is killed.
"""

import os
import sqlite3
import threading
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from echoic.cache.offload.disk_index import (
    Folder,
    NewerFormatError,
    has_tables,
    ready_keys,
    transaction,
)
from echoic.cache.offload.tier import Buffers

DEFAULT_SIZE = 10**10
_CHECKSUM_BYTES = 16
_DISK_BLOCK, _INDEX_BYTES_EACH, _INDEX_BYTES = 4096, 384, 192 << 10
_LOOKUP_SECONDS, _PAUSE_SECONDS = 0.05, 10.0
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
_OUTSIDE_CAUSES = (
    *_BUSY,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_NOMEM,
)


class DiskTier:
    def __init__(self, path: Path, size: int | None) -> None:
        self._folder = Folder(path)
        limit = size or DEFAULT_SIZE
        self._room = limit - min(_INDEX_BYTES, limit // 2)
        self._writer: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None
        self._index_file = 0  # The inode that the writer has open.
        self._reader_file = 0
        self._paused_until = 0.0
        self._is_foreign = self._is_damaged = False
        self._unreadable: set[bytes] = set()
        self._warned = threading.Lock()
        self._clock = 0
        for _ in range(2):  # The first may find the index damaged.
            self._make_room_now()

    def holding(self, keys: Sequence[bytes]) -> Collection[bytes]:
        found: set[bytes] = set()
        if self._is_foreign:
            return found
        with self._surviving(), suppress(FileNotFoundError):
            if self._reader_file != (inode := self._folder.index.stat().st_ino):
                self._reader = self._folder.open_for_reading(_LOOKUP_SECONDS)
                self._reader_file = inode
            if self._reader and has_tables(self._reader):  # Another process may be making them.
                found = ready_keys(self._reader, keys)
        return found - self._unreadable

    def read(self, key: bytes, into: Buffers) -> bool:
        checksum, whole = xxhash.xxh3_128(key), False
        with (
            self._surviving(),
            suppress(FileNotFoundError),
            open(self._folder.file(key), "rb") as file,
        ):
            for buffer in into:
                file.readinto(buffer)
                checksum.update(buffer)
            whole = file.read(_CHECKSUM_BYTES + 1) == checksum.digest()
            if not whole:
                self._warn("has a damaged block, which is computed again")
        if not whole:
            self._unreadable.add(key)
        return whole

    def touch(self, keys: Sequence[bytes]) -> Collection[bytes]:
        found: set[bytes] = set()
        with self._surviving():
            if index := self._open_writer():
                with transaction(index):
                    self._remove(index, unreadable := list(self._unreadable))
                    found = {
                        k for k in ready_keys(index, keys) if os.path.exists(self._folder.file(k))
                    }
                    stamps = [(self._now(), key) for key in keys if key in found]
                    index.executemany("UPDATE entries SET used = ? WHERE key = ?", stamps)
                self._unreadable.difference_update(unreadable)
        return found

    def write(self, items: Sequence[tuple[bytes, bytes]]) -> None:
        sizes = {key: size for key, data in items if (size := _size_on_disk(data)) <= self._room}
        with self._surviving():
            if not (index := self._open_writer()):
                return
            with transaction(index):
                self._remove(index, sizes)
                rows = [(key, size, self._now()) for key, size in sizes.items()]
                index.executemany("INSERT INTO entries VALUES (?, ?, ?, 0)", rows)
                self._evict(index)
            with transaction(index):
                for key, data in items:
                    if index.execute("UPDATE entries SET ready = 1 WHERE key = ?", [key]).rowcount:
                        self._write_file(key, data)

    def close(self) -> None:
        for index in filter(None, (self._reader, self._writer)):
            with suppress(sqlite3.Error):
                index.close()
        self._reader = self._writer = None

    def _make_room_now(self) -> None:
        """The limit may be lower than it was."""
        with self._surviving():
            if index := self._open_writer():
                with transaction(index):
                    self._evict(index)

    def _open_writer(self) -> sqlite3.Connection | None:
        if self._is_foreign or time.monotonic() < self._paused_until:
            return None
        folder, inode = self._folder, 0
        with suppress(FileNotFoundError):
            inode = folder.index.stat().st_ino
        # Someone may have removed the folder, or replaced a damaged index.
        if self._writer and (self._is_damaged or inode != self._index_file):
            self._writer.close()
            self._writer = None
        if self._is_damaged and inode == self._index_file:
            folder.remove_index()
        self._is_damaged = False
        if self._writer is None:
            self._index_file = inode
            self._writer = folder.open_for_writing()
            self._index_file = folder.index.stat().st_ino
        return self._writer

    def _evict(self, index: sqlite3.Connection) -> None:
        excess = sum(size for (size,) in index.execute("SELECT size FROM total")) - self._room
        oldest = []
        for key, size in index.execute("SELECT key, size FROM entries ORDER BY used"):
            if excess <= 0:
                break
            oldest.append(key)
            excess -= size
        self._remove(index, oldest)

    def _remove(self, index: sqlite3.Connection, keys: Collection[bytes]) -> None:
        for key in keys:
            with suppress(FileNotFoundError):
                os.unlink(self._folder.file(key))
            index.execute("DELETE FROM entries WHERE key = ?", [key])

    def _write_file(self, key: bytes, data: bytes) -> None:
        checksum, path = xxhash.xxh3_128(key), self._folder.file(key)
        checksum.update(data)
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.writelines((data, checksum.digest()))
        except OSError:
            with suppress(OSError):
                os.unlink(path)
            self._index_file = 0  # Opening the index again also makes a missing folder.
            raise

    def _now(self) -> int:
        self._clock = max(self._clock + 1, time.time_ns())
        return self._clock

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """Whatever goes wrong with the disk is at worst a miss."""
        try:
            yield
        except NewerFormatError as error:
            self._is_foreign = True
            self._warn(f"is left alone: {error}")
        except Exception as error:
            if is_damage(error):
                self._is_damaged = True
                self._warn(f"has a damaged index ({error}), and starts afresh")
            elif _code(error) not in _BUSY:
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
                self._warn(f"cannot keep new blocks for now: {error}")

    def _warn(self, problem: str) -> None:
        if self._warned.acquire(blocking=False):
            with suppress(Warning):  # Even where warnings are errors, no request may fail.
                warnings.warn(f"the disk cache in {self._folder.path} {problem}", stacklevel=1)


def is_damage(error: Exception) -> bool:
    """A damaged index can raise nearly anything."""
    return not isinstance(error, OSError | MemoryError) and _code(error) not in _OUTSIDE_CAUSES


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _size_on_disk(data: bytes) -> int:
    return -(-(len(data) + _CHECKSUM_BYTES) // _DISK_BLOCK) * _DISK_BLOCK + _INDEX_BYTES_EACH
