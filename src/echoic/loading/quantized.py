"""Quantized safetensors. Each layer's tensors are joined into blocks, and no value changes.

A layer's own tensors say how it is stored, so a checkpoint may mix schemes freely. Scales of
activations and of the KV cache are not used: one for a whole batch would tie requests together.
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echoic.errors import CheckpointError
from echoic.graph.encodings import Bytes, e4m3, join_fields, join_nibbles
from echoic.graph.weights import Checkpoint, Floats, Weight, slab_rows, widen
from echoic.loading.checkpoint import SafetensorsCheckpoint
from echoic.loading.raw_config import RawConfig
from echoic.loading.weight_file import joint_digest

_METHODS = ("awq", "gptq", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "modelopt")
_FLOATS = ("F32", "F16", "BF16")
_UNUSED_SCALES = (
    *(f".{own}_scale" for own in ("input", "input_global", "activation", "output", "prob", *"qkv")),
    ".kv_scale",
    ".input_zero_point",
    ".weight_shape",
)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble of a word that holds each of its 8 outputs.

Rows = Callable[[slice], NDArray[Any]]


class _Layer(NamedTuple):
    encoding: str
    open: Callable[[], Rows]
    """Reads the layer's scales, and gives the blocks of any run of rows."""
    order: NDArray[Any] | None = None


def read_method(settings: RawConfig) -> tuple[str, int]:
    """The method's name, and the bits of a weight. Refuses what would change the arithmetic."""
    method = settings.get("quant_method")
    if method not in _METHODS:
        raise settings.unsupported("quant_method", ", ".join(_METHODS))
    if method == "awq":
        settings.replaced(version=str(settings.get("version") or "gemm").lower()).expect(
            version="gemm", bits=4
        )
    elif method == "gptq":
        settings.expect(is_marlin_format=False, dynamic={}, pack_dtype="int32")
        if _gptq_format(settings) not in ("gptq", "gptq_v2"):
            raise settings.unsupported("checkpoint_format", "gptq, gptq_v2")
        if settings.size("bits", 4) not in (2, 3, 4, 8):
            raise settings.unsupported("bits", "2, 3, 4, 8")
    settings.expect(transform_config={})
    settings.section("sparsity_config").expect(format="dense")
    groups = settings.section("config_groups")
    widths = [groups.section(own).section("weights").size("num_bits", 8) for own in groups.values]
    return method, min(widths, default=settings.size("bits", 8 if "fp8" in method else 4))


