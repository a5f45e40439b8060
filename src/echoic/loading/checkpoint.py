"""The checkpoints that there are: safetensors files, and random weights."""

import hashlib
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echoic.errors import CheckpointError
from echoic.graph.weights import STORAGE, Checkpoint, DType, Weight, slab_rows
from echoic.inputs.files import read_model_json
from echoic.loading.hub import ModelFiles
from echoic.loading.safetensors import SafetensorsFile

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES: dict[str, DType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, files: ModelFiles) -> None:
        self._name = files.name
        self._files = [SafetensorsFile(path) for path in _shards(files)]
        self._tensors = {name: own for file in self._files for name, own in file.tensors.items()}
        self._unused = set(self._tensors)
        elements: Counter[DType] = Counter({"bfloat16": 0})
        for tensor in self._tensors.values():
            elements[_DTYPES.get(tensor.dtype, "bfloat16")] += math.prod(tensor.shape)
        self.dtype = elements.most_common(1)[0][0]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def find(self, name: str, *shape: int) -> Weight:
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
        return Weight(name, shape, _DTYPES[tensor.dtype])

    def stored_slabs(self, weight: Weight) -> Iterator[NDArray[Any]]:
        tensor, (rows, columns) = self._tensors[weight.name], weight.stored_size
        buffer = np.empty((min(rows, slab_rows(columns)), columns), STORAGE[weight.encoding])
        for first in range(0, rows, len(buffer)):
            slab, row = buffer[: rows - first], (weight.index or 0) * rows + first
            tensor.file.read_into(slab, tensor.offset + row * buffer[0].nbytes)
            yield slab

    def unused(self) -> list[str]:
        return sorted(self._unused)

    def digest(self) -> str:
        return hashlib.sha256(" ".join(file.digest() for file in self._files).encode()).hexdigest()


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
