"""Reads and writes safetensors files a few megabytes at a time.

The `safetensors` library maps a whole file and copies whole tensors, which would double the memory
that loading takes; and its numpy interface has no bfloat16.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echoic.errors import CheckpointError
from echoic.graph.weights import DType
from echoic.loading.weight_file import WeightFile

_MAX_HEADER_BYTES = 100_000_000
_PAGE_BYTES = 4096
ELEMENTS: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
ELEMENTS |= {"I64": np.int64, "I32": np.int32, "I8": np.int8, "U8": np.uint8, "F8_E4M3": np.uint8}
"""Floats that numpy lacks are their bits."""
FLOAT_TYPES: dict[str, DType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class StoredTensor(NamedTuple):
    file: "SafetensorsFile"
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def read(self) -> NDArray[Any]:
        array = np.empty(math.prod(self.shape), ELEMENTS[self.dtype])
        self.file.read_into(array, self.offset)
        return array.reshape(self.shape)


class SafetensorsFile(WeightFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.metadata: Any = {}
        self.tensors = self._read_header()

    def _read_header(self) -> dict[str, StoredTensor]:
        size, prefix = self.size, self.read(0, 8)
        length = int.from_bytes(prefix, "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise CheckpointError(f"{self.path} is truncated, or is no safetensors file")
        start, tensors, used = 8 + length, {}, 0
        try:
            header = json.loads(self.read(8, length))
            self.metadata = header.pop("__metadata__", {})
            for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                dtype, shape = str(entry["dtype"]), tuple(entry["shape"])
                begin, end = entry["data_offsets"]
                if not all(type(n) is int and n >= 0 for n in (*shape, begin, end, end - begin)):
                    raise ValueError(f"the shape or the offsets of {name} are no sizes")
                element = dtype in ELEMENTS and np.dtype(ELEMENTS[dtype]).itemsize
                if element and end - begin != math.prod(shape) * element:
                    raise ValueError(f"the offsets of {name} do not match its shape")
                if begin != used:  # The format allows neither overlaps nor gaps.
                    raise ValueError(f"{name} does not begin where the tensor before it ends")
                tensors[name] = StoredTensor(self, dtype, shape, start + begin, end - begin)
                used = end
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{self.path} has a damaged header: {error}") from None
        if size != start + used:
            # A download that was resumed at the wrong place leaves too many.
            fault = "truncated" if size < start + used else "damaged"
            raise CheckpointError(
                f"{self.path} is {fault}: it has {size} bytes, and its header says {start + used}"
            )
        return tensors


def write_safetensors(
    path: Path, tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]
) -> str:
    """The tensors keep their order, from the start of a page on. Returns the file's SHA-256."""
    names = {np.dtype(own): name for name, own in reversed(ELEMENTS.items())}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, array in tensors.items():
        offsets = [end, end := end + array.nbytes]
        header[name] = {"dtype": names[array.dtype], "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _PAGE_BYTES)
    hasher = hashlib.sha256()
    parts: list[Any] = [len(text).to_bytes(8, "little"), text, *tensors.values()]
    with path.open("wb") as file:
        for data in parts:
            hasher.update(data)
            file.write(data)
    return hasher.hexdigest()
