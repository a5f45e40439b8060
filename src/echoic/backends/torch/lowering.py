"""Each op as a function that launches its kernels. None refers back to the back end: such a cycle
would keep the weights past a shutdown."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from echoic.backends.base import Backend
from echoic.backends.torch import signals
from echoic.backends.torch.adapters import adapt
from echoic.backends.torch.flashinfer_attention import FlashInfer
from echoic.backends.torch.kernels.attention import MAX_FLOAT32_HEAD_SIZE, attend, attending_rows
from echoic.backends.torch.kernels.experts import mix_experts, multiply_groups
from echoic.backends.torch.kernels.matmul import DeviceMatrix, matmul
from echoic.backends.torch.kernels.norm import NO_NORM, DeviceNorm, elementwise, narrow
from echoic.backends.torch.kernels.paging import LayerPages
from echoic.backends.torch.kernels.recurrent import StatePages, convolve, recur
from echoic.backends.torch.kernels.rope import DeviceRope, Rotation, rotate_and_write
from echoic.backends.torch.shards import Shard
from echoic.backends.torch.step import Step, to_device
from echoic.backends.torch.weights import DeviceWeights
from echoic.errors import ConfigError
from echoic.graph import ops
from echoic.graph.batch import SCRATCH_BLOCK
from echoic.graph.ops import Op, Rope
from echoic.graph.weights import Checkpoint, Matrix, Norm

Function = Callable[..., Tensor]
"""Takes the step, and the op's inputs by name."""


