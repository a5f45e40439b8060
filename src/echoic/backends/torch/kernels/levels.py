"""Quantized weights on the device. All formats share one layout, and are decoded tile by tile.

A weight is `code(level) * (scale * step) + offset * shift`. Scales and offsets hold for a coarse
group of inputs, and steps and shifts for a fine one. A format leaves out what it does not need.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from echoic.backends.torch.kernels.common import LAUNCH

ROTATED = 64
"""So many neighbouring inputs are rotated together. Rows are padded to a multiple of it."""
_TILE_ROWS = 16


class Coding(NamedTuple):
    low_bits: int
    high_bits: int = 0
    """A row has the low bits of all its levels, and then the high bits, the least first."""
    zero: int = 0
    coarse: int = 32
    fine: int = 32
    code: str = "linear"
    """Or `IQ4`, `E2M1` or `E4M3`."""


class Factors(NamedTuple):
    """Each has a row for each output."""

    scales: torch.Tensor | None = None
    steps: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    shifts: torch.Tensor | None = None
    output_scales: torch.Tensor | None = None
    """Only rotated weights have them. They multiply the finished sum."""


def coded_inputs(levels: torch.Tensor, coding: Coding) -> int:
    return int(levels.shape[-1]) * 8 // (coding.low_bits + coding.high_bits)


def rotate(x: torch.Tensor, *, back: bool = False) -> torch.Tensor:
    """A Hadamard transform over 64, so that no value grows. `back` is its transpose."""
    (rows, width), groups = x.shape, triton.cdiv(x.shape[1], ROTATED)
    out = x.new_empty((rows, groups * ROTATED))
    _rotate[(triton.cdiv(rows * groups, _TILE_ROWS),)](
        x, out, rows, width, groups, back, _TILE_ROWS, **LAUNCH
    )
    return out


def decode_rows(
    levels: torch.Tensor, coding: Coding, factors: Factors, rows: torch.Tensor, width: int
) -> torch.Tensor:
    """In float32, as for a table of embeddings."""
    inputs = coded_inputs(levels, coding)
    out: Any = levels.new_empty((len(rows), inputs), dtype=torch.float32)
    _decode_rows[triton.cdiv(len(rows), _TILE_ROWS), inputs // ROTATED](
        levels, *factors[:4], rows, out, len(rows), inputs, *coding, _TILE_ROWS, **LAUNCH
    )
    if factors.output_scales is not None:
        out = rotate(out, back=True) * factors.output_scales.index_select(0, rows)
    return out if inputs == width else out.narrow_copy(1, 0, width)


@triton.jit
def decode_tile(
    levels: tl.tensor,
    scales: tl.tensor,
    steps: tl.tensor,
    offsets: tl.tensor,
    shifts: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    ZERO: tl.constexpr,
    COARSE: tl.constexpr,
    FINE: tl.constexpr,
    CODE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """DEPTH weights from `first`, for each of a column of rows."""
    levels += row * (INPUTS * (LOW + HIGH) // 8)
    level = _bits(levels, exists, first, LOW, DEPTH)
    if HIGH > 0:
        level |= _bits(levels + INPUTS * LOW // 8, exists, first, HIGH, DEPTH) << LOW
    SPAN: tl.constexpr = min(FINE, DEPTH)
    x = tl.reshape(_value(level.to(tl.int32), ZERO, CODE), (row.shape[0], DEPTH // SPAN, SPAN))
    at = row * INPUTS + first + tl.arange(0, DEPTH // SPAN)[None, :] * SPAN
    if scales is not None or steps is not None:
        x *= _factor(scales, steps, at, exists, COARSE, FINE)
    if offsets is not None or shifts is not None:
        x += _factor(offsets, shifts, at, exists, COARSE, FINE)
    return tl.reshape(x, (row.shape[0], DEPTH))


@triton.jit
def _bits(
    start: tl.tensor, exists: tl.tensor, first: tl.tensor, BITS: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    COUNT: tl.constexpr = DEPTH * BITS // 8
    x = tl.load(start + first // DEPTH * COUNT + tl.arange(0, COUNT)[None, :], exists, 0)
    if BITS <= 4:
        x = tl.interleave(x & 15, x >> 4)
    if BITS <= 2:
        x = tl.interleave(x & 3, x >> 2)
    if BITS == 1:
        x = tl.interleave(x & 1, x >> 1)
    return x


@triton.jit
def _value(level: tl.tensor, ZERO: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    """The small floats are moved into a float16. Their scales make up for its larger bias."""
    if CODE == "E4M3":
        x = ((level & 0x80) << 8 | (level & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
    elif CODE == "E2M1":
        x = ((level & 8) << 12 | (level & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True)
    elif CODE == "IQ4":  # Its 16 values, as four signed bytes in each word.
        low = tl.where(level < 4, -0x4052677F, -0x09152231)
        word = tl.where(level < 8, low, tl.where(level < 12, 0x26190D01, 0x71594535))
        x = word << (24 - (level & 3) * 8) >> 24
    else:
        x = level - ZERO
    return x.to(tl.float32)


@triton.jit
def _factor(
    coarse: tl.tensor,
    fine: tl.tensor,
    at: tl.tensor,
    exists: tl.tensor,
    COARSE: tl.constexpr,
    FINE: tl.constexpr,
) -> tl.tensor:
    x = tl.full(at.shape, 1.0, tl.float32)
    if coarse is not None:
        x = tl.load(coarse + at // COARSE, exists, 0).to(tl.float32)
    if fine is not None:
        x *= tl.load(fine + at // FINE, exists, 0).to(tl.float32)
    return x[:, :, None]


@triton.jit(do_not_specialize=["count"])
def _decode_rows(
    levels: tl.tensor,
    scales: tl.tensor,
    steps: tl.tensor,
    offsets: tl.tensor,
    shifts: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    ZERO: tl.constexpr,
    COARSE: tl.constexpr,
    FINE: tl.constexpr,
    CODE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    place = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    row, first = tl.load(rows + place, place < count, 0).to(tl.int64), tl.program_id(1) * 64
    x = decode_tile(
        levels, scales, steps, offsets, shifts, row, place < count, first,
        INPUTS, LOW, HIGH, ZERO, COARSE, FINE, CODE, 64,
    )  # fmt: skip
    tl.store(out + place * INPUTS + first + tl.arange(0, 64)[None, :], x, place < count)


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    source: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    BACK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    item = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    before = tl.arange(0, 64)[None, :]
    after = before // 2 % 2 * 32 + before // 4 * 2 + before % 2  # Each grid's inputs side by side.
    if BACK:
        before, after = after, before
    column, live = item % GROUPS * 64 + before, item // GROUPS < rows
    x = tl.load(source + item // GROUPS * WIDTH + column, live & (column < WIDTH), 0.0)
    x = x.to(tl.float32) * (1.0 / 64)
    for _ in tl.static_range(6):
        even, odd = tl.split(tl.reshape(x, (TILE, 32, 2)))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (TILE, 64))
    tl.store(out + item * 64 + after, x.to(out.dtype.element_ty), live)
