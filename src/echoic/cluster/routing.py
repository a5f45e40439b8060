"""Chooses a replica by prefix and load."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

_OVERLOAD, _SLACK = 1.25, 2
_LEAST_GAIN = 0.1  # Of a prompt. Or a short prefix that all share would draw all to one replica.
_MOST_BLOCKS = 1 << 18


@dataclass
class _Replica:
    capacity: int = _MOST_BLOCKS
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)
    """Those that it probably holds, the next to go first."""
    open_requests: int = 0
    work: int = 0
    """The blocks that it has had to compute."""

    def held(self, blocks: Sequence[int]) -> int:
        return sum(1 for _ in takewhile(self.blocks.__contains__, blocks))


class PrefixRouter:
    def __init__(self) -> None:
        self._replicas: dict[Hashable, _Replica] = {}

    def keep_only(self, names: Collection[Hashable]) -> None:
        for name in self._replicas.keys() - set(names):
            del self._replicas[name]

    def set_capacity(self, name: Hashable, blocks: int) -> None:
        self._replicas.setdefault(name, _Replica()).capacity = min(blocks, _MOST_BLOCKS)

    def start(self, blocks: Sequence[int], names: Sequence[Hashable]) -> int:
        """The index in `names` of the replica for a request. `finish` must follow."""
        replicas = [self._replicas.setdefault(name, _Replica()) for name in names]
        limit = _OVERLOAD * sum(r.open_requests for r in replicas) / len(replicas) + _SLACK
        by_load = sorted(
            (index for index, replica in enumerate(replicas) if replica.open_requests <= limit),
            key=lambda index: (replicas[index].open_requests, replicas[index].work),
        )
        held = {index: replicas[index].held(blocks) for index in by_load}
        chosen = max(by_load, key=held.__getitem__)
        if held[chosen] - held[by_load[0]] < _LEAST_GAIN * len(blocks):
            chosen = by_load[0]
        replica = replicas[chosen]
        replica.open_requests += 1
        replica.work += len(blocks) - held[chosen]
        for block in reversed(blocks):
            replica.blocks[block] = None
            replica.blocks.move_to_end(block)
        while len(replica.blocks) > replica.capacity:
            replica.blocks.popitem(last=False)
        return chosen

    def finish(self, name: Hashable) -> None:
        if replica := self._replicas.get(name):
            replica.open_requests = max(0, replica.open_requests - 1)
