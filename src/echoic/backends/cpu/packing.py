"""In which format each matrix is kept, and what that takes. No weight is read here."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from echoic.backends.cpu import _native
from echoic.errors import ConfigError
from echoic.graph.encodings import BLOCKS, row_bytes
from echoic.graph.graph import Graph
from echoic.graph.ops import Experts
from echoic.graph.weights import DType, Matrix, Precision, Quantization, Weight
from echoic.settings.identity import digest
from echoic.settings.machine import gigabytes, memory_with_swap

_UNIT = _native.ROW_PADDING


class Piece(NamedTuple):
    """Neighbouring parts of a matrix that have one format, and so become one native matrix."""

    parts: tuple[Weight, ...]
    format: str
    gated: bool

    @property
    def size(self) -> tuple[int, int]:
        return Matrix(self.parts).size

    @property
    def name(self) -> str:
        """A saved model keeps it under this name, so the spelling is fixed."""
        names = (
            part.name
            + (f"[{part.index}]" if part.index is not None else "")
            + (f"~{digest(*part.transforms).hex()[:8]}" if part.transforms else "")
            for part in self.parts
        )
        return f"{self.format} {'+'.join(names)}"

    @property
    def padded_rows(self) -> int:
        return self.size[0] + -self.size[0] % _UNIT

    @property
    def nbytes(self) -> int:
        columns = self.size[1] + -self.size[1] % _UNIT
        return self.padded_rows * _native.column_bytes(_native.Format[self.format], columns)


class Packing(NamedTuple):
    dtype: DType
    quantization: Quantization | None
    scheme: str
    """The checkpoint's. If it has one, weights stay as they are stored."""

    def pieces(self, matrix: Matrix, *, whole: bool = False) -> list[Piece]:
        """One that must stay `whole` is widened if its parts differ."""
        runs = itertools.groupby(matrix.parts, lambda p: self.format_of(p, matrix.precision))
        found = [(format, tuple(parts)) for (format, _), parts in runs]
        if len(found) > 1 and whole:
            found = [("float32", matrix.parts)]
        return [Piece(parts, format, matrix.gated and len(found) == 1) for format, parts in found]

    def all_pieces(self, graphs: Iterable[Graph]) -> Iterator[Piece]:
        matrices = {m: isinstance(op, Experts) for g in graphs for op in g.ops for m in op.matrices}
        for matrix, whole in matrices.items():
            yield from self.pieces(matrix, whole=whole)

    def weight_bytes(self, graphs: Iterable[Graph]) -> int:
        return sum(piece.nbytes for piece in self.all_pieces(graphs))

    def check_fit(self, name: str, graphs: Iterable[Graph]) -> None:
        if (needed := self.weight_bytes(graphs)) <= (memory := memory_with_swap()):
            return
        others = {'dtype="auto"': self._replace(dtype="bfloat16")}
        if not self.scheme:
            others = {'dtype="bfloat16"': self._replace(dtype="bfloat16")}
            others['quantization="int8"'] = Packing("bfloat16", "int8", "")
            others['quantization="int4"'] = Packing("bfloat16", "int4", "")
        sizes = ((setting, other.weight_bytes(graphs)) for setting, other in others.items())
        advice = next(
            (f"with {own} they would take {gigabytes(n)}" for own, n in sizes if n <= memory),
            f"use a smaller model, or a quantized file of under {gigabytes(memory)}",
        )
        raise ConfigError(
            f"the weights of {name} need {gigabytes(needed)}, and this process may use "
            f"{gigabytes(memory)}; {advice}"
        )

    def warn_of_widening(self, name: str, graphs: Iterable[Graph]) -> None:
        if not self.scheme or self.dtype == "float32":
            return
        pieces = (piece for piece in self.all_pieces(graphs) if piece.format == "float32")
        if parts := [part for piece in pieces for part in piece.parts if part.is_quantized]:
            stored = sum(p.size[0] * row_bytes(p.encoding, p.size[1]) for p in parts)
            widened = sum(p.size[0] * p.size[1] * 4 for p in parts)
            warnings.warn(
                f"{name} has weights in {', '.join(sorted({p.encoding for p in parts}))} that run "
                f"as float32: they take {gigabytes(widened)} instead of {gigabytes(stored)}",
                stacklevel=5,
            )

    def format_of(self, part: Weight, precision: Precision) -> tuple[str, str]:
        """With the name of the order that its inputs then have."""
        if not self.scheme:
            formats = {"normal": self.quantization, "high": self.quantization and "int8"}
            return formats.get(precision) or self.dtype, ""
        if self.dtype == "float32":
            return "float32", ""
        if part.keeps_blocks and part.encoding in BLOCKS:
            return part.encoding, part.order
        return "float32" if part.is_quantized else part.encoding, ""
