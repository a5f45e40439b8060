"""Guessing tokens with a checkpoint's own head for multi-token prediction."""

from collections.abc import Mapping
from time import perf_counter

import numpy as np

from echoic.backends.base import Backend, Program
from echoic.engine.batch import attention_inputs
from echoic.engine.decoding.drafters import Drafter, estimate_cost
from echoic.engine.model_sequence import ModelChunk, ModelScheduler, ModelSequence
from echoic.engine.request import Choice
from echoic.graph.batch import Batch, Outputs, Span
from echoic.graph.weights import Floats
from echoic.inputs.media import Positions


class HeadDrafter(Drafter):
    """The head's keys lie in the sequence's own pages. Those of guesses lie past what is computed,
    so they are never published, and the decoder writes over them."""

    def __init__(self, backend: Backend, program: Program, scheduler: ModelScheduler) -> None:
        self.priors, self.seconds = [0.7], 0.0
        self._backend, self._program, self._scheduler = backend, program, scheduler
        self._cache = scheduler.cache
        self._hidden: dict[ModelSequence, Floats] = {}

    def observe(self, chunks: list[ModelChunk], outputs: Outputs) -> None:
        self._hidden, row = {}, 0
        for sequence, _, count in chunks:
            wanted = range(sequence.logits_from, sequence.computed + count)
            if (position := len(sequence.tokens) - 2) in wanted:
                self._hidden[sequence] = outputs.hidden[row + wanted.index(position)].copy()
            row += len(wanted)

    def confidence(self, choice: Choice) -> int:
        return int(choice.sequence in self._hidden)

    def propose(self, lengths: Mapping[Choice, int]) -> dict[Choice, list[int]]:
        drafts: dict[Choice, list[int]] = {choice: [] for choice in lengths}
        hidden = {choice: self._hidden[choice.sequence] for choice in lengths}
        while hidden := {c: own for c, own in hidden.items() if self._goes_on(c, drafts, lengths)}:
            started = perf_counter()
            try:
                hidden = self._step(hidden, drafts)
            except MemoryError:  # The target can do without drafts.
                break
            self.seconds = estimate_cost(self.seconds, perf_counter() - started)
        return drafts

    def clear(self) -> None:
        self._hidden = {}

    def _goes_on(
        self, choice: Choice, drafts: dict[Choice, list[int]], lengths: Mapping[Choice, int]
    ) -> bool:
        table, end = choice.sequence.table, len(choice.tokens) + len(drafts[choice])
        if table is None or len(drafts[choice]) >= lengths[choice]:
            return False
        if end <= table.blocks * self._cache.block:
            return True
        wanted = self._scheduler.promised + self._cache.layout.pages_per_full_block
        return wanted <= self._cache.pool.available and self._cache.grow(table, end) == end

    def _step(
        self, hidden: dict[Choice, Floats], drafts: dict[Choice, list[int]]
    ) -> dict[Choice, Floats]:
        """Adds a token to each draft. Returns the head's own hidden rows, for the next."""
        choices, rows = list(hidden), list(range(len(hidden)))
        slots = [len(choice.tokens) - 1 + len(drafts[choice]) for choice in choices]
        tables = [table for choice in choices if (table := choice.sequence.table)]
        # Slot 0 has no hidden row before it, and the head was trained without it.
        kinds = [
            kind._replace(key_ranges=[k._replace(begin=k.begin or 1) for k in kind.key_ranges])
            for kind in attention_inputs(tables, slots, self._cache.layout)
        ]
        tokens = [(drafts[choice] or choice.tokens)[-1] for choice in choices]
        spans = [Span(row, slot, 1) for row, slot in enumerate(slots)]
        features = np.stack(list(hidden.values()))
        positions = np.hstack(list(map(_positions, choices, slots))).ravel().tolist()
        if not (
            outputs := self._program.run(Batch(tokens, positions, spans, kinds, rows, features))
        ):
            return {}
        draws = [choice.draw_ahead(row, len(drafts[choice])) for row, choice in enumerate(choices)]
        following = {}
        for row, token in enumerate(self._backend.sample(outputs.logits, draws)):
            if token >= 0:
                drafts[choices[row]].append(token)
                following[choices[row]] = outputs.hidden[row].copy()
        return following


def _positions(choice: Choice, slot: int) -> Positions:
    own = choice.sequence.media.positions(slot, slot + 1) if choice.sequence.media else None
    return np.full((3, 1), slot) if own is None else own
