"""One paged attention for prefill and decode, and for every attention kind.

A row's keys are cut into pieces at absolute positions. Each piece is summed from an empty state,
tile by tile, and the pieces are merged from left to right. What a row does not see leaves its state
as it was, so the rows that share its program make no difference to it.

In a step of few rows, a first launch sums the pieces side by side, and a second merges them.
Otherwise one program does both. It is the same compiled code, and so has the same bits.
"""

from functools import cache

import torch
import triton
import triton.language as tl

from echoic.backends.torch.kernels.common import INTERPRETED, LAUNCH, dot, soft_cap
from echoic.backends.torch.kernels.paging import LayerPages

MAX_HEAD_SIZE, MAX_FLOAT32_HEAD_SIZE = 576, 512
_WIDE_HEAD = 256  # Past it, a program takes fewer queries.
PIECE = 512
SPLIT_ROWS, STORED_PIECES = 32, 256
"""Up to so many rows share room for so many pieces. A row's further ones are summed in turn."""
_STRIP = tl.constexpr(128 if INTERPRETED else 16)
_SPLIT_PROGRAMS = 2 if INTERPRETED else 64


def attending_rows(heads: int, kv_heads: int, size: int, dtype: torch.dtype) -> int:
    """The most rows of one program."""
    return max(1, _tile_queries(size, dtype) // _sharing(heads // kv_heads, size))


def _sharing(heads: int, size: int) -> int:
    """Of so many heads that share their keys, those that one program takes."""
    return heads if size <= _WIDE_HEAD else max(n for n in range(1, 17) if heads % n == 0)


def _tile_queries(size: int, dtype: torch.dtype) -> int:
    """The interpreter's time goes by the number of programs."""
    return 16 if size > _WIDE_HEAD or (dtype == torch.float32 and not INTERPRETED) else 64


def _launch_options(dtype: torch.dtype, padded: int, biased: bool, masked: bool) -> dict[str, int]:
    """The most keys a tile at which no register spills. Nothing here depends on the batch."""
    if padded > _WIDE_HEAD:
        return {"KEYS": 16, "num_warps": 8, "num_stages": 1}
    if dtype == torch.float32:  # Without tensor cores, the operands lie in registers.
        return {"KEYS": min(64, 4096 // padded), "num_warps": 8, "num_stages": 1}
    roomy = INTERPRETED or (padded <= 128 and not biased and _has_wgmma())
    keys = min(64, (8192 if roomy else 4096) // padded)
    return {
        "KEYS": keys,
        "num_warps": 4 if padded * (1 + (biased or masked)) <= 128 else 8,
        "num_stages": 2,
    }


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
    stored = STORED_PIECES // rows if rows <= SPLIT_ROWS else 0
    # For each row and head: the merged sums, and then each stored piece's, with its peak and total.
    states = out.new_empty((rows * heads * (2 + stored), padded + 16), dtype=torch.float32)
    for splits in (True, False)[not stored :]:
        _attend[len(kind.tiles), heads // sharing, min(stored, _SPLIT_PROGRAMS) if splits else 1](
            *(queries, view, kind.tables, kind.tiles, kind.keys, bias, sinks, states, out),
            *(pages.column, stored, int(splits), scale, cap),
            *(0 if bias is None else bias.shape[1] // 2, heads, kv_heads, sharing, size, padded),
            *(rotations, view.stride(0), block, kind.pages_per_block, PIECE),
            max(_tile_queries(size, view.dtype), triton.next_power_of_2(sharing)),
            **_launch_options(view.dtype, padded, bias is not None, size < padded),
            **LAUNCH,
        )
    return out


@triton.jit
def _merge(
    states: tl.tensor,
    merged: tl.tensor,
    count: tl.tensor,
    live: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    """Adds to the merged state the pieces that lie behind it. Strips keep its registers few."""
    tl.debug_barrier()
    old_peak = tl.load(states + merged + PADDED, live, 0.0)
    old_total = tl.load(states + merged + PADDED + 1, live, 0.0)
    peak, total = old_peak, old_total
    for strip in range(0, SIZE, STRIP):
        element = strip + tl.arange(0, STRIP)[None, :]
        inside = live[:, None] & (element < SIZE)
        peak, total, sums = (
            old_peak,
            old_total,
            tl.load(states + merged[:, None] + element, inside, 0.0),
        )
        for number in tl.range(count, num_stages=3):
            piece = merged + (1 + number) * (PADDED + 16)
            its_peak = tl.load(states + piece + PADDED, live, 0.0)
            top = tl.maximum(peak, its_peak)
            left, right = tl.exp(peak - top), tl.exp(its_peak - top)
            peak, total = (
                top,
                total * left + tl.load(states + piece + PADDED + 1, live, 0.0) * right,
            )
            its_sums = tl.load(states + piece[:, None] + element, inside, 0.0)
            sums = sums * left[:, None] + its_sums * right[:, None]
        tl.debug_barrier()
        tl.store(states + merged[:, None] + element, sums, inside)
    tl.store(states + merged + PADDED, peak, live)
    tl.store(states + merged + PADDED + 1, total, live)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["column", "stored", "splits"])
def _attend(
    queries: tl.tensor,
    pool: tl.tensor,
    tables: tl.tensor,
    tiles: tl.tensor,
    keys: tl.tensor,
    bias: tl.tensor,
    sinks: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    column: tl.tensor,
    stored: tl.tensor,
    splits: tl.tensor,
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
    PIECE: tl.constexpr,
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
    STATE: tl.constexpr = PADDED + 16
    first_row = tl.load(tile).to(tl.int64)  # Offsets from it fit in one register each.
    queries += first_row * ROTATIONS * HEADS * SIZE
    states += first_row * HEADS * (2 + stored) * STATE
    keys, out = keys + first_row * 4, out + first_row * HEADS * SIZE
    row = tl.arange(0, QUERIES) // SHARING
    live = row < count
    head = tl.program_id(1) * SHARING + tl.arange(0, QUERIES) % SHARING
    element = tl.arange(0, PADDED)[None, :]
    inside = live[:, None] & (element < SIZE)

    merged = (row * HEADS + head) * (2 + stored) * STATE

    # The merged sums wait in memory: beside a piece's, they would not fit in registers.
    for rotation in tl.static_range(ROTATIONS):
        if rotation == 0:
            begin, end = (
                tl.load(keys + row * 4 + 1, live, 2**30),
                tl.load(keys + row * 4 + 2, live, 0),
            )
        else:
            begin, end = tl.full((QUERIES,), 0, tl.int32), tl.load(keys + row * 4, live, 0)
        lowest, highest = tl.min(begin, 0), tl.max(end, 0)
        start, stop = 0, (highest + PIECE - 1) // PIECE - lowest // PIECE
        if rotation > 0:
            stop = tl.where(splits != 0, 0, stop)
        elif splits != 0:
            start, stop = tl.program_id(2), tl.minimum(stop, stored)
        else:
            start = tl.minimum(stop, stored)
            for strip in range(0, SIZE, _STRIP):
                own = strip + tl.arange(0, _STRIP)[None, :]
                tl.store(states + merged[:, None] + own, 0.0, live[:, None] & (own < SIZE))
            tl.store(states + merged + PADDED, -1e30, live)
            tl.store(states + merged + PADDED + 1, 0.0, live)
            _merge(states, merged, start, live, SIZE, PADDED, 4 * _STRIP)

        at = ((row * ROTATIONS + rotation) * HEADS + head)[:, None] * SIZE + element
        query = tl.load(queries + at, inside, 0.0)
        for piece in tl.range(start, stop, tl.num_programs(2), disable_licm=True):
            peak = tl.full((QUERIES,), -1e30, tl.float32)
            total = tl.full((QUERIES,), 0.0, tl.float32)
            mixed = tl.full((QUERIES, PADDED), 0.0, tl.float32)
            edge = (lowest // PIECE + piece) * PIECE
            last = tl.minimum(highest, edge + PIECE)
            for first in range(tl.maximum(lowest, edge) // KEYS * KEYS, last, KEYS):
                key = first + tl.arange(0, KEYS)
                # No other slot is read: a recycled page may hold NaN.
                held, block = (key >= lowest) & (key < highest), key // BLOCK
                entry = tl.where(block < gap_start, block, block - gap)
                page = tl.load(table + entry * PAGES_PER_BLOCK, held, 0).to(tl.int64)
                slot = pool + (page * PAGE + (kv_head * BLOCK + key % BLOCK) * SIZE)[:, None]
                loads = held[:, None] & (element < SIZE)
                scores = tl.full((QUERIES, KEYS), 0.0, tl.float32)
                scores = dot(query, tl.trans(tl.load(slot + element, loads, 0.0)), scores) * SCALE
                if bias is not None:
                    distance = key[None, :] - (tl.load(tile + 5) + row)[:, None]
                    distance = tl.minimum(tl.maximum(distance, -REACH), REACH)
                    scores += tl.load(bias + head[:, None] * (2 * REACH + 1) + REACH + distance)
                if CAP != 0:
                    scores = soft_cap(scores, CAP)
                seen = (key[None, :] >= begin[:, None]) & (key[None, :] < end[:, None])
                scores = tl.where(seen, scores, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                decay, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
                peak, total = new_peak, total * decay + tl.sum(weights, 1)
                values = tl.load(slot + element + KV_HEADS * BLOCK * SIZE, loads, 0.0)
                mixed = dot(weights.to(values.dtype), values, mixed * decay[:, None])
            kept = merged + (1 + splits * piece) * STATE
            tl.store(states + kept[:, None] + element, mixed, inside)
            tl.store(states + kept + PADDED, peak, live)
            tl.store(states + kept + PADDED + 1, total, live)
            if splits == 0:
                _merge(states, merged, 1, live, SIZE, PADDED, _STRIP)

    if splits == 0:
        all_total = tl.load(states + merged + PADDED + 1, live, 1.0)
        if sinks is not None:
            all_peak = tl.load(states + merged + PADDED, live, 0.0)
            all_total += tl.exp(tl.minimum(tl.load(sinks + head) - all_peak, 87.0))
        divisor = all_total[:, None]
        for strip in range(0, SIZE, _STRIP):
            own = strip + tl.arange(0, _STRIP)[None, :]
            writes = live[:, None] & (own < SIZE)
            result = tl.load(states + merged[:, None] + own, writes, 0.0) / divisor
            to = out + (row * HEADS + head)[:, None] * SIZE + own
            tl.store(to, result.to(out.dtype.element_ty), writes)
