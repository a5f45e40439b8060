"""Layers with a state. A program walks one sequence's rows in order, for prompts and decoding."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from echoic.backends.torch.kernels.common import LAUNCH, activate
from echoic.graph.ops import Activation, Recurrence

_STRIP, _CONVOLVED_ROWS, _STATE_COLUMNS = 64, 16, 32


class StatePages(NamedTuple):
    """Where an op's part of each sequence's state is."""

    pool: torch.Tensor
    """As float32."""
    spans: torch.Tensor
    """For each: the first row, the rows, the first slot, its start in `tables`, and its saves."""
    tables: torch.Tensor
    """The live state's pages; then for each save, the rows before it and its pages."""
    offset: int
    page_floats: int
    pages: int


def convolve(
    x: torch.Tensor,
    filters: torch.Tensor,
    bias: torch.Tensor | None,
    activation: Activation,
    state: StatePages,
) -> torch.Tensor:
    (width, taps), out = filters.shape, torch.empty_like(x, dtype=torch.float32)
    history = out.new_empty((len(state.spans), taps, width))
    _convolve[(len(state.spans), triton.cdiv(width, _STRIP))](
        *(x, filters, bias, history, out, *state, width, taps, activation, _STRIP, _CONVOLVED_ROWS),
        **LAUNCH,
    )
    return out


def recur(
    x: torch.Tensor,
    gates: torch.Tensor,
    op: Recurrence,
    vectors: tuple[torch.Tensor | None, ...],
    state: StatePages,
) -> torch.Tensor:
    """`vectors` are the op's rates, step biases and skips."""
    out, size = x.new_empty((len(x), op.width), dtype=torch.float32), op.width // op.heads
    _recur[(len(state.spans), op.heads, triton.cdiv(size, _STATE_COLUMNS))](
        *(x, gates, *vectors, out, *state, op.rule == "delta", op.heads, op.groups, op.tiled),
        *(op.key_size, triton.next_power_of_2(op.key_size), size, _STATE_COLUMNS),
        **LAUNCH,
    )
    return out


