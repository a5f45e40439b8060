"""Normalizes and rotates heads, and writes keys and values to their pages."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from echoic.backends.torch.kernels.common import LAUNCH, rows_per_tile
from echoic.backends.torch.kernels.norm import NO_NORM, DeviceNorm
from echoic.backends.torch.kernels.paging import LayerPages
from echoic.graph.ops import Rope


class Rotation(NamedTuple):
    turns: torch.Tensor
    """For each row: cosines and sines at its position, then, if it may see sinks, against those."""
    growth: torch.Tensor | None


class DeviceRope:
    def __init__(self, rope: Rope, device: torch.device) -> None:
        self._rope = rope
        self._frequencies = torch.tensor(rope.frequencies, dtype=torch.float64, device=device)
        self._amplitudes = torch.full_like(self._frequencies, rope.amplitude).where(
            self._frequencies > 0, 1
        )
        self._axes = torch.tensor(rope.axes or (0,) * len(rope.frequencies), device=device)

    def at(self, positions: torch.Tensor, leads: torch.Tensor | None) -> Rotation:
        """`positions` has three for each row. Angles are float64, so that position 10⁶ is right."""
        rope = self._rope
        places = positions.index_select(1, self._axes)[:, None]
        if leads is not None:
            places = torch.cat([places, leads[:, None, None].expand_as(places)], 1)
        angles = places * self._frequencies
        turns = (torch.stack([angles.cos(), angles.sin()], 2) * self._amplitudes).float()
        if not rope.query_growth:
            return Rotation(turns, None)
        periods = ((positions[:, 0] + rope.growth_offset) // rope.growth_period).double()
        return Rotation(turns, (1 + rope.query_growth * periods.log1p()).float())


def rotate_and_write(
    qkv: torch.Tensor,
    heads: int,
    pages: LayerPages,
    slots: torch.Tensor,
    rotation: Rotation | None = None,
    query_norm: DeviceNorm = NO_NORM,
    key_norm: DeviceNorm = NO_NORM,
) -> torch.Tensor:
    """`qkv` may lack queries, or the rest. Returns the queries: row, rotation, head, element."""
    view, (rows, width) = pages.view, qkv.shape
    block, size = view.shape[-2:]
    rotations = rotation.turns.shape[1] if rotation else 1
    queries = view.new_empty((rows, rotations, heads, size))
    padded = triton.next_power_of_2(size // 2)
    tile = rows_per_tile(2 * padded)
    _rotate_and_write[(triton.cdiv(rows * width // size, tile),)](
        *(qkv, *(rotation or (None, None)), query_norm.weights, key_norm.weights),
        *(queries if heads else None, view, pages.kind.tables, pages.kind.entries, slots),
        *(pages.column, rows, query_norm.epsilon, key_norm.epsilon, torch.finfo(view.dtype).max),
        *(heads, (width // size - heads) // 2, size // 2, padded, rotations),
        *(view.stride(0), block, tile),
        **LAUNCH,
    )
    return queries


@triton.jit(do_not_specialize=["column", "rows"])
def _rotate_and_write(
    qkv: tl.tensor,
    turns: tl.tensor,
    growth: tl.tensor,
    query_weights: tl.tensor,
    key_weights: tl.tensor,
    queries: tl.tensor,
    pool: tl.tensor,
    tables: tl.tensor,
    entries: tl.tensor,
    slots: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    QUERY_EPSILON: tl.constexpr,
    KEY_EPSILON: tl.constexpr,
    LARGEST: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
    ROTATIONS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    item = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    row, head = item // (HEADS + 2 * KV_HEADS), item % (HEADS + 2 * KV_HEADS)
    pair = tl.arange(0, PADDED)[None, :]
    inside = (row < rows) & (pair < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    low = tl.load(qkv + item * 2 * HALF + pair, inside, 0.0)
    high = tl.load(qkv + item * 2 * HALF + HALF + pair, inside, 0.0)
    if query_weights is not None:
        low, high = _normalize(low, high, is_query, query_weights, pair, QUERY_EPSILON, HALF)
    if key_weights is not None:
        is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
        low, high = _normalize(low, high, is_key, key_weights, pair, KEY_EPSILON, HALF)
    if growth is not None:
        factor = tl.load(growth + row, (row < rows) & is_query, 1.0)
        low, high = low * factor, high * factor

    for rotation in tl.static_range(ROTATIONS):
        first, second = low, high
        if turns is not None:
            turn = turns + (row * ROTATIONS + rotation) * 2 * HALF + pair
            cosine, sine = tl.load(turn, inside, 1.0), tl.load(turn + HALF, inside, 0.0)
            first = tl.where(is_value, low, low * cosine - high * sine)
            second = tl.where(is_value, high, high * cosine + low * sine)
        first = _saturate(first, is_value, LARGEST).to(pool.dtype.element_ty)
        second = _saturate(second, is_value, LARGEST).to(pool.dtype.element_ty)
        if HEADS > 0:
            query = queries + ((row * ROTATIONS + rotation) * HEADS + head) * 2 * HALF + pair
            tl.store(query, first, inside & is_query)
            tl.store(query + HALF, second, inside & is_query)
        if KV_HEADS > 0 and rotation == 0:
            entry = tl.load(entries + row, row < rows, -1)
            page = tl.load(tables + entry + column, entry >= 0, 0).to(tl.int64)
            slot = tl.load(slots + row, row < rows, 0) % BLOCK
            to = pool + page * PAGE + ((head - HEADS) * BLOCK + slot) * 2 * HALF + pair
            writes = inside & (head >= HEADS) & (entry >= 0)
            tl.store(to, first, writes)
            tl.store(to + HALF, second, writes)


@triton.jit
def _normalize(
    low: tl.tensor,
    high: tl.tensor,
    applies: tl.tensor,
    weights: tl.tensor,
    pair: tl.tensor,
    EPSILON: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tuple:
    scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + EPSILON)[:, None]
    return (
        tl.where(applies, low * scale * tl.load(weights + pair, pair < HALF, 0.0), low),
        tl.where(applies, high * scale * tl.load(weights + HALF + pair, pair < HALF, 0.0), high),
    )


@triton.jit
def _saturate(x: tl.tensor, is_value: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """Rows that do not see a value multiply it by zero, so it cannot be NaN either."""
    x = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))
    return tl.where(is_value & (x != x), 0.0, x)
