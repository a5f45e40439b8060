"""Qwen2 and 2.5, Qwen3 and Qwen3-MoE."""

from dataclasses import replace
from typing import Self

from echoic.graph.ops import Linear, Op, Routing
from echoic.loading.gguf.forms import GgufForm, mlp_names
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.blocks import ExpertsConfig, expert_weights, moe
from echoic.models.layers.decoder import parse_experts, window_rules
from echoic.models.layers.weights import Weights
from echoic.models.llama import LLAMA_DEFAULTS, Llama

EXPERT_KEYS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
EXPERT_NAMES = {"layers.#.mlp.gate": "blk.#.ffn_gate_inp", **mlp_names("mlp.experts.#.", "_exps")}


def qwen_experts(raw: RawConfig, count: int) -> ExpertsConfig:
    dense, step = raw.layer_numbers("mlp_only_layers") or [], raw.size("decoder_sparse_step", 1)
    layers = [layer for layer in range(step - 1, count, step) if layer not in dense]
    routing: Routing = "softmax_of_chosen" if raw.flag("norm_topk_prob") else "softmax"
    return parse_experts(raw, "num_experts", "moe_intermediate_size", routing, layers)


class _Qwen(Llama):
    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(
            vocab_size=151936,
            intermediate_size=22016,
            num_key_value_heads=32,
            max_position_embeddings=32768,
            sliding_window=4096,
        ).with_defaults(**LLAMA_DEFAULTS)
        raw.expect(dual_chunk_attention_config=None)
        config = cls.parse_common(raw)
        slides = raw.flag("use_sliding_window") and raw.get("sliding_window") is not None
        first = raw.count("max_window_layers", 28)
        return replace(config, rules=window_rules(raw, lambda layer: slides and layer >= first))


class Qwen2(_Qwen):
    gguf = GgufForm("qwen2")

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        return replace(super().parse(raw), qkv_bias=True, output_bias=False)


class Qwen3(_Qwen):
    gguf = GgufForm("qwen3")

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        return replace(super().parse(raw.with_defaults(head_dim=128)), head_norms=True)


class Qwen3Moe(_Qwen):
    gguf = GgufForm("qwen3moe", EXPERT_KEYS, lambda keys: {"norm_topk_prob": True}, EXPERT_NAMES)

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(
            hidden_size=2048,
            intermediate_size=6144,
            num_hidden_layers=24,
            num_key_value_heads=4,
            moe_intermediate_size=768,
            num_experts=raw.get("num_local_experts") or 128,
            num_experts_per_tok=8,
        )
        config = super().parse(raw.replaced(max_window_layers=0))  # Its window is for every layer.
        return replace(config, head_norms=True, experts=qwen_experts(raw, len(config.rules)))

    def forward(self, weights: Weights) -> Op:
        x, body, head = self.embed(weights)
        for layer, w in self.layers(body):
            x = self.add_layer(x, w, layer)
        return Linear(x, head, body.norm("norm"))

    def add_layer(self, x: Op, w: Weights, layer: int) -> Op:
        x += self.attention(x, w, layer, norm=w.norm("input_layernorm"))
        norm, experts = w.norm("post_attention_layernorm"), self.experts
        if not (experts and layer in experts.layers):
            return x + self.mlp(x, w, norm=norm)
        router = w.tensor("mlp.gate.weight", experts.count, x.width)
        each = expert_weights(w.at("mlp.experts."), experts, x.width)
        return moe(x.normalized(norm), router, each, experts, self.activation, residual=x)
