"""The files of a disk cache, and its index. `docs/disk-cache.md` gives the format."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

FORMAT_VERSION = 1
_INDEX = "echoic-index.sqlite"
_WAIT_SECONDS = 10.0
_SCHEMA = (
    "CREATE TABLE entries (key BLOB PRIMARY KEY, size INTEGER NOT NULL, used INTEGER NOT NULL,"
    " ready INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE INDEX by_use ON entries (used)",
    "CREATE TABLE total (size INTEGER NOT NULL)",
    "INSERT INTO total VALUES (0)",
    "CREATE TRIGGER added AFTER INSERT ON entries"
    " BEGIN UPDATE total SET size = size + new.size; END",
    "CREATE TRIGGER gone AFTER DELETE ON entries"
    " BEGIN UPDATE total SET size = size - old.size; END",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class NewerFormatError(Exception):
    pass


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.index = self.path / _INDEX
        self.blocks = self.path / "echoic-blocks"

    def file(self, key: bytes) -> str:
        return f"{self.blocks}/{key.hex()}"

    def open_for_writing(self) -> sqlite3.Connection:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if not self.index.exists():  # SQLite's other files take this one's mode.
            self.index.touch(0o600)
        with _closed_on_error(self._connect("mode=rw", _WAIT_SECONDS)) as index:
            _check_version(_version(index))
            self.blocks.mkdir(0o700, exist_ok=True)
            for setting in (
                ("auto_vacuum = FULL", "journal_mode = WAL") if not _version(index) else ()
            ):
                index.execute(f"PRAGMA {setting}")
            for setting in (
                "synchronous = OFF",
                "wal_autocheckpoint = 16",
                "journal_size_limit = 0",
            ):
                index.execute(f"PRAGMA {setting}")
            with transaction(index):
                if not _version(index):
                    self.remove_blocks()  # No one would count them.
                    for statement in _SCHEMA:
                        index.execute(statement)
            return index

    def open_for_reading(self, timeout: float = _WAIT_SECONDS) -> sqlite3.Connection:
        # In a folder that cannot be written, SQLite cannot coordinate with anyone.
        mode = "mode=rw" if os.access(self.path, os.W_OK) else "mode=ro&immutable=1"
        with _closed_on_error(self._connect(mode, timeout)) as index:
            _check_version(_version(index))
            return index

    def remove_index(self) -> None:
        for suffix in ("", "-wal", "-shm", "-journal"):
            Path(f"{self.index}{suffix}").unlink(missing_ok=True)

    def remove_blocks(self) -> None:
        for path in self.blocks.glob("?" * 64):
            path.unlink(missing_ok=True)

    def _connect(self, mode: str, timeout: float) -> sqlite3.Connection:
        address = f"{self.index.as_uri()}?{mode}"
        return sqlite3.connect(
            address, timeout, uri=True, isolation_level=None, check_same_thread=False
        )


@contextmanager
def transaction(index: sqlite3.Connection) -> Iterator[None]:
    """No other process writes meanwhile."""
    index.execute("BEGIN IMMEDIATE")
    with index:
        yield


def has_tables(index: sqlite3.Connection) -> bool:
    return _version(index) > 0


def ready_keys(index: sqlite3.Connection, keys: Sequence[bytes]) -> set[bytes]:
    found: set[bytes] = set()
    for start in range(0, len(keys), 500):
        some = keys[start : start + 500]
        query = f"SELECT key FROM entries WHERE ready AND key IN ({','.join('?' * len(some))})"
        found.update(key for (key,) in index.execute(query, some))
    return found


@contextmanager
def _closed_on_error(index: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    try:
        yield index
    except BaseException:
        index.close()
        raise


def _version(index: sqlite3.Connection) -> int:
    return int(index.execute("PRAGMA user_version").fetchone()[0])


def _check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise NewerFormatError(f"it has format {version}, and this echoic knows {FORMAT_VERSION}")
