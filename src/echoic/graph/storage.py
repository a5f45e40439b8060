"""What each layer keeps of a position, and how all of that shares equal pages."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from echoic.errors import ConfigError
from echoic.graph.attention import AttentionRule, Full, Window
from echoic.graph.ops import Attention, Convolution, Recurrence
from echoic.settings.identity import stored_as


class KV(NamedTuple):
    """Keys and values, which later positions see by a rule."""

    rule: AttentionRule
    kv_heads: int
    head_size: int
    two_way: bool = False
    """The rows of a picture also see its later rows."""


@stored_as("SharedKV", "layer")
class SharedKV(NamedTuple):
    """Nothing: it attends over an earlier layer's pages, under that layer's rule."""

    layer: int


@stored_as("Recurrent", "channels taps heads key_size value_size")
class Recurrent(NamedTuple):
    """A state in float32: a convolution's latest inputs, and a matrix for each head."""

    channels: int
    taps: int
    heads: int = 0
    key_size: int = 0
    value_size: int = 0

    @property
    def history_floats(self) -> int:
        return (self.taps - 1) * _padded(self.channels, 64)

    @property
    def floats(self) -> int:
        return self.history_floats + self.heads * self.key_size * _padded(self.value_size, 32)


@stored_as("Stateless")
class Stateless(NamedTuple):
    """Nothing: each position goes through the layer alone."""


Storage = KV | SharedKV | Recurrent | Stateless


def _padded(size: int, unit: int) -> int:
    return size + -size % unit


def apply_windows(layers: Sequence[Storage], windows: Sequence[int], sinks: int) -> list[Storage]:
    """Each layer under the user's windows, which are cycled over the layers."""
    if len(windows) > len(layers):
        raise ConfigError(
            f"max_attention_window has {len(windows)} entries for a model of {len(layers)} layers"
        )
    if sinks and any(isinstance(own, Recurrent) for own in layers):
        raise ConfigError("sink_token_length does not apply to a model with recurrent layers")
    narrowed = [
        own._replace(rule=own.rule.narrowed(Window(windows[layer % len(windows)], sinks)))
        if windows and isinstance(own, KV)
        else own
        for layer, own in enumerate(layers)
    ]
    if sinks and not any(own.rule.sinks for own in narrowed if isinstance(own, KV)):
        raise ConfigError(
            "sink_token_length applies to the layers that max_attention_window narrows, and "
            f"{list(windows)} narrows none: the model's own windows are no wider"
        )
    return narrowed


class Kind(NamedTuple):
    """The layers that declare the same. A block of them is allocated and evicted as one entry."""

    rule: AttentionRule
    kv_heads: int
    head_size: int
    two_way: bool
    layers: int
    layer_bytes: int
    """Of one block."""
    layers_per_page: int
    pages: int
    """In an entry."""


class PageLayout:
    """A page is bytes, and holds one block for a few layers of one kind. It never changes.

    Kinds are numbered by their first layers. The page is the largest that needs the least padding:
    if all layers have one shape, the greatest common divisor of the kinds' counts. Disk keys
    depend on both. The recurrent layers' states run on, end to end, through pages of their own.
    """

    def __init__(
        self,
        layers: Sequence[Storage],
        block: int,
        layer_bytes: Callable[[KV], int] = lambda own: own.kv_heads * own.head_size,
        crosses: bool = False,
    ) -> None:
        """`crosses`: each layer also attends to all of an encoder's output."""
        counts = Counter(own for own in layers if isinstance(own, KV))
        sizes, most = {own: layer_bytes(own) for own in counts}, max(counts.values())

        def kind(own: KV, count: int, page: int) -> Kind:
            fitting = min(page // sizes[own], most)
            return Kind(*own, count, sizes[own], fitting, -(-count // fitting))

        def block_bytes(page: int) -> int:
            return page * sum(kind(own, count, page).pages for own, count in counts.items())

        self.layers, self.block, self._declared = tuple(layers), block, list(counts)
        largest = max(sizes.values())
        self.state_bytes = state_bytes = 4 * self.state_offset(len(layers))
        fitting = min(most, max(1, state_bytes // largest)) if state_bytes else most
        self.page_bytes = page = min(range(fitting * largest, 0, -largest), key=block_bytes)
        self.kinds = tuple(kind(own, count, page) for own, count in counts.items())
        cross = kind(self._declared[0], len(layers), page)._replace(rule=Full())
        self.cross = cross if crosses else None
        """In a batch, it comes after the other kinds."""
        self.all_kinds = (*self.kinds, *filter(None, [self.cross]))
        self.pages_per_full_block = sum(kind.pages for kind in self.kinds)
        self.pages_per_position_block = sum(kind.pages for kind in self.all_kinds)
        """With a block of the encoder's output too, if there is one."""
        self.state_pages = -(-state_bytes // page)
        self.snapshot_interval = -(-self.state_pages // self.pages_per_full_block)
        """The fewest blocks that take as much room as a state."""

    def running_state_pages(self, reuse: bool) -> int:
        """What a running sequence holds: its live state, and for reuse a trailing copy."""
        return self.state_pages * (2 if reuse else 1)

    def state_offset(self, layer: int) -> int:
        """The floats of a state that lie before a layer's."""
        return sum(own.floats for own in self.layers[:layer] if isinstance(own, Recurrent))

    def place_state(self, op: Convolution | Recurrence) -> int:
        """Where an op's floats start in a state."""
        own = self.layers[op.layer]
        assert isinstance(own, Recurrent)
        return self.state_offset(op.layer) + own.history_floats * isinstance(op, Recurrence)

    def place(self, op: Attention) -> tuple[int, int]:
        """The number of an op's kind in a batch, and of its layer among those of that kind."""
        if op.pages != "own":
            return (op.layer, 0) if op.pages == "scratch" else (len(self.kinds), op.layer)
        layer = op.layer
        while isinstance(own := self.layers[layer], SharedKV):
            layer = own.layer
        assert isinstance(own, KV)
        return self._declared.index(own), self.layers[:layer].count(own)
