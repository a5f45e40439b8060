"""The blocks that BART and Whisper share, with layer norms and biases."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from echoic.graph.attention import Full
from echoic.graph.ops import Activation, Matrix, Norm, Ops, Precision, Rope, Tensor
from echoic.loading.checkpoint import Checkpoint
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import ACTIVATIONS, DecoderConfig
from echoic.models.layers.encoder import Encoder
from echoic.models.layers.vision_encoder import read_heads

_EPSILON = 1e-5


@dataclass(frozen=True)
class Blocks:
    ops: Ops
    checkpoint: Checkpoint
    width: int
    heads: int
    inner_width: int
    activation: Activation
    norm_first: bool
    """Whisper normalizes what a block reads, and BART the sum that it leaves."""
    precision: Precision = "normal"

    def layer(
        self, x: Tensor, name: str, keys: int, cross: int | None = None, last: bool = False
    ) -> Tensor:
        """`cross` is a decoder layer's number. After the `last`, only output rows are left."""
        ops, size = self.ops, self.width // self.heads
        how: dict[str, Any] = {"heads": self.heads, "scale": 1 / math.sqrt(size)}
        norm = self.norm(f"{name}self_attn_layer_norm")
        qkv = self._read(x, self.projections(f"{name}self_attn.", "qkv"), norm)
        x = self._add(
            x,
            ops.attention(qkv, keys, rope=Rope.none(size), **how),
            f"{name}self_attn.out_proj",
            norm,
        )
        if cross is not None:
            norm = self.norm(f"{name}encoder_attn_layer_norm")
            queries = self._read(x, self.projections(f"{name}encoder_attn.", "q"), norm)
            x = self._add(
                x, ops.cross_attention(queries, cross, **how), f"{name}encoder_attn.out_proj", norm
            )
        if last:
            x = ops.output_rows(x)
        norm = self.norm(f"{name}final_layer_norm")
        wide = self._read(
            x, self._linear(f"{name}fc1", self.inner_width, self.width), norm, self.activation
        )
        return self._add(x, wide, f"{name}fc2", norm, self.inner_width)

    def projections(self, name: str, parts: str) -> Matrix:
        names, width = [f"{name}{part}_proj" for part in parts], self.width
        biases = [
            np.zeros(width, np.float32)  # Whisper's keys have none.
            if name.endswith("k_proj") and f"{name}.bias" not in self.checkpoint
            else self.checkpoint.vector(f"{name}.bias", width)
            for name in names
        ]
        weights = [self.checkpoint.matrix(f"{name}.weight", width, width) for name in names]
        return self.ops.matrix(weights, bias=np.concatenate(biases), precision=self.precision)

    def norm(self, name: str) -> Norm:
        weights, bias = (
            self.checkpoint.vector(f"{name}.{part}", self.width) for part in ("weight", "bias")
        )
        return Norm(weights, _EPSILON, bias)

    def positions(self, name: str, count: int, offset: int = 0) -> Tensor:
        weight = self.checkpoint.matrix(f"{name}embed_positions.weight", count + offset, self.width)
        return self.ops.embed_positions(self.ops.matrix([weight], precision="full"), offset)

    def _linear(self, name: str, rows: int, columns: int) -> Matrix:
        weight = self.checkpoint.matrix(f"{name}.weight", rows, columns)
        return self.ops.matrix(
            [weight], bias=self.checkpoint.vector(f"{name}.bias", rows), precision=self.precision
        )

    def _read(
        self, x: Tensor, matrix: Matrix, norm: Norm, activation: Activation = "none"
    ) -> Tensor:
        return self.ops.linear(
            x, matrix, norm=norm if self.norm_first else None, activation=activation
        )

    def _add(
        self, x: Tensor, mixed: Tensor, name: str, norm: Norm, columns: int | None = None
    ) -> Tensor:
        x = self.ops.linear(
            mixed, self._linear(name, self.width, columns or self.width), residual=x
        )
        return x if self.norm_first else self.ops.norm(x, norm)


@dataclass(frozen=True, kw_only=True)
class BiasedEncoder(Encoder):
    norm_first: ClassVar[bool]

    @staticmethod
    def read_fields(raw: RawConfig, positions_key: str) -> dict[str, Any]:
        width = raw.size("d_model")
        heads = read_heads(raw, "encoder_attention_heads", width, 2)
        return {
            "vocab_size": raw.size("vocab_size"),
            "width": width,
            "inner_width": raw.size("encoder_ffn_dim"),
            "heads": heads,
            "head_size": width // heads,
            "layers": raw.size("encoder_layers", most=4096),
            "activation": raw.choice("activation_function", ACTIVATIONS),
            "positions": raw.size(positions_key, most=1 << 17),
            "decoder_layers": raw.size("decoder_layers", most=4096),
        }

    def blocks(self, ops: Ops, checkpoint: Checkpoint) -> Blocks:
        # An encoder never waits for memory, so 4 bits would make it no faster.
        shape = (self.width, self.heads, self.inner_width)
        return Blocks(ops, checkpoint, *shape, self.activation, self.norm_first, "high")

    def keys_and_values(self, ops: Ops, checkpoint: Checkpoint, layer: int) -> Matrix:
        return self.blocks(ops, checkpoint).projections(
            f"model.decoder.layers.{layer}.encoder_attn.", "kv"
        )


def parse_biased_decoder(raw: RawConfig, positions_key: str) -> DecoderConfig:
    width, layers = raw.size("d_model"), raw.size("decoder_layers", most=4096)
    heads = read_heads(raw, "decoder_attention_heads", width, 2)
    return DecoderConfig(
        vocab_size=raw.size("vocab_size"),
        max_positions=raw.size(positions_key),
        hidden_size=width,
        intermediate_size=raw.size("decoder_ffn_dim"),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        epsilon=_EPSILON,
        activation=raw.choice("activation_function", ACTIVATIONS),
        tied=raw.flag("tie_word_embeddings", True),
        kinds=(Full(),) * layers,
        ropes=(Rope.none(width // heads),) * layers,
        query_scale=1 / math.sqrt(width // heads),
    )


def decoder_blocks(
    ops: Ops, checkpoint: Checkpoint, config: DecoderConfig, *, norm_first: bool
) -> Blocks:
    return Blocks(
        ops,
        checkpoint,
        config.hidden_size,
        config.heads,
        config.intermediate_size,
        config.activation,
        norm_first,
    )


def decoder_layers(blocks: Blocks, x: Tensor, count: int) -> Tensor:
    for layer in range(count):
        x = blocks.layer(
            x, f"model.decoder.layers.{layer}.", layer, cross=layer, last=layer == count - 1
        )
    return x
