"""Runs a model in which every position sees all of its text, as in BERT.

No prefix can be reused there, so it keeps no pages: texts run whole and end to end, on scratch
pages, and what is cached is each text's vector.
"""

from array import array
from collections.abc import Hashable
from itertools import accumulate
from time import perf_counter
from typing import NamedTuple, cast

import numpy as np

from echoic.backends.base import Backend, Program
from echoic.cache import BlockTable
from echoic.engine.model_sequence import ModelChunk, ModelScheduler, ModelSequence
from echoic.engine.multimodal.encoder_runner import EmbeddingCache, Key
from echoic.engine.pooling.vectors import Pool, run_head
from echoic.engine.runner import ModelRunner
from echoic.graph.attention import KeyRange
from echoic.graph.batch import SCRATCH_BLOCK, Batch, KindBatch, Outputs, PageTable, Span
from echoic.loading.recipe import Recipe
from echoic.models.bert import Bert
from echoic.outputs import CacheMiss

_CACHE_BYTES = 64 << 20
_MOST_TEXTS = 64  # Each takes a scratch page of its own.
_MOST_ROWS = 1 << 15


class TextRoot(NamedTuple):
    """What a text's vector depends on beside its tokens."""

    salt: Hashable
    second_part: int
    first_pooled: int


class WholeTextScheduler(ModelScheduler):
    def schedule(self, budget: int) -> list[ModelChunk]:
        texts = self.waiting[: min(_MOST_TEXTS, self._max_batch_size)]
        ends = accumulate(len(sequence.tokens) for sequence in texts)
        count = max(1, sum(end <= min(budget, _MOST_ROWS) for end in ends))
        self.admitted, self.running = texts[:count], texts[:count]
        del self.waiting[:count]
        return [(own, cast(BlockTable, None), len(own.tokens)) for own in self.running]

    def advance(self, chunks: list[ModelChunk]) -> None:
        for sequence, _, count in chunks:
            sequence.advance(count)

    def remove(self, sequence: ModelSequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        else:
            self._stop_waiting(sequence)


class WholeTextRunner(ModelRunner):
    """Its outputs have one finished row for each text."""

    def __init__(
        self,
        backend: Backend,
        program: Program,
        scheduler: ModelScheduler,
        config: Bert,
        recipe: Recipe,
    ) -> None:
        super().__init__(backend, program, scheduler)
        self._config, self._recipe = config, recipe
        self._reuse = backend.plan.cache.enable_block_reuse
        self._cache = EmbeddingCache(_CACHE_BYTES * self._reuse)

    def run(self, chunks: list[ModelChunk]) -> Outputs | None:
        started, missing = perf_counter(), dict[Key, ModelSequence]()
        keys = [(own.root, array("i", own.tokens).tobytes()) for own, _, _ in chunks]
        vectors = {key: self._cache.get(key) for key in keys}
        for key, (sequence, _, count) in zip(keys, chunks, strict=True):
            is_hit = vectors[key] is not None or (self._reuse and key in missing)
            sequence.cached = count * is_hit
            sequence.miss = None if is_hit else CacheMiss("new" if self._reuse else "disabled", 0)
            if not is_hit:
                missing[key] = sequence
        if missing:
            texts = list(missing.values())
            roots = [cast(TextRoot, own.root) for own in texts]
            modes = self._recipe.modes
            pools = [
                Pool(modes, r.first_pooled, len(s.tokens))
                for r, s in zip(roots, texts, strict=True)
            ]
            if not (outputs := self.program.run(self._batch(texts, roots, pools))):
                return None
            hidden, row = outputs.hidden[:], 0
            for pool in pools:
                pool.add(hidden[row : (row := row + len(pool.positions))])
            found = run_head(self.head, np.stack([pool.pooled() for pool in pools]))
            for key, vector in zip(missing, found, strict=True):
                vectors[key] = vector
                self._cache.add(key, vector.copy())
        self.seconds = perf_counter() - started
        return Outputs(hidden=np.array([vectors[key] for key in keys])) if chunks else None

    def clear(self) -> None:
        self._cache.clear()

    def _batch(self, texts: list[ModelSequence], roots: list[TextRoot], pools: list[Pool]) -> Batch:
        count, kinds = sum(len(own.tokens) for own in texts), self._config.token_types
        types, keys, page = np.zeros(count, np.intp), KindBatch([], [], 1), 0
        batch, wanted = Batch([], [], [], [keys], []), list[int]()
        for text, root, pool in zip(texts, roots, pools, strict=True):
            row, length = len(batch.tokens), len(text.tokens)
            batch.tokens.extend(text.tokens)
            batch.positions.extend(self._positions(text.tokens))
            batch.spans.append(Span(row, 0, length))
            wanted += range(row + pool.positions.start, row + pool.positions.stop)
            keys.key_ranges.extend([KeyRange(0, 0, length, 0)] * length)
            keys.tables.append(PageTable([*range(page, page := page - -length // SCRATCH_BLOCK)]))
            types[row + length - root.second_part : row + length] = kinds > 1
        features = np.eye(kinds, dtype=np.float32)[types] if kinds else None
        return batch._replace(output_rows=wanted, features=features)

    def _positions(self, tokens: list[int]) -> "range | list[int]":
        if (padding := self._config.padding) is None:
            return range(len(tokens))
        counts = accumulate(token != padding for token in tokens)
        return [padding + n * (own != padding) for n, own in zip(counts, tokens, strict=True)]
