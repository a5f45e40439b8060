"""What the vision towers share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from echoic.graph.ops import Activation, Matrix, Norm, Ops, Rope, Tensor
from echoic.inputs.media import Processor
from echoic.loading.checkpoint import Checkpoint
from echoic.loading.raw_config import RawConfig


@dataclass(frozen=True, kw_only=True)
class VisionEncoder(ABC):
    """Turns a tile's patches into embeddings for the decoder. Its fields are its config."""

    width: int
    heads: int
    layers: int
    inner_width: int
    activation: Activation
    patch: int
    group: int
    """So many patches squared become one token."""
    output_width: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @classmethod
    @abstractmethod
    def parse(cls, raw: RawConfig, output_width: int) -> Self: ...

    @abstractmethod
    def processor(self, saved: Mapping[str, Mapping[str, Any]]) -> Processor:
        """`saved` has the checkpoint's preprocessing options, for `image` and for `video`."""

    @abstractmethod
    def forward(self, ops: Ops, checkpoint: Checkpoint) -> Tensor: ...

    def attend(self, ops: Ops, qkv: Tensor, key_ranges: int, rope: Rope) -> Tensor:
        scale = 1 / math.sqrt(self.head_size)
        return ops.attention(qkv, key_ranges, heads=self.heads, scale=scale, rope=rope)


def read_heads(vision: RawConfig, key: str, width: int, multiple: int) -> int:
    heads = vision.size(key, most=4096)
    if width % (heads * multiple) or width // heads > 512:
        raise vision.unsupported(key, f"heads whose size is a multiple of {multiple}, up to 512")
    return heads


class TowerWeights:
    def __init__(self, ops: Ops, checkpoint: Checkpoint, prefix: str) -> None:
        self._ops, self._checkpoint, self._prefix = ops, checkpoint, prefix

    def linear(
        self, *names: str, shape: tuple[int, int], bias: bool = True, gated: bool = False
    ) -> Matrix:
        """Each name is a layer of this shape. It keeps 8 bits, as 4 would be no faster."""
        names = tuple(self._prefix + name for name in names)
        parts = [self._checkpoint.matrix(f"{name}.weight", *shape) for name in names]
        biases = [self._checkpoint.vector(f"{name}.bias", shape[0]) for name in names if bias]
        joined = np.concatenate(biases) if bias else None
        return self._ops.matrix(parts, bias=joined, gated=gated, precision="high")

    def embedding(self, name: str, *shape: int, bias: bool = False) -> Matrix:
        """A table, or a convolution whose stride is its size. Neither is quantized."""
        weight = self._checkpoint.matrix(f"{self._prefix}{name}.weight", *shape)
        added = self._checkpoint.vector(f"{self._prefix}{name}.bias", shape[0]) if bias else None
        return self._ops.matrix([weight], bias=added, precision="full")

    def norm(self, name: str, size: int, epsilon: float, *, centred: bool = True) -> Norm:
        vector, name = self._checkpoint.vector, self._prefix + name
        return Norm(
            vector(f"{name}.weight", size),
            epsilon,
            vector(f"{name}.bias", size) if centred else None,
        )
