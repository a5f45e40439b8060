"""Finding the longest prefix whose next position still has all its keys in the cache."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from echoic.cache.blocks import BlockRule
from echoic.cache.tree import Entry, Node


@dataclass(slots=True)
class Hit:
    """Valid until the cache next allocates or forgets a page."""

    length: int = 0
    node: Node | None = None
    """The last whole block."""
    entries: list[list[Entry]] = field(default_factory=list)
    """For each kind, the whole blocks that are still needed."""
    tail: list[Entry] = field(default_factory=list)
    """For each kind, the block to copy, if the hit ends inside one."""
    shared: int = 0
    """The positions of the whole blocks that the tree knows, whether or not they can be hit."""


class Waiting(Protocol):
    """A sequence that has no table yet."""

    root: Hashable
    tokens: list[int]
    logits_from: int
    computed: int

    @property
    def source_length(self) -> int: ...


class Prefetcher(Protocol):
    def is_fetching(self, sequence: Waiting, hit: Hit, promised: int) -> bool:
        """Whether a longer hit is on its way. It takes none of the `promised` pages."""

    def start_reads(self) -> None:
        """After a step's page copies, whose sources the fetched pages may have been."""


def is_servable(
    length: int, rules: Sequence[BlockRule], holes: list[list[int]], block: int
) -> bool:
    """`holes[kind][depth]` is how many of the first `depth` blocks have lost their pages."""
    depth = length // block
    return not any(
        counts[min(rule.lead, depth)]
        or counts[depth] - counts[min(rule.lead + rule.hidden(length), depth)]
        for rule, counts in zip(rules, holes, strict=True)
    )


def find_hit(
    root: Node,
    rules: Sequence[BlockRule],
    block: int,
    tokens: Sequence[int],
    limit: int,
    *,
    partial: bool,
) -> Hit:
    path = [root]
    for end in range(block, limit + 1, block):
        child = path[-1].child(tuple(tokens[end - block : end]))
        if child is None:
            break
        path.append(child)

    known = (len(path) - 1) * block
    holes = [[0] for _ in rules]
    for kind, counts in enumerate(holes):
        for node in path[1:]:
            counts.append(counts[-1] + (node.entries[kind] is None))

    def hit(length: int, tail: Node | None) -> Hit:
        entries = [
            [entry for index in rule.needed(length) if (entry := path[index + 1].entries[kind])]
            for kind, rule in enumerate(rules)
        ]
        copied = [entry for entry in tail.entries if entry] if tail else []
        return Hit(length, path[length // block], entries, copied, known)

    for depth in range(len(path) - 1, -1, -1):
        start = depth * block
        if partial:
            rest = tuple(tokens[start : min(limit, start + block - 1)])
            tail, shared = path[depth].nearest_child(rest)
            if tail and is_servable(start + shared, rules, holes, block):
                return hit(start + shared, tail)
        if depth and is_servable(start, rules, holes, block):
            return hit(start, None)
    return Hit(shared=known)
