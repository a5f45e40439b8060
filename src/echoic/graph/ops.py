"""The ops. Each is a frozen record, and stands for the float32 rows that it computes.

A model's `forward` builds them once, at load, and each back end has one lowering for each. There
is no optimizer: a fusion is a field. `docs/extending.md` shows how to add one.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, dataclass_transform

from echoic.graph.weights import Floats, Matrix, Norm, Weight
from echoic.settings.identity import stored_as

Routing = Literal["softmax", "softmax_of_chosen", "sigmoid_input", "sigmoid", "sigmoid_of_chosen"]
"""How router logits become weights. All weigh an expert's output, but for `sigmoid_input`. Those
`of_chosen` add up to one over the chosen experts."""
Activation = Literal[
    "none", "silu", "gelu_tanh", "gelu", "quick_gelu", "relu", "relu2", "sigmoid", "clamped_gate"
]
"""`clamped_gate` is `quick_gelu` of at most 7. In a gated matrix, it multiplies 1 + the other half
within ±7."""

HOP = 160  # Samples in a frame of `LogMel`.
_SERIALS = itertools.count()


@stored_as("Rope", "frequencies amplitude query_growth growth_period axes")
@dataclass(frozen=True)
class Rope:
    """Rotates element i of a head with element i + size/2, unless their frequency is zero."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    query_growth: float = 0.0
    """Queries grow by `query_growth * log(1 + (position + growth_offset) // growth_period)`."""
    growth_period: int = 1
    axes: tuple[int, ...] = ()
    """Which of a row's three positions each frequency turns by, if it has more than one."""
    growth_offset: int = 1

    @classmethod
    def none(cls, head_size: int) -> "Rope":
        return cls((0.0,) * (head_size // 2))


@dataclass_transform(eq_default=False, frozen_default=True)
class Op:
    """Ops run in the order in which they were made. Fields that are ops are their inputs."""

    rowwise: ClassVar[bool] = False
    """Each of its rows depends on nothing but the same row of its inputs."""
    serial: int
    width: int

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)

    def __post_init__(self) -> None:
        vars(self).update(serial=next(_SERIALS), width=self._width())

    def _width(self) -> int:
        """Its `size` if it has one, and else that of its input `x`."""
        fields: dict[str, Any] = vars(self)
        return int(fields["size"] if "size" in fields else fields["x"].width)

    @property
    def needs_all_rows(self) -> bool:
        """If not, it can run on the output rows alone."""
        return not self.rowwise

    @property
    def inputs(self) -> dict[str, "Op"]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Op)}

    @property
    def matrices(self) -> list[Matrix]:
        fields = (own if type(own) is tuple else (own,) for own in vars(self).values())
        return [matrix for own in fields for matrix in own if isinstance(matrix, Matrix)]

    @property
    def small_weights(self) -> list[Weight]:
        """All that is not a part of a matrix: norms, biases and the like."""
        found = [bias for matrix in self.matrices for bias in matrix.biases]
        fields = (own if isinstance(own, Norm) else (own,) for own in vars(self).values())
        return found + [weight for own in fields for weight in own if isinstance(weight, Weight)]

    def normalized(self, norm: Norm) -> "Op":
        return Elementwise(self, norm)

    def __add__(self, other: "Op") -> "Op":
        """The left side becomes the right one's residual, if that has room for one."""
        if isinstance(other, Linear | Elementwise) and other.residual is None:
            return replace(other, residual=self)
        return Elementwise(other, residual=self)

    def __mul__(self, scale: float) -> "Op":
        return Elementwise(self, scale=scale)


class Features(Op):
    """An encoder's input: the batch's features, with a row for each token."""

    size: int


class Embed(Op):
    """The table's rows of the batch's tokens, or its features where it has some."""

    table: Matrix
    scale: float = 1.0
    takes_media: bool = True
    """If not, a row that has features is that of token 0."""

    def _width(self) -> int:
        return self.table.size[1]


class MediaColumns(Op):
    """`size` columns of the batch's features from `start`, and zeros in the rows that have none."""

    start: int
    size: int


class EmbedPositions(Op):
    """The table's rows of the batch's positions."""

    table: Matrix
    offset: int = 0

    def _width(self) -> int:
        return self.table.size[1]


class Linear(Op):
    """In order: the norm, the product, the activation and gate, the cap, the residual."""

    rowwise = True
    x: Op
    matrix: Matrix
    norm: Norm | None = None
    activation: Activation = "none"
    soft_cap: float = 0.0
    residual: Op | None = None

    def _width(self) -> int:
        return self.matrix.size[0] // (1 + self.matrix.gated)


class GroupedLinear(Op):
    """Each matrix multiplies its own equal part of a row."""

    rowwise = True
    x: Op
    groups: tuple[Matrix, ...]

    def _width(self) -> int:
        return len(self.groups) * self.groups[0].size[0]


