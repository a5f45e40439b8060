"""Linear layers. One program sums an output from its first input to its last: no split-K."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from echoic.backends.torch.kernels.common import INTERPRETED, LAUNCH, activate, dot, soft_cap
from echoic.backends.torch.kernels.levels import (
    Coding,
    Factors,
    coded_inputs,
    decode_rows,
    decode_tile,
    rotate,
)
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
TILES = {16: Tile(16, 32, 4, 5), 64: NARROW, 256: Tile(64, 64, 4, 4)}
"""By the most rows; past them, `WIDE`. One that gives other bits than `NARROW` yields to that."""
FLOAT32 = Tile(32, 64, 8, 2, 32)  # Deeper, its operands would not fit in registers.
_AGREEING: dict[object, bool] = {}


@dataclass(eq=False)
class DeviceMatrix:
    weights: torch.Tensor
    """A row for each output, of floats or of levels. Experts' matrices are stacked."""
    bias: torch.Tensor | None = None
    gated: bool = False
    coding: Coding | None = None
    factors: Factors = Factors()  # noqa: RUF009
    inputs: int = 0
    order: torch.Tensor | None = None
    """The input that each column multiplies, if that is not its own."""

    def __post_init__(self) -> None:
        self.inputs = self.inputs or self.weights.shape[-1]

    @property
    def nbytes(self) -> int:
        return sum(own.nbytes for own in (self.weights, *self.factors) if own is not None)

    def __getitem__(self, number: int) -> "DeviceMatrix":
        """A view of one in a stack."""
        bias, *factors = (x if x is None else x[number] for x in (self.bias, *self.factors))
        return replace(self, weights=self.weights[number], bias=bias, factors=Factors(*factors))

    def look_up(self, rows: torch.Tensor) -> torch.Tensor:
        if not self.coding:
            return self.weights.index_select(0, rows).float()
        x = decode_rows(self.weights, self.coding, self.factors, rows, self.inputs)
        return x if self.order is None else torch.empty_like(x).index_copy_(1, self.order.long(), x)


class Pieces(NamedTuple):
    """A matrix whose rows come in several formats."""

    pieces: list[DeviceMatrix]
    gated: bool

    @property
    def nbytes(self) -> int:
        return sum(own.nbytes for own in self.pieces)


class Routes(NamedTuple):
    """Pairs of a row and one of its experts are numbered row by row. Each has an output row."""

    order: torch.Tensor
    """The pairs, sorted by expert."""
    bounds: torch.Tensor
    """Where each expert's pairs start in that order, and where the last one's end."""


