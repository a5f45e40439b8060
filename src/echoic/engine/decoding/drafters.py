"""Guessing a sequence's next tokens: what a drafter is, and one that is a smaller model."""

from collections.abc import Mapping
from time import perf_counter
from typing import Protocol

from echoic.backends.base import Backend, Program
from echoic.cache import KvCache
from echoic.config import CapacitySchedulerPolicy, SchedulerConfig
from echoic.engine.model_sequence import ModelChunk, ModelScheduler, ModelSequence
from echoic.engine.request import Choice
from echoic.engine.runner import ModelRunner
from echoic.graph.batch import Outputs

DRAFT_STEP_TOKENS = 256  # Bounds the pause while a draft model catches up with a prompt.


class Drafter(Protocol):
    priors: list[float]
    """For each level of confidence from 1, the chance of a right token, until more is known."""
    seconds: float
    """What one more token for every sequence costs."""

    def observe(self, chunks: list[ModelChunk], outputs: Outputs) -> None:
        """Sees a step of the target, between its draws and its commit."""
        return

    def confidence(self, choice: Choice) -> int:
        """0 if it has no guess. Each token that proves right raises the level by one."""

    def propose(self, lengths: Mapping[Choice, int]) -> dict[Choice, list[int]]: ...

    def finish(self, choice: Choice) -> None:
        """Sees a choice that has come to its end."""
        return

    def clear(self) -> None:
        """Forgets what it has cached."""
        return


def estimate_cost(earlier: float, seconds: float) -> float:
    """It falls at once and rises slowly, so that one slow step does not stop the guessing."""
    return min(seconds, 1.1 * earlier or seconds)


class ModelDrafter(Drafter):
    """A smaller model with a cache of its own. It draws with the request's own random numbers."""

    def __init__(
        self,
        backend: Backend,
        program: Program,
        cache: KvCache,
        vocab_size: int,
        max_positions: int,
        shares: bool,
    ) -> None:
        """Unless it `shares`, a sequence hits only its own blocks."""
        self.priors = [0.7]
        self.seconds = 0.0
        policy = SchedulerConfig(capacity_scheduler_policy=CapacitySchedulerPolicy.MAX_UTILIZATION)
        self._scheduler = ModelScheduler(cache, policy, DRAFT_STEP_TOKENS)
        self._runner = ModelRunner(backend, program, self._scheduler)
        self._vocab_size = vocab_size
        self._capacity = cache.capacity(max_positions)
        self._shares = shares

    def confidence(self, choice: Choice) -> int:
        return int(len(choice.tokens) < self._capacity)

    def propose(self, lengths: Mapping[Choice, int]) -> dict[Choice, list[int]]:
        scheduler = self._scheduler
        choices = {self._mirror(choice, length): choice for choice, length in lengths.items()}
        for mirror in choices:
            scheduler.add(mirror)
        for _ in range(max(lengths.values())):
            try:
                if not (scheduler.running or scheduler.waiting) or not self._step(choices):
                    break
            except MemoryError:  # The target can do without drafts.
                break
        for mirror in scheduler.running + scheduler.waiting:
            self._remove(mirror)
        return {choice: mirror.tokens[mirror.prompt_length :] for mirror, choice in choices.items()}

    def clear(self) -> None:
        self._scheduler.cache.clear()

    def _mirror(self, choice: Choice, length: int) -> ModelSequence:
        tokens = choice.tokens.copy()
        if max(tokens) >= self._vocab_size:
            tokens = [token if token < self._vocab_size else 0 for token in tokens]
        final = min(len(tokens) + length - 1, self._capacity)
        root = choice.sequence.root if self._shares else choice.sequence.number
        return ModelSequence(tokens, final, len(tokens) - 1, root=root)

    def _step(self, choices: dict[ModelSequence, Choice]) -> bool:
        """Whether any sequence got a token."""
        started, chunks = perf_counter(), self._scheduler.schedule(DRAFT_STEP_TOKENS)
        due = [own for own, _, count in chunks if own.computed + count == len(own.tokens)]
        if not (outputs := self._runner.run(chunks)):
            return False
        self._advance(chunks)
        draws = [
            choices[mirror].draw_ahead(row, len(mirror.tokens) - mirror.prompt_length)
            for row, mirror in enumerate(due)
        ]
        tokens = self._runner.backend.sample(outputs.logits, draws) if due else []
        for mirror, token in zip(due, tokens, strict=True):
            usable = 0 <= token < choices[mirror].request.spec.vocab_size
            mirror.tokens += [token] * usable
            if not usable or mirror.computed == mirror.final_length:
                self._remove(mirror)
        if sum(count for _, _, count in chunks) <= 2 * len(due):
            self.seconds = estimate_cost(self.seconds, perf_counter() - started)
        return bool(due)

    def _advance(self, chunks: list[ModelChunk]) -> None:
        """Guesses are never published, or the wrong ones would fill the pool."""
        self._runner.commit([c for c in chunks if len(c[0].tokens) == c[0].prompt_length])
        for mirror, table, count in chunks:
            if len(mirror.tokens) > mirror.prompt_length:
                mirror.advance(count)
            elif mirror.computed == mirror.prompt_length:
                self._scheduler.cache.stop_snapshots(table)

    def _remove(self, mirror: ModelSequence) -> None:
        mirror.computed = min(mirror.computed, mirror.prompt_length)
        self._scheduler.remove(mirror)
