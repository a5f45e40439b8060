"""Attention kinds. Each is only a rule for which keys a position may see.

Allocation, freeing, matching, masks and budgets all derive from the rule.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from echoic.errors import ConfigError
from echoic.settings.identity import stored_as

KeyRange = tuple[int, int, int, int]
"""`(lead_end, begin, end, lead_position)`: a row sees keys `[0, lead_end)` with its query rotated
at `lead_position`, and keys `[begin, end)` with its query rotated at its own position."""


class AttentionKind(ABC):
    """A key that one position no longer sees is seen by no later position."""

    sinks: int = 0
    """Leading keys that stay visible for ever."""

    @property
    @abstractmethod
    def reach(self) -> int | None:
        """The most keys that any position sees, if there is a bound."""

    @abstractmethod
    def keys(self, position: int) -> KeyRange: ...

    @abstractmethod
    def narrowed(self, window: "Window") -> "AttentionKind":
        """This rule under a user's window."""


@stored_as("Full")
@dataclass(frozen=True)
class Full(AttentionKind):
    @property
    def reach(self) -> None:
        return None

    def keys(self, position: int) -> KeyRange:
        return 0, 0, position + 1, 0

    def narrowed(self, window: "Window") -> AttentionKind:
        return window


@stored_as("Window", "size sinks")
@dataclass(frozen=True)
class Window(AttentionKind):
    """The sinks and the latest positions, `size` in all.

    As in StreamingLLM, distances are counted inside the window. Keys keep their absolute rotation,
    so it is the query that moves: the sinks meet it at the window's last position.
    """

    size: int
    sinks: int = 0

    @property
    def reach(self) -> int:
        return self.size

    def keys(self, position: int) -> KeyRange:
        if position < self.size:
            return 0, 0, position + 1, 0
        return self.sinks, position + 1 - self.size + self.sinks, position + 1, self.size - 1

    def narrowed(self, window: "Window") -> AttentionKind:
        return window if window.size < self.size else self


@stored_as("Chunked", "size")
@dataclass(frozen=True)
class Chunked(AttentionKind):
    """The positions since the last multiple of `size`."""

    size: int

    @property
    def reach(self) -> int:
        return self.size

    def keys(self, position: int) -> KeyRange:
        return 0, position - position % self.size, position + 1, 0

    def narrowed(self, window: Window) -> AttentionKind:
        raise ConfigError("max_attention_window cannot narrow layers with chunked attention")


def apply_windows(
    layers: Sequence[AttentionKind], windows: Sequence[int], sinks: int
) -> list[AttentionKind]:
    """Each layer's rule under the user's windows, which are cycled over the layers."""
    if not windows:
        return list(layers)
    if len(windows) > len(layers):
        raise ConfigError(
            f"max_attention_window has {len(windows)} entries for a model of {len(layers)} layers"
        )
    narrowed = [
        kind.narrowed(Window(windows[layer % len(windows)], sinks))
        for layer, kind in enumerate(layers)
    ]
    if sinks and not any(kind.sinks for kind in narrowed):
        raise ConfigError(
            "sink_token_length applies to the layers that max_attention_window narrows, and "
            f"{list(windows)} narrows none: the model's own windows are no wider"
        )
    return narrowed


class PageLayout:
    """How a model's layers share equal pages. A page holds one block for a few layers of a kind."""

    def __init__(
        self, layers: Sequence[AttentionKind], block: int, *, crosses: bool = False
    ) -> None:
        """`crosses`: each layer also attends to all of an encoder's output."""
        self.crosses = crosses
        counts = Counter(layers)
        self.layers = tuple(layers)
        self.block = block
        self.kinds = tuple(counts)
        self.layers_per_page = math.gcd(*counts.values())
        self.pages_per_block = tuple(count // self.layers_per_page for count in counts.values())
        self.pages_per_full_block = sum(self.pages_per_block)
        self.pages_per_position_block = self.pages_per_full_block * (1 + crosses)
        """With a block of the encoder's output too, if there is one."""

    def place(self, layer: int) -> tuple[int, int]:
        """The index of a layer's kind, and the layer's number among those of its kind."""
        kind = self.layers[layer]
        return self.kinds.index(kind), self.layers[:layer].count(kind)