class Elementwise(Op):
    """In order: the norm, the activation, the multiplier, the scale, the residual."""

    rowwise = True
    x: Op
    norm: Norm | None = None
    groups: int = 1
    """So many equal parts of a row are normalized apart. The norm's weights span the row."""
    activation: Activation = "none"
    multiplier: Op | None = None
    """As wide as `x`, or one number for each row."""
    scale: float = 1.0
    residual: Op | None = None


class Columns(Op):
    """`size` columns of each row, from `start`."""

    rowwise = True
    x: Op
    start: int
    size: int


class Pick(Op):
    """These columns of each row."""

    rowwise = True
    x: Op
    places: tuple[int, ...]

    def _width(self) -> int:
        return len(self.places)


class Constant(Op):
    """The same values for each row of `x`."""

    rowwise = True
    x: Op
    values: Weight

    def _width(self) -> int:
        return self.values.size[1]


class Clamp(Op):
    """Each bound is one number."""

    rowwise = True
    x: Op
    least: Weight
    most: Weight


class Concatenate(Op):
    """Each row of `x`, and then that of `right`."""

    rowwise = True
    x: Op
    right: Op

    def _width(self) -> int:
        return self.x.width + self.right.width


class Experts(Op):
    """Adds to the residual, in expert order, the MLPs of each row's `top_k` router logits."""

    rowwise = True
    x: Op
    router: Op
    gate_and_up: tuple[Matrix, ...]
    down: tuple[Matrix, ...]
    top_k: int
    routing: Routing
    activation: Activation
    residual: Op
    choice_bias: Weight | None = None
    """Added to sigmoids for the choice of experts, and not for their weights."""
    epsilon: float = 0.0
    """Added to the sum of the chosen sigmoids."""
    scale: float = 1.0
    expert_scales: Weight | None = None
    groups: int = 1
    top_groups: int = 1
    """Sigmoids choose only within the groups whose two best have the highest sums."""


class Attention(Op):
    """Writes the rows' keys and values to their pages, and then attends over those pages.

    A row of `x` has queries, keys and values. With no `heads` it only writes. With nothing but
    queries it only attends: over an encoder's output, or in a layer that declares `SharedKV`.
    """

    x: Op
    layer: int
    heads: int
    head_size: int
    scale: float = 1.0
    rope: Rope | None = None
    soft_cap: float = 0.0
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    bias: Weight | None = None
    """For each head, what a score gains from D keys before the query to D after, and beyond."""
    pages: Literal["own", "cross", "scratch"] = "own"
    """An encoder's layers share scratch pages, and `layer` picks among its input's key ranges."""
    sink_logits: Weight | None = None
    """For each head, one more score in the softmax, which has no value."""

    def _width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_heads(self) -> int:
        """Those that it writes."""
        return (self.x.width // self.head_size - self.heads) // 2

    @property
    def needs_all_rows(self) -> bool:
        return self.kv_heads > 0 or self.pages != "own"


class Convolution(Op):
    """Each channel's own filter over the latest rows. The last tap meets the row itself."""

    x: Op
    layer: int
    filters: Weight
    bias: Weight | None = None
    activation: Activation = "none"

    @property
    def taps(self) -> int:
        return math.prod(self.filters.size) // self.width


class Recurrence(Op):
    """Row by row, each head's state S decays and learns a key's value, and then answers a query.

    With step = softplus(a + step_bias), S becomes S * exp(rate * step), and then gains

    - `delta`: k ⊗ sigmoid(b) * (v - Sᵀk). A row of `x` has queries, keys and values, of which the
      first two are scaled to lengths of 1 / sqrt(key_size) and 1. `gates` has every b, then a.
    - `mamba2`: k ⊗ step * v. A row of `x` has values, keys and queries. `gates` has each head's a.

    The result is Sᵀq + skip * v.
    """

    x: Op
    gates: Op
    layer: int
    rule: Literal["delta", "mamba2"]
    heads: int
    groups: int
    """Of heads that share their queries and keys."""
    key_size: int
    rates: Weight
    step_bias: Weight
    skip: Weight | None = None
    tiled: bool = False
    """Head h is in group h % groups. Otherwise a group's heads are neighbours."""

    def _width(self) -> int:
        return self.x.width - 2 * self.groups * self.key_size


class OutputRows(Op):
    """Only the rows that the batch wants logits for."""

    x: Op


class JoinRows(Op):
    """Each `count` neighbouring rows, side by side as one."""

    x: Op
    count: int

    def _width(self) -> int:
        return self.x.width * self.count


class Unfold(Op):
    """A convolution's input: `size` numbers of the rows end to end, from `start` past each row's
    first. Beyond the ends they are zero."""

    x: Op
    start: int
    size: int


class LogMel(Op):
    """Whisper's features. A row of samples is a few hops, and gives that many frames."""

    x: Op
    filters: Floats

    def _width(self) -> int:
        return self.x.width // HOP * len(self.filters)