class Lowering:
    """Moves an op's weights to the device, and returns its function."""

    def __init__(
        self,
        backend: Backend,
        checkpoint: Checkpoint,
        flashinfer: FlashInfer | None,
        weights: DeviceWeights,
        shard: Shard,
    ) -> None:
        self._backend, self._flashinfer, self.shard = backend, flashinfer, shard
        self._vector = partial(weights.vector, checkpoint)
        self._matrix = partial(weights.matrix, checkpoint)
        self._stack = partial(weights.stack, checkpoint)
        self.device = torch.device(backend.plan.device)
        self.dtype = getattr(torch, backend.plan.dtype)
        self.tile_rows: dict[int, int] = {}
        """For each kind, the most rows of one program of the attention kernel."""
        self.scratch_page = 0
        """The elements of a page, if the graph is an encoder's."""
        self.tokens_per_row: dict[Op, int] = {}
        self._ropes: dict[Rope, DeviceRope] = {}

    def embed(self, op: ops.Embed) -> Function:
        look_up = self._table(op.table)

        def run(step: Step) -> Tensor:
            x = look_up(step.tokens)
            if op.scale != 1:
                x *= op.scale
            return _overlaid(x, step, 0) if op.takes_media else x

        return run

    def embed_positions(self, op: ops.EmbedPositions) -> Function:
        look_up = self._table(op.table)
        return lambda step: look_up(step.positions[:, 0] + op.offset)

    def linear(self, op: ops.Linear) -> Function:
        matrix, norm, dtype = self._matrix(op.matrix), self._norm(op.norm), self.dtype
        product = partial(matmul, matrix=matrix, activation=op.activation, cap=op.soft_cap)
        joined, shard, bounds = self.tokens_per_row[op], self.shard, self.shard.bounds(op.matrix)

        def run(step: Step, x: Tensor, residual: Tensor | None = None) -> Tensor:
            operand = narrow(x, norm, dtype)
            residual = None if residual is None else shard.columns(residual, bounds)
            change = adapt(step, operand, op.matrix, joined)
            return shard.gather(product(operand, residual=residual, change=change), bounds)

        return run

    def grouped_linear(self, op: ops.GroupedLinear) -> Function:
        stack, dtype = self._stack(op.groups, whole=True), self.dtype
        return lambda step, x: multiply_groups(x, stack, dtype)

    def pick(self, op: ops.Pick) -> Function:
        places = torch.tensor(op.places, device=self.device)
        return lambda step, x: x.index_select(1, places)

    def constant(self, op: ops.Constant) -> Function:
        values = self._vector(op.values)
        return lambda step, x: values.repeat(len(x), 1)

    def clamp(self, op: ops.Clamp) -> Function:
        bounds = self._vector(op.least), self._vector(op.most)
        return lambda step, x: x.float().clamp(*bounds)

    def elementwise(self, op: ops.Elementwise) -> Function:
        how = self._norm(op.norm), op.groups, op.activation, op.scale
        return lambda step, x, **others: elementwise(x, *how, **others)

    def experts(self, op: ops.Experts) -> Function:
        bias, scales = (own and self._vector(own) for own in (op.choice_bias, op.expert_scales))
        how = self._stack(op.gate_and_up), self._stack(op.down), bias, scales, op, self.dtype
        shard, bounds = self.shard, self.shard.bounds(op.down[0])
        between = partial(shard.gather, bounds=shard.bounds(op.gate_and_up[0]))
        return lambda step, x, router, residual: shard.gather(
            mix_experts(x, router, shard.columns(residual, bounds), *how, between), bounds
        )

    def convolution(self, op: ops.Convolution) -> Function:
        filters, state = self._vector(op.filters).view(op.width, op.taps), self._state(op)
        bias = op.bias and self._vector(op.bias)
        return lambda step, x: convolve(x, filters, bias, op.activation, state(step))

    def recurrence(self, op: ops.Recurrence) -> Function:
        vectors = tuple(own and self._vector(own) for own in (op.rates, op.step_bias, op.skip))
        state = self._state(op)
        return lambda step, x, gates: recur(x, gates, op, vectors, state(step))

    def log_mel(self, op: ops.LogMel) -> Function:
        filters = to_device(op.filters, self.device)
        return lambda step, x: signals.log_mel(x.float(), filters)

    def attention(self, op: ops.Attention) -> Function:
        if op.head_size > MAX_FLOAT32_HEAD_SIZE and self.dtype == torch.float32:
            raise ConfigError(f"on the torch back end, heads of {op.head_size} need a 16-bit dtype")
        layout, flashinfer = self._backend.layout, None
        (number, layer), shape = layout.place(op), (1, 2, op.kv_heads, SCRATCH_BLOCK, op.head_size)
        shard, (kv_parts, parts) = self.shard, self._head_parts(op, number)
        heads = op.heads // parts
        if op.pages == "scratch":
            self.scratch_page = max(self.scratch_page, int(np.prod(shape)))
        else:
            kind = layout.all_kinds[number]
            shape = kind.layers_per_page, 2, kind.kv_heads // kv_parts, layout.block, op.head_size
        if op.heads:
            rows = attending_rows(heads, shape[2], op.head_size, self.dtype)
            self.tile_rows[number] = min(rows, self.tile_rows.get(number, rows))
        if self._flashinfer and op.pages == "own" and not (op.bias or op.sink_logits):
            flashinfer = self._flashinfer.for_layer(number, op.scale, op.soft_cap)
        rotation = self._rotation(op, number)
        norms, elements = (self._norm(op.query_norm), self._norm(op.key_norm)), int(np.prod(shape))
        bias, sinks = (
            own and self._vector(own, own=shard.share(math.prod(own.size), parts)).view(heads, -1)
            for own in (op.bias, op.sink_logits)
        )
        widths = [count * op.head_size for count in (op.heads, op.kv_heads, op.kv_heads)]
        shares = list(map(shard.share, widths, (parts, kv_parts, kv_parts)))
        is_two_way = op.pages == "own" and layout.kinds[number].two_way

        def run(step: Step, x: Tensor) -> Tensor:
            if len(x) == len(step.tokens):
                return run_all(step, x)
            rows, spread = step.output_rows.long(), x.new_zeros((len(step.tokens), x.shape[1]))
            return run_all(step, spread.index_copy_(0, rows, x)).index_select(0, rows)

        def run_all(step: Step, x: Tensor) -> Tensor:
            view = step.pool[:, :elements].unflatten(1, shape)
            pages = LayerPages(view, step.kinds[number], layer)
            if parts > 1:
                x = torch.cat([a[:, b] for a, b in zip(x.split(widths, 1), shares, strict=True)], 1)
            queries = rotate_and_write(x, heads, pages, step.slots, rotation(step), *norms)
            if not op.heads:
                return queries
            if op.pages == "cross":
                signals.capture(queries, pages, op.scale, step)
            if flashinfer and not (is_two_way and step.batch.feature_rows):  # It is causal.
                return shard.gather_parts(flashinfer(step, queries, pages), parts)
            mixed = attend(queries, pages, op.scale, op.soft_cap, bias, sinks)
            return shard.gather_parts(mixed, parts)

        return run

    def _head_parts(self, op: ops.Attention, kind: int) -> tuple[int, int]:
        """Into how many parts the ranks split its KV heads, and its queries' heads."""
        if op.pages != "own":
            return 1, 1
        layout, ranks = self._backend.layout, self.shard.count
        parts = self.shard.page_parts(layout)
        has_one = layout.kinds[kind].kv_heads == parts
        return parts, ranks if has_one and op.heads % ranks == 0 else parts

    def _state(self, op: ops.Convolution | ops.Recurrence) -> Callable[[Step], StatePages]:
        layout = self._backend.layout
        place = layout.place_state(op), layout.page_bytes // 4, layout.state_pages
        return lambda step: StatePages(
            step.pool.view(torch.float32), step.states, step.tables, *place
        )

    def _rotation(self, op: ops.Attention, kind: int) -> Callable[[Step], Rotation | None]:
        rope, none = op.rope or Rope.none(op.head_size), Rope.none(op.head_size)
        has_sinks = op.pages == "own" and self._backend.layout.kinds[kind].rule.sinks > 0
        if rope == none and not has_sinks:
            return lambda step: None
        if rope not in self._ropes:
            self._ropes[rope] = DeviceRope(rope, self.device)
        key = (own := self._ropes[rope]), has_sinks and (kind,)

        def find(step: Step) -> Any:
            if key not in step.shared:
                leads = step.kinds[kind].keys[:, 3] if has_sinks else None
                step.shared[key] = own.at(step.positions, leads)
            return step.shared[key]

        return find

    def _table(self, table: Matrix) -> Callable[[Tensor], Tensor]:
        own = self._matrix(table)
        assert isinstance(own, DeviceMatrix)
        return partial(self.shard.look_up, own.look_up, bounds=self.shard.bounds(table))

    def _norm(self, norm: Norm | None) -> DeviceNorm:
        if norm is None:
            return NO_NORM
        bias = norm.bias and self._vector(norm.bias)
        return DeviceNorm(self._vector(norm.weights), bias, float(norm.epsilon))


