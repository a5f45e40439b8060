"""Moves a rank's share of the weights to its device, at load and after an update."""

import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from echoic.backends.cpu.packing import Packing
from echoic.backends.torch import recoding
from echoic.backends.torch.kernels.levels import Factors
from echoic.backends.torch.kernels.matmul import DeviceMatrix, Pieces
from echoic.backends.torch.shards import Shard
from echoic.backends.torch.step import to_device
from echoic.graph.encodings import BLOCKS, row_bytes
from echoic.graph.weights import Checkpoint, DType, Matrix, Quantization, Weight

_Format = tuple[str, str]
"""With the name of the order that its inputs have."""


class DeviceWeights:
    """It refers to no back end: such a cycle would keep the weights past a shutdown."""

    def __init__(
        self, device: torch.device, dtype: DType, quantization: Quantization | None, shard: Shard
    ) -> None:
        self._device, self._dtype, self._shard = device, getattr(torch, dtype), shard
        self._packing, self._plain = partial(Packing, dtype, quantization), (dtype, "")
        self._coder = _Coder(device)
        self._fills: list[tuple[Sequence[Weight], Callable[[Checkpoint], None]]] = []
        self.packed: dict[Matrix, DeviceMatrix | Pieces] = {}

    def update(self, checkpoint: Checkpoint, names: Collection[str]) -> None:
        """All in place, since CUDA graphs point to it."""
        for weights, fill in self._fills:
            if any(own.name in names for own in weights):
                fill(checkpoint)

    def vector(self, checkpoint: Checkpoint, *weights: Weight, own: slice = slice(None)) -> Tensor:
        made = to_device(checkpoint.read(*weights)[own], self._device)
        self._fills.append((weights, partial(_fill_vector, made, weights, own)))
        return made

    def matrix(self, checkpoint: Checkpoint, matrix: Matrix) -> DeviceMatrix | Pieces:
        """Neighbouring parts that have one format become one piece."""
        if matrix not in self.packed:
            parts, rows = self._shard.part_of(matrix).parts, self._rows(matrix)
            runs = itertools.groupby(parts, partial(self._format, checkpoint, matrix))
            found, pieces = [(format, tuple(own)) for format, own in runs], []
            for format, own in found:
                piece = Matrix(own, matrix.biases, matrix.gated and len(found) == 1)
                pieces.append(self._stack(checkpoint, [piece], format, rows[: piece.size[0]])[0])
                rows = rows[piece.size[0] :]
            self.packed[matrix] = Pieces(pieces, matrix.gated) if pieces[1:] else pieces[0]
        return self.packed[matrix]

    def stack(
        self, checkpoint: Checkpoint, matrices: Sequence[Matrix], *, whole: bool = False
    ) -> DeviceMatrix:
        """Matrices of one shape in one tensor. Unless `whole`, the rank's rows of each."""
        formats = {self._format(checkpoint, m, part) for m in matrices for part in m.parts}
        if len(formats) > 1 or min(formats)[1]:
            names = ", ".join(sorted({own for own, _ in formats}))
            warnings.warn(
                f"experts in {names} run as {self._plain[0]}, because their formats or the orders "
                "of their inputs differ",
                stacklevel=1,
            )
            formats = {self._plain}
        own = matrices if whole else list(map(self._shard.part_of, matrices))
        rows = np.arange(matrices[0].size[0]) if whole else self._rows(matrices[0])
        made = self._stack(checkpoint, own, formats.pop(), rows)
        self.packed.update((matrix, made[number]) for number, matrix in enumerate(matrices))
        return made

    def _rows(self, matrix: Matrix) -> np.typing.NDArray[np.intp]:
        return np.concatenate([np.arange(own.start, own.stop) for own in self._shard.rows(matrix)])

    def _format(self, checkpoint: Checkpoint, matrix: Matrix, part: Weight) -> _Format:
        format = self._packing(checkpoint.scheme).format_of(part, matrix.precision)
        return self._plain if format[0] in get_args(DType) else format

    def _stack(
        self,
        checkpoint: Checkpoint,
        matrices: Sequence[Matrix],
        format: _Format,
        bias_rows: np.typing.NDArray[np.intp],
    ) -> DeviceMatrix:
        (rows, inputs), first = matrices[0].size, matrices[0]

        def room(like: Tensor | None) -> Tensor | None:
            return None if like is None else like.new_empty((len(matrices), rows, like.shape[1]))

        plain = torch.empty((0, inputs), dtype=self._dtype, device=self._device)
        levels, coding, factors = self._coder.blank(format[0], inputs) or (plain, None, Factors())
        made = DeviceMatrix(
            levels.new_empty((len(matrices), rows, levels.shape[1])),
            gated=first.gated,
            coding=coding,
            factors=Factors(*map(room, factors)),
            inputs=inputs,
        )
        if format[1]:
            made.order = to_device(checkpoint.input_order(first.parts[0]), self._device)
        if any(matrix.biases for matrix in matrices):
            made.bias = plain.new_zeros((len(matrices), rows), dtype=torch.float32)
        fills = []
        for number, matrix in enumerate(matrices):
            own, row = made[number], 0
            for part in matrix.parts:
                fills.append(((part,), partial(self._coder.fill, own, row, part, format[0])))
                row += part.size[0]
            if own.bias is not None and matrix.biases:
                fill = partial(_fill_vector, own.bias, matrix.biases, bias_rows)
                self._fills.append((matrix.biases, fill))
                fill(checkpoint)
        for _, fill_part in fills:
            fill_part(checkpoint)
        self._fills += fills
        return made


class _Coder:
    """Brings rows from a checkpoint into a format."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._quantizer = device, cache(recoding.Quantizer)

    def blank(self, format: str, inputs: int) -> recoding.Coded | None:
        """One row, which shows the shapes and the types of a quantized format."""
        if format in BLOCKS:
            row = np.zeros((1, row_bytes(format, inputs)), np.uint8)
            return recoding.from_blocks(to_device(row, self._device), format)
        if format in get_args(Quantization):
            return self._quantizer()(np.zeros((1, inputs), "f"), "float32", format, self._device)
        return None

    def fill(
        self, matrix: DeviceMatrix, row: int, part: Weight, format: str, checkpoint: Checkpoint
    ) -> None:
        for slab in self._slabs(checkpoint, part, format):
            for target, values in zip((matrix.weights, *matrix.factors), slab, strict=False):
                if target is not None and values is not None:
                    target[row : row + len(values)] = values
            row += len(slab[0])

    def _slabs(
        self, checkpoint: Checkpoint, part: Weight, format: str
    ) -> Iterator[tuple[Tensor, *tuple[Tensor | None, ...]]]:
        if format in BLOCKS:
            for blocks in checkpoint.blocks(part):
                coded = recoding.from_blocks(to_device(blocks, self._device), format)
                yield coded.levels, *coded.factors
            return
        for slab, dtype in checkpoint.slabs(part):
            if format in get_args(Quantization):
                coded = self._quantizer()(slab, dtype, format, self._device)
                yield coded.levels, *coded.factors
            else:
                yield (to_device(slab.view(np.uint8), self._device).view(getattr(torch, dtype)),)


def _fill_vector(
    vector: Tensor,
    weights: Sequence[Weight],
    places: slice | np.typing.NDArray[np.intp],
    checkpoint: Checkpoint,
) -> None:
    vector.copy_(torch.from_numpy(checkpoint.read(*weights)[places]))
