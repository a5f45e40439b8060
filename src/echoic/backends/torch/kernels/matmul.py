"""Linear layers. One program sums an output from its first input to its last: no split-K."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from echoic.backends.torch.kernels.common import INTERPRETED, LAUNCH, activate, dot, soft_cap
from echoic.backends.torch.kernels.norm import Operand
from echoic.graph.ops import Activation


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    depth: int = 64
    """Inputs in one step of a sum. It must be the same in all tiles of one dtype."""


# A few rows wait for memory, and need many narrow tiles to keep every multiprocessor reading.
NARROW, WIDE = Tile(64, 32, 4, 5), Tile(128, 128, 8, 3)
FLOAT32 = Tile(32, 64, 8, 2, 32)  # Deeper, its operands would not fit in registers.


@dataclass(eq=False)
class DeviceMatrix:
    weights: torch.Tensor
    """A row for each output. Experts' matrices are stacked, and so are their biases."""
    bias: torch.Tensor | None = None
    gated: bool = False

    @property
    def nbytes(self) -> int:
        return int(self.weights.nbytes)


class Routes(NamedTuple):
    """Pairs of a row and one of its experts are numbered row by row. Each has an output row."""

    order: torch.Tensor
    """The pairs, sorted by expert."""
    bounds: torch.Tensor
    """Where each expert's pairs start in that order, and where the last one's end."""


def matmul(
    x: Operand,
    matrix: DeviceMatrix,
    *,
    activation: Activation = "none",
    cap: float = 0.0,
    residual: torch.Tensor | None = None,
    change: torch.Tensor | None = None,
    routes: Routes | None = None,
    tile: Tile | None = None,
) -> torch.Tensor:
    """`change` is what adapters add to each row's products, before the activation."""
    weights = matrix.weights
    outputs, inputs = weights.shape[-2] // (1 + matrix.gated), weights.shape[-1]
    rows, experts = (len(routes.order), len(weights)) if routes else (len(x.rows), 1)
    # What an activation leaves is only multiplied again, so it may as well be rounded now.
    rounds = activation != "none" and residual is None and weights.dtype == torch.bfloat16
    out = weights.new_empty((rows, outputs), dtype=weights.dtype if rounds else torch.float32)
    tile = tile or _choose_tile(rows // experts, weights)
    columns = max(NARROW.columns, tile.columns // (1 + matrix.gated))
    row_tiles = triton.cdiv(rows, tile.rows) + min(rows, experts - 1)
    _matmul[row_tiles, triton.cdiv(outputs, columns)](
        *(x.rows, x.scales, weights, matrix.bias, change, residual, out),
        *(*(routes or (None, None)), rows),
        *(inputs, outputs, matrix.gated, activation, cap),
        *(experts, triton.next_power_of_2(experts), rows // len(x.rows)),
        *(tile.rows, columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **LAUNCH,
    )
    return out


@cache
def tiles_agree(device: torch.device, dtype: torch.dtype) -> bool:
    """Both tiles take the same steps along a sum, but only a run shows that a GPU agrees."""
    numbers = torch.Generator().manual_seed(0)
    x, weights = (torch.randn(WIDE.rows, 512, generator=numbers).to(device, dtype) for _ in "xw")
    narrow, wide = (matmul(Operand(x), DeviceMatrix(weights), tile=t) for t in (NARROW, WIDE))
    return bool(torch.equal(narrow, wide))


def _choose_tile(rows: int, weights: torch.Tensor) -> Tile:
    if INTERPRETED:  # Its time goes by the number of programs.
        return WIDE
    if weights.dtype == torch.float32:
        return FLOAT32
    return WIDE if rows > WIDE.rows and tiles_agree(weights.device, weights.dtype) else NARROW


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    source: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    change: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CAP: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    OUTPUTS_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    if order is None:
        row = tile * ROWS + tl.arange(0, ROWS)
        live = row < rows
    else:
        each = tl.arange(0, PADDED_EXPERTS)
        counts = tl.load(bounds + each + 1, each < EXPERTS, 0)
        counts -= tl.load(bounds + each, each < EXPERTS, 0)
        tiles = (counts + ROWS - 1) // ROWS
        passed = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(passed.to(tl.int64), 0)
        if expert >= EXPERTS:
            return
        place = tl.load(bounds + expert) + (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS
        live = place + tl.arange(0, ROWS) < tl.load(bounds + expert + 1)
        row = tl.load(order + place + tl.arange(0, ROWS), live, 0)
        weights += expert * ((1 + GATED) * OUTPUTS * INPUTS)
        if bias is not None:
            bias += expert * ((1 + GATED) * OUTPUTS)

    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    exists, step = column < OUTPUTS, tl.arange(0, DEPTH)
    left_at = source + (row // OUTPUTS_PER_ROW)[:, None] * INPUTS + step[None, :]
    right_at = weights + column * INPUTS + step[:, None]
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    up = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        left_mask, right_mask = live[:, None], exists
        if INPUTS % DEPTH != 0:
            left_mask &= step[None, :] < INPUTS - first
            right_mask &= step[:, None] < INPUTS - first
        left = tl.load(left_at + first, left_mask, 0.0)
        total = dot(left, tl.load(right_at + first, right_mask, 0.0), total)
        if GATED:
            up = dot(left, tl.load(right_at + OUTPUTS * INPUTS + first, right_mask, 0.0), up)

    if scales is not None:
        scale = tl.load(scales + row, live, 0.0)[:, None]
        total, up = total * scale, up * scale
    if bias is not None:
        total += tl.load(bias + column, exists, 0.0)
        if GATED:
            up += tl.load(bias + OUTPUTS + column, exists, 0.0)
    if change is not None:
        change += row[:, None] * ((1 + GATED) * OUTPUTS) + column
        total += tl.load(change, live[:, None] & exists, 0.0)
        if GATED:
            up += tl.load(change + OUTPUTS, live[:, None] & exists, 0.0)
    if ACTIVATION != "none":
        total = activate(total, ACTIVATION)
    if ACTIVATION == "clamped_gate":
        up = tl.where(up > 7.0, 7.0, tl.where(up < -7.0, -7.0, up)) + 1.0
    if GATED:
        total *= up
    if CAP != 0:
        total = soft_cap(total, CAP)
    at, inside = row[:, None] * OUTPUTS + column, live[:, None] & exists
    if residual is not None:
        total += tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, total.to(out.dtype.element_ty), inside)
