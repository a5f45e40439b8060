"""How much of the GPU's memory is free, how much some work takes, and what to do without it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

_MEASURING = threading.Lock()  # PyTorch keeps one peak for the whole process.


def free_bytes() -> int:
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info()[0])


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that PyTorch's allocator takes during `work`, beyond what it holds now."""
    with _MEASURING:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        work()
        return int(torch.cuda.max_memory_reserved() - before)


@contextmanager
def raising_memory_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise MemoryError from None


def in_halves(
    work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
) -> list[Result]:
    """`work(items)`, or if memory runs out, the same on each half in turn.

    `work` must be safe to repeat. Raises `MemoryError` if one item is too much.
    """
    # The retries are outside the handler, whose traceback keeps the failed try's tensors alive.
    with suppress(torch.OutOfMemoryError):
        return work(items)
    if len(items) < 2:
        raise MemoryError
    half = len(items) // 2
    return in_halves(work, items[:half]) + in_halves(work, items[half:])
