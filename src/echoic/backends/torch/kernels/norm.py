"""Normalizing rows and what may follow that, and narrowing them for a product."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from echoic.backends.torch.kernels.common import LAUNCH, activate, rows_per_tile
from echoic.graph.ops import Activation


class DeviceNorm(NamedTuple):
    weights: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    epsilon: float = 0.0


NO_NORM = DeviceNorm()


class Operand(NamedTuple):
    """A product's left side."""

    rows: torch.Tensor
    scales: torch.Tensor | None = None
    """What each row of the product is to be multiplied by."""


def narrow(x: torch.Tensor, norm: DeviceNorm, dtype: torch.dtype) -> Operand:
    """T5's activations overflow float16, so there a large row is divided by a power of two."""
    if norm.weights is None and x.dtype == dtype:
        return Operand(x)
    scales = x.new_empty(len(x), dtype=torch.float32) if dtype == torch.float16 else None
    return Operand(elementwise(x, norm, dtype=dtype, scales=scales), scales)


def elementwise(
    x: torch.Tensor,
    norm: DeviceNorm,
    groups: int = 1,
    activation: Activation = "none",
    scale: float = 1.0,
    multiplier: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """The kernel takes each group for a row."""
    rows, width, out = len(x) * groups, x.shape[1] // groups, torch.empty_like(x, dtype=dtype)
    tile = rows_per_tile(padded := triton.next_power_of_2(width))
    by_row = multiplier is not None and multiplier.shape[1] == 1
    _norm[(triton.cdiv(rows, tile),)](
        *(x, norm.weights, norm.bias, multiplier, residual, out, scales, rows),
        *(norm.epsilon, groups, activation, by_row, scale, width, padded, tile),
        num_warps=8,
        **LAUNCH,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _norm(
    source: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    multiplier: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    EPSILON: tl.constexpr,
    GROUPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BY_ROW: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, PADDED)[None, :]
    at, inside = row[:, None] * WIDTH + column, (row[:, None] < rows) & (column < WIDTH)
    x = tl.load(source + at, inside, 0.0).to(tl.float32)
    own = column if GROUPS == 1 else row[:, None] % GROUPS * WIDTH + column
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    if weights is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPSILON)[:, None]
        x *= tl.load(weights + own, column < WIDTH, 0.0)
    if bias is not None:
        x += tl.load(bias + own, column < WIDTH, 0.0)
    if ACTIVATION != "none":
        x = activate(x, ACTIVATION)
    if BY_ROW:
        x *= tl.load(multiplier + row // GROUPS, row < rows, 0.0).to(tl.float32)[:, None]
    elif multiplier is not None:
        x *= tl.load(multiplier + at, inside, 0.0).to(tl.float32)
    if SCALE != 1:
        x *= SCALE
    if residual is not None:
        x += tl.load(residual + at, inside, 0.0).to(tl.float32)
    if scales is not None:
        excess = tl.maximum(tl.max(tl.abs(x), 1) * (1.0 / 16384), 1.0)
        scale = (excess.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        tl.store(scales + row, scale, row < rows)
        x /= scale[:, None]
    tl.store(out + at, x.to(out.dtype.element_ty), inside)
