"""Per-step statistics, under TensorRT-LLM's names."""

import weakref
from collections import deque
from typing import Any, NamedTuple

from echoic.engine.model_sequence import ModelScheduler
from echoic.engine.multimodal.encoder_runner import EncoderRunner

MAX_STEPS = 10_000


class Work(NamedTuple):
    seconds: float = 0.0
    model_seconds: float = 0.0
    sequences: int = 0
    prompts: int = 0
    prompt_tokens: int = 0
    drafted: int = 0
    accepted: int = 0


class Load(NamedTuple):
    free: int
    cached: int
    held: int
    running: int
    waiting: int
    preemptions: int
    drafted: int
    accepted: int


class StepLog:
    """Keeps the latest steps as bare numbers, since most are never asked for."""

    def __init__(self, scheduler: ModelScheduler, encoder_runner: EncoderRunner | None) -> None:
        # Weak, since the log outlives the engine and must not keep the tower's weights.
        self._encoder_runner = encoder_runner and weakref.proxy(encoder_runner)
        self._scheduler = scheduler
        self._steps: deque[tuple[Any, ...]] = deque(maxlen=MAX_STEPS)
        self._count = self._preemptions = self._drafted = self._accepted = 0
        self.refresh()

    def refresh(self) -> None:
        scheduler, pool = self._scheduler, self._scheduler.cache.pool
        queues = len(scheduler.running), len(scheduler.waiting)
        totals = self._preemptions, self._drafted, self._accepted
        self.latest = Load(pool.free, pool.cached, pool.held, *queues, *totals)
        """For any thread to read."""

    def record(self, work: Work, paused: int, completed: int) -> None:
        scheduler = self._scheduler
        cache = scheduler.cache
        self._count += 1
        self._preemptions += paused
        self._drafted += work.drafted
        self._accepted += work.accepted
        self.refresh()
        self._steps.append(
            (
                work,
                (self._count, len(scheduler.running), len(scheduler.waiting), paused, completed),
                (cache.pool.free, cache.pool.cached, cache.pool.held),
                (cache.new_blocks, cache.reused_blocks, cache.missed_blocks),
                self._encoder_runner.tiles_encoded if self._encoder_runner else 0,
            )
        )

    def drain(self) -> list[dict[str, Any]]:
        drained = []
        try:
            while True:
                drained.append(self._steps.popleft())
        except IndexError:
            return [self._describe(*step) for step in drained]

    def _describe(
        self, work: Any, queues: Any, pages: Any, blocks: Any, tiles: int
    ) -> dict[str, Any]:
        seconds, model_seconds, sequences, prompts, prompt_tokens, drafted, accepted = work
        number, running, waiting, paused, completed = queues
        free, cached, held = pages
        new, reused, missed = blocks
        cache = self._scheduler.cache
        return {
            "iter": number,
            "iterLatencyMS": seconds * 1000,
            "modelLatencyMS": model_seconds * 1000,
            "numActiveRequests": running + completed,
            "numQueuedRequests": waiting,
            "numPausedRequests": paused,
            "numCompletedRequests": completed,
            "numEncodedTiles": tiles,
            "kvCacheStats": {
                "maxNumBlocks": cache.pool.total,
                "freeNumBlocks": free + cached,
                "cachedNumBlocks": cached,
                "usedNumBlocks": held,
                "tokensPerBlock": cache.block,
                "allocTotalBlocks": new + reused,
                "allocNewBlocks": new,
                "reusedBlocks": reused,
                "missedBlocks": missed,
                "cacheHitRate": reused / max(1, reused + missed),
            },
            "specDecodingStats": {"numDraftTokens": drafted, "numAcceptedTokens": accepted},
            "inflightBatchingStats": {
                "numScheduledRequests": sequences,
                "numContextRequests": prompts,
                "numGenRequests": sequences - prompts,
                "numPausedRequests": paused,
                "numCtxTokens": prompt_tokens,
            },
        }
