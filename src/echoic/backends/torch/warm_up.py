"""Made-up steps that compile every kernel, and take as much memory as real ones can."""

from echoic.graph.attention import PageLayout
from echoic.graph.ops import Batch, KindBatch

MOST_ROWS = 16_384
"""A larger step needs no other kernel. If it finds no room, it runs in halves."""


def made_up_batch(layout: PageLayout, rows: int) -> Batch:
    """One sequence whose every row needs logits, and whose every block lies in page 0."""
    slots, blocks = range(rows), -(-rows // layout.block)
    kinds: list[KindBatch] = [
        (list(map(kind.keys, slots)), [([0] * blocks * pages, 0, 0)], pages)
        for kind, pages in zip(layout.kinds, layout.pages_per_block, strict=True)
    ]
    if layout.crosses:
        pages = layout.pages_per_full_block
        kinds.append(([(0, 0, 1, 0)] * rows, [([0] * pages, 0, 0)], pages))
    return Batch([0] * rows, [0] * rows, [(0, 0, rows)], kinds, list(slots))
