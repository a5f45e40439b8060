"""One paged attention for prefill and decode, and for every attention kind.

Key tiles lie at absolute positions. A tile that a row does not see leaves its state as it was, so
the rows that share its program make no difference to it.
"""

from functools import cache

import torch
import triton
import triton.language as tl

from echoic.backends.torch.kernels.common import INTERPRETED, LAUNCH, dot, soft_cap
from echoic.backends.torch.kernels.paging import LayerPages

MAX_HEAD_SIZE, MAX_FLOAT32_HEAD_SIZE = 576, 512
_WIDE_HEAD = 256  # Past it, a program takes fewer queries.


def attending_rows(heads: int, kv_heads: int, size: int, dtype: torch.dtype) -> int:
    """The most rows of one program."""
    return max(1, _tile_queries(size, dtype) // _sharing(heads // kv_heads, size))


def _sharing(heads: int, size: int) -> int:
    """Of so many heads that share their keys, those that one program takes."""
    return heads if size <= _WIDE_HEAD else max(n for n in range(1, 17) if heads % n == 0)


def _tile_queries(size: int, dtype: torch.dtype) -> int:
    """The interpreter's time goes by the number of programs."""
    return 16 if size > _WIDE_HEAD or (dtype == torch.float32 and not INTERPRETED) else 64


def _launch_options(dtype: torch.dtype, padded: int, biased: bool) -> dict[str, int]:
    """The most keys a tile at which no register spills. Nothing here depends on the batch."""
    if padded > _WIDE_HEAD:
        return {"KEYS": 16, "num_warps": 8, "num_stages": 1}
    if dtype == torch.float32:  # Without tensor cores, the operands lie in registers.
        return {"KEYS": min(64, 4096 // padded), "num_warps": 8, "num_stages": 1}
    roomy = INTERPRETED or (padded <= 128 and not biased and _has_wgmma())
    keys = min(64, (8192 if roomy else 4096) // padded)
    return {"KEYS": keys, "num_warps": 4 if padded <= 128 else 8, "num_stages": 2}


@cache
def _has_wgmma() -> bool:
    """Hopper's products read their operands from shared memory."""
    return bool(triton.runtime.driver.active.get_current_target().arch == 90)


def attend(
    queries: torch.Tensor,
    pages: LayerPages,
    scale: float,
    cap: float = 0.0,
    bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    (rows, rotations, heads, size), view, kind = queries.shape, pages.view, pages.kind
    kv_heads, block = view.shape[2:4]
    out = queries.new_empty((rows, heads * size))
    padded, sharing = max(16, triton.next_power_of_2(size)), _sharing(heads // kv_heads, size)
    _attend[len(kind.tiles), heads // sharing](
        *(queries, view, kind.tables, kind.tiles, kind.keys, bias, sinks, out, pages.column),
        *(
            scale,
            cap,
            0 if bias is None else bias.shape[1] // 2,
            heads,
            kv_heads,
            sharing,
            size,
            padded,
        ),
        *(rotations, view.stride(0), block, kind.pages_per_block),
        max(_tile_queries(size, view.dtype), triton.next_power_of_2(sharing)),
        **_launch_options(view.dtype, padded, bias is not None),
        **LAUNCH,
    )
    return out


@triton.jit(do_not_specialize=["column"])
def _attend(
    queries: tl.tensor,
    pool: tl.tensor,
    tables: tl.tensor,
    tiles: tl.tensor,
    keys: tl.tensor,
    bias: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    column: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    REACH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROTATIONS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGES_PER_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, kv_head = tiles + tl.program_id(0) * 6, tl.program_id(1) // (HEADS // KV_HEADS // SHARING)
    count = tl.load(tile + 1)
    if count == 0:
        return
    table, gap_start, gap = (
        tables + tl.load(tile + 2) + column,
        tl.load(tile + 3),
        tl.load(tile + 4),
    )
    offset = tl.arange(0, QUERIES) // SHARING
    row, live = tl.load(tile).to(tl.int64) + offset, offset < count
    head = tl.program_id(1) * SHARING + tl.arange(0, QUERIES) % SHARING
    element = tl.arange(0, PADDED)[None, :]
    inside = live[:, None] & (element < SIZE)

    peak = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.full((QUERIES,), 0.0, tl.float32)
    mixed = tl.full((QUERIES, PADDED), 0.0, tl.float32)
    for rotation in tl.static_range(ROTATIONS):
        if rotation == 0:
            begin, end = (
                tl.load(keys + row * 4 + 1, live, 2**30),
                tl.load(keys + row * 4 + 2, live, 0),
            )
        else:
            begin, end = tl.full((QUERIES,), 0, tl.int32), tl.load(keys + row * 4, live, 0)
        lowest, highest = tl.min(begin, 0), tl.max(end, 0)
        at = ((row * ROTATIONS + rotation) * HEADS + head)[:, None] * SIZE + element
        query = tl.load(queries + at, inside, 0.0)
        for first in range(lowest // KEYS * KEYS, highest, KEYS):
            key = first + tl.arange(0, KEYS)
            # No other slot is read: a recycled page may hold NaN.
            held, block = (key >= lowest) & (key < highest), key // BLOCK
            entry = tl.where(block < gap_start, block, block - gap)
            page = tl.load(table + entry * PAGES_PER_BLOCK, held, 0).to(tl.int64)
            slot = pool + (page * PAGE + (kv_head * BLOCK + key % BLOCK) * SIZE)[:, None] + element
            loads = held[:, None] & (element < SIZE)
            scores = tl.full((QUERIES, KEYS), 0.0, tl.float32)
            scores = dot(query, tl.trans(tl.load(slot, loads, 0.0)), scores) * SCALE
            if bias is not None:
                distance = key[None, :] - (tl.load(tile + 5) + offset)[:, None]
                distance = tl.minimum(tl.maximum(distance, -REACH), REACH)
                scores += tl.load(bias + head[:, None] * (2 * REACH + 1) + REACH + distance)
            if CAP != 0:
                scores = soft_cap(scores, CAP)
            seen = (key[None, :] >= begin[:, None]) & (key[None, :] < end[:, None])
            scores = tl.where(seen, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            decay, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            values = tl.load(slot + KV_HEADS * BLOCK * SIZE, loads, 0.0)
            mixed = dot(weights.to(values.dtype), values, mixed * decay[:, None])
    if sinks is not None:
        total += tl.exp(tl.minimum(tl.load(sinks + head) - peak, 87.0))
    mixed /= tl.where(live, total, 1.0)[:, None]
    to = out + (row * HEADS + head)[:, None] * SIZE + element
    tl.store(to, mixed.to(out.dtype.element_ty), inside)
