"""The most that a device's memory and multipliers can do."""

from collections.abc import Callable
from time import perf_counter

import torch

_TRIES = 10


def measure_bandwidth(device: str) -> float:
    """Bytes moved in a second by a copy, those read and those written."""
    source = torch.zeros(256 << 20, dtype=torch.uint8, device=device)
    destination = torch.empty_like(source)
    return float(2 * source.nbytes / _least_seconds(lambda: destination.copy_(source), device))


def measure_operations(device: str, dtype: str) -> float:
    """Multiplications plus additions in a second, in PyTorch's own matrix product."""
    size = 8192 if device == "cuda" else 256
    x = torch.randn(size, size, dtype=getattr(torch, dtype), device=device)
    return 2 * size**3 / _least_seconds(lambda: x @ x.T, device)


def _least_seconds(work: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(_TRIES):
        started = perf_counter()
        work()
        getattr(torch, device).synchronize()
        times.append(perf_counter() - started)
    return min(times)
