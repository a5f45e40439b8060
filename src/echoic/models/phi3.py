"""Phi-3, Phi-3.5-mini and Phi-4: fused projections, LongRoPE, and heads that may rotate in part."""

from dataclasses import replace
from typing import Self

from echoic.graph.ops import Linear, Op
from echoic.loading.gguf.forms import GgufForm
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import Decoder, window_rules
from echoic.models.layers.rope import partial_order, rope_settings
from echoic.models.layers.weights import Weights
from echoic.models.llama import LLAMA_DEFAULTS


class Phi3(Decoder):
    gguf = GgufForm(
        "phi3",
        {"original_max_position_embeddings": "rope.scaling.original_context_length"},
        lambda keys: {"sliding_window": keys.count("attention.sliding_window", 0) or None},
        {
            "layers.#.self_attn.qkv_proj": "blk.#.attn_qkv",
            "layers.#.mlp.gate_up_proj": "blk.#.ffn_up",
        },
    )

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(
            vocab_size=32064,
            hidden_size=3072,
            intermediate_size=8192,
            max_position_embeddings=4096,
            original_max_position_embeddings=4096,
            rms_norm_eps=1e-5,
        ).with_defaults(**LLAMA_DEFAULTS)
        raw.expect(attention_bias=False, mlp_bias=False, lm_head_bias=False, layer_types=None)
        # Older configs call LongRoPE by other names. The outer length wins, as in `transformers`.
        rope, key = rope_settings(raw), "original_max_position_embeddings"
        kind = "longrope" if rope.get("rope_type") in ("su", "yarn") else rope.get("rope_type")
        rope = rope.replaced(rope_type=kind, **{key: raw.get(key)})
        config = cls.parse_common(raw.replaced(rope_scaling=rope.values), partial_rope=True)
        slides = raw.count("sliding_window", config.max_positions) < config.max_positions
        return replace(config, rules=window_rules(raw, lambda _: slides))

    def forward(self, weights: Weights) -> Op:
        x, body, head = self.embed(weights)
        order = partial_order(self.ropes[0])
        for layer, w in self.layers(body):
            norm = w.norm("input_layernorm")
            x += self.attention(x, w, layer, names="qkv_proj o_proj", head_order=order, norm=norm)
            norm = w.norm("post_attention_layernorm")
            x += self.mlp(x, w, names="gate_up_proj down_proj", norm=norm)
        return Linear(x, head, body.norm("norm"))
