"""A sequence, as the scheduler sees it: tokens and positions."""

from collections.abc import Hashable
from copy import copy
from dataclasses import dataclass, field
from typing import Self

from echoic.cache import BlockTable
from echoic.outputs import CacheMiss
from echoic.retention import DEFAULT_RETENTION, Retention

# Bounds the logits that one sequence adds to a step, when its whole prompt is being scored.
MAX_LOGIT_ROWS = 256


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    tokens: list[int]
    """As the cache compares them: some may be no ids, but stand for other content."""
    final_length: int
    """The most positions that it will compute. Its last token is never among them."""
    logits_from: int
    """The first position whose logits are still wanted. A hit ends here at the latest."""
    open_ended: bool = False
    """It has no `max_tokens`."""
    root: Hashable = None
    """Whatever its KV depends on beside its tokens."""

    source_length: int = 0
    """The positions of a second input, which all its own see. Their pages must be filled first."""
    spans: list[range] = field(default_factory=list)
    """Runs of positions that no chunk may cut."""
    retention: Retention = DEFAULT_RETENTION
    draft: list[int] = field(default_factory=list)
    """Guesses at its next tokens, for one step. They are no part of `tokens`."""
    marks: set[int] = field(default_factory=set)
    """Positions at which other sequences are likely to part from it."""

    prompt_length: int = field(init=False)
    number: int = 0
    """Its place in the order of arrival."""
    computed: int = 0
    cached: int | None = None
    """The length of its first hit, with its source if those pages were there."""
    miss: CacheMiss | None = None
    """Why that hit was no longer."""
    reserved: int = 0
    """The positions that pages were set aside for."""
    table: BlockTable | None = None
    awaited: "tuple[Sequence, int] | None" = None
    """A running sequence that is computing this one's prefix, and the length of that prefix."""

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    def twin(self) -> Self:
        """With the same progress, and no table."""
        twin = copy(self)
        twin.tokens, twin.table = self.tokens.copy(), None
        return twin

    def advance(self, count: int) -> int:
        """After a step of `count` positions. Returns its new length, which has no wrong guess."""
        self.computed += count
        if self.draft:
            self.computed, self.draft = min(self.computed, len(self.tokens) - 1), []
        self.logits_from = max(self.logits_from, self.computed)
        return self.computed

    def whole(self, count: int) -> int:
        """The size of a next chunk that ends before a span it would cut, or else just after it."""
        start = self.computed
        for span in self.spans if count else ():
            if span.start < start + count < span.stop:
                return (span.start if span.start > start else span.stop) - start
        return count

    def ready_until(self, end: int) -> int:
        """How far, up to `end`, it has what it needs to go on."""
        return end

    @property
    def longest_span(self) -> int:
        return max(map(len, self.spans), default=0)

    @property
    def awaits_source(self) -> bool:
        return bool(self.table and self.table.cross and not self.table.cross.filled)

    @property
    def pending(self) -> int:
        """The positions that it could compute in one step."""
        if self.source_length and self.awaits_source:
            return 0
        end = min(len(self.tokens), self.logits_from + MAX_LOGIT_ROWS)
        return self.ready_until(end) - self.computed

    @property
    def optional(self) -> int:
        """Further positions, which get only what a step's budget leaves."""
        return len(self.draft)
