"""A tier in the host's memory, for a pool that lies on a GPU."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from echoic.cache.offload.tier import Buffers, PageMemory


class HostTier:
    """Its memory is cut into slots of a page each. The least recently used entries go first."""

    def __init__(self, memory: memoryview, page_bytes: int) -> None:
        count = len(memory) // page_bytes
        self._slots = np.frombuffer(memory, np.uint8, count * page_bytes).reshape(count, page_bytes)
        self._free = list(range(count))
        self._entries: OrderedDict[bytes, tuple[list[int], int]] = OrderedDict()
        self._lock = threading.Lock()

    def holding(self, keys: Sequence[bytes]) -> Collection[bytes]:
        return {key for key in keys if key in self._entries}

    def read(self, key: bytes, into: Buffers) -> bool:
        with self._lock:
            slots, size = self._entries.get(key, ([], -1))
            if size != sum(map(len, into)):
                return False
            pieces = [piece for buffer in into for piece in self._pieces(buffer)]
            for piece, slot in zip(pieces, slots, strict=True):
                piece[:] = self._slots[slot, : len(piece)]
        return True

    def touch(self, keys: Sequence[bytes]) -> Collection[bytes]:
        with self._lock:
            found = [key for key in keys if key in self._entries]
            for key in found:
                self._entries.move_to_end(key)
        return found

    def write(self, items: Sequence[tuple[bytes, bytes]]) -> None:
        for key, data in items:
            pieces = self._pieces(memoryview(data))
            if slots := self._take_slots(key, len(pieces)):
                for piece, slot in zip(pieces, slots, strict=True):
                    self._slots[slot, : len(piece)] = piece
                with self._lock:
                    self._entries[key] = slots, len(data)

    def write_pages(self, items: Mapping[bytes, Sequence[int]], memory: PageMemory) -> None:
        """Straight from the device into the slots, with one wait for all."""
        taken = {key: self._take_slots(key, len(pages)) for key, pages in items.items()}
        pages = [page for key in items if taken[key] for page in items[key]]
        slots = [slot for own in taken.values() for slot in own]
        try:
            memory.copy_to_host(pages, [self._slots[slot].data for slot in slots])
        except (MemoryError, RuntimeError):
            self._free += slots
            return
        with self._lock:
            size = self._slots.shape[1]
            self._entries.update((k, (own, len(own) * size)) for k, own in taken.items() if own)

    def read_pages(self, key: bytes, pages: Sequence[int], memory: PageMemory) -> bool:
        with self._lock:
            slots, size = self._entries.get(key, ([], -1))
            if is_whole := size == len(pages) * self._slots.shape[1]:
                memory.copy_from_host(pages, [self._slots[slot].data for slot in slots])
        return is_whole

    def close(self) -> None:
        with self._lock:
            self._entries.clear()
            self._slots = self._slots[:0].copy()

    def _take_slots(self, key: bytes, count: int) -> list[int]:
        """None if it has the key, or cannot make the room."""
        with self._lock:
            if count > len(self._slots) or key in self._entries:
                return []
            while len(self._free) < count and self._entries:
                self._free += self._entries.popitem(last=False)[1][0]
        return [self._free.pop() for _ in range(count * (len(self._free) >= count))]

    def _pieces(self, buffer: memoryview) -> list[np.typing.NDArray[np.uint8]]:
        """As arrays, whose copies let other threads run."""
        data, size = np.frombuffer(buffer, np.uint8), self._slots.shape[1]
        return [data[first : first + size] for first in range(0, len(data), size)]