def matmul(
    x: Operand,
    matrix: DeviceMatrix | Pieces,
    *,
    activation: Activation = "none",
    cap: float = 0.0,
    residual: torch.Tensor | None = None,
    change: torch.Tensor | None = None,
    routes: Routes | None = None,
    tile: Tile | None = None,
) -> torch.Tensor:
    """`change` is what adapters add to each row's products, before the activation."""
    source, scales = x
    if isinstance(matrix, Pieces):
        products = torch.cat([matmul(x, own, tile=tile) for own in matrix.pieces], 1)
        change = products if change is None else products + change
        if activation == "none" and not (matrix.gated or cap) and residual is None:
            return change
        # All that follows the sums is that of a matrix without inputs.
        matrix, scales = (
            DeviceMatrix(source.new_empty((1, change.shape[1], 0)), gated=matrix.gated),
            None,
        )
        tile = tile or _tile_for(len(source), source.dtype)
    weights, coding, inputs = matrix.weights, matrix.coding, matrix.inputs
    outputs = weights.shape[-2] // (1 + matrix.gated)
    rows, experts = (len(routes.order), len(weights)) if routes else (len(source), 1)
    tile = tile or _choose_tile(rows // experts, matrix, source.dtype)
    if matrix.order is not None:
        source = source.index_select(1, matrix.order)
    if matrix.factors.output_scales is not None:
        inputs = (source := rotate(source)).shape[1]
    # What an activation leaves is only multiplied again, so it may as well be rounded now.
    rounds = activation != "none" and residual is None and source.dtype == torch.bfloat16
    out = source.new_empty((rows, outputs), dtype=source.dtype if rounds else torch.float32)
    columns = max(NARROW.columns, tile.columns // (1 + matrix.gated))
    row_tiles = triton.cdiv(rows, tile.rows) + min(rows, experts - 1)
    coded: Any = (coded_inputs(weights, coding), *coding) if coding else (0, *Coding(0))
    _matmul[row_tiles, triton.cdiv(outputs, columns)](
        *(source, scales, weights if inputs else source, *matrix.factors, matrix.bias),
        *(change, residual, out, *(routes or (None, None)), rows),
        *(inputs, outputs, *coded, matrix.gated, activation, cap),
        *(experts, triton.next_power_of_2(experts), rows // len(source)),
        *(tile.rows, columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **LAUNCH,
    )
    return out


def gives_same_bits(tile: Tile, matrix: DeviceMatrix, dtype: torch.dtype) -> bool:
    """All tiles take the same steps along a sum, but only a run shows that a GPU agrees."""
    numbers, stacked = torch.Generator().manual_seed(0), matrix.weights.dim() > 2
    x = torch.randn(WIDE.rows, matrix.inputs, generator=numbers, device=numbers.device)
    x = x.to(matrix.weights.device, dtype)
    own = replace(matrix[0] if stacked else matrix, bias=None)
    return bool(torch.equal(*(matmul(Operand(x), own, tile=each) for each in (NARROW, tile))))


def _tile_for(rows: int, dtype: torch.dtype) -> Tile:
    if INTERPRETED:  # Its time goes by the number of programs.
        return WIDE
    if dtype == torch.float32:
        return FLOAT32
    return next((tile for most, tile in TILES.items() if rows <= most), WIDE)


def _choose_tile(rows: int, matrix: DeviceMatrix, dtype: torch.dtype) -> Tile:
    if (tile := _tile_for(rows, dtype)) in (NARROW, FLOAT32) or INTERPRETED:
        return tile
    if matrix.coding and tile == WIDE:  # Decoding needs registers too.
        tile = WIDE._replace(columns=WIDE.columns // 2)
    types = (own if own is None else own.dtype for own in matrix.factors)
    key = tile, dtype, matrix.weights.shape, matrix.gated, matrix.coding, *types
    if key not in _AGREEING:
        _AGREEING[key] = gives_same_bits(tile, matrix, dtype)
    return tile if _AGREEING[key] else NARROW


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    source: tl.tensor,
    row_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    steps: tl.tensor,
    offsets: tl.tensor,
    shifts: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    change: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CODED: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    ZERO: tl.constexpr,
    COARSE: tl.constexpr,
    FINE: tl.constexpr,
    CODE: tl.constexpr,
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
        live, base = row < rows, 0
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
        base = expert * ((1 + GATED) * OUTPUTS)

    own = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    column, exists, step = own[None, :], own[None, :] < OUTPUTS, tl.arange(0, DEPTH)
    left_at = source + (row // OUTPUTS_PER_ROW)[:, None] * INPUTS + step[None, :]
    right_at = weights + (base + column) * INPUTS + step[:, None]
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    up = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        left_mask, right_mask = live[:, None], exists
        if INPUTS % DEPTH != 0:
            left_mask &= step[None, :] < INPUTS - first
            right_mask &= step[:, None] < INPUTS - first
        left = tl.load(left_at + first, left_mask, 0.0)
        for half in tl.static_range(1 + GATED):
            if CODED > 0:
                decoded = decode_tile(
                    weights, scales, steps, offsets, shifts,
                    (base + half * OUTPUTS + own)[:, None], own[:, None] < OUTPUTS, first,
                    CODED, LOW, HIGH, ZERO, COARSE, FINE, CODE, DEPTH,
                )  # fmt: skip
                right = tl.trans(decoded.to(left.dtype))
            else:
                right = tl.load(right_at + half * OUTPUTS * INPUTS + first, right_mask, 0.0)
            if half == 0:
                total = dot(left, right, total)
            else:
                up = dot(left, right, up)

    if output_scales is not None:
        total *= tl.load(output_scales + base + column, exists, 0.0)
        if GATED:
            up *= tl.load(output_scales + base + OUTPUTS + column, exists, 0.0)
    if row_scales is not None:
        scale = tl.load(row_scales + row, live, 0.0)[:, None]
        total, up = total * scale, up * scale
    if bias is not None:
        total += tl.load(bias + base + column, exists, 0.0)
        if GATED:
            up += tl.load(bias + base + OUTPUTS + column, exists, 0.0)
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
