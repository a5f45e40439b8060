"""Rules for which keys a position may see. Allocation, matching and masks derive from them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from echoic.errors import ConfigError
from echoic.settings.identity import stored_as


class KeyRange(NamedTuple):
    """A row sees keys `[0, lead_end)` with its query rotated at `lead_position`, and keys
    `[begin, end)` with its query rotated at its own position."""

    lead_end: int
    begin: int
    end: int
    lead_position: int


class AttentionRule(ABC):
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
    def narrowed(self, window: "Window") -> "AttentionRule":
        """This rule under a user's window."""


@stored_as("Full")
@dataclass(frozen=True)
class Full(AttentionRule):
    @property
    def reach(self) -> None:
        return None

    def keys(self, position: int) -> KeyRange:
        return KeyRange(0, 0, position + 1, 0)

    def narrowed(self, window: "Window") -> AttentionRule:
        return window


@stored_as("Window", "size sinks")
@dataclass(frozen=True)
class Window(AttentionRule):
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
            return KeyRange(0, 0, position + 1, 0)
        return KeyRange(
            self.sinks, position + 1 - self.size + self.sinks, position + 1, self.size - 1
        )

    def narrowed(self, window: "Window") -> AttentionRule:
        return window if window.size < self.size else self


@stored_as("Chunked", "size")
@dataclass(frozen=True)
class Chunked(AttentionRule):
    """The positions since the last multiple of `size`."""

    size: int

    @property
    def reach(self) -> int:
        return self.size

    def keys(self, position: int) -> KeyRange:
        return KeyRange(0, position - position % self.size, position + 1, 0)

    def narrowed(self, window: Window) -> AttentionRule:
        raise ConfigError("max_attention_window cannot narrow layers with chunked attention")
