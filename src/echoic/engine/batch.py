"""Turns a step's chunks into the model's input."""

from itertools import product

import numpy as np

from echoic.cache import BlockTable
from echoic.engine.model_sequence import ModelChunk, ModelSequence
from echoic.graph.attention import KeyRange
from echoic.graph.batch import Batch, Capture, KindBatch, PageTable, Span
from echoic.graph.storage import PageLayout
from echoic.graph.weights import Floats


def build_batch(chunks: list[ModelChunk], layout: PageLayout) -> Batch:
    tokens: list[int] = []
    slots: list[int] = []
    spans, output_rows, captures = list[Span](), list[int](), list[Capture]()
    has_media = False
    for sequence, _, count in chunks:
        start, row = sequence.computed, len(tokens)
        spans.append(Span(row, start, count))
        tokens += sequence.tokens[start : start + count]
        tokens += sequence.draft[: row + count - len(tokens)]
        slots += range(start, start + count)
        output_rows += range(row + sequence.logits_from - start, row + count)
        captures += sequence.capture.wanted(spans[-1]) if sequence.capture else ()
        has_media |= sequence.media is not None

    kinds = attention_inputs([table for _, table, _ in chunks], slots, layout)
    if layout.cross:
        keys = [
            key for s, _, count in chunks for key in [KeyRange(0, 0, s.source_length, 0)] * count
        ]
        tables = [PageTable(table.cross.pages) for _, table, _ in chunks if table.cross]
        kinds.append(KindBatch(keys, tables, layout.cross.pages))
    states = [table.state.table() for _, table, _ in chunks if table.state]
    batch = Batch(tokens, slots, spans, kinds, output_rows, captures=captures, states=states)
    batch = with_adapters(batch, [sequence for sequence, _, _ in chunks])
    return _with_media(batch, chunks, layout) if has_media else batch


def with_adapters(batch: Batch, sequences: list[ModelSequence]) -> Batch:
    """There is a sequence for each span."""
    if not any(own.adapter for own in sequences):
        return batch
    return batch._replace(adapters=[own.adapter and own.adapter.packed for own in sequences])


def attention_inputs(
    tables: list[BlockTable], slots: list[int], layout: PageLayout
) -> list[KindBatch]:
    kinds = []
    for index, kind in enumerate(layout.kinds):
        held = [table.kinds[index] for table in tables]
        pages = [PageTable(own.pages, own.rule.lead, own.gap) for own in held]
        kinds.append(KindBatch(list(map(kind.rule.keys, slots)), pages, kind.pages))
    return kinds


def cross_batch(encoded: Floats, pages: list[int], layout: PageLayout) -> Batch:
    """Writes an encoder's output to its pages. The other kinds are there for their places."""
    rows, count = len(encoded), len(layout.all_kinds)
    kind = KindBatch([KeyRange(0, 0, 0, 0)] * rows, [PageTable(pages)], layout.all_kinds[-1].pages)
    return Batch([0] * rows, [0] * rows, [Span(0, 0, rows)], [kind] * count, [], encoded)


def _with_media(batch: Batch, chunks: list[ModelChunk], layout: PageLayout) -> Batch:
    positions = np.tile(batch.positions, (3, 1))
    features = []
    kinds = zip(batch.kinds, layout.kinds, strict=False)
    two_way = [own.key_ranges for own, kind in kinds if kind.two_way]
    feature_rows: list[int] = []
    for (sequence, _, _), (row, start, count) in zip(chunks, batch.spans, strict=True):
        if sequence.media is None:
            continue
        if (own := sequence.media.positions(start, start + count)) is not None:
            positions[:, row : row + count] = own
        for slots, rows in sequence.media.features(start, start + count):
            features.append(rows)
            feature_rows += range(row + slots.start - start, row + slots.stop - start)
        for keys, span in product(two_way, sequence.media.spans):
            for slot in range(max(start, span.start), min(start + count, span.stop)):
                keys[row + slot - start] = keys[row + slot - start]._replace(end=span.stop)
    for row in feature_rows:
        batch.tokens[row] = 0  # In place of the cache's key.
    return batch._replace(
        positions=positions.reshape(-1).tolist(),
        features=np.concatenate(features) if features else None,
        feature_rows=feature_rows,
    )
