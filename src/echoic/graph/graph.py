"""A forward pass as a list of ops, and what it costs."""

import math
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

from echoic.graph.ops import Attention, Experts, GroupedLinear, JoinRows, Linear, Op, OutputRows
from echoic.graph.weights import Matrix


class Graph:
    """The ops that its results and `effects` need, in the order of their making. Never changed."""

    def __init__(self, *effects: Op, logits: Op | None = None, hidden: Op | None = None) -> None:
        named = {"logits": logits, "hidden": hidden}
        self.results = {name: op for name, op in named.items() if op}
        """By their names in `Outputs`."""
        found, unvisited = set(), [*effects, *self.results.values()]
        while unvisited:
            if (op := unvisited.pop()) not in found:
                found.add(op)
                unvisited += op.inputs.values()
        self.ops = sorted(found, key=attrgetter("serial"))
        self.tokens_per_row: dict[Op, int] = {}
        """Zero once only the output rows are left."""
        for op in self.ops:
            before = next(map(self.tokens_per_row.__getitem__, op.inputs.values()), 1)
            factor = op.count if isinstance(op, JoinRows) else not isinstance(op, OutputRows)
            self.tokens_per_row[op] = before * factor


def output_rows(result: Op) -> Op:
    """`result` for the rows that need logits. What follows the cache's last write skips others."""
    ops = Graph(result).ops
    last, narrowed = max(op.serial for op in ops if op.needs_all_rows), dict[Op, Op]()

    def rows_of(op: Op) -> Op:
        return narrowed.setdefault(op, OutputRows(op))

    for op in (op for op in ops if op.serial > last):
        narrowed[op] = replace(op, **{name: rows_of(x) for name, x in op.inputs.items()})  # type: ignore[type-var]
    return rows_of(result)


class ModelCost(NamedTuple):
    """What a loaded model takes."""

    weight_bytes: int
    step_bytes: int
    """The weights that a step of one token reads."""
    multiplies: int
    """By weights, for each token of a prompt."""
    output_multiplies: int
    """The further ones for each token that needs logits."""
    query_width: int

    @classmethod
    def of(cls, decoder: Graph, packed: Mapping[Matrix, Any]) -> "ModelCost":
        """`packed` has all of the model's matrices, each with its `nbytes`."""
        weight_bytes = sum(matrix.nbytes for matrix in packed.values())
        step_bytes, multiplies = 0, [0, 0]
        for op in decoder.ops:
            used = op.matrices if isinstance(op, Linear | GroupedLinear) else []
            if isinstance(op, Experts):
                used += op.gate_and_up[: op.top_k] + op.down[: op.top_k]
            step_bytes += sum(packed[matrix].nbytes for matrix in used)
            multiplies[not decoder.tokens_per_row[op]] += sum(math.prod(m.size) for m in used)
        widths = [op.width for op in decoder.ops if isinstance(op, Attention)]
        return cls(weight_bytes, step_bytes, multiplies[0], multiplies[1], max(widths, default=0))
