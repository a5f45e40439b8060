"""The most that this machine's memory and multipliers can do."""

from echoic.backends.cpu import _native
from echoic.settings.machine import usable_memory

_BUFFER_BYTES = 1 << 30  # Larger than any cache.
_TRIES = 3


def measure_bandwidth(kernels: str, threads: int) -> float:
    """Bytes read in a second, in the fastest of several patterns."""
    device = _native.Device(kernels, threads)
    memory = _native.Memory(min(_BUFFER_BYTES, usable_memory() // 8))
    patterns = [(streams, ask_ahead) for streams in (1, 4, 8) for ask_ahead in (False, True)]
    return max(device.measure_bandwidth(memory, *pattern) for pattern in patterns * _TRIES)


def measure_operations(kernels: str, threads: int, format: str) -> float:
    """Multiplications plus additions in a second, with the instructions used for `format`."""
    device = _native.Device(kernels, threads)
    rounds = 500 if kernels == "portable" else 50_000
    return max(device.measure_multiply_add(_native.Format[format], rounds) for _ in range(_TRIES))
