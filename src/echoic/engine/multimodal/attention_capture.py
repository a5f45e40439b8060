"""Keeping some heads' probabilities of cross-attention, for each position of a prompt."""

from collections.abc import Iterator, Sequence

import numpy as np

from echoic.graph.batch import Capture, Span
from echoic.graph.weights import Floats


class AttentionCapture:
    """It needs positions to be computed, so their logprobs must be asked for too."""

    def __init__(self, heads: Sequence[tuple[int, int]], first: int, end: int, keys: int) -> None:
        """`heads` are pairs of a layer and a head. The positions are `first` up to `end`."""
        self.heads, self._first, self._end = heads, first, end
        self.probabilities = np.zeros((end - first, len(heads), keys), np.float32)

    def wanted(self, span: Span) -> list[Capture]:
        rows = [
            span.first_row + p - span.first_slot for p in self._among(span.first_slot, span.rows)
        ]
        return [Capture(row, layer, head) for row in rows for layer, head in self.heads]

    def keep(self, first_slot: int, count: int, found: Iterator[Floats]) -> None:
        """Takes from `found` the rows that were wanted of such a span."""
        for position in self._among(first_slot, count):
            for target in self.probabilities[position - self._first]:
                target[:] = next(found)[: len(target)]

    def _among(self, first_slot: int, count: int) -> range:
        return range(max(self._first, first_slot), min(self._end, first_slot + count))
