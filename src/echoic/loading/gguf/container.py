"""Reads the header of a GGUF file.

The `gguf` package's reader takes seconds for a vocabulary, and trusts the counts in a file.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from echoic.errors import CheckpointError
from echoic.graph.encodings import BLOCKS, Block
from echoic.loading.weight_file import WeightFile

MAGIC = b"GGUF"
_MAX_HEADER_BYTES, _MAX_ENTRIES, _MAX_STRINGS = 1 << 27, 1 << 17, 1 << 21
_MAX_NAME_BYTES, _MAX_RANK = 65_535, 4
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TYPES = {0: "float32", 1: "float16", 30: "bfloat16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1"}
_TYPES |= {8: "Q8_0", 10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 20: "IQ4_NL"}
_TYPES |= {23: "IQ4_XS", 39: "MXFP4", 40: "NVFP4"}
_STORED = BLOCKS | {"float32": Block(1, 4), "float16": Block(1, 2), "bfloat16": Block(1, 2)}
_STORED["NVFP4"] = Block(64, 36)  # Its factor is a tensor of its own.


class Tensor(NamedTuple):
    file: WeightFile
    encoding: str
    shape: tuple[int, ...]
    """The outermost dimension first."""
    offset: int
    size: int


class GgufFile(WeightFile):
    """Arrays of numbers among its `metadata` are numpy's."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if self.size < len(MAGIC) or self.read(0, len(MAGIC)) != MAGIC:
            raise CheckpointError(f"{path} is no GGUF file: it does not begin with GGUF")
        try:
            with self.map(min(self.size, _MAX_HEADER_BYTES)) as data:
                self._read_header(_Cursor(data))
        except (struct.error, EOFError):
            raise CheckpointError(
                f"{path} is truncated or damaged: its header runs past the end"
            ) from None
        except CheckpointError:
            raise
        except (ValueError, OSError) as error:
            raise CheckpointError(f"{path} has a damaged header: {error}") from None

    def _read_header(self, cursor: "_Cursor") -> None:
        _, version = cursor.take("4sI")
        if version not in (2, 3):
            what = "big-endian" if version and not version & 0xFFFF else f"of version {version}"
            raise CheckpointError(
                f"{self.path} is {what}; echoic reads GGUF 2 and 3, little-endian"
            )
        tensor_count, key_count = cursor.take("QQ")
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise ValueError(f"it claims {tensor_count} tensors and {key_count} keys")
        self.metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := cursor.name()) in self.metadata:
                raise ValueError(f"the key {key!r:.100} comes twice")
            self.metadata[key] = cursor.value(*cursor.take("I"))
        tensors = [self._read_tensor(cursor) for _ in range(tensor_count)]
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
            raise ValueError(f"general.alignment={alignment!r:.100} is no power of two")
        self.tensors: dict[str, Tensor] = {}
        start = end = cursor.at + -cursor.at % alignment
        for name, tensor in sorted(tensors, key=lambda item: item[1].offset):
            if name in self.tensors or start + tensor.offset != end + -end % alignment:
                raise ValueError(f"{name!r:.100} does not follow the tensor before it")
            self.tensors[name] = tensor._replace(offset=start + tensor.offset)
            end = start + tensor.offset + tensor.size
        if tensors and not end <= self.size <= end + -end % alignment:
            fault = "truncated" if self.size < end else "damaged"
            raise CheckpointError(
                f"{self.path} is {fault}: it has {self.size} bytes, and its header says {end}"
            )

    def _read_tensor(self, cursor: "_Cursor") -> tuple[str, Tensor]:
        name, (rank,) = cursor.name(), cursor.take("I")
        if not 0 < rank <= _MAX_RANK:
            raise ValueError(f"{name!r:.100} has {rank} dimensions")
        *shape, type_id, offset = cursor.take(f"{rank}QIQ")
        encoding, block = _find_type(type_id)
        if not block:
            raise CheckpointError(
                f"{self.path} stores {name!r:.100} as {encoding}, which echoic cannot decode"
            )
        if shape[0] % block.weights or not all(shape):
            raise ValueError(f"the shape {shape[::-1]} of {name!r:.100} does not fit {encoding}")
        size = math.prod(shape) // block.weights * block.bytes
        return name, Tensor(self, encoding, tuple(shape[::-1]), offset, size)


def _find_type(type_id: int) -> tuple[str, Block | None]:
    """Its name, and its block if it can be decoded."""
    if type_id in _TYPES:
        return _TYPES[type_id], _STORED[_TYPES[type_id]]
    import gguf

    name = f"type {type_id}"
    try:
        name = (known := gguf.GGMLQuantizationType(type_id)).name
        block = Block(*gguf.GGML_QUANT_SIZES[known])
        gguf.quants.dequantize(np.zeros((1, block.bytes), np.uint8), known)
    except (ValueError, NotImplementedError):
        return name, None
    return name, block


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.at, self._strings_left = data, 0, _MAX_STRINGS

    def take(self, format: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{format}", self._data, self.at)
        self.at += struct.calcsize(f"<{format}")
        return values

    def name(self) -> str:
        if (length := self.take("Q")[0]) > _MAX_NAME_BYTES:
            raise ValueError(f"a name has {length} bytes")
        return self._bytes(length).decode()

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._strings(1)[0]
        if kind != _ARRAY:
            (number,) = self.take(format := _format(kind))
            # The shortest decimal of a float32 is what its config.json had.
            return float(str(np.float32(number))) if format == "f" else number
        kind, count = self.take("IQ")
        if kind == _STRING:
            return self._strings(count)
        element = np.dtype(f"<{_format(kind)}")
        return np.frombuffer(self._bytes(count * element.itemsize), element)

    def _bytes(self, count: int) -> bytes:
        if (end := self.at + count) > len(self._data):
            raise EOFError
        start, self.at = self.at, end
        return self._data[start:end]

    def _strings(self, count: int) -> list[str]:
        self._strings_left -= count
        if self._strings_left < 0:
            raise ValueError(f"it claims more than {_MAX_STRINGS} strings")
        data, end, size, strings = self._data, self.at, len(self._data), []
        read_length = struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = end + 8
            if (end := start + read_length(data, end)[0]) > size:
                raise EOFError
            strings.append(data[start:end].decode(errors="replace"))
        self.at = end
        return strings


def _format(kind: int) -> str:
    if kind not in _NUMBERS:
        raise ValueError(f"a value has the type {kind}")
    return _NUMBERS[kind]
