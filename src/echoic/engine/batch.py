"""Turns a step's chunks into the model's input."""

from echoic.attention import PageLayout
from echoic.engine.scheduler import Chunk
from echoic.ops import Batch, KindBatch


def build_batch(chunks: list[Chunk], layout: PageLayout) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    spans = []
    output_rows: list[int] = []
    for sequence, _, count in chunks:
        start, row = sequence.computed, len(tokens)
        spans.append((row, start, count))
        tokens += sequence.tokens[start : start + count]
        positions += range(start, start + count)
        output_rows += range(row + sequence.logits_from - start, row + count)

    kinds: list[KindBatch] = []
    for index, kind in enumerate(layout.kinds):
        tables = []
        for _, table, _ in chunks:
            held = table.kinds[index]
            tables.append((held.pages, held.rule.lead, held.gap))
        kinds.append((list(map(kind.keys, positions)), tables, layout.pages_per_block[index]))
    return Batch(tokens, positions, spans, kinds, output_rows)