class QuantizedCheckpoint(Checkpoint):
    def __init__(self, plain: SafetensorsCheckpoint, settings: RawConfig) -> None:
        self._plain, self._settings = plain, settings
        self.scheme, self._bits = read_method(settings)
        # The first GPTQ format stores each zero point less one.
        self._zero_shift = int(self.scheme == "gptq" and _gptq_format(settings) == "gptq")
        self.dtype = "bfloat16" if plain.dtype == "float32" else plain.dtype
        self._layers: dict[str, _Layer] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._plain or self._reader(name) is not None

    def find(self, name: str, *shape: int) -> Weight:
        if (reader := self._reader(name)) is None or len(shape) < 2:
            return self._plain.find(name, *shape)
        self._layers[name] = layer = reader(name, math.prod(shape[:-1]), shape[-1])
        order = "" if layer.order is None else hashlib.sha256(layer.order.data).hexdigest()[:16]
        return Weight(name, shape, layer.encoding, order=order)

    def stored_slabs(self, weight: Weight) -> Iterator[NDArray[Any]]:
        if weight.name not in self._layers:
            yield from self._plain.stored_slabs(weight)
            return
        blocks, (rows, columns) = self._layers[weight.name].open(), weight.stored_size
        start, step = (weight.index or 0) * rows, slab_rows(columns)
        for first in range(start, start + rows, step):
            yield blocks(slice(first, min(first + step, start + rows)))

    def input_order(self, weight: Weight) -> NDArray[Any]:
        order = self._layers[weight.name].order
        assert order is not None
        return order

    def unused(self) -> list[str]:
        def is_spare(name: str) -> bool:
            if name.endswith(".bias") and name.removesuffix("bias") + "weight" in self._layers:
                return not self._floats(name).any()  # GPTQ's tools gave every layer one.
            return name.endswith(_UNUSED_SCALES)

        return [name for name in self._plain.unused() if not is_spare(name)]

    def digest(self) -> str:
        block = self._settings.get("weight_block_size")
        return joint_digest(self._plain.digest(), f"{self.scheme} {self._zero_shift} {block}")

    def _reader(self, name: str) -> Callable[[str, int, int], _Layer] | None:
        tensors = self._plain.tensors
        if _sibling(name, "qweight") in tensors:
            return self._awq if self.scheme == "awq" else self._gptq
        for own in (f"{name}_packed", f"{name}_blocks", name):
            if own in tensors:
                readers = {"I32": self._packed, "I8": self._packed, "F8_E4M3": self._fp8}
                return (readers | {"U8": self._fp4}).get(tensors[own].dtype)
        return None

    def _awq(self, name: str, rows: int, columns: int) -> _Layer:
        stored = self._expect(_sibling(name, "qweight"), ["I32"], (columns, rows // 8))

        def in_order(words: NDArray[Any]) -> Bytes:
            """From [input, word] to [output, input]."""
            words = np.ascontiguousarray(words.T)
            nibbles = [(words >> 4 * place).astype(np.uint8) & 15 for place in _AWQ_PLACES]
            return np.stack(nibbles, 1).reshape(-1, words.shape[1])

        def levels() -> Rows:
            words = self._plain.array(stored)
            return lambda run: in_order(words[:, run.start // 8 : run.stop // 8])

        return self._by_input(name, rows, columns, 4, levels, in_order)

    def _gptq(self, name: str, rows: int, columns: int) -> _Layer:
        bits = self._bits
        stored = self._expect(_sibling(name, "qweight"), ["I32"], (_words(columns, bits), rows))

        def levels() -> Rows:
            words = self._plain.array(stored)
            return lambda run: _unpack(words[:, run].T, bits)[:, :columns]

        def zeros(words: NDArray[Any]) -> NDArray[Any]:
            stored: NDArray[Any] = _unpack(words, bits)[:, :rows].T.astype(int)
            stored += self._zero_shift
            stored %= 1 << bits
            return stored

        return self._by_input(name, rows, columns, bits, levels, zeros)

    def _by_input(
        self,
        name: str,
        rows: int,
        columns: int,
        bits: int,
        levels: Callable[[], Rows],
        unpack_zeros: Callable[[NDArray[Any]], NDArray[Any]],
    ) -> _Layer:
        """AWQ's and GPTQ's scales and zero points are [group, output]."""
        size = self._settings.get("group_size")
        size = columns if size == -1 else self._settings.size("group_size", 128)
        scales = self._expect(_sibling(name, "scales"), _FLOATS, (-(-columns // size), rows))
        shape = -(-columns // size), _words(rows, bits)
        zeros = self._expect(_sibling(name, "qzeros"), ["I32"], shape)
        groups = self._groups(_sibling(name, "g_idx"), columns, size)

        def read() -> tuple[Rows, NDArray[Any], NDArray[Any]]:
            return levels(), self._floats(scales).T, unpack_zeros(self._plain.array(zeros))

        return self._affine(name, bits, groups, read)

    def _packed(self, name: str, rows: int, columns: int) -> _Layer:
        """The integers of compressed-tensors, which are signed: as bytes, or packed in words."""
        if is_packed := f"{name}_packed" in self._plain:
            shapes = {bits: (rows, _words(columns, bits)) for bits in (8, 4, 2)}
            stored = self._expect(f"{name}_packed", ["I32"], *shapes.values())
            bits = next(own for own in shapes if shapes[own] == self._plain.tensors[stored].shape)
        else:
            stored, bits = self._expect(name, ["I8"], (rows, columns)), 8
        scales = self._expect(f"{name}_scale", _FLOATS)
        height, size = self._scale_block(scales, rows, columns)
        count, zeros, middle = -(-columns // size), f"{name}_zero_point", 1 << bits - 1
        if zeros in self._plain:
            packs = self._plain.tensors[zeros].dtype == "I32"
            shape = (_words(rows, bits), count) if packs else self._plain.tensors[scales].shape
            self._expect(zeros, ["I32", "I8"], shape)

        def levels(run: slice) -> NDArray[Any]:
            own = self._plain.array(stored, run)
            return _unpack(own, bits)[:, :columns] if is_packed else own.view(np.uint8) ^ 128

        def read() -> tuple[Rows, NDArray[Any], NDArray[Any]]:
            by_row = self._floats(scales).reshape(-1, count).repeat(height, 0)
            if zeros not in self._plain:
                return levels, by_row, np.full(by_row.shape, middle)
            if (points := self._plain.array(zeros)).dtype == np.int32:
                return levels, by_row, _unpack(points.T, bits).T
            return levels, by_row, points.reshape(-1, count).repeat(height, 0).astype(int) + middle

        return self._affine(name, bits, self._groups(f"{name}_g_idx", columns, size), read)

    def _affine(
        self,
        name: str,
        bits: int,
        groups: NDArray[Any],
        read: Callable[[], tuple[Rows, NDArray[Any], NDArray[Any]]],
    ) -> _Layer:
        """A weight is (level - zero) * scale. `read` gives those, the last two as [row, group]."""
        order = np.argsort(groups, kind="stable").astype(np.int32)
        is_sorted, groups = bool((np.diff(groups) >= 0).all()), groups[order]
        edges = np.flatnonzero(np.diff(groups)) + 1
        block = 32 if (edges % 128).any() or len(groups) % 128 else 128
        if (edges % block).any():
            raise CheckpointError(
                f"{self._plain.name}: the groups of {name} are no multiples of 32 inputs"
            )
        of_block = groups[::block].copy()

        def open() -> Rows:
            levels, scales, zeros = read()

            def blocks(run: slice) -> Bytes:
                own = _padded(levels(run) if is_sorted else levels(run).take(order, 1), block)
                own = own if bits == 8 else join_nibbles(own, 32)
                zero = zeros[run][:, of_block].astype(np.float16)
                return join_fields(scales[run][:, of_block], zero, own)

            return blocks

        return _Layer(f"affine{max(bits, 4)}x{block}", open, None if is_sorted else order)

    def _fp8(self, name: str, rows: int, columns: int) -> _Layer:
        self._expect(name, ["F8_E4M3"], (rows, columns))
        # Despite its name, this too is a factor.
        inverse = f"{name}_scale_inv"
        scales = self._expect(inverse if inverse in self._plain else f"{name}_scale", _FLOATS)
        height, width = self._scale_block(scales, rows, columns)
        if width % 64 and width != columns:
            raise CheckpointError(
                f"{self._plain.name}: the scales of {name} span {width} inputs, "
                "which is no multiple of 64"
            )

        def open() -> Rows:
            factors = self._floats(scales).reshape(-1, -(-columns // width))
            factors = factors[:, np.arange(0, columns, 64) // width]
            return lambda run: join_fields(
                factors[np.arange(run.start, run.stop) // height],
                _padded(self._plain.array(name, run), 64),
            )

        return _Layer("FP8", open)

    def _fp4(self, name: str, rows: int, columns: int) -> _Layer:
        """4-bit floats, two neighbours in a byte. MXFP4's scales are bytes, and NVFP4's FP8."""
        stored = next(n for n in (f"{name}_packed", f"{name}_blocks", name) if n in self._plain)
        scales = self._expect(f"{name}_scale{'s' * stored.endswith('_blocks')}", ["U8", "F8_E4M3"])
        run_length = 32 if self._plain.tensors[scales].dtype == "U8" else 16
        for own, width in ((stored, columns / 2), (scales, columns / run_length)):
            if math.prod(self._plain.tensors[own].shape) != rows * width or width % 1:
                raise self._plain.wrong_shape(own, (rows, math.ceil(width)))
        self._plain.use(stored)
        factor = np.float32(1)
        if (own := f"{name}_scale_2") in self._plain:
            factor = self._floats(self._expect(own, _FLOATS, (), (1,))).flat[0]
        elif (own := f"{name}_global_scale") in self._plain:
            factor /= self._floats(self._expect(own, _FLOATS, (), (1,))).flat[0]

        def blocks(run: slice) -> Bytes:
            levels = _unpack(self._plain.array(stored, run, columns // 2), 4)
            own = self._plain.array(scales, run, columns // run_length)
            if run_length == 32:
                return join_fields(own, join_nibbles(levels, 32))
            own = _padded(own, 4).reshape(len(own), -1, 4)
            factors = np.full(own.shape[:2], factor, np.float32)
            return join_fields(own, join_nibbles(_padded(levels, 64), 16), factors)

        return _Layer("MXFP4" if run_length == 32 else "NVFP4", lambda: blocks)

    def _scale_block(self, scales: str, rows: int, columns: int) -> tuple[int, int]:
        """The rows and columns that share a scale. Blocks at the edges may be partial."""
        shape = self._plain.tensors[scales].shape
        down, across = (*shape, 1, 1)[:2]
        groups = self._settings.section("config_groups")
        named = [self._settings.get("weight_block_size")]
        for weights in (groups.section(own).section("weights") for own in groups.values):
            named += [weights.get("block_structure"), [1, weights.get("group_size")]]
        for block in (*named, [rows, columns], [1, columns]):
            match block:
                case [int(height), int(width)] if height > 0 and width > 0 and len(shape) < 3:
                    if (-(-rows // height), -(-columns // width)) == (down, across):
                        return height, width
        raise self._plain.wrong_shape(scales, (rows, 1))

    def _groups(self, name: str, columns: int, size: int) -> NDArray[Any]:
        """The group of each input."""
        if name not in self._plain:
            return np.arange(columns) // size
        groups = self._plain.array(self._expect(name, ["I32", "I64"], (columns,)))
        if groups.min() < 0 or groups.max() * size >= columns:
            raise CheckpointError(f"{self._plain.name}: {name} names a group that does not exist")
        return groups

    def _expect(self, name: str, dtypes: Any, *shapes: tuple[int, ...]) -> str:
        tensor = self._plain.use(name)
        if tensor.dtype not in dtypes:
            raise CheckpointError(
                f"{self._plain.name}: {name} is stored as {tensor.dtype}, not {' or '.join(dtypes)}"
            )
        if shapes and tensor.shape not in shapes:
            raise self._plain.wrong_shape(name, shapes[0])
        return name

    def _floats(self, name: str) -> Floats:
        stored = self._plain.array(name)
        return e4m3(stored) if stored.dtype == np.uint8 else widen(stored)


def _gptq_format(settings: RawConfig) -> Any:
    return settings.get("checkpoint_format") or settings.get("format") or "gptq"


def _sibling(name: str, own: str) -> str:
    return name.removesuffix("weight") + own


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _unpack(words: NDArray[Any], bits: int) -> Bytes:
    """Each row's numbers, from the lowest bits of its first word on."""
    stored = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return stored
    if bits == 4:
        wide = stored.astype(np.uint16)
        return ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    count = stored.shape[1] * 8 // bits
    each = np.unpackbits(stored, 1, count * bits, "little").reshape(len(stored), count, bits)
    return np.packbits(each, -1, "little")[..., 0]


def _padded(values: Bytes, multiple: int) -> Bytes:
    missing = -values.shape[1] % multiple
    return np.pad(values, ((0, 0), (0, missing))) if missing else values
