"""Gemma 2 and 3."""

import math
from dataclasses import replace
from typing import Any, Self

from echoic.graph.ops import Linear, Op
from echoic.graph.storage import KV, Storage
from echoic.loading.gguf.forms import GgufForm
from echoic.loading.raw_config import RawConfig
from echoic.models.gemma3_vision import GGUF_TOWER, Gemma3VisionEncoder
from echoic.models.layers.decoder import Decoder, window_rules
from echoic.models.layers.rope import make_rope, rope_settings
from echoic.models.layers.weights import Weights

DEFAULTS = {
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
GGUF_NAMES = {
    "layers.#.post_attention_layernorm": "blk.#.post_attention_norm",
    "layers.#.pre_feedforward_layernorm": "blk.#.ffn_norm",
    "layers.#.post_feedforward_layernorm": "blk.#.post_ffw_norm",
}
_GGUF_KEYS = {"sliding_window": "attention.sliding_window"}
_GGUF_KEYS |= {key: key for key in ("attn_logit_softcapping", "final_logit_softcapping")}


def _from_gguf(keys: RawConfig, layers_of_27b: int) -> dict[str, Any]:
    """The file lacks the queries' scale. Only in the 27B models it is not the heads' size."""
    size = keys.size("embedding_length") // keys.size("attention.head_count")
    if keys.size("block_count") != layers_of_27b:
        size = keys.size("attention.key_length", size)
    return {"query_pre_attn_scalar": size}


def _gemma3_from_gguf(keys: RawConfig) -> dict[str, Any]:
    period = keys.size("attention.sliding_window_pattern", 6)
    return _from_gguf(keys, 62) | {
        "sliding_window_pattern": period if keys.get("attention.sliding_window") else 1,
        "rope_local_base_freq": keys.positive("rope.freq_base_swa", 10000.0),
    }


class Gemma2(Decoder):
    """Normalizes what each block adds, as well as what it reads."""

    gguf = GgufForm(
        "gemma2", _GGUF_KEYS, lambda keys: _from_gguf(keys, 46), GGUF_NAMES, norm_offset=1
    )

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        return cls._parse(raw.with_defaults(**DEFAULTS | caps), period=2)

    @classmethod
    def _parse(cls, raw: RawConfig, period: int) -> Self:
        """Every `period`th layer has full attention."""
        activation = raw.get("hidden_activation") or "gelu_pytorch_tanh"
        config = cls.parse_common(raw.replaced(hidden_act=activation))
        return replace(
            config,
            rules=window_rules(raw, lambda layer: (layer + 1) % period > 0),
            query_scale=1 / math.sqrt(raw.positive("query_pre_attn_scalar")),
            embedding_scale=math.sqrt(config.hidden_size),
            attention_cap=raw.number("attn_logit_softcapping", 0),
            logit_cap=raw.number("final_logit_softcapping", 0),
        )

    def forward(self, weights: Weights) -> Op:
        x, body, head = self.embed(weights.at(norm_offset=1))
        for layer, w in self.layers(body):
            added = self.attention(x, w, layer, norm=w.norm("input_layernorm"))
            x += added.normalized(w.norm("post_attention_layernorm"))
            added = self.mlp(x, w, norm=w.norm("pre_feedforward_layernorm"))
            x += added.normalized(w.norm("post_feedforward_layernorm"))
        return Linear(x, head, body.norm("norm"), soft_cap=self.logit_cap)


class Gemma3(Gemma2):
    gguf = GgufForm("gemma3", _GGUF_KEYS, _gemma3_from_gguf, GGUF_NAMES, norm_offset=1)
    gguf_tower, vision_encoder = GGUF_TOWER, Gemma3VisionEncoder
    spare_tensors = (*Decoder.spare_tensors, "vision_tower.", "multi_modal_projector.")

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        own = {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}
        raw = raw.text_part().with_defaults(**DEFAULTS | own)
        raw.expect(attn_logit_softcapping=None)
        by_type = raw.section("rope_parameters")
        if by_type.get("full_attention") or by_type.get("sliding_attention"):
            raw = raw.replaced(rope_parameters=by_type.get("full_attention"))
        local = raw.replaced(
            rope_parameters=by_type.get("sliding_attention"),
            rope_scaling=None,
            rope_theta=raw.positive("rope_local_base_freq", 10000.0),
        )
        config = cls._parse(raw, period=raw.size("sliding_window_pattern", 6))
        local_rope = make_rope(rope_settings(local), config.head_size)
        ropes = tuple(local_rope if rule.reach else config.ropes[0] for rule in config.rules)
        return replace(config, ropes=ropes, head_norms=True)

    @property
    def storage(self) -> list[Storage]:
        return [KV(rule, self.kv_heads, self.head_size, two_way=True) for rule in self.rules]
