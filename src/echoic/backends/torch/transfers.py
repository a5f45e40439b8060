"""Moves pages between the device and the host, for any thread, beside the steps."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch


def host_memory(size: int, *, pinned: bool) -> memoryview:
    """`pin_memory=True` would round the size up to a power of two, and never give it back."""
    memory = np.empty(size, np.uint8)
    if pinned:
        runtime, address = torch.cuda.cudart(), memory.ctypes.data
        if code := int(runtime.cudaHostRegister(address, size, 0)):
            raise RuntimeError(f"CUDA error {code}")
        weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False
    return memory.data


class Transfers:
    def __init__(self, pool: torch.Tensor) -> None:
        self._pages = pool.view(torch.uint8)
        # PyTorch deals out 32 streams of each priority in turn, and graphs are captured on one of
        # the usual priority. On that very stream, a copy would become part of a graph.
        self._stream = torch.cuda.Stream(priority=-1) if pool.is_cuda else None

    def export_pages(self, pages: Sequence[int]) -> list[memoryview]:
        staged = self._stage(len(pages))
        self.copy_to_host(pages, staged)
        return staged

    def import_pages(self, pages: Sequence[int], fill: Callable[[list[memoryview]], bool]) -> bool:
        if is_filled := fill(staged := self._stage(len(pages))):
            self.copy_from_host(pages, staged)
        return is_filled

    def copy_to_host(self, pages: Sequence[int], slots: Sequence[memoryview]) -> None:
        with self._copying():
            for page, slot in zip(pages, slots, strict=True):
                torch.frombuffer(slot, dtype=torch.uint8).copy_(self._pages[page], True)

    def copy_from_host(self, pages: Sequence[int], slots: Sequence[memoryview]) -> None:
        with self._copying():
            for page, slot in zip(pages, slots, strict=True):
                self._pages[page].copy_(torch.frombuffer(slot, dtype=torch.uint8), True)

    def _stage(self, count: int) -> list[memoryview]:
        shape = count, self._pages.shape[1]
        staged = torch.empty(shape, dtype=torch.uint8, pin_memory=self._pages.is_cuda)
        return [row.data for row in staged.numpy()]

    @contextmanager
    def _copying(self) -> Iterator[None]:
        """After the work that is queued, which may read or write these pages."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()
