"""What goes into a forward pass and into the sampler, and what comes out."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from echoic.graph.attention import KeyRange
from echoic.graph.weights import Floats

MAX_ENCODER_ROWS = 1 << 17
SCRATCH_BLOCK = 256


class Span(NamedTuple):
    """Consecutive rows of one sequence."""

    first_row: int
    first_slot: int
    rows: int


class PageTable(NamedTuple):
    """A sequence's pages in one kind, block after block, without those behind a window."""

    pages: list[int]
    gap_start: int = 0
    gap_blocks: int = 0


class KindBatch(NamedTuple):
    """What the layers of one kind share: each row's keys, and each span's table."""

    key_ranges: list[KeyRange]
    tables: list[PageTable]
    pages_per_block: int


class StateTable(NamedTuple):
    """A sequence's recurrent state. At slot 0 it is zero, and its pages are not read."""

    pages: list[int]
    saves: list[tuple[int, list[int]]]
    """In order: after so many of the span's rows, the state is written to these pages."""


class Capture(NamedTuple):
    """One head of one row, whose probabilities in a layer of cross-attention are wanted."""

    row: int
    layer: int
    head: int


class Batch(NamedTuple):
    """The input of one pass: the rows of several sequences, end to end. All lists are in order."""

    tokens: list[int]
    positions: list[int]
    """One for each row; or three runs of that many, for time, height and width."""
    spans: list[Span]
    kinds: list[KindBatch]
    output_rows: list[int]
    features: Floats | None = None
    feature_rows: Sequence[int] = ()
    """The rows that take `features` in place of their tokens' embeddings."""
    captures: Sequence[Capture] = ()
    states: Sequence[StateTable] = ()
    """One for each span, in a model with recurrent layers."""
    adapters: Sequence[Any] = ()
    """If any span has one: for each, what the back end has packed, or None."""


class Logits(Protocol):
    """Rows that may lie on a device. Indexing one brings it here, and changes to it count."""

    def __getitem__(self, index: int | slice, /) -> Floats: ...

    def __setitem__(self, index: int, row: Floats, /) -> None: ...


class Outputs(NamedTuple):
    """The results that a pass's graph names, valid until that program runs again."""

    logits: Logits = np.empty((0, 0), np.float32)
    hidden: Logits = np.empty((0, 0), np.float32)
    probabilities: Sequence[Floats] = ()
    """A row for each capture, at least as long as its keys."""


class EncoderInput(NamedTuple):
    """A tile of a picture with a row for each patch, a clip, or a text."""

    features: Floats | None
    tokens: list[int]
    positions: list[int]
    key_ranges: list[list[KeyRange]]
    """For each kind of layer, each row's keys."""
    output_order: NDArray[np.intp]
    """For each token of the prompt, its row of the encoder's output."""

    def batch(self) -> Batch:
        rows = len(self.tokens)
        table = PageTable(list(range(-(-rows // SCRATCH_BLOCK))))
        kinds = [KindBatch(ranges, [table], 1) for ranges in self.key_ranges]
        return Batch(self.tokens, self.positions, [Span(0, 0, rows)], kinds, [], self.features)


class SampleParams(NamedTuple):
    """How to draw from one row. The random number is a function of seed, choice and position."""

    row: int
    temperature: float
    """0 is greedy."""
    top_k: int
    top_p: float
    min_p: float
    seed: int
    choice: int
    position: int
    write_back: bool = False
    """Leave the filtered logits in the row."""


class Penalty(NamedTuple):
    """What the tokens that a sequence has seen lose of their logits."""

    tokens: NDArray[np.intp]
    repetition: np.float32
    presence: Floats
    frequency: Floats

    def apply(self, row: Floats) -> None:
        values = row[self.tokens]
        values = np.where(values < 0, values * self.repetition, values / self.repetition)
        row[self.tokens] = values - self.presence - self.frequency


class TokenLogprobs(NamedTuple):
    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]
