"""`RunningEncoder` for PyTorch. All its layers attend over one layer of scratch pages."""

from collections.abc import Callable, Iterator
from time import perf_counter

import numpy as np
import torch

from echoic.backends.torch.kernels.attention import attending_rows
from echoic.backends.torch.kernels.matmul import WIDE
from echoic.backends.torch.recorder import Recorder
from echoic.backends.torch.step import Step
from echoic.graph.ops import Batch, EncoderInput, Floats, KindBatch, Ops, Tensor

_BLOCK = 128
_WARM_UP_ROWS = 4, WIDE.rows + 1
_MOST_KINDS = 2  # Layers that see all rows, and layers with windows.


class TorchEncoder:
    def __init__(
        self,
        forward: Callable[[Ops], Tensor],
        device: torch.device,
        dtype: torch.dtype,
        heads: int,
        head_size: int,
    ) -> None:
        recorder = Recorder(forward, device, dtype, head_size)
        self._program = recorder.program
        self.width = self._program.widths[self._program.result]
        self._feature_width, self._joined_rows = recorder.feature_width, recorder.joined_rows
        self.weight_bytes = recorder.tally.weight_bytes
        self._no_pages = torch.empty(
            (0, 1, 2, heads, _BLOCK, head_size), dtype=dtype, device=device
        )
        self._running: Iterator[Floats | None] = iter(())

    def warm_up(self) -> Floats:
        """Compiles the kernels of a short input and of a long one. Returns the latter's output."""
        for outputs in _WARM_UP_ROWS:
            rows, width = outputs * self._joined_rows, self._feature_width
            features = np.zeros((rows, width), np.float32) if width else None
            ranges = [[(0, 0, rows, 0)] * rows] * _MOST_KINDS
            source = EncoderInput(features, [0] * rows, [0] * rows, ranges, np.arange(outputs))
            *_, encoded = self._encode(source)
        assert encoded is not None
        return encoded

    def start(self, source: EncoderInput) -> None:
        self._running = self._encode(source)

    def resume(self, seconds: float) -> Floats | None:
        deadline = perf_counter() + seconds
        try:
            while (rows := next(self._running)) is None and perf_counter() < deadline:
                if self._no_pages.is_cuda:  # Or the clock would time launches, not work.
                    torch.cuda.current_stream().synchronize()
        except torch.OutOfMemoryError:
            raise MemoryError from None
        if rows is not None:
            self.stop()
        return rows

    def stop(self) -> None:
        self._running = iter(())

    def _encode(self, source: EncoderInput) -> Iterator[Floats | None]:
        rows = len(source.tokens)
        blocks = -(-rows // _BLOCK)
        pool = self._no_pages.new_empty((blocks, *self._no_pages.shape[1:]))
        table = (list(range(blocks)), 0, 0)
        kinds: list[KindBatch] = [(keys, [table], 1) for keys in source.key_ranges]
        batch = Batch(source.tokens, source.positions, [(0, 0, rows)], kinds, [], source.features)
        step = Step.of(batch, pool, attending_rows(1, 1, pool.dtype))
        for result in self._program.run_in_parts(step):
            if result is None:
                yield None
            else:
                yield np.ascontiguousarray(result.float().cpu().numpy()[source.output_order])
