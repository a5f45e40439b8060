"""How long a request's blocks are to stay in the cache."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

from echoic.errors import ArgumentError, ConfigError
from echoic.settings.validation import Settings, check_integer, check_number

DEFAULT_PRIORITY, HIGHEST_PRIORITY = 35, 100
MAX_RANGES = 1024

Duration = timedelta | float | None
"""A number counts milliseconds."""


class Priority(NamedTuple):
    """A priority, and for how long it holds."""

    priority: int
    seconds: float | None = None


class Retention(NamedTuple):
    """A request's wishes, as the cache reads them."""

    ranges: Sequence[tuple[int, float, Priority]] = ()
    """In order, each with its first position and its end."""
    transient: bool = False
    """Its blocks are not worth a place in a slower tier."""

    def at(self, position: int) -> Priority | None:
        """None leaves a block's priority as it is."""
        place = bisect_right(self.ranges, position, key=lambda found: found[0])
        return self.ranges[place - 1][2] if place and position < self.ranges[place - 1][1] else None


DEFAULT_RETENTION = Retention()


def _keep(priority: Any, duration: Duration) -> Priority:
    if isinstance(duration, timedelta):
        duration = duration.total_seconds() * 1000
    return Priority(
        check_integer("a retention priority", priority, 0, HIGHEST_PRIORITY),
        None if duration is None else check_number("a retention duration", duration, 0) / 1000,
    )


@dataclass(frozen=True)
class TokenRangeRetentionConfig(Settings):
    """A priority for the blocks that start in a range of the prompt's tokens."""

    token_start: int = 0
    token_end: int | None = None
    priority: int = DEFAULT_PRIORITY
    duration_ms: Duration = None

    def __post_init__(self) -> None:
        start = check_integer("token_start", self.token_start, 0)
        if self.token_end is not None:
            check_integer("token_end", self.token_end, start + 1)
        _keep(self.priority, self.duration_ms)


_Range = TokenRangeRetentionConfig


@dataclass(frozen=True)
class KvCacheRetentionConfig(Settings):
    """A block takes the priority of the range that holds its first token."""

    TokenRangeRetentionConfig: ClassVar = _Range

    token_range_retention_configs: Sequence[_Range] = ()
    decode_retention_priority: int | None = DEFAULT_PRIORITY
    decode_duration_ms: Duration = None

    def __post_init__(self) -> None:
        name, given = "token_range_retention_configs", self.token_range_retention_configs
        if not isinstance(given, list | tuple) or len(given) > MAX_RANGES:
            raise ArgumentError(f"{name} must be a list of at most {MAX_RANGES} ranges")
        ranges = sorted((_Range.coerce(name, one) for one in given), key=lambda r: r.token_start)
        for first, second in pairwise(ranges):
            if first.token_end is None or first.token_end > second.token_start:
                raise ConfigError(f"the retention ranges overlap at token {second.token_start}")
        self._set(name, tuple(ranges))
        if self.decode_retention_priority is None:
            self._set("decode_retention_priority", DEFAULT_PRIORITY)
        _keep(self.decode_retention_priority, self.decode_duration_ms)

    def for_prompt(self, length: int) -> Retention:
        """These wishes as the cache reads them, for a prompt of this length."""
        ranges: list[tuple[int, float, Priority]] = [
            (r.token_start, min(r.token_end or length, length), _keep(r.priority, r.duration_ms))
            for r in self.token_range_retention_configs
            if r.token_start < length
        ]
        if self.decode_retention_priority != DEFAULT_PRIORITY:
            keep = _keep(self.decode_retention_priority, self.decode_duration_ms)
            ranges.append((length, float("inf"), keep))
        return Retention(ranges)