def _overlaid(x: Tensor, step: Step, start: int) -> Tensor:
    if step.batch.feature_rows:
        if "features" not in step.shared:
            step.shared["features"] = _features(step)
        x[list(step.batch.feature_rows)] = step.shared["features"][:, start : start + x.shape[1]]
    return x


def _media_columns(op: ops.MediaColumns, step: Step) -> Tensor:
    zeros = step.tokens.new_zeros((len(step.tokens), op.size), dtype=torch.float32)
    return _overlaid(zeros, step, op.start)


def _features(step: Step) -> Tensor:
    assert step.batch.features is not None
    return to_device(step.batch.features, step.pool.device)


LOWERINGS: dict[type[Op], Callable[[Lowering, Any], Function]] = {
    ops.Features: lambda to, op: _features,
    ops.Embed: Lowering.embed,
    ops.EmbedPositions: Lowering.embed_positions,
    ops.MediaColumns: lambda to, op: partial(_media_columns, op),
    ops.Linear: Lowering.linear,
    ops.GroupedLinear: Lowering.grouped_linear,
    ops.Pick: Lowering.pick,
    ops.Constant: Lowering.constant,
    ops.Clamp: Lowering.clamp,
    ops.Elementwise: Lowering.elementwise,
    # A view of one row might not start at a multiple of 16 bytes.
    ops.Columns: lambda to, op: lambda step, x: x.narrow_copy(1, op.start, op.size),
    ops.Concatenate: lambda to, op: lambda step, x, right: torch.cat([x.float(), right.float()], 1),
    ops.Experts: Lowering.experts,
    ops.Convolution: Lowering.convolution,
    ops.Recurrence: Lowering.recurrence,
    ops.Attention: Lowering.attention,
    ops.OutputRows: lambda to, op: lambda step, x: x.index_select(0, step.output_rows),
    ops.JoinRows: lambda to, op: lambda step, x: x.view(-1, op.width),
    ops.Unfold: lambda to, op: lambda step, x: signals.unfold(x, op.start, op.size),
    ops.LogMel: Lowering.log_mel,
}
