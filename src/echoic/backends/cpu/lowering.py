"""Each op as calls that record a native program. Weights are packed in the order of their use."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate
from typing import cast, get_args

import numpy as np

from echoic.backends.base import Backend
from echoic.backends.cpu import _native
from echoic.backends.cpu.packing import Packing, Piece
from echoic.graph import ops
from echoic.graph.batch import MAX_ENCODER_ROWS, SCRATCH_BLOCK
from echoic.graph.encodings import BLOCKS
from echoic.graph.graph import Graph
from echoic.graph.ops import Op, Rope
from echoic.graph.weights import Checkpoint, Floats, Matrix, Norm, Quantization, Weight

_NONE = -1  # In place of a tensor's number.


class PackedMatrix(list[tuple[Piece, _native.Matrix]]):
    @property
    def nbytes(self) -> int:
        return sum(own.nbytes for _, own in self)


class Lowering:
    """A method gets its op, and its inputs' numbers by name. It returns its result's number."""

    def __init__(
        self, backend: Backend, device: _native.Device, pool: _native.Pages, checkpoint: Checkpoint
    ) -> None:
        self._backend, self._device, self._pool = backend, device, pool
        self.program, self._checkpoint = _native.Program(device), checkpoint
        self._packing = Packing(backend.plan.dtype, backend.plan.quantization, checkpoint.scheme)
        self._rotations: dict[tuple[Rope, int], int] = {}
        self._pages: dict[object, _native.Pages] = {}

    def lower(self, graph: Graph) -> _native.Program:
        numbers: dict[Op, int] = {}
        for op in graph.ops:
            inputs = {name: numbers[x] for name, x in op.inputs.items()}
            numbers[op] = LOWERINGS[type(op)](self, op, **inputs)
        self.program.finish([numbers[op] for op in graph.results.values()])
        return self.program

    def repack(self, names: Collection[str]) -> None:
        """A row is packed from its own values alone, so a fused matrix's other parts can stay."""
        for matrix, pieces in self._backend.packed.items():
            bias, first = self._checkpoint.read(*matrix.biases), 0
            for piece, native in pieces:
                native.set_bias(bias[first : (first := first + piece.size[0])])
                starts = accumulate((part.size[0] for part in piece.parts), initial=0)
                for part, row in zip(piece.parts, starts, strict=False):
                    if part.name in names:
                        self._fill(native, piece.format, [part], row)

    def linear(self, op: ops.Linear, x: int, residual: int = _NONE) -> int:
        norm, activation = self._norm(op.norm), _native.Activation[op.activation]
        first, *others = (own for _, own in self._pieces(op.matrix))
        if not others:
            return self.program.linear(x, first, norm, activation, op.soft_cap, residual)
        # Parts in different formats are multiplied apart.
        none, multiplier = _native.Activation.none, _NONE
        if op.matrix.gated:
            (up,) = others
            multiplier, others = self.program.linear(x, up, norm, none, 0, _NONE), []
        assert not (op.soft_cap and op.matrix.gated)
        how = norm, activation, op.soft_cap, _NONE
        products = [self.program.linear(x, own, *how) for own in (first, *others)]
        x = self.program.concatenate(products) if others else products[0]
        if multiplier == residual == _NONE:
            return x
        return self.program.elementwise(x, _native.Norm(), 1, none, 1, multiplier, residual)

    def grouped_linear(self, op: ops.GroupedLinear, x: int) -> int:
        size, plain = op.groups[0].size[1], (_native.Norm(), _native.Activation.none, 0, _NONE)
        products = [
            self.program.linear(self.program.columns(x, n * size, size), self.matrix(own), *plain)
            for n, own in enumerate(op.groups)
        ]
        return self.program.concatenate(products)

    def elementwise(
        self, op: ops.Elementwise, x: int, multiplier: int = _NONE, residual: int = _NONE
    ) -> int:
        how = self._norm(op.norm), op.groups, _native.Activation[op.activation], op.scale
        return self.program.elementwise(x, *how, multiplier, residual)

    def experts(self, op: ops.Experts, x: int, router: int, residual: int) -> int:
        pairs = [list(map(self.matrix, pair)) for pair in zip(op.gate_and_up, op.down, strict=True)]
        gate_and_up, down = zip(*pairs, strict=True)
        how = op.top_k, _native.Routing[op.routing], _native.Activation[op.activation]
        weighing = self._checkpoint.read(op.choice_bias), op.epsilon, op.scale
        grouping = self._checkpoint.read(op.expert_scales), op.groups, op.top_groups
        return self.program.experts(
            x, router, gate_and_up, down, *how, *weighing, *grouping, residual
        )

    def convolution(self, op: ops.Convolution, x: int) -> int:
        place, read = self._backend.layout.place_state(op), self._checkpoint.read
        how = op.taps, read(op.filters), read(op.bias), _native.Activation[op.activation]
        return self.program.convolution(x, self._pool, place, *how)

    def recurrence(self, op: ops.Recurrence, x: int, gates: int) -> int:
        place, read = self._backend.layout.place_state(op), self._checkpoint.read
        shape = op.heads, op.groups, op.key_size, op.width // op.heads, op.tiled
        vectors = read(op.rates), read(op.step_bias), read(op.skip)
        is_delta = op.rule == "delta"
        return self.program.recurrence(x, gates, self._pool, place, is_delta, *shape, *vectors)

    def attention(self, op: ops.Attention, x: int) -> int:
        (kind, layer), rope = self._backend.layout.place(op), op.rope or Rope.none(op.head_size)
        if (rope, kind) not in self._rotations:
            self._rotations[rope, kind] = self.program.rotation(**vars(rope), kind=kind)
        rotation, pages = self._rotations[rope, kind], self._pages_of(op, kind)
        norms = self._norm(op.query_norm), self._norm(op.key_norm)
        bias, sinks = self._checkpoint.read(op.bias), self._checkpoint.read(op.sink_logits)
        how = op.heads, op.scale, op.soft_cap, *norms, bias, sinks, op.pages == "cross"
        return self.program.attention(x, rotation, pages, kind, layer, *how)

    def numbers(self, *weights: Weight) -> list[float]:
        return list(map(float, self._checkpoint.read(*weights)))

    def matrix(self, matrix: Matrix) -> _native.Matrix:
        return self._pieces(matrix, whole=True)[0][1]

    def _pieces(self, matrix: Matrix, *, whole: bool = False) -> "PackedMatrix":
        if (packed := self._backend.packed.get(matrix)) is None:
            self._backend.packed[matrix] = packed = PackedMatrix()
            bias, row = self._checkpoint.read(*matrix.biases), 0
            for piece in self._packing.pieces(matrix, whole=whole):
                packed.append((piece, self._pack(piece, bias[row : (row := row + piece.size[0])])))
        return cast(PackedMatrix, packed)

    def _pack(self, piece: Piece, bias: Floats) -> _native.Matrix:
        checkpoint, (rows, columns), first = self._checkpoint, piece.size, piece.parts[0]
        has_blocks = piece.format in BLOCKS
        order = checkpoint.input_order(first).tolist() if has_blocks and first.order else []
        shape = rows // (1 + piece.gated), columns, piece.gated
        make = partial(self._device.new_matrix, _native.Format[piece.format], *shape, bias, order)
        if checkpoint.is_packed:
            memory, scales = checkpoint.packed(piece.name, np.uint8, piece.nbytes), None
            if piece.format in get_args(Quantization):
                scales = checkpoint.packed(f"scales {piece.name}", np.float32, piece.padded_rows)
            return make(memory, scales)
        self._fill(made := make(), piece.format, piece.parts, 0)
        return made

    def _fill(self, native: _native.Matrix, own: str, parts: Sequence[Weight], row: int) -> None:
        """`own` is the matrix's format."""
        blocks = ((slab, own) for slab in self._checkpoint.blocks(*parts))
        for slab, format in blocks if own in BLOCKS else self._checkpoint.slabs(*parts):
            data = slab.reshape(-1).view(np.uint8)
            self._device.pack(native, data, _native.Format[format], row, len(slab))
            row += len(slab)

    def _norm(self, norm: Norm | None) -> _native.Norm:
        weights, epsilon, bias = norm or (None, 0.0, None)
        return _native.Norm(self._checkpoint.read(weights), epsilon, self._checkpoint.read(bias))

    def _pages_of(self, op: ops.Attention, number: int) -> _native.Pages:
        """A kind's view of the pool, or the pages that an encoder's layers of one shape share."""
        key = (op.kv_heads, op.head_size) if op.pages == "scratch" else (number,)
        if key not in self._pages and op.pages == "scratch":
            shape = MAX_ENCODER_ROWS // SCRATCH_BLOCK, 1, op.kv_heads, op.head_size, SCRATCH_BLOCK
            self._pages[key] = _native.Pages(_native.Format[self._backend.plan.dtype], *shape)
        elif key not in self._pages:
            kind = self._backend.layout.all_kinds[number]
            self._pages[key] = self._pool.view(kind.layers_per_page, kind.kv_heads, kind.head_size)
        return self._pages[key]


