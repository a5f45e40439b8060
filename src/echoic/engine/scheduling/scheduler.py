"""Hands out each step's budget of tokens. Prompt chunks and decode steps are not told apart."""

from bisect import bisect_left, insort
from operator import attrgetter
from typing import Generic, TypeVar

from echoic.cache import BlockTable, Hit, KvCache, Prefetcher, common_length
from echoic.config import SchedulerConfig
from echoic.engine.scheduling.policies import CAPACITY_POLICIES, CHUNKING_POLICIES
from echoic.engine.scheduling.sequence import Sequence

S = TypeVar("S", bound=Sequence)
"""A caller's own kind of sequence, which it gets back as it gave it."""
Chunk = tuple[S, BlockTable, int]
"""A sequence, its table, and how many positions it computes in this step."""

_number_of = attrgetter("number")


class Scheduler(Generic[S]):
    """Owns the two queues, and works on integers alone. For the engine's thread.

    A sequence has a table exactly while it is running, and the pages that were promised to it at
    admission can always be found.
    """

    def __init__(
        self,
        cache: KvCache,
        config: SchedulerConfig,
        max_batch_size: int,
        prefetcher: Prefetcher | None = None,
    ) -> None:
        self.cache, self.prefetcher = cache, prefetcher
        self.running: list[S] = []  # Both oldest first.
        self.waiting: list[S] = []
        self.preempted = 0
        """How many sequences the latest step preempted."""
        self.admitted: list[S] = []
        """The sequences that the latest step started."""
        self._reserve = CAPACITY_POLICIES[config.capacity_scheduler_policy]
        self._divide = CHUNKING_POLICIES[config.context_chunking_policy]
        self._max_batch_size = max_batch_size
        self._arrivals = 0
        self._batch_end = 0  # Sequences before this were waiting when the batch formed.

    @property
    def promised(self) -> int:
        """The further pages that the running sequences can count on."""
        return sum(self.cache.pages_to_reach(s.table, s.reserved) for s in self.running if s.table)

    def add(self, sequence: S) -> None:
        sequence.number = self._arrivals
        self._arrivals += 1
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        """What the sequence has computed stays cached."""
        sequence.awaited, sequence.draft = None, []
        if sequence.table is None:
            self._stop_waiting(sequence)
            return
        self.cache.stop(sequence.table, sequence.tokens, sequence.computed, sequence.prompt_length)
        sequence.table = None
        self.running.remove(sequence)
        self._batch_end = 0

    def fork(self, parent: S, child: S) -> None:
        """The child shares the parent's pages. If it cannot, it waits, as if preempted."""
        if parent.table and len(self.running) < self._max_batch_size:
            child.table = self.cache.fork(parent.table, parent.computed)
        child.reserved = 0
        insort(self.running if child.table else self.waiting, child, key=_number_of)

    def hand_over(self, parent: S, child: S) -> None:
        """The child takes a running parent's place."""
        child.table, parent.table, child.reserved = parent.table, None, 0
        self.running[self.running.index(parent)] = child

    def schedule(self, budget: int) -> list[Chunk[S]]:
        """Makes room for those that run, admits more, divides the budget, and finds the pages."""
        self.preempted, self.admitted = 0, []
        for sequence in self.running.copy():
            self._make_room(sequence)
        if self.waiting:
            self._admit(budget)
        shares = [sequence.pending for sequence in self.running]
        if sum(shares) > budget:
            shares = self._divide(shares, budget)
        chunks, spare = [], budget - sum(shares)
        for sequence, share in zip(self.running, shares, strict=True):
            table = sequence.table
            assert table is not None
            extra = min(sequence.optional, spare) if share else 0
            spare -= extra
            if count := self._fit(sequence, table, share + extra):
                chunks.append((sequence, table, count))
        for sequence, table, share in chunks:
            self.cache.plan(
                table, sequence.computed, len(sequence.tokens), sequence.computed + share
            )
        return chunks

    def advance(self, chunks: list[Chunk[S]]) -> None:
        """Records that a step has run, once its draws have joined the tokens."""
        for sequence, table, count in chunks:
            sequence.computed = length = self.cache.settle(table, sequence.advance(count))
            self.cache.advance(
                table, sequence.tokens, length, tail=length <= sequence.prompt_length
            )

    def _fit(self, sequence: S, table: BlockTable, share: int) -> int:
        """Its share, cut to whole spans and to the pages that are available."""
        room = sequence.whole(share)
        if room > 1:  # `_make_room` has found the first position's page.
            room = self.cache.grow(table, sequence.computed + room) - sequence.computed
        count = sequence.whole(room)
        return count if count <= room else 0

    def _stop_waiting(self, sequence: S) -> None:
        first = bisect_left(self.waiting, sequence.number, key=_number_of)  # Beams share a number.
        del self.waiting[self.waiting.index(sequence, first)]

    def _make_room(self, sequence: S) -> None:
        """Finds pages for its least chunk, preempting the youngest that have no guarantee."""
        length = sequence.computed + sequence.whole(1)
        while sequence.table and self.cache.grow(sequence.table, length) < length:
            victim = next(s for s in reversed(self.running) if s.reserved < s.final_length)
            self.remove(victim)
            insort(self.waiting, victim, key=_number_of)
            self.preempted += 1

    def _admit(self, budget: int) -> None:
        if not self.running:
            self._batch_end = self._arrivals
        place = 0
        while place < len(self.waiting) and len(self.running) < self._max_batch_size:
            sequence = self.waiting[place]
            if self._still_awaits(sequence):
                place += 1
                continue
            if not self._has_share(budget):
                return
            hit = self.cache.match(
                sequence.root, sequence.tokens, sequence.logits_from, sequence.source_length
            )
            sequence.awaited = self._find_provider(sequence, hit.length)
            if sequence.awaited or (
                self.prefetcher and self.prefetcher.is_fetching(sequence, hit, self.promised)
            ):
                place += 1
            elif self._start(sequence, hit):
                self.admitted.append(self.waiting.pop(place))
            else:
                return

    def _has_share(self, budget: int) -> bool:
        """Whether one more prompt could get any of the budget, were it the shortest."""
        wanted = [count for sequence in self.running if (count := sequence.pending)]
        if sum(wanted) < budget:
            return True
        return len(wanted) < budget and self._divide([*wanted, 2], budget)[-1] > 0

    @staticmethod
    def _still_awaits(sequence: Sequence) -> bool:
        if sequence.awaited is None:
            return False
        provider, length = sequence.awaited
        return provider.table is not None and provider.computed < length

    def _find_provider(self, sequence: S, hit: int) -> tuple[S, int] | None:
        """A running prompt that is about to compute more of this sequence than the cache has."""
        for other in self.running:
            if other.computed < other.prompt_length and other.root == sequence.root:
                limit = min(sequence.logits_from, other.prompt_length)
                if limit > hit and other.tokens[hit] == sequence.tokens[hit]:
                    shared = min(limit, common_length(other.tokens, sequence.tokens))
                    length = self.cache.reusable(shared)
                    if length > max(hit, other.computed):
                        other.marks.add(length)
                        return other, length
        return None

    def _start(self, sequence: S, hit: Hit) -> bool:
        reserved = self._reserve(sequence, sequence.number < self._batch_end)
        if reserved is None:
            return False
        cache = self.cache
        table = cache.open(sequence.root, hit, sequence.longest_span)
        promised = self.promised + cache.pages_to_reach(table, reserved)
        root, source = sequence.root, sequence.source_length
        if not cache.fits(promised, root, source):
            cache.close(table)
            return False
        if sequence.cached is None:
            sequence.miss = cache.explain(root, sequence.tokens, sequence.logits_from, source, hit)
        wishes = sequence.retention, sequence.marks
        shared = cache.start(table, hit, len(sequence.tokens), root, source, *wishes)
        sequence.table, sequence.reserved, sequence.computed = table, reserved, hit.length
        if sequence.cached is None:
            sequence.cached = hit.length + source * shared
        insort(self.running, sequence, key=_number_of)
        return True
