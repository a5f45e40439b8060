"""Launches the next decode step before the host has seen its tokens, so that the GPU need not wait.

The guess is that the same sequences go on by one token. It is used only if the engine then asks for
exactly that batch. A wrong one has written only a slot that holds nothing yet.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from echoic.backends.torch.graphs import Graphs, Results
from echoic.backends.torch.step import Packed
from echoic.graph.batch import Batch, KindBatch, Span
from echoic.graph.storage import PageLayout


def following(batch: Batch, layout: PageLayout) -> Batch | None:
    """Without its tokens. None if the step needs other pages, or could not be taken back."""
    if batch.states or len(batch.spans) < len(batch.tokens):
        return None
    slots, block, kinds = [span.first_slot + 1 for span in batch.spans], layout.block, []
    if any(slot % block == 0 for slot in slots):
        return None
    for number, (before, tables, pages) in enumerate(batch.kinds):
        is_own = number < len(layout.kinds)
        keys = list(map(layout.kinds[number].rule.keys, slots)) if is_own else before
        if any(a.begin // block != b.begin // block for a, b in zip(before, keys, strict=True)):
            return None
        copies = [own._replace(pages=own.pages.copy()) for own in tables]  # The cache's change.
        kinds.append(KindBatch(keys, copies, pages))
    return batch._replace(
        tokens=[0] * len(slots),
        positions=[position + 1 for position in batch.positions],
        spans=[Span(row, slot, 1) for row, slot in enumerate(slots)],
        kinds=kinds,
    )


class _Guess(NamedTuple):
    batch: Batch
    packed: Packed
    graphs: Graphs
    after: Results
    results: Results | None = None


class RunAhead:
    """One for all programs that share a pool. Whatever else writes to that must `forget`."""

    def __init__(self, layout: PageLayout) -> None:
        self._layout = layout
        self._guess: _Guess | None = None
        self._was_right = False

    def forget(self) -> None:
        """For any thread."""
        self._guess = None

    def take(self, batch: Batch, graphs: Graphs | None) -> Results | None:
        """The results of this very step, if it has been launched."""
        guess, self._guess = self._guess, None
        if guess is None:
            return None
        tokens = guess.batch.tokens if guess.results else batch.tokens
        may_equal = graphs is guess.graphs and batch.features is None  # `==` fails on an array.
        self._was_right = may_equal and guess.batch._replace(tokens=tokens) == batch
        return guess.results if self._was_right else None

    def prepare(self, batch: Batch, graphs: Graphs, results: Results) -> Results:
        """While the GPU runs `batch`. Returns its results, as copies that a replay leaves alone."""
        if not (guess := following(batch, self._layout)) or not (packed := graphs.pack(guess)):
            return results
        results = {name: x.clone() for name, x in results.items()}
        self._guess = _Guess(guess, packed, graphs, results)
        return results

    def fetch(self, tokens: torch.Tensor, logits: torch.Tensor, rows: Sequence[int]) -> list[int]:
        """Brings the tokens that were drawn from these rows to the host, as the next step starts.

        Guesses are launched only while they come true, so speculation wastes hardly any.
        """
        guess = self._guess
        fits = guess and guess.after.get("logits") is logits and rows == guess.batch.output_rows
        if not (guess and fits and self._was_right):
            return list(tokens.tolist())
        on_host = tokens.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None
        results = guess.graphs.launch(guess.batch, guess.packed, tokens.clamp(min=0))
        if copied:
            copied.synchronize()
        drawn: list[int] = on_host.tolist()
        self._guess = guess._replace(
            batch=guess.batch._replace(tokens=drawn.copy()), results=results
        )
        return drawn
