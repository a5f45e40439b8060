"""Gemma 2, and the text of Gemma 3."""

import math
from dataclasses import replace

from echoic.graph.ops import Norm, Tensor
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import Decoder, DecoderConfig, parse_decoder, window_kinds
from echoic.models.layers.rope import make_rope, rope_settings

_DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}


def _parse(raw: RawConfig, period: int) -> DecoderConfig:
    """Every `period`th layer has full attention."""
    config = parse_decoder(
        raw.replaced(hidden_act=raw.get("hidden_activation") or "gelu_pytorch_tanh")
    )
    return replace(
        config,
        kinds=window_kinds(raw, lambda layer: (layer + 1) % period > 0),
        query_scale=1 / math.sqrt(raw.positive("query_pre_attn_scalar")),
        embedding_scale=math.sqrt(config.hidden_size),
        attention_cap=raw.number("attn_logit_softcapping", 0),
        logit_cap=raw.number("final_logit_softcapping", 0),
    )


class Gemma2(Decoder):
    """Normalizes what each block adds, as well as what it reads."""

    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
        caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        return _parse(raw.with_defaults(**_DEFAULTS | caps), period=2)

    def norm(self, name: str, size: int | None = None) -> Norm:
        stored = super().norm(name, size)
        return replace(stored, weights=stored.weights + 1)

    def add_attention(self, x: Tensor, mixed: Tensor, name: str) -> Tensor:
        added = self.ops.linear(mixed, self.attention_output(name))
        return self.ops.norm(added, self.norm(f"{name}post_attention_layernorm"), residual=x)

    def add_feed_forward(self, x: Tensor, layer: int, name: str) -> Tensor:
        added = self.mlp(
            x, f"{name}mlp.", self.norm(f"{name}pre_feedforward_layernorm"), residual=None
        )
        return self.ops.norm(added, self.norm(f"{name}post_feedforward_layernorm"), residual=x)


class Gemma3(Gemma2):
    spare_tensors = (*Decoder.spare_tensors, "vision_tower.", "multi_modal_projector.")

    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
        own = {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}
        raw = raw.text_part().with_defaults(**_DEFAULTS | own)
        raw.expect(attn_logit_softcapping=None)
        by_type = raw.section("rope_parameters")
        if by_type.get("full_attention") or by_type.get("sliding_attention"):
            raw = raw.replaced(rope_parameters=by_type.get("full_attention"))
        local = raw.replaced(
            rope_parameters=by_type.get("sliding_attention"),
            rope_scaling=None,
            rope_theta=raw.positive("rope_local_base_freq", 10000.0),
        )
        config = _parse(raw, period=raw.size("sliding_window_pattern", 6))
        local_rope = make_rope(rope_settings(local), config.head_size)
        ropes = tuple(local_rope if kind.reach else config.ropes[0] for kind in config.kinds)
        return replace(config, ropes=ropes, head_norms=True)
