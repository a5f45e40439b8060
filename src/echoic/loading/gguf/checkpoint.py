"""The tensors of GGUF files, under the Hub's names and with the conversion's changes undone."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echoic.errors import CheckpointError
from echoic.graph.encodings import join_fields
from echoic.graph.weights import STORAGE, Checkpoint, Floats, Weight, slab_rows, widen
from echoic.loading.gguf.container import GgufFile, Tensor
from echoic.loading.gguf.forms import GgufForm
from echoic.loading.weight_file import joint_digest

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_BODY = re.compile(r"model\.(text_model\.)?")
_SPARE = re.compile(r"rope_(freqs|factors_\w+)\.weight|.*\.(input|[kv])_scale|(mm\.)?a\..*")
_OFFSET_NORM = re.compile(r"(blk\.|output|mm\.soft).*(?<!ssm_)norm\.")
_HEAD_ROWS = re.compile(r"blk\.\d+\.attn_[qk]\.")
# The converter can put these end to end.
_FUSED = {
    "attn_qkv": ["attn_q", "attn_k", "attn_v"],
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
}


class _Rows(NamedTuple):
    """Some rows of a stored tensor."""

    name: str
    """Their own, also where the tensor is a fused one."""
    tensor: Tensor
    first: int
    height: int
    matrix: int
    """Its place in a stack."""


class GgufCheckpoint(Checkpoint):
    def __init__(
        self,
        files: Sequence[GgufFile],
        names: Mapping[str, str],
        form: GgufForm,
        head_size: int,
        layers: int,
    ) -> None:
        """The block after the model's `layers` is its head for multi-token prediction."""
        self._layers = layers
        self._files, self._names, self._head_size = files, names, head_size
        self._norm_offset, self._interleaved = form.norm_offset, form.interleaved
        self._tensors = {name: own for file in files for name, own in file.tensors.items()}
        head = f"blk.{layers}."
        spare = head if f"{head}nextn.eh_proj.weight" in self._tensors else ()
        self._unused = {
            n for n in self._tensors if not (_SPARE.fullmatch(n) or n.startswith(spare))
        }
        self._found: dict[str, list[_Rows]] = {}
        self._heights: dict[str, int] = {}
        elements: Counter[Any] = Counter({"float16": 0})
        for tensor in self._tensors.values():
            elements[tensor.encoding] += math.prod(tensor.shape)
        by_size = [encoding for encoding, _ in elements.most_common()]
        self.scheme = next((own for own in by_size if own not in STORAGE), "")
        self.dtype = by_size[0] if by_size[0] in STORAGE else "float16"
        if self.scheme and self.dtype == "float32":
            self.dtype = "float16"

    def __contains__(self, name: str) -> bool:
        stored = self._stored_names(name)[0]
        return bool(stored) and all(self._holder(own)[0] in self._tensors for own in stored)

    def find(self, name: str, *shape: int) -> Weight:
        stored, matrix = self._stored_names(name)
        if stored and f"{stored[0]}.1" in self._tensors:  # A kernel over two frames.
            stored.append(f"{stored[0]}.1")
            expected = (*shape[:2], *shape[3:])
        else:
            expected = ((shape or (1,))[0] // max(len(stored), 1), *shape[1:])
        self._found[name] = runs = [self._rows(own, expected, matrix) for own in stored or [name]]
        if len(encodings := {run.tensor.encoding for run in runs}) > 1:
            raise CheckpointError(f"{runs[0].tensor.file.path} mixes types within {stored}")
        return Weight(name, shape, "float32" if len(shape) < 2 else encodings.pop())

    def stored_slabs(self, weight: Weight) -> Iterator[NDArray[Any]]:
        runs = self._found[weight.name]
        if (index := weight.index) is not None:
            rows = weight.stored_size[0]
            runs = [run._replace(first=index * rows, height=rows, matrix=index) for run in runs]
        if len(weight.shape) < 2:
            values = np.concatenate([read_floats(r.tensor)[r.first :][: r.height] for r in runs])
            is_norm = bool(_OFFSET_NORM.match(runs[0].name))
            values -= np.float32(self._norm_offset * is_norm)
            yield self._in_hub_order(runs[0], values[:, None]).reshape(1, -1)
        elif runs[-1].name.endswith(".1"):
            frames = [np.concatenate([own.copy() for own in self._slabs(run)]) for run in runs]
            by_channel = [own.reshape(*weight.shape[:2], -1) for own in frames]
            yield np.stack(by_channel, 2).reshape(weight.stored_size)
        else:
            for run in runs:
                yield from (self._in_hub_order(run, slab) for slab in self._slabs(run))

    def unused(self) -> list[str]:
        return sorted(self._unused)

    def digest(self) -> str:
        return joint_digest(*(file.digest() for file in self._files))

    def _stored_names(self, name: str) -> tuple[list[str], int | None]:
        name = _BODY.sub("", name, 1).replace("mtp.layers.0.", f"layers.{self._layers}.")
        name = name.replace("mtp.", f"layers.{self._layers}.mtp.")
        body, ending = re.split(r"(?=\.weight$|\.bias$)|$", name, maxsplit=1)
        if body in self._names:
            return [self._names[body] + ending], None
        layer, matrix, *_ = *_NUMBER.findall(body), "", ""
        stored = self._names.get(_NUMBER.sub("#", body), "").replace("#", layer)
        return [own + ending for own in stored.split()], int(matrix) if matrix else None

    def _holder(self, name: str) -> tuple[str, list[str]]:
        """The tensor that has these rows, and all of its parts in order."""
        for fused, parts in _FUSED.items() if name not in self._tensors else ():
            for part in parts:
                before, found, after = name.partition(f".{part}.")
                if found and f"{before}.{fused}.{after}" in self._tensors:
                    return f"{before}.{fused}.{after}", [f"{before}.{own}.{after}" for own in parts]
        return name, [name]

    def _rows(self, wanted: str, shape: tuple[int, ...], matrix: int | None) -> _Rows:
        """The parts of a fused tensor are asked for in their order."""
        name, parts = self._holder(wanted)
        if (tensor := self._tensors.get(name)) is None:
            raise CheckpointError(f"{self._files[0].path} lacks the tensor {name}")
        if tensor.encoding in STORAGE and matrix is None and _is_reshaped(tensor.shape, shape):
            tensor = tensor._replace(shape=shape)
        self._heights[wanted] = rows = shape[0]
        is_stack, first = (
            matrix is not None,
            sum(map(self._heights.__getitem__, parts[: parts.index(wanted)])),
        )
        height = first + rows
        if wanted != parts[-1]:
            height = max((height, *tensor.shape[is_stack:][:1]))
        shape = height, *shape[1:]
        if tensor.shape[is_stack:] != shape or (matrix or 0) >= tensor.shape[0]:
            raise CheckpointError(
                f"in {tensor.file.path}, {name} has the shape {list(tensor.shape)}, "
                f"but the keys imply {'a stack of ' * is_stack}{list(shape)}"
            )
        if len(shape) == 1 and tensor.encoding not in STORAGE:
            raise CheckpointError(f"in {tensor.file.path}, the vector {name} is quantized")
        self._unused.discard(name)
        if tensor.encoding == "NVFP4":
            self._unused.discard(_factor_name(name))
        return _Rows(wanted, tensor, (matrix or 0) * height + first, rows, matrix or 0)

    def _slabs(self, run: _Rows) -> Iterator[NDArray[Any]]:
        tensor = run.tensor
        inner = tensor.shape[1 + (len(tensor.shape) == 3) :]
        row_bytes = tensor.size * math.prod(inner) // math.prod(tensor.shape)
        step = slab_rows(math.prod(inner))
        if self._is_interleaved(run):
            step += -step % self._head_size
        buffer = np.empty((min(run.height, step), row_bytes), np.uint8)
        for first in range(0, run.height, step):
            slab = buffer[: run.height - first]
            tensor.file.read_into(slab, tensor.offset + (run.first + first) * row_bytes)
            if tensor.encoding == "NVFP4":
                blocks = slab.reshape(len(slab), -1, 36)
                slab = join_fields(blocks, np.full(blocks.shape[:2], self._factor(run), np.float32))
            yield slab.view(STORAGE.get(tensor.encoding, np.uint8))

    def _factor(self, run: _Rows) -> float:
        if (tensor := self._tensors.get(_factor_name(self._holder(run.name)[0]))) is None:
            return 1.0
        if tensor.encoding not in STORAGE or run.matrix >= math.prod(tensor.shape):
            raise CheckpointError(f"in {tensor.file.path}, the scale of {run.name} does not fit it")
        return float(read_floats(tensor)[run.matrix])

    def _is_interleaved(self, run: _Rows) -> bool:
        return self._interleaved and bool(_HEAD_ROWS.match(run.name))

    def _in_hub_order(self, run: _Rows, rows: NDArray[Any]) -> NDArray[Any]:
        if not self._is_interleaved(run):
            return rows
        pairs = rows.reshape(-1, self._head_size // 2, 2, rows.shape[1])
        return pairs.swapaxes(1, 2).reshape(rows.shape)


def read_floats(tensor: Tensor) -> Floats:
    """All of a small tensor, as a vector."""
    if tensor.encoding not in STORAGE:
        raise CheckpointError(f"{tensor.file.path} has {tensor.encoding} where floats must be")
    values = np.empty(math.prod(tensor.shape), STORAGE[tensor.encoding])
    tensor.file.read_into(values, tensor.offset)
    return widen(values)


def _is_reshaped(stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Conversion adds and drops dimensions of 1, and folds some vectors."""
    if len(wanted) == 1:
        return math.prod(stored) == wanted[0]
    return [size for size in stored if size > 1] == [size for size in wanted if size > 1]


def _factor_name(name: str) -> str:
    return name.removesuffix("weight") + "scale"
