"""Turns a step's chunks into the model's input."""

import numpy as np

from echoic.cache import KvCache
from echoic.engine.scheduling.scheduler import Chunk
from echoic.graph.attention import PageLayout
from echoic.graph.ops import Backend, Batch, KindBatch


def copy_pages(cache: KvCache, backend: Backend) -> None:
    """Before each forward pass."""
    for source, destination in cache.copies:
        backend.copy_page(source, destination)
    cache.copies.clear()


def build_batch(chunks: list[Chunk], layout: PageLayout) -> Batch:
    tokens: list[int] = []
    slots: list[int] = []
    spans = []
    output_rows: list[int] = []
    has_media = False
    for sequence, _, count in chunks:
        start, row = sequence.computed, len(tokens)
        spans.append((row, start, count))
        tokens += sequence.tokens[start : start + count]
        tokens += sequence.draft[: row + count - len(tokens)]
        slots += range(start, start + count)
        output_rows += range(row + sequence.logits_from - start, row + count)
        has_media |= sequence.media is not None

    kinds: list[KindBatch] = []
    for index, kind in enumerate(layout.kinds):
        tables = []
        for _, table, _ in chunks:
            held = table.kinds[index]
            tables.append((held.pages, held.rule.lead, held.gap))
        kinds.append((list(map(kind.keys, slots)), tables, layout.pages_per_block[index]))
    if layout.crosses:
        kinds.append(_cross_kind(chunks, layout))
    batch = Batch(tokens, slots, spans, kinds, output_rows)
    return _with_media(batch, chunks) if has_media else batch


def _cross_kind(chunks: list[Chunk], layout: PageLayout) -> KindBatch:
    keys = [
        (0, 0, sequence.source_length, 0) for sequence, _, count in chunks for _ in range(count)
    ]
    tables = [(table.cross.pages, 0, 0) for _, table, _ in chunks if table.cross]
    return keys, tables, layout.pages_per_full_block


def _with_media(batch: Batch, chunks: list[Chunk]) -> Batch:
    positions = np.tile(batch.positions, (3, 1))
    features = []
    feature_rows: list[int] = []
    for (sequence, _, _), (row, start, count) in zip(chunks, batch.spans, strict=True):
        if sequence.media is None:
            continue
        if (own := sequence.media.positions(start, start + count)) is not None:
            positions[:, row : row + count] = own
        for slots, rows in sequence.media.features(start, start + count):
            features.append(rows)
            feature_rows += range(row + slots.start - start, row + slots.stop - start)
    for row in feature_rows:
        batch.tokens[row] = 0  # In place of the cache's key.
    return batch._replace(
        positions=positions.reshape(-1).tolist(),
        features=np.concatenate(features) if features else None,
        feature_rows=feature_rows,
    )
