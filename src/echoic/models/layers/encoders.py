"""The two kinds of encoder. Like a decoder's, their fields are their config."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from echoic.errors import CheckpointError
from echoic.graph.ops import Activation, Columns, JoinRows, Op
from echoic.graph.weights import Matrix
from echoic.inputs.encoder_prompt import EncoderPromptReader
from echoic.inputs.media import Processor
from echoic.loading.raw_config import RawConfig
from echoic.models.layers import blocks
from echoic.models.layers.weights import Weights

STORED_FIELDS = (
    "vocabulary=vocab_size width inner_width heads head_size layers activation positions "
    "decoder_layers "
)
STORED_VISION_FIELDS = "width heads layers inner_width activation patch group output_width "


@dataclass(frozen=True, kw_only=True)
class _Stack(ABC):
    width: int
    inner_width: int
    heads: int
    layers: int
    activation: Activation

    @abstractmethod
    def forward(self, weights: Weights) -> Op:
        """Its matrices keep 8 bits: an encoder never waits for memory, so 4 would be no faster."""

    def mlp(self, x: Op, weights: Weights, **options: Any) -> Op:
        return blocks.mlp(x, weights, self.inner_width, self.activation, **options)


@dataclass(frozen=True, kw_only=True)
class VisionEncoder(_Stack):
    """Turns a tile's patches into embeddings for the decoder."""

    is_optional: ClassVar[bool] = False
    """A checkpoint that lacks its tensors runs as a text model."""
    is_in_fingerprint: ClassVar[bool] = True
    """Not if its family was released without it. Its pictures' digests then hold its config."""

    patch: int
    group: int
    """So many patches squared become one token."""
    output_width: int

    @classmethod
    @abstractmethod
    def parse(cls, raw: RawConfig, output_width: int) -> Self | None:
        """None if the config has no tower."""

    @abstractmethod
    def processor(self, saved: Mapping[str, Mapping[str, Any]]) -> Processor:
        """`saved` has the checkpoint's preprocessing options, for `image` and for `video`."""

    def attention(self, x: Op, weights: Weights, key_ranges: int = 0, **options: Any) -> Op:
        shape = self.heads, self.heads, self.width // self.heads
        return blocks.attention(x, weights, key_ranges, *shape, pages="scratch", **options)


@dataclass(frozen=True, kw_only=True)
class Encoder(_Stack):
    """That of an encoder-decoder model."""

    vocab_size: int
    head_size: int
    positions: int
    decoder_layers: int

    @classmethod
    @abstractmethod
    def parse(cls, raw: RawConfig) -> Self: ...

    @abstractmethod
    def reader(self, generation: RawConfig) -> EncoderPromptReader:
        """`generation` is config.json, under generation_config.json."""

    @abstractmethod
    def keys_and_values(self, weights: Weights, layer: int) -> Matrix:
        """What a layer of the decoder makes of the encoder's output."""

    def token(self, generation: RawConfig, key: str, default: int | None = None) -> int:
        token = generation.count(key, default)
        if token >= self.vocab_size:
            raise CheckpointError(f"{key}={token} is outside the vocabulary of {self.vocab_size}")
        return token


def sum_of_rows(x: Op, count: int) -> Op:
    """Of each `count` neighbours."""
    joined = JoinRows(x, count)
    total: Op = Columns(joined, 0, x.width)
    for start in range(x.width, joined.width, x.width):
        total += Columns(joined, start, x.width)
    return total


def read_heads(raw: RawConfig, key: str, width: int, multiple: int) -> int:
    heads = raw.size(key, most=4096)
    if width % (heads * multiple) or width // heads > 512:
        raise raw.unsupported(key, f"heads whose size is a multiple of {multiple}, up to 512")
    return heads
