"""T5 and Flan-T5."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from echoic.graph.attention import Full
from echoic.graph.ops import Floats, Matrix, Norm, Ops, Precision, Rope, Tensor
from echoic.inputs.encoder_prompt import EncoderPromptReader, TextReader
from echoic.loading.checkpoint import Checkpoint, to_array
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import ACTIVATIONS, Decoder, DecoderConfig
from echoic.models.layers.encoder import Encoder, first_present
from echoic.settings.identity import stored_as

# Relative positions set no limit, so this one only bounds the cost of a request.
_POSITIONS = 16_384
_SHARED = "shared.weight"
_ENCODERS, _DECODERS = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
# T5 1.1 names the exact GELU, but was trained with the approximation.
_FEED_FORWARD = {
    **{name: (False, function) for name, function in ACTIVATIONS.items()},
    **{f"gated-{name}": (True, function) for name, function in ACTIVATIONS.items()},
    "gated-gelu": (True, ACTIVATIONS["gelu_new"]),
}


@stored_as(
    "T5Encoder",
    "vocabulary=vocab_size width inner_width heads head_size layers activation positions "
    "decoder_layers gated epsilon buckets max_distance",
)
@dataclass(frozen=True, kw_only=True)
class T5Encoder(Encoder):
    """The decoder's layers have the same shape."""

    gated: bool
    epsilon: float
    buckets: int
    max_distance: int

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        gated, activation = raw.with_defaults(feed_forward_proj="relu").choice(
            "feed_forward_proj", _FEED_FORWARD
        )
        layers, head_size = raw.size("num_layers", 6, most=4096), raw.size("d_kv", 64, most=512)
        buckets = raw.size("relative_attention_num_buckets", 32, most=1024)
        distance = raw.size("relative_attention_max_distance", 128, most=4096)
        if head_size % 2:
            raise raw.unsupported("d_kv", "an even size")
        if not 4 <= buckets < 2 * distance:
            raise raw.unsupported("relative_attention_num_buckets", f"4 to {2 * distance - 1}")
        return cls(
            vocab_size=raw.size("vocab_size", 32128),
            width=raw.size("d_model", 512),
            inner_width=raw.size("d_ff", 2048),
            heads=raw.size("num_heads", 8, most=4096),
            head_size=head_size,
            layers=layers,
            activation=activation,
            positions=_POSITIONS,
            decoder_layers=raw.size("num_decoder_layers", layers, most=4096),
            gated=gated,
            epsilon=raw.number("layer_norm_epsilon", 1e-6),
            buckets=buckets,
            max_distance=distance,
        )

    def reader(self, generation: RawConfig) -> EncoderPromptReader:
        return TextReader(
            self.vocab_size,
            self.positions,
            self.token(generation, "decoder_start_token_id", 0),
            None,
        )

    def forward(self, ops: Ops, checkpoint: Checkpoint) -> Tensor:
        stack = _Stack(self, ops, checkpoint, "encoder")
        name = first_present(checkpoint, _SHARED, _ENCODERS, _DECODERS)
        x = ops.embed(
            ops.matrix([checkpoint.matrix(name, self.vocab_size, self.width)], precision="high")
        )
        for layer in range(self.layers):
            x = stack.feed_forward(stack.self_attention(x, layer, 0), f"block.{layer}.layer.1.")
        return ops.norm(x, stack.norm("final_layer_norm"))

    def keys_and_values(self, ops: Ops, checkpoint: Checkpoint, layer: int) -> Matrix:
        stack = _Stack(self, ops, checkpoint, "decoder")
        return stack.projections(f"block.{layer}.layer.1.EncDecAttention.", "kv")


