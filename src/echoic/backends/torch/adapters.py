"""LoRA: the rows of each adapter go through two more products."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from echoic.backends.torch.kernels.matmul import DeviceMatrix, matmul
from echoic.backends.torch.kernels.norm import NO_NORM, Operand, narrow
from echoic.backends.torch.step import Step, to_device
from echoic.graph.adapters import LowRank
from echoic.graph.weights import Matrix

_RANK_UNIT = 16  # So that few widths are ever compiled, and rows stay aligned.


class DeviceLowRank(NamedTuple):
    a: DeviceMatrix
    b: DeviceMatrix
    scales: Tensor

    @classmethod
    def of(cls, change: LowRank, device: torch.device, dtype: torch.dtype) -> Self:
        more = 0, -len(change.a) % _RANK_UNIT
        a, b = np.pad(change.a, (more, (0, 0))), np.pad(change.b, ((0, 0), more))
        matrices = (DeviceMatrix(to_device(own, device).to(dtype)) for own in (a, b))
        return cls(next(matrices), next(matrices), to_device(np.pad(change.scales, more), device))


def adapt(step: Step, x: Operand, matrix: Matrix, tokens_per_row: int) -> Tensor | None:
    """What the rows' adapters add to this product. Elsewhere it is -0, which changes no bit."""
    total = None
    for adapter, rows in _groups(step, tokens_per_row) if step.batch.adapters else ():
        if (change := adapter.get(matrix)) is None:
            continue
        if total is None:
            total = x.rows.new_full((len(x.rows), len(change.b.weights)), -0.0, dtype=torch.float32)
        own = Operand(x.rows[rows], None if x.scales is None else x.scales[rows])
        shrunk = matmul(own, change.a) * change.scales
        total[rows] = matmul(narrow(shrunk, NO_NORM, x.rows.dtype), change.b)
    return total


def _groups(step: Step, tokens_per_row: int) -> list[tuple[dict[Matrix, DeviceLowRank], Tensor]]:
    if (key := ("adapters", tokens_per_row)) not in step.shared:
        batch = step.batch
        ids = np.repeat([id(own) for own in batch.adapters], [span.rows for span in batch.spans])
        ids = ids[::tokens_per_row] if tokens_per_row else ids[batch.output_rows]
        step.shared[key] = [
            (own, to_device(np.flatnonzero(ids == number), step.pool.device))
            for number, own in {id(own): own for own in batch.adapters if own}.items()
            if number in ids
        ]
    return list(step.shared[key])
