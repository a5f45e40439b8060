"""The encoder of an encoder-decoder model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from echoic.errors import CheckpointError
from echoic.graph.ops import Activation, Matrix, Ops, Tensor
from echoic.inputs.encoder_prompt import EncoderPromptReader
from echoic.loading.checkpoint import Checkpoint
from echoic.loading.raw_config import RawConfig


@dataclass(frozen=True, kw_only=True)
class Encoder(ABC):
    """Its fields are its config."""

    vocab_size: int
    width: int
    inner_width: int
    heads: int
    head_size: int
    layers: int
    activation: Activation
    positions: int
    decoder_layers: int

    @classmethod
    @abstractmethod
    def parse(cls, raw: RawConfig) -> Self: ...

    @abstractmethod
    def reader(self, generation: RawConfig) -> EncoderPromptReader:
        """`generation` is config.json, under generation_config.json."""

    @abstractmethod
    def forward(self, ops: Ops, checkpoint: Checkpoint) -> Tensor: ...

    @abstractmethod
    def keys_and_values(self, ops: Ops, checkpoint: Checkpoint, layer: int) -> Matrix:
        """What a layer of the decoder makes of the encoder's output."""

    def write_keys(self, ops: Ops, checkpoint: Checkpoint) -> Tensor:
        encoded = ops.features(self.width)
        for layer in range(self.decoder_layers):
            ops.write_keys(ops.linear(encoded, self.keys_and_values(ops, checkpoint, layer)), layer)
        return ops.output_rows(encoded)

    def token(self, generation: RawConfig, key: str, default: int | None = None) -> int:
        token = generation.count(key, default)
        if token >= self.vocab_size:
            raise CheckpointError(f"{key}={token} is outside the vocabulary of {self.vocab_size}")
        return token


def first_present(checkpoint: Checkpoint, *names: str) -> str:
    """Of tied tensors, a checkpoint may keep any."""
    return next((name for name in names if name in checkpoint), names[0])
