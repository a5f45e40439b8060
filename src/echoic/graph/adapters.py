"""LoRA adapters as data: what they add to which matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from echoic.graph.weights import Floats, Matrix, Transform, Weight, pick


class LowRank(NamedTuple):
    """The product of a row x gains `b @ (scales * (a @ x))`, before any activation or gate."""

    a: Floats
    b: Floats
    scales: Floats

    def transformed(self, transforms: Sequence[tuple[Transform, Any]]) -> "LowRank":
        """For its weight under these transforms."""
        a, b, scales = self
        for name, argument in transforms:
            if name == "rows":
                b = pick(b, argument, 0)
            elif name == "columns":
                a = pick(a, argument, 1)
            elif name == "transpose":
                a, b = b.T, a.T
            else:
                assert name == "scale"
                scales = scales * np.float32(argument)
        return LowRank(a, b, scales)

    @classmethod
    def of_parts(cls, parts: Sequence[Weight], changes: Mapping[Weight, Self]) -> "LowRank | None":
        """For the parts' rows, end to end. Each part keeps ranks of its own."""
        if not (own := [changes[part] for part in parts if part in changes]):
            return None
        a, scales = np.concatenate([c.a for c in own]), np.concatenate([c.scales for c in own])
        b, row, rank = np.zeros((Matrix(tuple(parts)).size[0], len(a)), np.float32), 0, 0
        for part in parts:
            if change := changes.get(part):
                b[row : row + len(change.b), rank : (rank := rank + len(change.a))] = change.b
            row += part.size[0]
        return cls(np.ascontiguousarray(a), b, scales)


@dataclass(frozen=True, eq=False)
class Adapter:
    """One that a back end has packed. It never changes, and lives while a request has it."""

    digest: str
    """Of its tensors and scales."""
    packed: Any
    nbytes: int
