"""Capacity policies say on what terms a sequence starts. Chunking policies divide the budget."""

from collections.abc import Callable

from echoic.config import CapacitySchedulerPolicy, ContextChunkingPolicy
from echoic.engine.scheduling.sequence import Sequence

CapacityPolicy = Callable[[Sequence, bool], int | None]
"""Given a sequence, and whether it was waiting when the present batch formed: the positions that
must fit for it to start, or None if it may not start."""
ChunkingPolicy = Callable[[list[int], int], list[int]]
"""Given the tokens that each sequence wants, oldest first, and a budget: the share of each."""


def max_utilization(sequence: Sequence, in_batch: bool) -> int:
    return len(sequence.tokens)


def guaranteed_no_evict(sequence: Sequence, in_batch: bool) -> int:
    # Without `max_tokens`, a guarantee would set a whole context aside.
    return len(sequence.tokens) if sequence.open_ended else sequence.final_length


def static_batch(sequence: Sequence, in_batch: bool) -> int | None:
    return guaranteed_no_evict(sequence, in_batch) if in_batch else None


def first_come_first_served(wanted: list[int], budget: int) -> list[int]:
    shares = [0] * len(wanted)
    # Single tokens go first, so that a long prompt stalls no stream.
    for index in sorted(range(len(wanted)), key=lambda index: wanted[index] > 1):
        shares[index] = min(wanted[index], budget)
        budget -= shares[index]
    return shares


def shortest_first(wanted: list[int], budget: int) -> list[int]:
    """The oldest prompt first takes half of what decoding leaves, so that it cannot starve."""
    shares = [0] * len(wanted)
    if prompts := [index for index, count in enumerate(wanted) if count > 1]:
        half = max(0, budget - wanted.count(1) + 1) // 2
        shares[prompts[0]] = min(wanted[prompts[0]], half)
    budget -= sum(shares)
    for index in sorted(range(len(wanted)), key=wanted.__getitem__):
        more = min(wanted[index] - shares[index], budget)
        shares[index], budget = shares[index] + more, budget - more
    return shares


def equal_progress(wanted: list[int], budget: int) -> list[int]:
    shares = [0] * len(wanted)
    for served, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[index] = min(wanted[index], -(-budget // (len(wanted) - served)))
        budget -= shares[index]
    return shares


CAPACITY_POLICIES: dict[CapacitySchedulerPolicy, CapacityPolicy] = {
    CapacitySchedulerPolicy.GUARANTEED_NO_EVICT: guaranteed_no_evict,
    CapacitySchedulerPolicy.MAX_UTILIZATION: max_utilization,
    CapacitySchedulerPolicy.STATIC_BATCH: static_batch,
}
CHUNKING_POLICIES: dict[ContextChunkingPolicy, ChunkingPolicy] = {
    ContextChunkingPolicy.SHORTEST_FIRST: shortest_first,
    ContextChunkingPolicy.FIRST_COME_FIRST_SERVED: first_come_first_served,
    ContextChunkingPolicy.EQUAL_PROGRESS: equal_progress,
}
