"""The boundary between models, the engine and back ends.

A model describes its forward pass once, through `Ops`. The engine then runs that pass on one
`Batch` after another, through `Backend`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, NewType, Protocol

import numpy as np
from numpy.typing import NDArray

from echoic.graph.attention import KeyRange
from echoic.settings.identity import stored_as

MAX_ENCODER_ROWS = 1 << 17
WATCH_PADDING = 64

Floats = NDArray[np.float32]
DType = Literal["float32", "float16", "bfloat16"]
Quantization = Literal["int8", "int4"]
Precision = Literal["normal", "high", "full"]
"""Under quantization, a `high` matrix keeps 8 bits, and a `full` one is left as it is."""
Routing = Literal["softmax", "softmax_of_chosen", "sigmoid_input"]
"""How router logits become weights. The first two weigh an expert's output, the last its input."""
Activation = Literal["none", "silu", "gelu_tanh", "gelu", "quick_gelu", "relu"]

Tensor = NewType("Tensor", int)
"""Rows of float32 activations, one for each token of a batch."""
Matrix = Any
"""Weights in a back end's own layout."""


@dataclass(frozen=True)
class Weight:
    """A checkpoint's matrix, with one row for each output. It is read only when it is packed."""

    rows: int
    columns: int
    dtype: DType
    slabs: Callable[[], Iterator[NDArray[Any]]]
    """Yields runs of whole rows, each valid until the next. bfloat16 comes as uint16."""


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS normalization, or with a bias, layer normalization."""

    weights: Floats
    epsilon: float
    bias: Floats | None = None


@stored_as("Rope", "frequencies amplitude query_growth growth_period axes")
@dataclass(frozen=True)
class Rope:
    """Rotates element i of a head with element i + size/2. A frequency of zero rotates nothing."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    query_growth: float = 0.0
    """Queries grow by `query_growth * log(1 + (position + 1) // growth_period)`."""
    growth_period: int = 1
    axes: tuple[int, ...] = ()
    """Which of a row's three positions each frequency turns by, if it has more than one."""

    @classmethod
    def none(cls, head_size: int) -> "Rope":
        return cls((0.0,) * (head_size // 2))


class Ops(Protocol):
    def matrix(
        self,
        parts: Sequence[Weight],
        *,
        bias: Floats | None = None,
        gated: bool = False,
        precision: Precision = "normal",
    ) -> Matrix:
        """Packs the parts' rows, end to end. A gated matrix has its gate rows, then its up rows."""

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        """The rows of the batch's tokens, or its features where it has some."""

    def features(self, width: int) -> Tensor:
        """An encoder's input."""

    def join_rows(self, x: Tensor, count: int) -> Tensor:
        """Each `count` neighbouring rows, side by side as one."""

    def norm(self, x: Tensor, norm: Norm | None, *, residual: Tensor | None = None) -> Tensor: ...

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        soft_cap: float = 0.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        """In order: the norm, the product, the activation and gate, the cap, the residual."""

    def experts(
        self,
        x: Tensor,
        router: Tensor,
        gate_and_up: Sequence[Matrix],
        down: Sequence[Matrix],
        *,
        top_k: int,
        routing: Routing,
        activation: Activation,
        residual: Tensor,
    ) -> Tensor:
        """Adds to the residual, in expert order, the MLPs of each row's highest router logits."""

    def attention(
        self,
        qkv: Tensor,
        layer: int,
        *,
        heads: int,
        scale: float,
        rope: Rope,
        soft_cap: float = 0.0,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        bias: Floats | None = None,
    ) -> Tensor:
        """Writes the rows' keys and values to their pages, then attends over the pages.

        In an encoder, `layer` says which of its input's key ranges apply. `bias` has, for each
        head, what a score gains from D keys before the query to D after; further keys as the ends.
        """

    def write_keys(self, keys_and_values: Tensor, layer: int) -> None:
        """Puts an encoder's output in the pages that a decoder's layer attends across to."""

    def cross_attention(
        self, queries: Tensor, layer: int, *, heads: int, scale: float
    ) -> Tensor: ...

    def embed_positions(self, table: Matrix, offset: int = 0) -> Tensor: ...

    def unfold(self, x: Tensor, start: int, width: int) -> Tensor:
        """A convolution's input: `width` numbers of the rows end to end, from `start` past each
        row's first. Beyond the ends they are zero."""

    def log_mel(self, samples: Tensor, filters: Floats) -> Tensor:
        """Whisper's features. A row of samples is a few hops, and gives that many frames."""

    def output_rows(self, x: Tensor) -> Tensor:
        """Only the rows that the batch wants logits for."""


PageTable = tuple[list[int], int, int]
"""A sequence's pages block after block, the first block left out, and how many are left out."""
KindBatch = tuple[list[KeyRange], list[PageTable], int]
"""For one attention kind: each row's keys, each span's table, and the pages in a block."""


class Batch(NamedTuple):
    tokens: list[int]
    positions: list[int]
    """One for each row; or three runs of that many, for time, height and width."""
    spans: list[tuple[int, int, int]]
    """For each sequence: its first row, the slot of that row, and its row count."""
    kinds: list[KindBatch]
    output_rows: list[int]
    features: Floats | None = None
    feature_rows: Sequence[int] = ()
    """The rows that take `features` in place of their tokens' embeddings."""
    watches: Sequence[tuple[int, int, int]] = ()
    """A row, a layer and a head of cross-attention, whose probabilities are wanted."""
    probabilities: Floats | None = None
    """Receives a row for each watch. Its width is a multiple of `WATCH_PADDING`."""


class EncoderInput(NamedTuple):
    """A tile of a picture with a row for each patch, a clip, or a text."""

    features: Floats | None
    tokens: list[int]
    positions: list[int]
    key_ranges: list[list[KeyRange]]
    """For each kind of layer, each row's keys."""
    output_order: NDArray[np.intp]
    """For each token of the prompt, its row of the encoder's output."""


class RunningEncoder(Protocol):
    """Runs one input at a time, in instalments."""

    width: int

    def start(self, source: EncoderInput) -> None:
        """Abandons any earlier input."""

    def resume(self, seconds: float) -> Floats | None:
        """Works for about so long. Returns the output once it is complete."""

    def stop(self) -> None: ...


SampleParams = tuple[int, float, int, float, float, int, int, int, bool]
"""Row, temperature (0 is greedy), top-k, top-p, min-p, seed, choice, output position, and whether
to leave the filtered logits in the row."""
TokenLogprobs = tuple[float, int, list[int], list[float]]
"""A token's logprob and rank, then the best tokens and their logprobs."""


class Logits(Protocol):
    """Rows that may lie on a device. Indexing one brings it here, and changes to it count."""

    def __getitem__(self, index: int | slice, /) -> Floats: ...

    def __setitem__(self, index: int, row: Floats, /) -> None: ...


class Backend(Protocol):
    def forward(self, batch: Batch) -> Logits | None:
        """The output rows' logits, valid until the next call. None once cancelled."""

    def copy_page(self, source: int, destination: int) -> None: ...

    def export_pages(self, pages: Sequence[int]) -> list[memoryview]:
        """Their bytes, valid until they are next written. For any thread."""

    def import_pages(self, pages: Sequence[int], fill: Callable[[list[memoryview]], bool]) -> bool:
        """`fill` writes such bytes, and says whether it could. For any thread."""

    def write_cross(self, encoded: Floats, pages: list[int]) -> None:
        """Fills a request's cross-attention pages from its encoder's output."""

    def sample(self, logits: Logits, draws: Sequence[SampleParams]) -> list[int]:
        """One token for each draw; -1 if its row has NaN, +inf or no finite logit."""

    def score(
        self, logits: Logits, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprobs]: ...

    def cancel(self) -> None:
        """Ends the present forward pass soon, and all later ones at once. For any thread."""


@dataclass(frozen=True)
class ModelCost:
    """What a loaded model takes."""

    weight_bytes: int
    step_bytes: int
    """The weights that a step of one token reads."""
    multiplies: int
    """By weights, for each token of a prompt."""
    output_multiplies: int
    """The further ones for each token that needs logits."""
    page_bytes: int

    def plus(self, weight_bytes: int) -> "ModelCost":
        return replace(self, weight_bytes=self.weight_bytes + weight_bytes)
