"""From a text's rows to its vector. All is plain IEEE arithmetic, in a fixed order."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from echoic.backends.base import Program
from echoic.graph.batch import Batch, Outputs, Span
from echoic.graph.weights import Floats
from echoic.loading.recipe import Mode


class RowReader(ABC):
    """Gets a request's output rows in order, in the engine's thread, and keeps its result."""

    vector: Floats

    def __init__(self, first: int) -> None:
        self.first = first
        """The first position that it needs. A hit ends here at the latest."""

    @abstractmethod
    def read(self, outputs: Outputs, rows: slice, head: Program | None) -> None: ...


class FinishedRow(RowReader):
    """For a runner that pools by itself."""

    def read(self, outputs: Outputs, rows: slice, head: Program | None) -> None:
        self.vector = outputs.hidden[rows.start].copy()


class LogOdds(RowReader):
    def __init__(self, first: int, yes: int, no: int) -> None:
        super().__init__(first)
        self._yes, self._no = yes, no

    def read(self, outputs: Outputs, rows: slice, head: Program | None) -> None:
        logits = outputs.logits[rows.start]
        self.vector = logits[[self._yes]] - logits[[self._no]]


class Pool(RowReader):
    """Carries its sums from one chunk to the next, so that no cut shows in them."""

    def __init__(self, modes: Sequence[Mode], start: int, length: int) -> None:
        """It pools the positions from `start` on."""
        super().__init__(length - 1 if set(modes) == {"lasttoken"} else min(start, length - 1))
        self._modes, self._length, self._next = modes, length, self.first
        self._states: dict[Mode, Floats] = {}

    @property
    def positions(self) -> range:
        """Those that it needs, where each row has seen all of the text."""
        return range(self.first, self.first + 1 if set(self._modes) == {"cls"} else self._length)

    def read(self, outputs: Outputs, rows: slice, head: Program | None) -> None:
        self.add(outputs.hidden[rows])
        if self._next == self._length:
            self.vector = run_head(head, self.pooled()[None])[0]

    def add(self, rows: Floats) -> None:
        first, self._next = self._next, self._next + len(rows)
        for mode in set(self._modes):
            terms, state = rows, self._states.get(mode)
            if mode == "weightedmean":
                terms = rows * np.arange(first + 1, self._next + 1, dtype=np.float32)[:, None]
            if state is not None:
                terms = np.concatenate([state[None], terms])
            if mode in ("cls", "lasttoken"):
                self._states[mode] = terms[0 if mode == "cls" else -1].copy()
            else:  # Across rows numpy adds one after another; only within a row would it pair them.
                self._states[mode] = (np.maximum if mode == "max" else np.add).reduce(terms, 0)

    def pooled(self) -> Floats:
        count = np.float32(self._length - self.first)
        divisors = {"mean": count, "mean_sqrt_len_tokens": np.sqrt(count)}
        divisors["weightedmean"] = count * np.float32((self.first + 1 + self._length) / 2)
        return np.concatenate([self._states[own] / divisors.get(own, 1) for own in self._modes])


def run_head(head: Program | None, pooled: Floats) -> Floats:
    zeros = [0] * len(pooled)
    outputs = head and head.run(Batch(zeros, zeros, [Span(0, 0, len(zeros))], [], [], pooled))
    return outputs.hidden[:].copy() if outputs else pooled


def unit_length(vectors: Floats) -> Floats:
    wide = vectors.astype(np.float64)
    lengths = np.sqrt(np.cumsum(wide * wide, 1)[:, -1:])
    return np.asarray(wide / np.maximum(lengths, 1e-12), np.float32)
