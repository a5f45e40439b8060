"""The checkpoints that there are: safetensors files, and random weights."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echoic.errors import CheckpointError
from echoic.graph.weights import STORAGE, Checkpoint, DType, Weight, slab_rows
from echoic.inputs.files import read_model_json
from echoic.loading.hub import ModelFiles
from echoic.loading.safetensors import ELEMENTS, FLOAT_TYPES, SafetensorsFile, StoredTensor
from echoic.loading.weight_file import joint_digest

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_QUANTIZED = (".qweight", "_blocks", ".weight_scale", ".weight_scale_inv")


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, files: ModelFiles, folders: Sequence[str] = ()) -> None:
        """The tensors in further `folders` are named `folder/tensor`."""
        self.name = files.name
        self._files = [SafetensorsFile(files.require(name)) for name in _shards(files)]
        self.tensors = {name: own for file in self._files for name, own in file.tensors.items()}
        for folder in folders:
            self._files.append(file := SafetensorsFile(files.require(f"{folder}/{_SINGLE}")))
            self.tensors |= {f"{folder}/{name}": own for name, own in file.tensors.items()}
        self._unused = set(self.tensors)
        self.has_quantized_tensors = any(n.endswith(_QUANTIZED) for n in self.tensors)
        elements: Counter[DType] = Counter({"bfloat16": 0})
        for tensor in self.tensors.values():
            if tensor.dtype in FLOAT_TYPES or not self.has_quantized_tensors:
                elements[FLOAT_TYPES.get(tensor.dtype, "bfloat16")] += math.prod(tensor.shape)
        self.dtype = elements.most_common(1)[0][0]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def find(self, name: str, *shape: int) -> Weight:
        tensor = self.use(name)
        if tensor.dtype not in FLOAT_TYPES:
            kind = f"FP8 ({tensor.dtype})" if tensor.dtype.startswith("F8") else tensor.dtype
            raise CheckpointError(
                f"in {self.name}, {name} is stored as {kind}, and is of no scheme that echoic reads"
            )
        if tensor.shape != shape:
            raise self.wrong_shape(name, shape)
        return Weight(name, shape, FLOAT_TYPES[tensor.dtype])

    def use(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise CheckpointError(f"{self.name} lacks the tensor {name}")
        self._unused.discard(name)
        return self.tensors[name]

    def wrong_shape(self, name: str, shape: tuple[int, ...]) -> CheckpointError:
        return CheckpointError(
            f"in {self.name}, {name} has the shape {list(self.tensors[name].shape)}, "
            f"but config.json implies {list(shape)}"
        )

    def array(self, name: str, rows: slice | None = None, columns: int = 0) -> NDArray[Any]:
        """A tensor as it is stored, or some of its rows. Those are `columns` long, if given."""
        tensor = self.tensors[name]
        first, shape = 0, tensor.shape
        if rows:
            first, shape = rows.start, (rows.stop - rows.start, columns or shape[-1])
        array = np.empty(math.prod(shape), ELEMENTS[tensor.dtype])
        tensor.file.read_into(array, tensor.offset + (first and first * shape[1] * array.itemsize))
        return array.reshape(shape)

    def stored_slabs(self, weight: Weight) -> Iterator[NDArray[Any]]:
        tensor, (rows, columns) = self.tensors[weight.name], weight.stored_size
        buffer = np.empty((min(rows, slab_rows(columns)), columns), STORAGE[weight.encoding])
        for first in range(0, rows, len(buffer)):
            slab, row = buffer[: rows - first], (weight.index or 0) * rows + first
            tensor.file.read_into(slab, tensor.offset + row * buffer[0].nbytes)
            yield slab

    def unused(self) -> list[str]:
        return sorted(self._unused)

    def digest(self) -> str:
        return joint_digest(*(file.digest() for file in self._files))


class DummyCheckpoint(Checkpoint):
    """Random matrices that depend on their names alone. Biases are 0, and other vectors 1."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype

    def __contains__(self, name: str) -> bool:
        return False

    def find(self, name: str, *shape: int) -> Weight:
        return Weight(name, shape, "bfloat16" if shape[1:] else "float32")

    def stored_slabs(self, weight: Weight) -> Iterator[NDArray[Any]]:
        """Random signs and mantissas, under an exponent that keeps a row's length near 1."""
        if weight.encoding == "float32":
            yield np.full(weight.stored_size, not weight.name.endswith("bias"), np.float32)
            return
        if weight.index is not None and len(weight.shape) == 2:  # A saved model keeps them whole.
            yield np.concatenate([*self.stored_slabs(replace(weight, index=None))])[[weight.index]]
            return
        name = weight.name if weight.index is None else f"{weight.name}.{weight.index}"
        generator, (rows, columns) = np.random.SFC64(zlib.crc32(name.encode())), weight.stored_size
        for first in range(0, rows, slab_rows(columns)):
            count = min(slab_rows(columns), rows - first) * columns
            bits = generator.random_raw(-(-count // 4)).view(np.uint16)[:count]
            bits &= 0x807F
            bits |= 127 - (columns.bit_length() + 1) // 2 << 7
            yield bits.reshape(-1, columns)

    def digest(self) -> str:
        return "dummy"


def has_shards(files: ModelFiles) -> bool:
    """Whether all weights are on the disk."""
    is_begun = any((files.folder / name).exists() for name in (_SINGLE, _INDEX))
    return is_begun and all((files.folder / name).exists() for name in _shards(files))


def _shards(files: ModelFiles) -> list[str]:
    # Whichever is already there comes first, so that a cached model needs no network.
    for name in sorted((_SINGLE, _INDEX), key=lambda name: not (files.folder / name).exists()):
        path = files.find(name)
        if path and name == _SINGLE:
            return [name]
        if path:
            shards = read_model_json(path).get("weight_map")
            if not isinstance(shards, dict) or not shards:
                raise CheckpointError(f"{path} has no weight_map")
            names = sorted(set(map(str, shards.values())))
            if outside := [name for name in names if Path(name).name != name]:
                raise CheckpointError(f"{path} names a file in another folder: {outside[0]}")
            return names
    raise files.missing(_SINGLE)
