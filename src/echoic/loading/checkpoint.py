"""A model's tensors by name: from its files, or random ones."""

import hashlib
import math
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echoic.errors import CheckpointError
from echoic.graph.ops import DType, Floats, Weight
from echoic.inputs.files import read_model_json
from echoic.loading.hub import ModelFiles
from echoic.loading.safetensors import ELEMENT_BYTES, SafetensorsFile, StoredTensor

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES: dict[str, DType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_STORAGE: dict[DType, type[np.generic]] = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": np.uint16,
}
_SLAB_ELEMENTS = 1 << 20
_SLAB_ROW_MULTIPLE = 32


class Checkpoint(ABC):
    dtype: DType

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def matrix(self, name: str, rows: int, *columns: int) -> Weight:
        """Further dimensions, as a convolution has, are flattened into the columns."""

    @abstractmethod
    def stack(self, name: str, count: int, rows: int, columns: int) -> list[Weight]:
        """The matrices of a tensor of three dimensions."""

    @abstractmethod
    def vector(self, name: str, size: int) -> Floats: ...

    @abstractmethod
    def unused(self) -> list[str]:
        """The tensors that were never asked for."""

    @abstractmethod
    def digest(self) -> str: ...


class StoredCheckpoint(Checkpoint):
    def __init__(self, files: ModelFiles) -> None:
        self._name = files.name
        self._files = [SafetensorsFile(path) for path in _shards(files)]
        self._tensors: dict[str, StoredTensor] = {}
        for file in self._files:
            self._tensors |= file.tensors
        self._unused = set(self._tensors)
        elements: Counter[DType] = Counter({"bfloat16": 0})
        for tensor in self._tensors.values():
            elements[_DTYPES.get(tensor.dtype, "bfloat16")] += math.prod(tensor.shape)
        self.dtype = elements.most_common(1)[0][0]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def matrix(self, name: str, rows: int, *columns: int) -> Weight:
        return _weight(self._take(name, (rows, *columns)), rows, math.prod(columns))

    def stack(self, name: str, count: int, rows: int, columns: int) -> list[Weight]:
        tensor = self._take(name, (count, rows, columns))
        size = rows * columns * ELEMENT_BYTES[tensor.dtype]
        starts = range(tensor.offset, tensor.offset + count * size, size)
        return [_weight(tensor._replace(offset=start), rows, columns) for start in starts]

    def vector(self, name: str, size: int) -> Floats:
        weight = _weight(self._take(name, (size,)), 1, size)
        return widen(next(weight.slabs())[0])

    def unused(self) -> list[str]:
        return sorted(self._unused)

    def digest(self) -> str:
        return hashlib.sha256(" ".join(file.digest() for file in self._files).encode()).hexdigest()

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise CheckpointError(f"{self._name} lacks the tensor {name}")
        if tensor.dtype not in _DTYPES:
            kind = "FP8" if tensor.dtype.startswith("F8") else tensor.dtype
            raise CheckpointError(f"{name} is stored as {kind}; echoic reads bf16, fp16 and fp32")
        if tensor.shape != shape:
            raise CheckpointError(
                f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        self._unused.discard(name)
        return tensor


class DummyCheckpoint(Checkpoint):
    """Random weights that depend on their names alone."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype

    def __contains__(self, name: str) -> bool:
        return False

    def matrix(self, name: str, rows: int, *columns: int) -> Weight:
        width = math.prod(columns)
        return Weight(rows, width, "bfloat16", partial(_random_slabs, name, rows, width))

    def stack(self, name: str, count: int, rows: int, columns: int) -> list[Weight]:
        return [self.matrix(f"{name}.{index}", rows, columns) for index in range(count)]

    def vector(self, name: str, size: int) -> Floats:
        return np.full(size, 0 if name.endswith("bias") else 1, np.float32)

    def unused(self) -> list[str]:
        return []

    def digest(self) -> str:
        return "dummy"


def widen(stored: NDArray[Any]) -> Floats:
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)


def transposed(weight: Weight) -> Weight:
    def slabs() -> Iterator[NDArray[Any]]:
        whole, step = _read_whole(weight), _slab_rows(weight.rows)
        for first in range(0, weight.columns, step):
            # Copying the columns out first keeps the transposition within the cache.
            yield whole[:, first : first + step].copy().T

    return Weight(weight.columns, weight.rows, weight.dtype, slabs)


def reordered(weight: Weight, rows: NDArray[np.intp]) -> Weight:
    return replace(weight, slabs=lambda: iter([_read_whole(weight)[rows]]))


def to_array(weight: Weight) -> Floats:
    return widen(_read_whole(weight))


def from_array(values: Floats) -> Weight:
    return Weight(len(values), values.shape[1], "float32", lambda: iter([values]))


def _read_whole(weight: Weight) -> NDArray[Any]:
    whole, row = np.empty((weight.rows, weight.columns), _STORAGE[weight.dtype]), 0
    for slab in weight.slabs():
        whole[row : row + len(slab)] = slab
        row += len(slab)
    return whole


def same_weights(first: Weight, second: Weight) -> bool:
    pairs = zip(first.slabs(), second.slabs(), strict=True)
    return all(np.array_equal(widen(a), widen(b)) for a, b in pairs)


def _shards(files: ModelFiles) -> list[Path]:
    # Whichever is already there comes first, so that a cached model needs no network.
    for name in sorted((_SINGLE, _INDEX), key=lambda name: not (files.folder / name).exists()):
        path = files.find(name)
        if path and name == _SINGLE:
            return [path]
        if path:
            shards = read_model_json(path).get("weight_map")
            if not isinstance(shards, dict) or not shards:
                raise CheckpointError(f"{path} has no weight_map")
            names = sorted(set(map(str, shards.values())))
            if outside := [name for name in names if Path(name).name != name]:
                raise CheckpointError(f"{path} names a file in another folder: {outside[0]}")
            return [files.require(name) for name in names]
    raise files.missing(_SINGLE)


def _slab_rows(columns: int) -> int:
    return max(1, _SLAB_ELEMENTS // columns // _SLAB_ROW_MULTIPLE) * _SLAB_ROW_MULTIPLE


def _weight(tensor: StoredTensor, rows: int, columns: int) -> Weight:
    dtype = _DTYPES[tensor.dtype]

    def slabs() -> Iterator[NDArray[Any]]:
        buffer = np.empty((min(rows, _slab_rows(columns)), columns), _STORAGE[dtype])
        for first in range(0, rows, len(buffer)):
            slab = buffer[: rows - first]
            tensor.file.read_into(slab, tensor.offset + first * buffer[0].nbytes)
            yield slab

    return Weight(rows, columns, dtype, slabs)


def _random_slabs(name: str, rows: int, columns: int) -> Iterator[NDArray[Any]]:
    """Random signs and mantissas, under an exponent that keeps a row's length near 1."""
    generator = np.random.SFC64(zlib.crc32(name.encode()))
    exponent = 127 - (columns.bit_length() + 1) // 2
    for first in range(0, rows, _slab_rows(columns)):
        count = min(_slab_rows(columns), rows - first) * columns
        bits = generator.random_raw(-(-count // 4)).view(np.uint16)[:count]
        bits &= 0x807F
        bits |= exponent << 7
        yield bits.reshape(-1, columns)
