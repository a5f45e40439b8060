"""`Ops` for the CPU: packs weights, and records a forward pass as a native program."""

from collections.abc import Callable, Sequence

import numpy as np

from echoic.backends.cpu import _native
from echoic.graph.cost import Tally
from echoic.graph.ops import (
    Activation,
    DType,
    Floats,
    Matrix,
    Norm,
    Precision,
    Quantization,
    Rope,
    Routing,
    Tensor,
    Weight,
)

_NO_TENSOR = -1
_NO_BIAS = np.empty(0, np.float32)


class Recorder:
    def __init__(
        self,
        device: _native.Device,
        pages: _native.Pages,
        place: Callable[[int], tuple[int, int]],
        dtype: DType,
        quantization: Quantization | None,
    ) -> None:
        """`place` gives a layer's attention kind, and its layer among the pages of that kind."""
        self.program = _native.Program(device)
        self.tally = Tally()
        self.cross_kind = 0
        """Where a batch has the kind of cross-attention: after all others."""
        self._device = device
        self._pages = pages
        self._place = place
        self._formats: dict[Precision, str] = {
            "normal": quantization or dtype,
            "high": "int8" if quantization else dtype,
            "full": dtype,
        }
        self._sizes: dict[Matrix, int] = {}
        self._rotations: dict[tuple[Rope, int], int] = {}

    def matrix(
        self,
        parts: Sequence[Weight],
        *,
        bias: Floats | None = None,
        gated: bool = False,
        precision: Precision = "normal",
    ) -> Matrix:
        rows, columns = sum(part.rows for part in parts), parts[0].columns
        matrix = self._device.new_matrix(
            _native.Format[self._formats[precision]],
            rows // 2 if gated else rows,
            columns,
            gated,
            _NO_BIAS if bias is None else bias,
        )
        row = 0
        for part in parts:
            for slab in part.slabs():
                data = np.ascontiguousarray(slab).reshape(-1).view(np.uint8)
                self._device.pack(matrix, data, _native.Format[part.dtype], row, len(slab))
                row += len(slab)
        self.tally.weight_bytes += matrix.bytes
        self._sizes[matrix] = rows * columns
        return matrix

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        return Tensor(self.program.embed(table, scale))

    def features(self, width: int) -> Tensor:
        return Tensor(self.program.features(width))

    def join_rows(self, x: Tensor, count: int) -> Tensor:
        return Tensor(self.program.join_rows(x, count))

    def norm(self, x: Tensor, norm: Norm | None, *, residual: Tensor | None = None) -> Tensor:
        return Tensor(self.program.norm(x, _norm(norm), _tensor(residual)))

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        soft_cap: float = 0.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        self._count(matrix)
        function = _native.Activation[activation]
        return Tensor(
            self.program.linear(x, matrix, _norm(norm), function, soft_cap, _tensor(residual))
        )

    def experts(
        self,
        x: Tensor,
        router: Tensor,
        gate_and_up: Sequence[Matrix],
        down: Sequence[Matrix],
        *,
        top_k: int,
        routing: Routing,
        activation: Activation,
        residual: Tensor,
    ) -> Tensor:
        for matrix in (*gate_and_up[:top_k], *down[:top_k]):
            self._count(matrix)
        how = (top_k, _native.Routing[routing], _native.Activation[activation])
        return Tensor(self.program.experts(x, router, gate_and_up, down, *how, residual))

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
        kind, index = self._place(layer)
        rotation, norms = self._rotation(rope, kind), (_norm(query_norm), _norm(key_norm))
        flat = [] if bias is None else bias.reshape(-1).tolist()
        return Tensor(
            self.program.attention(
                qkv, rotation, self._pages, kind, index, heads, scale, soft_cap, *norms, flat
            )
        )

    def write_keys(self, keys_and_values: Tensor, layer: int) -> None:
        self.program.write_keys(keys_and_values, self._no_rotation(0), self._pages, 0, layer)

    def cross_attention(self, queries: Tensor, layer: int, *, heads: int, scale: float) -> Tensor:
        kind = self.cross_kind
        rotation = self._no_rotation(kind)
        return Tensor(
            self.program.cross_attention(queries, rotation, self._pages, kind, layer, heads, scale)
        )

    def embed_positions(self, table: Matrix, offset: int = 0) -> Tensor:
        return Tensor(self.program.embed_positions(table, offset))

    def unfold(self, x: Tensor, start: int, width: int) -> Tensor:
        return Tensor(self.program.unfold(x, start, width))

    def log_mel(self, samples: Tensor, filters: Floats) -> Tensor:
        return Tensor(self.program.log_mel(samples, filters.reshape(-1).tolist()))

    def output_rows(self, x: Tensor) -> Tensor:
        self.tally.all_rows = False
        return Tensor(self.program.output_rows(x))

    @property
    def kinds(self) -> int:
        return 1 + max(kind for _, kind in self._rotations)

    def _rotation(self, rope: Rope, kind: int) -> int:
        if (rope, kind) not in self._rotations:
            self._rotations[rope, kind] = self.program.rotation(
                rope.frequencies,
                rope.axes,
                rope.amplitude,
                rope.query_growth,
                rope.growth_period,
                kind,
            )
        return self._rotations[rope, kind]

    def _no_rotation(self, kind: int) -> int:
        return self._rotation(Rope.none(self._pages.head_size), kind)

    def _count(self, matrix: Matrix) -> None:
        self.tally.count(matrix.bytes, self._sizes[matrix])


def _norm(norm: Norm | None) -> _native.Norm:
    if norm is None:
        return _native.Norm()
    return _native.Norm(norm.weights, norm.epsilon, _NO_BIAS if norm.bias is None else norm.bias)


def _tensor(tensor: Tensor | None) -> int:
    return _NO_TENSOR if tensor is None else tensor
