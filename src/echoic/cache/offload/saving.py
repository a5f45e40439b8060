"""Writes blocks to the slower tiers, behind the engine's back."""

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import islice

from echoic.cache.offload.tier import Buffers, Tier

_MOST_COPIED_BYTES = 256 << 20
_BATCH_ITEMS = 8


class Unwritten:
    """Its bytes stay where they are until the writer needs them, or their place is needed."""

    def __init__(self, export: Callable[[], Buffers]) -> None:
        self.data: bytes | None = None
        self.charge = 0
        """What it counts against the limit on copies."""
        self._export: Callable[[], Buffers] | None = export
        self._lock = threading.Lock()

    @property
    def is_usable(self) -> bool:
        return bool(self._export or self.data)

    def copy(self) -> bytes | None:
        with self._lock:
            if self._export:
                export, self._export = self._export, None
                with suppress(MemoryError, RuntimeError):  # The latter is PyTorch's for it.
                    self.data = b"".join(export())
            return self.data

    def give_up(self) -> None:
        with self._lock:
            self._export = None


class Saver:
    """Reads through it find what is yet to be written, too."""

    def __init__(self, tiers: Sequence[Tier]) -> None:
        self._tiers = tiers
        self._queue: dict[bytes, Unwritten] = {}
        self._changed = threading.Condition()
        self._copied = 0
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="echoic-saver", daemon=True)
        self._thread.start()

    def add(self, items: dict[bytes, Callable[[], Buffers]]) -> None:
        """Those that come last are kept longest."""
        with self._changed:
            for key, export in items.items():
                known = self._queue.pop(key, None)
                self._queue[key] = known if known and known.is_usable else Unwritten(export)
            self._changed.notify()

    def release(self, key: bytes) -> None:
        """The bytes under this key are about to be overwritten."""
        with self._changed:
            if not (item := self._queue.get(key)) or item.charge:
                return
            if self._copied > _MOST_COPIED_BYTES:
                item.give_up()
            else:
                item.charge = len(item.copy() or b"")
                self._copied += item.charge

    def holding(self, keys: Sequence[bytes]) -> Collection[bytes]:
        found = {key for key in keys if (item := self._queue.get(key)) and item.data}
        for tier in self._tiers:
            found.update(tier.holding([key for key in keys if key not in found]))
        return found

    def read(self, key: bytes, into: Buffers) -> bool:
        if (item := self._queue.get(key)) and (data := item.data):
            rest = memoryview(data)
            for buffer in into:
                buffer[:], rest = rest[: len(buffer)], rest[len(buffer) :]
            return True
        return any(tier.read(key, into) for tier in self._tiers)

    def close(self) -> None:
        """Writes all that is left."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        for tier in self._tiers:
            tier.close()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closing)
                batch = dict(islice(self._queue.items(), _BATCH_ITEMS))
            if not batch:
                return
            for tier in self._tiers:
                _write(tier, batch)
            with self._changed:
                for key, item in batch.items():
                    item.give_up()
                    if self._queue.get(key) is item:
                        del self._queue[key]
                    self._copied -= item.charge
                    item.charge = 0


def _write(tier: Tier, batch: dict[bytes, Unwritten]) -> None:
    known = tier.touch(list(batch))
    if items := [
        (k, data) for k, item in batch.items() if k not in known and (data := item.copy())
    ]:
        tier.write(items)
    if 0 < len(known) < len(batch):  # A prefix must outlast the blocks that were written behind it.
        tier.touch(list(batch))
