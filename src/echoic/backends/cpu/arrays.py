"""Arrays that native programs write to."""

import numpy as np

from echoic.backends.cpu import _native
from echoic.graph.ops import Floats

_CACHE_LINE = 64


def padded_rows(rows: int, width: int) -> Floats:
    padded = -(-width // _native.ROW_PADDING) * _native.ROW_PADDING
    memory = np.empty(rows * padded + _CACHE_LINE, np.float32)
    start = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    return memory[start : start + rows * padded].reshape(rows, padded)
