"""Weights as data: which of a checkpoint's tensors, changed in what way, go into which matrix."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echoic.graph.encodings import Bytes, decode

Floats = NDArray[np.float32]
DType = Literal["float32", "float16", "bfloat16"]
Quantization = Literal["int8", "int4"]
Precision = Literal["normal", "high", "full"]
"""Under quantization, a `high` matrix keeps 8 bits, and a `full` one is left as it is."""
Transform = Literal["rows", "columns", "transpose", "add", "scale", "exp"]
"""The first two take a tuple of places to pick, where -1 gives zeros. The last three give fp32."""

STORAGE: dict[str, Any] = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}


@dataclass(frozen=True)
class Weight:
    """A tensor as a matrix, in which a vector is one row. Without a name, it is all zeros."""

    name: str
    shape: tuple[int, ...]
    encoding: str = "float32"
    """A `DType`, or the name of a block in `encodings`."""
    index: int | None = None
    """Which matrix it is, of a stack along the first dimension."""
    transforms: tuple[tuple[Transform, Any], ...] = ()
    order: str = ""
    """Names the order of the columns within its blocks, if that is not their own."""

    def then(self, transform: Transform, argument: Any = None) -> "Weight":
        return replace(self, transforms=(*self.transforms, (transform, argument)))

    @property
    def is_quantized(self) -> bool:
        return self.encoding not in STORAGE

    @property
    def keeps_blocks(self) -> bool:
        """Whether it is quantized, and its transforms leave whole rows as they are."""
        return self.is_quantized and all(name == "rows" for name, _ in self.transforms)

    @property
    def stored_size(self) -> tuple[int, int]:
        """Rows and columns. A convolution's further dimensions are flattened into the columns."""
        first, *rest = self.shape[self.index is not None :] or (1,)
        return (first, math.prod(rest)) if rest else (1, first)

    @property
    def size(self) -> tuple[int, int]:
        """Rows and columns after the transforms."""
        rows, columns = self.stored_size
        for name, places in self.transforms:
            rows, columns = (columns, rows) if name == "transpose" else (rows, columns)
            rows = len(places) if name == "rows" else rows
            columns = len(places) if name == "columns" else columns
        return rows, columns


@dataclass(frozen=True)
class Matrix:
    """The parts' rows, end to end. A back end packs equal matrices once."""

    parts: tuple[Weight, ...]
    biases: tuple[Weight, ...] = ()
    gated: bool = False
    """The first half of its rows is a gate on the second."""
    precision: Precision = "normal"

    @property
    def size(self) -> tuple[int, int]:
        return sum(part.size[0] for part in self.parts), self.parts[0].size[1]


class Norm(NamedTuple):
    """RMS normalization, or with a bias, layer normalization."""

    weights: Weight
    epsilon: float
    bias: Weight | None = None

    def scaled(self, scale: float) -> "Norm":
        """An RMS norm whose result is so many times as large."""
        return self._replace(weights=self.weights.then("scale", scale))

    def picked(self, places: Iterable[int]) -> "Norm":
        """An RMS norm with the weights from these places."""
        return self._replace(weights=self.weights.then("columns", tuple(places)))


