"""A native program, with the arrays that it writes to."""

from typing import Any

import numpy as np

from echoic.backends.cpu import _native
from echoic.graph.batch import Batch, Outputs
from echoic.graph.graph import Graph
from echoic.graph.weights import Floats

_CACHE_LINE = 64


class CpuProgram:
    def __init__(self, native: _native.Program, graph: Graph) -> None:
        self.native, self.graph = native, graph
        self._results = [(n, op.width, graph.tokens_per_row[op]) for n, op in graph.results.items()]
        self._buffers: dict[str, Floats] = {}
        self._running: tuple[dict[str, Any], Outputs] | None = None

    def run(self, batch: Batch) -> Outputs | None:
        arguments, outputs = self._prepare(batch)
        return outputs if self.native.run(**arguments) else None

    def start(self, batch: Batch) -> None:
        self.stop()
        self._running = self._prepare(batch)  # Native code does not keep the arrays alive.
        self.native.start(**self._running[0])

    def resume(self, seconds: float) -> Outputs | None:
        assert self._running is not None
        return self._running[1] if self.native.resume(seconds) else None

    def stop(self) -> None:
        self.native.stop()
        self._running, self._buffers = None, {}

    def _prepare(self, batch: Batch) -> tuple[dict[str, Any], Outputs]:
        arguments: dict[str, Any] = batch._asdict() | {"results": []}
        outputs: dict[str, Any] = {}
        for name, width, joined in self._results:
            rows = len(batch.tokens) // joined if joined else len(batch.output_rows)
            if name not in self._buffers or rows > len(self._buffers[name]):
                self._buffers[name] = _padded_rows(rows, width)
            arguments["results"].append(self._buffers[name][:rows])
            outputs[name] = self._buffers[name][:rows, :width]
        if batch.captures:
            keys = max(own.end for own in batch.kinds[-1].key_ranges)
            arguments["probabilities"] = _padded_rows(len(batch.captures), keys)
            outputs["probabilities"] = list(arguments["probabilities"])
        return arguments, Outputs(**outputs)


def _padded_rows(rows: int, width: int) -> Floats:
    padded = -(-width // _native.ROW_PADDING) * _native.ROW_PADDING
    memory = np.empty(rows * padded + _CACHE_LINE, np.float32)
    start = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    return memory[start : start + rows * padded].reshape(rows, padded)
