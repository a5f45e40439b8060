"""Writes blocks to the slower tiers, behind the engine's back."""

import threading
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice

from echoic.cache.offload.host import HostTier
from echoic.cache.offload.tier import Buffers, PageMemory, Tier

_MOST_COPIED_BYTES = 256 << 20
_BATCH_ITEMS = 8

Source = list[int] | memoryview
"""Pages of the pool, or other bytes."""


class Unwritten:
    """Its bytes stay where they are until the writer needs them, or their place is needed."""

    def __init__(self, source: Source) -> None:
        self.data: bytes | None = None
        self.charge = 0
        """What it counts against the limit on copies."""
        self.source: Source | None = source
        self.lock = threading.Lock()

    @property
    def is_usable(self) -> bool:
        return bool(self.source or self.data)

    def copy(self, memory: PageMemory) -> bytes | None:
        with self.lock:
            source, self.source = self.source, None
            with suppress(MemoryError, RuntimeError):  # The latter is PyTorch's for it.
                if isinstance(source, list):
                    self.data = b"".join(memory.export_pages(source))
                elif source:
                    self.data = bytes(source)
            return self.data

    def give_up(self) -> None:
        with self.lock:
            self.source = None


class Saver:
    """Reads through it find what is yet to be written, too."""

    def __init__(self, tiers: Sequence[Tier], memory: PageMemory) -> None:
        self._tiers, self._memory = tiers, memory
        self._host = next((tier for tier in tiers if isinstance(tier, HostTier)), None)
        self._queue: dict[bytes, Unwritten] = {}
        self._changed = threading.Condition()
        self._copied = 0
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="echoic-saver", daemon=True)
        self._thread.start()

    def add(self, items: dict[bytes, Source]) -> None:
        """Those that come last are kept longest."""
        with self._changed:
            for key, source in items.items():
                known = self._queue.pop(key, None)
                self._queue[key] = known if known and known.is_usable else Unwritten(source)
            self._changed.notify()

    def release(self, key: bytes) -> None:
        """The bytes under this key are about to be overwritten."""
        with self._changed:
            if not (item := self._queue.get(key)) or item.charge:
                return
            if self._copied > _MOST_COPIED_BYTES:
                item.give_up()
            else:
                item.charge = len(item.copy(self._memory) or b"")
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

    def read_pages(self, key: bytes, pages: Sequence[int]) -> bool:
        if self._host and self._host.read_pages(key, pages, self._memory):
            return True
        return self._memory.import_pages(pages, partial(self.read, key))

    def close(self) -> None:
        """Writes all that is left."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        for tier in self._tiers:
            tier.close()
        del self._memory  # The statistics outlive the engine, and would keep its weights.

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closing)
                batch = dict(islice(self._queue.items(), _BATCH_ITEMS))
            if not batch:
                return
            for tier in self._tiers:
                self._write(tier, batch)
            with self._changed:
                for key, item in batch.items():
                    item.give_up()
                    if self._queue.get(key) is item:
                        del self._queue[key]
                    self._copied -= item.charge
                    item.charge = 0

    def _write(self, tier: Tier, batch: dict[bytes, Unwritten]) -> None:
        known = tier.touch(list(batch))
        new = {key: item for key, item in batch.items() if key not in known}
        if self._host and tier is self._host:
            with ExitStack() as locks:  # No page is overwritten meanwhile.
                for item in new.values():
                    locks.enter_context(item.lock)
                pages = {k: own.source for k, own in new.items() if isinstance(own.source, list)}
                self._host.write_pages(pages, self._memory)
            new = {key: item for key, item in new.items() if key not in pages}
        if items := [(k, data) for k, item in new.items() if (data := item.copy(self._memory))]:
            tier.write(items)
        if 0 < len(new) < len(batch) or 0 < len(known) < len(batch):
            tier.touch(list(batch))  # A prefix must outlast the blocks that were written behind it.
