"""T5 and Flan-T5."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

from echoic.graph.attention import Full
from echoic.graph.ops import Embed, Linear, Op, Rope
from echoic.graph.weights import Matrix, Weight
from echoic.inputs.encoder_prompt import EncoderPromptReader, TextReader
from echoic.loading.raw_config import RawConfig
from echoic.models.layers import blocks, decoder
from echoic.models.layers.blocks import ACTIVATIONS
from echoic.models.layers.decoder import Decoder
from echoic.models.layers.encoders import STORED_FIELDS, Encoder
from echoic.models.layers.relative_bias import relative_bias
from echoic.models.layers.weights import Weights
from echoic.settings.identity import stored_as

# Relative positions set no limit, so this one only bounds the cost of a request.
_POSITIONS = 16_384
_SHARED, _ENCODERS, _DECODERS = "shared", "encoder.embed_tokens", "decoder.embed_tokens"
_HEAD = "lm_head"
# T5 1.1 names the exact GELU, but was trained with the approximation.
_FEED_FORWARD = {
    **{name: (False, function) for name, function in ACTIVATIONS.items()},
    **{f"gated-{name}": (True, function) for name, function in ACTIVATIONS.items()},
    "gated-gelu": (True, ACTIVATIONS["gelu_new"]),
}


@stored_as("T5Encoder", STORED_FIELDS + "gated epsilon buckets max_distance")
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
        start = self.token(generation, "decoder_start_token_id", 0)
        return TextReader(self.vocab_size, self.positions, start, None)

    def forward(self, weights: Weights) -> Op:
        name = weights.first_present(_SHARED, _ENCODERS, _DECODERS, _HEAD)
        x = Embed(weights.table(name, self.vocab_size, "high"))
        body = weights.at("encoder.", epsilon=self.epsilon)
        return self.run_layers(x, body, decodes=False).normalized(body.norm("final_layer_norm"))

    def keys_and_values(self, weights: Weights, layer: int) -> Matrix:
        own = weights.at(f"decoder.block.{layer}.layer.1.EncDecAttention.", precision="normal")
        return own.matrix(dict.fromkeys("kv", self.heads * self.head_size), self.width)

    def run_layers(self, x: Op, body: Weights, *, decodes: bool) -> Op:
        attention = partial(blocks.attention, heads=self.heads, head_size=self.head_size, scale=1.0)
        own = partial(attention, names="q k v o", kv_heads=self.heads)
        own = partial(own, bias=self._bias(body, decodes), pages="own" if decodes else "scratch")
        cross = partial(attention, names="q o", kv_heads=0, pages="cross")
        mlp = partial(self.mlp, names="wi_0 wi_1 wo" if self.gated else "wi wo", gated=self.gated)
        for layer in range(self.decoder_layers if decodes else self.layers):
            w = body.at(f"block.{layer}.layer.0.")
            x += own(x, w.at("SelfAttention."), layer if decodes else 0, norm=w.norm("layer_norm"))
            w = body.at(f"block.{layer}.layer.1.")
            if decodes:
                x += cross(x, w.at("EncDecAttention."), layer, norm=w.norm("layer_norm"))
                w = body.at(f"block.{layer}.layer.2.")
            x += mlp(x, w.at("DenseReluDense."), norm=w.norm("layer_norm"))
        return x

    def _bias(self, body: Weights, decodes: bool) -> Weight:
        """All layers share the first one's."""
        name = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table = body.tensor(name, self.buckets, self.heads)
        return relative_bias(table, self.max_distance, two_way=not decodes)


@stored_as("T5Config", decoder.STORED_FIELDS + " shape output_scale")
@dataclass(frozen=True, kw_only=True)
class T5(Decoder):
    shape: T5Encoder
    output_scale: float

    encoder = T5Encoder
    # Older checkpoints hold a bias for cross-attention that was never used.
    spare_tensors = (_ENCODERS, _DECODERS, "EncDecAttention.relative_attention_bias")

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        shape, tied = T5Encoder.parse(raw), raw.flag("tie_word_embeddings", True)
        return cls(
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
            rules=(Full(),) * shape.decoder_layers,
            ropes=(Rope.none(shape.head_size),) * shape.decoder_layers,
            query_scale=1.0,
            shape=shape,
            output_scale=1 / math.sqrt(shape.width)
            if raw.flag("scale_decoder_outputs", tied)
            else 1.0,
        )

    def forward(self, weights: Weights) -> Op:
        name, body = weights.first_present(_SHARED, _DECODERS, _ENCODERS), weights.at("decoder.")
        table, head = self.table_and_head(weights, name, _HEAD)
        x = self.shape.run_layers(Embed(table), body, decodes=True)
        return Linear(x, head, body.norm("final_layer_norm").scaled(self.output_scale))