LOWERINGS: dict[type[Op], Callable[..., int]] = {
    ops.Features: lambda to, op: to.program.features(op.size),
    ops.Embed: lambda to, op: to.program.embed(to.matrix(op.table), op.scale, op.takes_media),
    ops.MediaColumns: lambda to, op: to.program.media_columns(op.start, op.size),
    ops.EmbedPositions: lambda to, op: to.program.embed_positions(to.matrix(op.table), op.offset),
    ops.Linear: Lowering.linear,
    ops.GroupedLinear: Lowering.grouped_linear,
    ops.Pick: lambda to, op, x: to.program.pick(x, op.places),
    ops.Constant: lambda to, op, x: to.program.constant(x, to.numbers(op.values)),
    ops.Clamp: lambda to, op, x: to.program.clamp(x, *to.numbers(op.least, op.most)),
    ops.Elementwise: Lowering.elementwise,
    ops.Columns: lambda to, op, x: to.program.columns(x, op.start, op.size),
    ops.Concatenate: lambda to, op, x, right: to.program.concatenate([x, right]),
    ops.Experts: Lowering.experts,
    ops.Convolution: Lowering.convolution,
    ops.Recurrence: Lowering.recurrence,
    ops.Attention: Lowering.attention,
    ops.OutputRows: lambda to, op, x: to.program.output_rows(x),
    ops.JoinRows: lambda to, op, x: to.program.join_rows(x, op.count),
    ops.Unfold: lambda to, op, x: to.program.unfold(x, op.start, op.size),
    ops.LogMel: lambda to, op, x: to.program.log_mel(x, op.filters.ravel().tolist()),
}
