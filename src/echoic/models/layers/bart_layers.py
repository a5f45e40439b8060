"""The layers and the config that BART and Whisper share, with layer norms and biases."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from echoic.graph.attention import Full
from echoic.graph.ops import EmbedPositions, Op, Rope
from echoic.graph.weights import Matrix, Norm
from echoic.loading.raw_config import RawConfig
from echoic.models.layers import blocks
from echoic.models.layers.blocks import ACTIVATIONS
from echoic.models.layers.decoder import Decoder
from echoic.models.layers.encoders import Encoder, read_heads
from echoic.models.layers.weights import Weights

Family = TypeVar("Family", bound=Decoder)

_EPSILON = 1e-5
HABITS: dict[str, Any] = {"biased": True, "centred": True, "epsilon": _EPSILON}
HABITS["optional_bias"] = "k_proj"  # Whisper's keys have none.


def layers(x: Op, body: Weights, config: Decoder | Encoder, *, norm_first: bool) -> Op:
    """Whisper normalizes what a block reads, and BART the sum that it leaves."""

    def residual(x: Op, norm: Norm, block: Callable[..., Op], **options: Any) -> Op:
        if norm_first:
            return x + block(x, norm=norm, **options)
        return (x + block(x, **options)).normalized(norm)

    if decodes := isinstance(config, Decoder):
        count, size, pages = len(config.rules), config.intermediate_size, "own"
    else:
        count, size, pages = config.layers, config.inner_width, "scratch"
    attention = partial(blocks.attention, heads=config.heads, head_size=config.head_size)
    own = partial(attention, names="q_proj k_proj v_proj out_proj", kv_heads=config.heads)
    cross = partial(attention, names="q_proj out_proj", kv_heads=0, pages="cross")
    mlp = partial(blocks.mlp, size=size, activation=config.activation, names="fc1 fc2", gated=False)
    for layer in range(count):
        w = body.at(f"layers.{layer}.")
        norm, place = w.norm("self_attn_layer_norm"), w.at("self_attn.")
        x = residual(x, norm, own, weights=place, layer=layer if decodes else 0, pages=pages)
        if decodes:
            norm, place = w.norm("encoder_attn_layer_norm"), w.at("encoder_attn.")
            x = residual(x, norm, cross, weights=place, layer=layer)
        x = residual(x, w.norm("final_layer_norm"), mlp, weights=w)
    return x


def positions(weights: Weights, count: int, offset: int = 0) -> Op:
    return EmbedPositions(weights.table("embed_positions", count + offset, "full"), offset)


class BartLikeEncoder(Encoder):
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

    def keys_and_values(self, weights: Weights, layer: int) -> Matrix:
        own = weights.at(f"model.decoder.layers.{layer}.encoder_attn.", **HABITS)
        return own.matrix({"k_proj": self.width, "v_proj": self.width}, self.width)


def parse_decoder(family: type[Family], raw: RawConfig, positions_key: str, **more: Any) -> Family:
    width, count = raw.size("d_model"), raw.size("decoder_layers", most=4096)
    heads = read_heads(raw, "decoder_attention_heads", width, 2)
    return family(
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
        rules=(Full(),) * count,
        ropes=(Rope.none(width // heads),) * count,
        query_scale=1 / math.sqrt(width // heads),
        **more,
    )