@triton.jit
def _floats(
    pool: tl.tensor, pages: tl.tensor, at: tl.tensor, inside: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    """The addresses of some of a state's floats."""
    return pool + tl.load(pages + at // PAGE, inside, 0).to(tl.int64) * PAGE + at % PAGE


@triton.jit
def _input(
    x: tl.tensor, history: tl.tensor, row: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The rows before a span's first lie before `history`."""
    own = tl.load(x + row.to(tl.int64) * WIDTH, inside & (row >= 0), 0.0).to(tl.float32)
    return tl.where(row >= 0, own, tl.load(history + row * WIDTH, inside & (row < 0), 0.0))


@triton.jit(do_not_specialize=["offset"])
def _convolve(
    x: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    history: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    offset: tl.tensor,
    PAGE: tl.constexpr,
    PAGES: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    STRIP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    span = spans + tl.program_id(0) * 5
    first, rows, table = tl.load(span).to(tl.int64), tl.load(span + 1), tables + tl.load(span + 3)
    column = tl.program_id(1) * STRIP + tl.arange(0, STRIP)[None, :]
    inside, stride = column < WIDTH, (WIDTH + STRIP - 1) // STRIP * STRIP
    x += first * WIDTH + column
    history += (tl.program_id(0) + 1) * TAPS * WIDTH + column
    continues = column < tl.where(tl.load(span + 2) > 0, WIDTH, 0)
    for tap in tl.static_range(TAPS - 1):  # A copy, because a save may overwrite the live state.
        kept = _floats(pool, table, offset + tap * stride + column, continues, PAGE)
        tl.store(history + (tap + 1 - TAPS) * WIDTH, tl.load(kept, continues, 0.0), inside)
    tl.debug_barrier()

    for start in range(0, rows, ROWS):
        row, total = start + tl.arange(0, ROWS)[:, None], tl.zeros((ROWS, STRIP), tl.float32)
        if bias is not None:
            total += tl.load(bias + column, inside, 0.0)
        for tap in tl.static_range(TAPS):
            weight = tl.load(filters + column * TAPS + tap, inside, 0.0)
            total += weight * _input(x, history, row + tap + 1 - TAPS, inside & (row < rows), WIDTH)
        if ACTIVATION != "none":
            total = activate(total, ACTIVATION)
        tl.store(out + (first + row) * WIDTH + column, total, inside & (row < rows))

    for number in range(tl.load(span + 4)):
        save = table + PAGES + number * (PAGES + 1)
        for tap in tl.static_range(TAPS - 1):
            last = tl.zeros((1, 1), tl.int32) + tl.load(save) + tap + 1 - TAPS
            latest = _input(x, history, last, inside, WIDTH)
            kept = _floats(pool, save + 1, offset + tap * stride + column, inside, PAGE)
            tl.store(kept, latest, inside)


@triton.jit(do_not_specialize=["offset"])
def _recur(
    x: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    offset: tl.tensor,
    PAGE: tl.constexpr,
    PAGES: tl.constexpr,
    DELTA: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    TILED: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    span, head, tile = spans + tl.program_id(0) * 5, tl.program_id(1), tl.program_id(2)
    first, table, saves = tl.load(span), tables + tl.load(span + 3), tl.load(span + 4)
    group = head % GROUPS if TILED else head // (HEADS // GROUPS)
    element, column = tl.arange(0, PADDED), tl.arange(0, COLUMNS)
    in_key, in_value = element < KEY_SIZE, tile * COLUMNS + column < VALUE_SIZE
    keys, values = GROUPS * KEY_SIZE, HEADS * VALUE_SIZE
    key_at = (keys if DELTA else values) + group * KEY_SIZE + element
    output_at = head * VALUE_SIZE + tile * COLUMNS + column

    offset += (head * tl.num_programs(2) + tile) * KEY_SIZE * COLUMNS
    at = offset + element[:, None] * COLUMNS + column[None, :]
    continues = element[:, None] < tl.where(tl.load(span + 2) > 0, KEY_SIZE, 0)
    state = tl.load(_floats(pool, table, at, continues, PAGE), continues, 0.0)
    rate, bias, done = tl.load(rates + head), tl.load(step_bias + head), first
    for number in range(saves + 1):
        save = table + PAGES + number * (PAGES + 1)
        end = first + tl.load(save, number < saves, tl.load(span + 1))
        for row in range(done, end):
            line = x + tl.cast(row, tl.int64) * (2 * keys + values)
            key = tl.load(line + key_at, in_key, 0.0).to(tl.float32)
            query = tl.load(line + key_at + (-keys if DELTA else keys), in_key, 0.0).to(tl.float32)
            value = tl.load(line + DELTA * 2 * keys + output_at, in_value, 0.0).to(tl.float32)
            own = gates + row * (1 + DELTA) * HEADS + head
            logit = tl.load(own + DELTA * HEADS).to(tl.float32) + bias
            step = _softplus(logit)
            state *= tl.exp(rate * step)
            if DELTA:
                key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
                query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_SIZE)
                update = value - tl.sum(state * key[:, None], 0)
                update /= 1.0 + tl.exp(-tl.load(own).to(tl.float32))
            else:
                update = value * step
            state += key[:, None] * update[None, :]
            result = tl.sum(state * query[:, None], 0)
            if skip is not None:
                result += tl.load(skip + head) * value
            tl.store(out + tl.cast(row, tl.int64) * values + output_at, result, in_value)
        done, saved = end, element[:, None] < tl.where(number < saves, KEY_SIZE, 0)
        tl.store(_floats(pool, save + 1, at, saved, PAGE), state, saved)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + y) * y / ((1 + y) - 1) keeps the digits that a small y loses in the sum."""
    small = tl.exp(-tl.abs(x))
    kept = (1.0 + small) - 1.0
    return tl.maximum(x, 0.0) + small * tl.where(
        kept > 0, tl.log(1.0 + small) / tl.maximum(kept, 1e-30), 1.0
    )
