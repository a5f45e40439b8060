"""A mixture of experts. No shape depends on the routing, so a CUDA graph can hold it."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from echoic.backends.torch.kernels.common import LAUNCH, rows_per_tile
from echoic.backends.torch.kernels.matmul import DeviceMatrix, Routes, matmul
from echoic.backends.torch.kernels.norm import NO_NORM, Operand, narrow
from echoic.graph.ops import Experts

_SUMMED_ELEMENTS = 2048


def mix_experts(
    x: torch.Tensor,
    router: torch.Tensor,
    residual: torch.Tensor,
    gate_and_up: DeviceMatrix,
    down: DeviceMatrix,
    choice_bias: torch.Tensor | None,
    expert_scales: torch.Tensor | None,
    op: Experts,
    dtype: torch.dtype,
    gather: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """`gather` completes the rows between the two products, of which a rank has some columns."""
    (rows, count), top_k = router.shape, op.top_k
    experts = router.new_empty(rows * top_k, dtype=torch.int32)
    shares = router.new_empty((rows, top_k))
    padded = max(16, triton.next_power_of_2(count))
    tile = min(16, rows_per_tile(padded))
    _route[(triton.cdiv(rows, tile),)](
        *(router, choice_bias, experts, shares, rows),
        *(count, padded, top_k, op.routing, op.epsilon, op.groups, op.top_groups, tile),
        **LAUNCH,
    )
    in_order, order = torch.sort(experts, stable=True)
    numbers = torch.arange(count + 1, dtype=torch.int32, device=x.device)
    routes = Routes(order, torch.searchsorted(in_order, numbers))

    narrowed, scales = narrow(x, NO_NORM, dtype)
    before, after = (shares, None) if op.routing == "sigmoid_input" else (None, shares)
    if expert_scales is not None:
        chosen = expert_scales.index_select(0, experts).view_as(shares)
        after = chosen if after is None else after * chosen
    if scales is not None:
        before = scales[:, None] * (torch.ones_like(shares) if before is None else before)
    inner = matmul(Operand(narrowed, before), gate_and_up, activation=op.activation, routes=routes)
    parts = matmul(narrow(gather(inner), NO_NORM, dtype), down, routes=routes)

    out = torch.empty_like(residual, dtype=torch.float32)
    _add_parts[(triton.cdiv(out.numel(), _SUMMED_ELEMENTS),)](
        parts, after, residual, out, rows, out.shape[1], top_k, op.scale, _SUMMED_ELEMENTS, **LAUNCH
    )
    return out


def multiply_groups(x: torch.Tensor, stack: DeviceMatrix, dtype: torch.dtype) -> torch.Tensor:
    """As if each part of a row were a row, routed to its own expert."""
    rows, count, size = len(x), len(stack.weights), stack.inputs
    order = torch.arange(rows * count, device=x.device).view(rows, count).T.flatten()
    routes = Routes(order.contiguous(), torch.arange(count + 1, device=x.device) * rows)
    parts = narrow(x.view(-1, size), NO_NORM, dtype)
    return matmul(parts, stack, routes=routes).view(rows, -1)


@triton.jit
def _within_best_groups(
    scores: tl.tensor, expert: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, TOP: tl.constexpr
) -> tl.tensor:
    worth = tl.full(scores.shape, -float("inf"), tl.float32)
    for number in range(GROUPS):
        own = tl.where(group == number, scores, -float("inf"))
        best = tl.max(own, 1)[:, None]
        first = tl.min(tl.where(own == best, expert, 2**30), 1)[:, None]
        second = tl.max(tl.where(expert == first, -float("inf"), own), 1)[:, None]
        worth = tl.where(group == number, best + second, worth)
    for _ in range(TOP):
        taken = tl.min(tl.where(worth == tl.max(worth, 1)[:, None], group, GROUPS), 1)
        worth = tl.where(group == taken[:, None], -float("inf"), worth)
    return tl.where(worth == -float("inf"), scores, -3e38)


@triton.jit(do_not_specialize=["rows"])
def _route(
    router: tl.tensor,
    choice_bias: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    ROUTING: tl.constexpr,
    EPSILON: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Lists each row's experts from the lowest number up. Ties go to the lowest."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.arange(0, PADDED)[None, :]
    logits = tl.load(router + row * COUNT + expert, (row < rows) & (expert < COUNT), -float("inf"))
    share = 1.0 / (1.0 + tl.exp(-logits))
    left = share if ROUTING == "sigmoid" or ROUTING == "sigmoid_of_chosen" else logits
    if choice_bias is not None:
        left += tl.load(choice_bias + expert, expert < COUNT, 0.0)
    # Even a row of NaN must choose so many experts that exist.
    left = tl.where(expert < COUNT, tl.where(left > -3e38, left, -3e38), -float("inf"))
    if TOP_GROUPS < GROUPS:
        left = _within_best_groups(left, expert, expert // (COUNT // GROUPS), GROUPS, TOP_GROUPS)
    for _ in range(TOP_K):
        best = tl.min(tl.where(left == tl.max(left, 1)[:, None], expert, PADDED), 1)
        left = tl.where(expert == best[:, None], -float("inf"), left)
    taken = (left == -float("inf")) & (expert < COUNT)
    if ROUTING == "sigmoid_of_chosen":
        share /= tl.sum(tl.where(taken, share, 0.0), 1)[:, None] + EPSILON
    elif ROUTING == "softmax" or ROUTING == "softmax_of_chosen":
        share = tl.exp(logits - tl.max(logits, 1)[:, None])
        if ROUTING == "softmax_of_chosen":
            share = tl.where(taken, share, 0.0)
        share /= tl.sum(share, 1)[:, None]
    at = row * TOP_K + tl.cumsum(taken.to(tl.int32), 1) - 1
    tl.store(experts + at, expert, taken & (row < rows))
    tl.store(shares + at, share, taken & (row < rows))


@triton.jit(do_not_specialize=["rows"])
def _add_parts(
    parts: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    SCALE: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    row = at // WIDTH
    total = tl.load(residual + at, row < rows, 0.0).to(tl.float32)
    for place in range(TOP_K):
        part = tl.load(parts + (row * TOP_K + place) * WIDTH + at % WIDTH, row < rows, 0.0)
        if shares is not None:
            part *= tl.load(shares + row * TOP_K + place, row < rows, 0.0)
        total += part if SCALE == 1 else part * SCALE
    tl.store(out + at, total, row < rows)
