"""Made-up steps that compile every kernel, and take as much memory as real ones can."""

import numpy as np

from echoic.backends.torch.program import TorchProgram
from echoic.graph.attention import KeyRange
from echoic.graph.batch import Batch, EncoderInput, KindBatch, PageTable, Span, StateTable
from echoic.graph.ops import Attention, Features
from echoic.graph.storage import PageLayout

MOST_ROWS = 16_384
"""A larger step needs no other kernel. If it finds no room, it runs in halves."""


def made_up_batch(program: TorchProgram, layout: PageLayout, rows: int) -> Batch:
    """One sequence with so many rows of output, whose every block of the pool lies in page 0."""
    graph = program.graph
    zeros = [0] * (rows := rows * max(graph.tokens_per_row.values()))
    widths = [op.size for op in graph.ops if isinstance(op, Features)]
    features = np.zeros((rows, *widths), np.float32) if widths else None
    if program.is_encoder:
        count = 1 + max(op.layer for op in graph.ops if isinstance(op, Attention))
        ranges = [[KeyRange(0, 0, rows, 0)] * rows] * count
        return EncoderInput(features, zeros, zeros, ranges, np.arange(0)).batch()
    if not any(isinstance(op, Attention) for op in graph.ops):
        return Batch(zeros, zeros, [Span(0, 0, rows)], [], [], features)
    slots, blocks = list(range(rows)), -(-rows // layout.block)
    kinds = [
        KindBatch(
            list(map(kind.rule.keys, slots)), [PageTable([0] * blocks * kind.pages)], kind.pages
        )
        for kind in layout.all_kinds
    ]
    state = [0] * layout.state_pages
    states = [StateTable(state, [(rows, state)])] if state else []
    return Batch(zeros, zeros, [Span(0, 0, rows)], kinds, slots, features, states=states)