class Checkpoint(ABC):
    """Where weights come from. A format gives the stored values, and this class transforms them."""

    dtype: DType
    """That of most of its elements, or the one that suits its quantized ones."""
    scheme = ""
    """How it is quantized, if it is: a method's name, or the commonest encoding."""
    is_packed = False
    """Its matrices come from `packed`, in the CPU back end's layouts."""

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def find(self, name: str, *shape: int) -> Weight:
        """Reads no value. Raises if the tensor is missing or has another shape."""

    @abstractmethod
    def stored_slabs(self, weight: Weight) -> Iterator[NDArray[Any]]:
        """Runs of whole rows in their `STORAGE` or as blocks, each valid until the next."""

    @abstractmethod
    def digest(self) -> str: ...

    def unused(self) -> list[str]:
        """The tensors that `find` was never asked for."""
        return []

    def input_order(self, weight: Weight) -> NDArray[Any]:
        """For a weight with an `order`: the column that each place in its blocks holds."""
        raise NotImplementedError

    def packed(self, name: str, kind: Any, count: int) -> NDArray[Any]:
        """A mapped array, if it `is_packed`. Raises if that is missing or has another size."""
        raise NotImplementedError

    def are_equal(self, first: Matrix, second: Matrix) -> bool:
        """Reads until they differ."""
        pairs = zip(self.slabs(*first.parts), self.slabs(*second.parts), strict=True)
        return all(np.array_equal(widen(a), widen(b)) for (a, _), (b, _) in pairs)

    def blocks(self, *weights: Weight) -> Iterator[Bytes]:
        """The rows of weights that keep their blocks."""
        for weight in weights:
            if not weight.transforms:
                yield from self.stored_slabs(weight)
                continue
            whole = np.concatenate([slab.copy() for slab in self.stored_slabs(weight)])
            for _, places in weight.transforms:
                whole = pick(whole, places, 0)
            yield whole

    def slabs(self, *weights: Weight) -> Iterator[tuple[NDArray[Any], str]]:
        """The weights' transformed rows as floats, with their type, a few megabytes at a time."""
        for weight in weights:
            dtype = "float32" if weight.is_quantized else weight.encoding
            if weight.name and not weight.transforms:
                yield from ((slab, dtype) for slab in self._float_slabs(weight))
                continue
            whole = self._transformed(weight, dtype)
            dtype = "float32" if whole.dtype == np.float32 else dtype
            for first in range(0, len(whole), step := slab_rows(whole.shape[1])):
                # Copying in memory order first keeps a transposition within the cache.
                yield np.ascontiguousarray(whole[first : first + step].copy("K")), dtype

    def read(self, *weights: Weight | None) -> Floats:
        """Small weights, end to end as one vector."""
        slabs = [widen(slab).ravel() for slab, _ in self.slabs(*filter(None, weights))]
        return np.concatenate(slabs) if slabs else np.empty(0, np.float32)

    def _float_slabs(self, weight: Weight) -> Iterator[NDArray[Any]]:
        if not weight.is_quantized:
            return self.stored_slabs(weight)
        columns = np.arange(weight.stored_size[1])
        places = np.argsort(self.input_order(weight)) if weight.order else columns
        return (decode(own, weight.encoding).take(places, 1) for own in self.stored_slabs(weight))

    def _transformed(self, weight: Weight, dtype: str) -> NDArray[Any]:
        whole, row = np.zeros(weight.stored_size, STORAGE[dtype]), 0
        for slab in self._float_slabs(weight) if weight.name else ():
            whole[row : (row := row + len(slab))] = slab
        for name, argument in weight.transforms:
            if name == "transpose":
                whole = whole.T
            elif name == "add":
                whole = widen(whole) + np.float32(argument)
            elif name == "scale":
                whole = widen(whole) * np.float32(argument)
            elif name == "exp":  # In decimal, because numpy's differs between CPUs.
                powers = [Context(traps=[]).exp(Decimal(x)) for x in widen(whole).ravel().tolist()]
                whole = np.array(list(map(float, powers)), np.float32).reshape(whole.shape)
            else:
                whole = pick(whole, argument, int(name == "columns"))
        return whole


def pick(whole: NDArray[Any], places: tuple[int, ...], axis: int) -> NDArray[Any]:
    picked = whole.take(places, axis)
    picked.swapaxes(0, axis)[np.less(places, 0)] = 0
    return picked


def slab_rows(columns: int) -> int:
    """A multiple of 32, with about a million elements."""
    return max(1, (1 << 20) // columns // 32) * 32


def widen(stored: NDArray[Any]) -> Floats:
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)
