"""New values for some of a loaded checkpoint's tensors."""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from echoic.errors import ArgumentError, CheckpointError
from echoic.graph.weights import STORAGE, Checkpoint, Weight, slab_rows
from echoic.loading.checkpoint import SafetensorsCheckpoint
from echoic.loading.weight_file import joint_digest
from echoic.settings.machine import usable_cores

NewWeights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]

_INFINITY = {"float32": 0x7F800000, "float16": 0x7C00, "bfloat16": 0x7F80}


class NewTensor(NamedTuple):
    weight: Weight
    """Under the name that it was given."""
    values: NDArray[Any] | SafetensorsCheckpoint

    def slabs(self, seen_as: Weight | None = None) -> Iterator[NDArray[Any]]:
        """A graph may see it as a stack, and ask for one matrix of that."""
        weight = replace(
            seen_as or self.weight, name=self.weight.name, encoding=self.weight.encoding
        )
        if not isinstance(self.values, np.ndarray):
            return self.values.stored_slabs(weight)
        rows = self.values.reshape(-1, *weight.stored_size)[weight.index or 0]
        step = slab_rows(rows.shape[1])
        return (rows[first : first + step] for first in range(0, len(rows), step))

    def checked_digest(self) -> str:
        """Refuses values that are not finite."""
        encoding = self.weight.encoding
        hasher = xxhash.xxh3_128(encoding.encode())
        for slab in self.slabs():
            # As integers, the largest bits of either sign: numpy has no bfloat16.
            positive, negative = (int(slab.view(f"{kind}{slab.itemsize}").max()) for kind in "iu")
            if max(positive, negative - (1 << 8 * slab.itemsize - 1)) >= _INFINITY[encoding]:
                raise CheckpointError(f"the new {self.weight.name} has NaN or infinity")
            hasher.update(slab.data)
        return hasher.hexdigest()

    def copied(self) -> "NewTensor":
        return NewTensor(
            self.weight,
            np.concatenate([own.copy() for own in self.slabs()]).reshape(self.weight.shape),
        )


class UpdatedCheckpoint(Checkpoint):
    """Of a new matrix it keeps only the digest once that is packed, so nothing is held twice."""

    def __init__(
        self,
        earlier: Checkpoint,
        tensors: Mapping[str, NewTensor],
        digests: Mapping[str, str],
        count: int,
    ) -> None:
        """`count` is how many tensors the model has."""
        self._base, self._tensors, self._digests = earlier, dict(tensors), dict(digests)
        if isinstance(earlier, UpdatedCheckpoint):
            self._base = earlier._base
            self._tensors = earlier._tensors | self._tensors
            self._digests = earlier._digests | self._digests
        self.dtype: Any = earlier.dtype
        # This also notices a base that was written over, from which small weights would be read.
        base = self._base.digest() if len(self._digests) < count else ""
        self._digest = joint_digest(base, *map(" ".join, sorted(self._digests.items())))

    def __contains__(self, name: str) -> bool:
        return name in self._base

    def find(self, name: str, *shape: int) -> Weight:
        return self._base.find(name, *shape)

    def stored_slabs(self, weight: Weight) -> Iterator[NDArray[Any]]:
        if weight.name in self._digests:
            return self._tensors[weight.name].slabs(weight)
        return self._base.stored_slabs(weight)

    def slabs(self, *weights: Weight) -> Iterator[tuple[NDArray[Any], str]]:
        """A new tensor may have another type than the one that it replaces."""
        for own in weights:
            new = self._tensors.get(own.name)
            yield from super().slabs(replace(own, encoding=new.weight.encoding) if new else own)

    def digest(self) -> str:
        return self._digest

    def keep_only(self, names: set[str]) -> None:
        self._tensors = {name: own for name, own in self._tensors.items() if name in names}


def from_folder(checkpoint: SafetensorsCheckpoint) -> list[NewTensor]:
    floats = {name: own for name, own in checkpoint.tensors.items() if not name.endswith("_ids")}
    return [
        NewTensor(checkpoint.find(name, *own.shape), checkpoint) for name, own in floats.items()
    ]


def from_memory(given: Any) -> list[NewTensor]:
    pairs = given.items() if isinstance(given, Mapping) else given
    wanted = "weights must be a folder, a dict, or pairs of a name and a tensor"
    if not isinstance(pairs, Iterable):
        raise ArgumentError(f"{wanted}, not {type(given).__name__}")
    found = []
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ArgumentError(f"{wanted}, and has a {type(pair).__name__}")
        tensor = _as_tensor(*pair)
        found.append(
            tensor.copied() if isinstance(pairs, Iterator) else tensor
        )  # It may reuse one.
    return found


def checked_digests(tensors: list[NewTensor]) -> list[str]:
    with ThreadPoolExecutor(usable_cores(), "echoic-digests") as pool:
        return list(pool.map(NewTensor.checked_digest, tensors))


def _as_tensor(name: str, given: Any) -> NewTensor:
    encoding = str(getattr(given, "dtype", type(given).__name__)).removeprefix("torch.")
    if encoding not in (*STORAGE, "float64"):
        raise ArgumentError(f"the new {name} must be a tensor of floats, not {encoding}")
    if hasattr(given, "detach"):
        import torch

        given = given.detach().cpu()
        given = (given.view(torch.int16) if encoding == "bfloat16" else given).numpy()
    values = np.asarray(given, order="C")
    if encoding == "float64":
        values, encoding = values.astype(np.float32), "float32"
    return NewTensor(Weight(name, values.shape, encoding), values.view(STORAGE[encoding]))
