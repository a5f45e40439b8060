"""Keeping some heads' probabilities of cross-attention, for each position of a prompt."""

from collections.abc import Sequence

import numpy as np

from echoic.graph.ops import WATCH_PADDING, Batch


class AttentionCapture:
    """It needs positions to be computed, so their logprobs must be asked for too."""

    def __init__(self, heads: Sequence[tuple[int, int]], first: int, end: int, keys: int) -> None:
        """`heads` are pairs of a layer and a head. The positions are `first` up to `end`."""
        self.heads = heads
        self.positions = range(first, end)
        self.probabilities = np.zeros((end - first, len(heads), keys), np.float32)


class StepCaptures:
    """The watches of one step."""

    def __init__(self, batch: Batch, watches: Sequence[AttentionCapture | None]) -> None:
        """`watches` has an entry for each span of the batch."""
        rows: list[tuple[int, int, int]] = []
        self._targets = []
        for capture, (row, start, count) in zip(watches, batch.spans, strict=True):
            for offset in range(count):
                if capture and start + offset in capture.positions:
                    self._targets += list(
                        capture.probabilities[start + offset - capture.positions[0]]
                    )
                    rows += [(row + offset, layer, head) for layer, head in capture.heads]
        width = -(-max(map(len, self._targets), default=1) // WATCH_PADDING) * WATCH_PADDING
        self._found = np.empty((len(rows), width), np.float32)
        self.batch = batch._replace(watches=rows, probabilities=self._found)

    def keep(self) -> None:
        for target, found in zip(self._targets, self._found, strict=True):
            target[:] = found[: len(target)]
