"""Replays a Mooncake trace through the real scheduler and cache, without a model."""

from collections.abc import Sequence as Series
from dataclasses import dataclass
from typing import Any, Self

from echoic.cache import KvCache
from echoic.config import MAX_POSITIONS, SchedulerConfig
from echoic.engine.scheduling.scheduler import Scheduler
from echoic.engine.scheduling.sequence import Sequence
from echoic.errors import ConfigError
from echoic.graph.attention import Full
from echoic.graph.storage import KV, PageLayout
from echoic.settings.validation import check_integer, check_type

TRACE_BLOCK = 512
_STAND_INS = 2  # For each of a trace's blocks. One would make the last position a whole block.


@dataclass(frozen=True)
class TracedRequest:
    length: int
    blocks: list[int]
    """Equal ids are equal prefixes."""

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        ids = check_type("hash_ids", fields.get("hash_ids"), list, "a list")
        blocks = [check_integer("hash_ids", id, -(2**63), 2**64) for id in ids]
        length = check_integer("input_length", fields.get("input_length"), 1)
        if abs(len(blocks) * TRACE_BLOCK - length) >= TRACE_BLOCK:
            raise ConfigError(
                f"{len(blocks)} hash_ids do not fit input_length={length}: a trace must have one "
                f"for every {TRACE_BLOCK} tokens"
            )
        return cls(length, blocks)


class SimulatedCache:
    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        # One more page is for the last position, which is always computed and here never kept.
        cache = KvCache(PageLayout([KV(Full(), 1, 1)], _STAND_INS), blocks + 1, partial_reuse=False)
        self._scheduler = Scheduler[Sequence](cache, SchedulerConfig(), 1)

    def serve(self, request: TracedRequest) -> int:
        """The tokens that hit. Of a request past the pool's size, only the start is kept."""
        tokens = [id for id in request.blocks[: self._blocks] for _ in range(_STAND_INS)]
        sequence = Sequence([*tokens, 0], len(tokens) + 1, len(tokens))
        self._scheduler.add(sequence)
        self._scheduler.advance(self._scheduler.schedule(MAX_POSITIONS))
        self._scheduler.remove(sequence)
        return min(request.length, (sequence.cached or 0) // _STAND_INS * TRACE_BLOCK)


def hit_rate(requests: Series[TracedRequest], pool_tokens: int | None) -> float:
    """The share of the prompts' tokens that hit. None is an unlimited pool."""
    every = sum(len(request.blocks) for request in requests)
    cache = SimulatedCache(every if pool_tokens is None else pool_tokens // TRACE_BLOCK)
    return sum(map(cache.serve, requests)) / sum(request.length for request in requests)


def telling_sizes(requests: Series[TracedRequest]) -> list[int]:
    """Powers of two, up to the first that holds everything."""
    distinct = len({id for request in requests for id in request.blocks})
    most = max(distinct - 1, 0).bit_length()
    return [TRACE_BLOCK << power for power in range(max(0, most - 8), most + 1)]
