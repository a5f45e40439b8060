"""`Ops` for PyTorch: moves weights to the device, and records a forward pass as kernel launches."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from echoic.backends.torch import signals
from echoic.backends.torch.flashinfer_attention import FlashInfer
from echoic.backends.torch.kernels.attention import attend
from echoic.backends.torch.kernels.experts import mix_experts
from echoic.backends.torch.kernels.matmul import DeviceMatrix, matmul
from echoic.backends.torch.kernels.norm import NO_NORM, DeviceNorm, narrow, normalize
from echoic.backends.torch.kernels.paging import LayerPages
from echoic.backends.torch.kernels.rope import DeviceRope, Rotation, rotate_and_write
from echoic.backends.torch.program import Program
from echoic.backends.torch.step import Step, to_device
from echoic.graph.attention import PageLayout
from echoic.graph.cost import Tally
from echoic.graph.ops import Activation, Floats, Norm, Ops, Precision, Rope, Routing, Tensor, Weight


class Recorder:
    """No op refers back to it: such a cycle would keep the weights past a shutdown."""

    def __init__(
        self,
        forward: Callable[[Ops], Tensor],
        device: torch.device,
        dtype: torch.dtype,
        head_size: int,
        layout: PageLayout | None = None,
        flashinfer: FlashInfer | None = None,
    ) -> None:
        """Without a layout it records an encoder, whose layers share one layer of pages."""
        self.program = Program()
        self.tally = Tally()
        self.heads = 1
        """The most query heads of any layer."""
        self.feature_width, self.joined_rows = 0, 1
        self._device, self._dtype, self._head_size = device, dtype, head_size
        self._layout, self._flashinfer = layout, flashinfer
        self._ropes: dict[Rope, DeviceRope] = {}
        self.program.result = forward(self)

    def matrix(
        self,
        parts: Sequence[Weight],
        *,
        bias: Floats | None = None,
        gated: bool = False,
        precision: Precision = "normal",
    ) -> DeviceMatrix:
        shape = sum(part.rows for part in parts), parts[0].columns
        weights, row = torch.empty(shape, dtype=self._dtype, device=self._device), 0
        for part in parts:
            for slab in part.slabs():
                data = to_device(np.ascontiguousarray(slab).view(np.uint8), self._device)
                weights[row : row + len(slab)] = data.view(getattr(torch, part.dtype))
                row += len(slab)
        self.tally.weight_bytes += weights.nbytes
        return DeviceMatrix(weights, self._floats(bias), gated)

    def embed(self, table: DeviceMatrix, scale: float = 1.0) -> Tensor:
        def run(step: Step) -> torch.Tensor:
            x, batch = table.weights.index_select(0, step.tokens).float(), step.batch
            if scale != 1:
                x *= scale
            if batch.feature_rows:
                x[list(batch.feature_rows)] = _features(step)
            return x

        return self.program.record(table.weights.shape[1], run)

    def embed_positions(self, table: DeviceMatrix, offset: int = 0) -> Tensor:
        return self.program.record(
            table.weights.shape[1],
            lambda step: table.weights.index_select(0, step.positions[:, 0] + offset).float(),
        )

    def features(self, width: int) -> Tensor:
        self.feature_width = width
        return self.program.record(width, _features)

    def join_rows(self, x: Tensor, count: int) -> Tensor:
        width, self.joined_rows = self.program.widths[x] * count, self.joined_rows * count
        return self.program.record(width, lambda _, rows: rows.view(-1, width), x)

    def output_rows(self, x: Tensor) -> Tensor:
        self.tally.all_rows = False
        return self.program.record(
            self.program.widths[x], lambda step, rows: rows.index_select(0, step.output_rows), x
        )

    def unfold(self, x: Tensor, start: int, width: int) -> Tensor:
        return self.program.record(width, lambda _, rows: signals.unfold(rows, start, width), x)

    def log_mel(self, samples: Tensor, filters: Floats) -> Tensor:
        width, own = (
            self.program.widths[samples] // signals.HOP * len(filters),
            self._floats(filters),
        )
        return self.program.record(width, lambda _, rows: signals.log_mel(rows, own), samples)

    def norm(self, x: Tensor, norm: Norm | None, *, residual: Tensor | None = None) -> Tensor:
        own = self._norm(norm)
        return self.program.record(
            self.program.widths[x], lambda _, rows, added: normalize(rows, own, added), x, residual
        )

    def linear(
        self,
        x: Tensor,
        matrix: DeviceMatrix,
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        soft_cap: float = 0.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        own = self._norm(norm)

        def run(step: Step, rows: torch.Tensor, added: torch.Tensor | None) -> torch.Tensor:
            operand = narrow(rows, own, matrix.weights.dtype)
            return matmul(operand, matrix, activation=activation, cap=soft_cap, residual=added)

        self._count(matrix)
        return self.program.record(len(matrix.weights) // (1 + matrix.gated), run, x, residual)

    def experts(
        self,
        x: Tensor,
        router: Tensor,
        gate_and_up: Sequence[DeviceMatrix],
        down: Sequence[DeviceMatrix],
        *,
        top_k: int,
        routing: Routing,
        activation: Activation,
        residual: Tensor,
    ) -> Tensor:
        for matrix in (*gate_and_up[:top_k], *down[:top_k]):
            self._count(matrix)
        first, second = _stack(gate_and_up), _stack(down)

        def run(
            step: Step, rows: torch.Tensor, logits: torch.Tensor, added: torch.Tensor
        ) -> torch.Tensor:
            return mix_experts(rows, logits, added, first, second, top_k, routing, activation)

        return self.program.record(self.program.widths[x], run, x, router, residual)

    def attention(
        self,
        qkv: Tensor,
        layer: int,
        *,
        heads: int,
        scale: float,
        rope: Rope,
        soft_cap: float = 0.0,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        bias: Floats | None = None,
    ) -> Tensor:
        kind, index = self._layout.place(layer) if self._layout else (layer, 0)
        rotation = self._rotation(rope, kind)
        norms, own_bias = (self._norm(query_norm), self._norm(key_norm)), self._floats(bias)
        self.heads = max(self.heads, heads)
        flashinfer = None
        if self._flashinfer and bias is None:
            flashinfer = self._flashinfer.for_layer(kind, scale, soft_cap)

        def run(step: Step, rows: torch.Tensor) -> torch.Tensor:
            pages = LayerPages(step.pool, step.kinds[kind], index)
            queries = rotate_and_write(rows, heads, pages, step.slots, rotation(step), *norms)
            if flashinfer:
                return flashinfer(step, queries, pages)
            return attend(queries, pages, scale, soft_cap, own_bias)

        return self.program.record(heads * self._head_size, run, qkv)

    def write_keys(self, keys_and_values: Tensor, layer: int) -> None:
        def run(step: Step, rows: torch.Tensor) -> torch.Tensor:
            return rotate_and_write(
                rows, 0, LayerPages(step.pool, step.kinds[0], layer), step.slots
            )

        self.program.record(0, run, keys_and_values)

    def cross_attention(self, queries: Tensor, layer: int, *, heads: int, scale: float) -> Tensor:
        def run(step: Step, rows: torch.Tensor) -> torch.Tensor:
            pages = LayerPages(step.pool, step.kinds[-1], layer)
            narrowed = rotate_and_write(rows, heads, pages, step.slots)
            signals.watch(narrowed, pages, scale, step.batch)
            return attend(narrowed, pages, scale)

        return self.program.record(heads * self._head_size, run, queries)

    def _rotation(self, rope: Rope, kind: int) -> Callable[[Step], Rotation | None]:
        has_sinks = bool(self._layout and self._layout.kinds[kind].sinks)
        if rope == Rope.none(self._head_size) and not has_sinks:
            return lambda step: None
        if rope not in self._ropes:
            self._ropes[rope] = DeviceRope(rope, self._device)
        own = self._ropes[rope]
        key = own, has_sinks and (kind,)

        def find(step: Step) -> Any:
            if key not in step.shared:
                leads = step.kinds[kind].keys[:, 3] if has_sinks else None
                step.shared[key] = own.at(step.positions, leads)
            return step.shared[key]

        return find

    def _floats(self, values: Floats | None) -> torch.Tensor | None:
        return None if values is None else to_device(values, self._device).float()

    def _norm(self, norm: Norm | None) -> DeviceNorm:
        if norm is None:
            return NO_NORM
        return DeviceNorm(self._floats(norm.weights), self._floats(norm.bias), float(norm.epsilon))

    def _count(self, matrix: DeviceMatrix) -> None:
        self.tally.count(matrix.weights.nbytes, matrix.weights.numel())


def _features(step: Step) -> torch.Tensor:
    assert step.batch.features is not None
    return to_device(step.batch.features, step.pool.device)


def _stack(matrices: Sequence[DeviceMatrix]) -> DeviceMatrix:
    weights, biases = torch.stack([matrix.weights for matrix in matrices]), None
    if any(matrix.bias is not None for matrix in matrices):
        none = weights.new_zeros(weights.shape[1], dtype=torch.float32)
        biases = torch.stack([none if matrix.bias is None else matrix.bias for matrix in matrices])
    return DeviceMatrix(weights, biases, matrices[0].gated)