@dataclass(frozen=True)
class _Stack:
    shape: T5Encoder
    ops: Ops
    checkpoint: Checkpoint
    side: str

    def self_attention(self, x: Tensor, layer: int, keys: int) -> Tensor:
        name, shape = f"block.{layer}.layer.0.", self.shape
        qkv = self.ops.linear(
            x, self.projections(f"{name}SelfAttention.", "qkv"), norm=self.norm(f"{name}layer_norm")
        )
        mixed = self.ops.attention(
            qkv, keys, heads=shape.heads, scale=1, rope=Rope.none(shape.head_size), bias=self._bias
        )
        return self._add(x, mixed, f"{name}SelfAttention.o", shape.heads * shape.head_size)

    def cross_attention(self, x: Tensor, layer: int) -> Tensor:
        name, shape = f"block.{layer}.layer.1.", self.shape
        queries = self.ops.linear(
            x, self.projections(f"{name}EncDecAttention.", "q"), norm=self.norm(f"{name}layer_norm")
        )
        mixed = self.ops.cross_attention(queries, layer, heads=shape.heads, scale=1)
        return self._add(x, mixed, f"{name}EncDecAttention.o", shape.heads * shape.head_size)

    def feed_forward(self, x: Tensor, name: str) -> Tensor:
        shape = self.shape
        names = [
            f"{name}DenseReluDense.{part}"
            for part in (("wi_0", "wi_1") if shape.gated else ("wi",))
        ]
        up = self._matrix(names, shape.inner_width, shape.width, gated=shape.gated)
        wide = self.ops.linear(
            x, up, norm=self.norm(f"{name}layer_norm"), activation=shape.activation
        )
        return self._add(x, wide, f"{name}DenseReluDense.wo", shape.inner_width)

    def projections(self, name: str, parts: str) -> Matrix:
        shape = self.shape
        return self._matrix(
            [name + part for part in parts], shape.heads * shape.head_size, shape.width
        )

    def norm(self, name: str) -> Norm:
        return Norm(
            self.checkpoint.vector(f"{self.side}.{name}.weight", self.shape.width),
            self.shape.epsilon,
        )

    def _add(self, x: Tensor, mixed: Tensor, name: str, columns: int) -> Tensor:
        return self.ops.linear(mixed, self._matrix([name], self.shape.width, columns), residual=x)

    def _matrix(self, names: list[str], rows: int, columns: int, gated: bool = False) -> Matrix:
        parts = [
            self.checkpoint.matrix(f"{self.side}.{name}.weight", rows, columns) for name in names
        ]
        precision: Precision = "high" if self.side == "encoder" else "normal"
        return self.ops.matrix(parts, gated=gated, precision=precision)

    @cached_property
    def _bias(self) -> Floats:
        """All layers share the first one's. An encoder has half of its buckets for later keys."""
        shape = self.shape
        name = f"{self.side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table = to_array(self.checkpoint.matrix(name, shape.buckets, shape.heads))
        count = shape.buckets // 2 if self.side == "encoder" else shape.buckets
        earlier = _buckets(count, shape.max_distance)
        later = [bucket + shape.buckets - count for bucket in earlier[1:]]
        return np.ascontiguousarray(table[earlier[::-1] + later].T)


def _buckets(count: int, reach: int) -> list[int]:
    """Each distance's bucket: half are exact, and the rest widen geometrically up to `reach`."""
    exact, found = count // 2, []
    wide, step = count - exact, 0
    for distance in range(reach + 1):
        # In integers, so that no logarithm's rounding can move a boundary.
        while (
            step + 1 < wide
            and distance**wide * exact ** (step + 1) >= reach ** (step + 1) * exact**wide
        ):
            step += 1
        found.append(min(distance, exact) + step)
    return found


@stored_as(
    "T5Config",
    "vocabulary=vocab_size context=max_positions hidden=hidden_size "
    "intermediate=intermediate_size heads kv_heads head_size epsilon activation tied kinds "
    "ropes query_scale qkv_bias output_bias mlp_bias embedding_scale attention_cap logit_cap "
    "head_norms experts shape output_scale",
)
@dataclass(frozen=True, kw_only=True)
class T5Config(DecoderConfig):
    shape: T5Encoder
    output_scale: float


class T5(Decoder):
    source_encoder = T5Encoder
    # Older checkpoints hold a bias for cross-attention that was never used.
    spare_tensors = (_ENCODERS, _DECODERS, "EncDecAttention.relative_attention_bias")

    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
        shape, tied = T5Encoder.parse(raw), raw.flag("tie_word_embeddings", True)
        return T5Config(
            vocab_size=shape.vocab_size,
            max_positions=_POSITIONS,
            hidden_size=shape.width,
            intermediate_size=shape.inner_width,
            heads=shape.heads,
            kv_heads=shape.heads,
            head_size=shape.head_size,
            epsilon=shape.epsilon,
            activation=shape.activation,
            tied=tied,
            kinds=(Full(),) * shape.decoder_layers,
            ropes=(Rope.none(shape.head_size),) * shape.decoder_layers,
            query_scale=1.0,
            shape=shape,
            output_scale=1 / math.sqrt(shape.width)
            if raw.flag("scale_decoder_outputs", tied)
            else 1.0,
        )

    def forward(self) -> Tensor:
        config, ops = self.config, self.ops
        assert isinstance(config, T5Config)
        stack = _Stack(config.shape, ops, self.checkpoint, "decoder")
        name = first_present(self.checkpoint, _SHARED, _DECODERS, _ENCODERS)
        table, head = self.embedding_and_head(name, "lm_head.weight")
        x = ops.embed(table)
        for layer in range(len(config.kinds)):
            x = stack.cross_attention(stack.self_attention(x, layer, layer), layer)
            if layer == len(config.kinds) - 1:
                x = ops.output_rows(x)
            x = stack.feed_forward(x, f"block.{layer}.layer.2.")
        norm = stack.norm("final_layer_norm")
        return ops.linear(
            x, head(), norm=replace(norm, weights=norm.weights * np.float32(config.output_scale))
        )
