"""`RunningEncoder` for the CPU. All its layers attend over one layer of scratch pages."""

from collections.abc import Callable

import numpy as np

from echoic.backends.cpu import _native
from echoic.backends.cpu.arrays import padded_rows
from echoic.backends.cpu.recorder import Recorder
from echoic.graph.ops import (
    MAX_ENCODER_ROWS,
    DType,
    EncoderInput,
    Floats,
    KindBatch,
    Ops,
    Quantization,
    Tensor,
)

_BLOCK = 256


class CpuEncoder:
    def __init__(
        self,
        device: _native.Device,
        forward: Callable[[Ops], Tensor],
        heads: int,
        head_size: int,
        dtype: DType,
        quantization: Quantization | None,
    ) -> None:
        count = MAX_ENCODER_ROWS // _BLOCK
        pages = _native.Pages(_native.Format[dtype], count, 1, heads, head_size, _BLOCK)
        recorder = Recorder(device, pages, lambda kind: (kind, 0), dtype, quantization)
        self._program = recorder.program
        self._program.finish(forward(recorder))
        self.width = self._program.result_width
        self._kinds = recorder.kinds
        self._running: tuple[EncoderInput, Floats] | None = None
        self.weight_bytes = recorder.tally.weight_bytes

    def start(self, source: EncoderInput) -> None:
        self.stop()
        rows = len(source.tokens)
        table = (list(range(-(-rows // _BLOCK))), 0, 0)
        kinds: list[KindBatch] = [(keys, [table], 1) for keys in source.key_ranges[: self._kinds]]
        result = padded_rows(len(source.output_order), self._program.result_width)
        self._running = source, result
        self._program.start(
            source.tokens, source.positions, [(0, 0, rows)], kinds, [], result, source.features
        )

    def resume(self, seconds: float) -> Floats | None:
        assert self._running is not None
        if not self._program.resume(seconds):
            return None
        source, result = self._running
        self.stop()
        return np.ascontiguousarray(result[source.output_order, : self._program.result_width])

    def stop(self) -> None:
        self._program.stop()
        self._running = None
