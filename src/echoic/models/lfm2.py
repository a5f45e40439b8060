"""LFM2 and 2.5, also with experts: gated short convolutions between layers of attention."""

from dataclasses import dataclass, replace
from typing import Any, Self

from echoic.graph.ops import Columns, Elementwise, Linear, Op
from echoic.graph.storage import Recurrent
from echoic.graph.weights import Norm
from echoic.loading.gguf.forms import GgufForm
from echoic.loading.raw_config import RawConfig
from echoic.models.layers import blocks
from echoic.models.layers.decoder import parse_experts, sigmoid_routing
from echoic.models.layers.hybrid import ATTENTION, Hybrid, attending_layers, read_taps
from echoic.models.layers.weights import Weights
from echoic.models.qwen import EXPERT_KEYS

_MLP = "w1 w3 w2"
_DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
    "block_ffn_dim_multiplier": 1.0,
}
_GGUF_KEYS = {"conv_L_cache": "shortconv.l_cache", "norm_eps": "attention.layer_norm_rms_epsilon"}
_GGUF_NAMES = {
    "embedding_norm": "token_embd_norm",
    "layers.#.operator_norm": "blk.#.attn_norm",
    "layers.#.ffn_norm": "blk.#.ffn_norm",
    "layers.#.self_attn.out_proj": "blk.#.attn_output",
    "layers.#.self_attn.q_layernorm": "blk.#.attn_q_norm",
    "layers.#.self_attn.k_layernorm": "blk.#.attn_k_norm",
    "layers.#.feed_forward.gate": "blk.#.ffn_gate_inp",
    "layers.#.feed_forward.expert_bias": "blk.#.exp_probs_b.bias",
    **{f"layers.#.conv.{n}": f"blk.#.shortconv.{n}" for n in ("conv", "in_proj", "out_proj")},
    **{
        f"layers.#.feed_forward.{place}{name}": f"blk.#.ffn_{own}{ending}"
        for name, own in zip(_MLP.split(), ("gate", "up", "down"), strict=True)
        for place, ending in (("", ""), ("experts.#.", "_exps"))
    },
}


def _from_gguf(keys: RawConfig) -> dict[str, Any]:
    keys.expect(**{"attention.sliding_window": 0, "expert_gating_func": 2})
    return {"layer_types": attending_layers(keys), "block_auto_adjust_ff_dim": False}


@dataclass(frozen=True, kw_only=True)
class Lfm2(Hybrid):
    gguf = GgufForm("lfm2", _GGUF_KEYS, _from_gguf, _GGUF_NAMES)

    choice_bias: bool = False

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(**_DEFAULTS)
        size = raw.size("block_ff_dim", raw.size("intermediate_size"))
        if raw.flag("block_auto_adjust_ff_dim", True):
            size = 2 * size // 3
            if raw.get("block_ffn_dim_multiplier") is not None:
                size = int(raw.positive("block_ffn_dim_multiplier") * size)
                size += -size % raw.size("block_multiple_of", 256)
        own = {"intermediate_size": size, "rms_norm_eps": raw.number("norm_eps", 1e-5)}
        config = cls.parse_common(raw.replaced(**own, hidden_act="silu", attention_bias=False))
        listed, layers = raw.layer_numbers("full_attn_idxs"), range(len(config.rules))
        usual = ("attention" if listed is None or layer in listed else "conv" for layer in layers)
        return replace(
            config.with_layers(raw, usual),
            tied=raw.flag("tie_embedding", raw.flag("tie_word_embeddings", True)),
            state=Recurrent(config.hidden_size, read_taps(raw, "conv_L_cache")),
            projection_bias=raw.flag("conv_bias"),
            convolution_bias=raw.flag("conv_bias"),
        )

    def forward(self, weights: Weights) -> Op:
        x, body, head = self.embed(weights)
        for layer, w in self.layers(body):
            mix = self._attention if self.layer_types[layer] == ATTENTION else self._convolution
            x += mix(x, w, layer, w.norm("operator_norm"))
            norm, experts, w = w.norm("ffn_norm"), self.experts, w.at("feed_forward.")
            if experts and layer in experts.layers:
                router = w.tensor("gate.weight", experts.count, x.width)
                bias = w.tensor("expert_bias", experts.count) if self.choice_bias else None
                each = blocks.expert_weights(w.at("experts."), experts, x.width, _MLP)
                x = blocks.moe(x.normalized(norm), router, each, experts, "silu", x, bias)
            else:
                x += self.mlp(x, w, "", names=_MLP, norm=norm)
        return Linear(x, head, body.norm("embedding_norm"))

    def _attention(self, x: Op, w: Weights, layer: int, norm: Norm) -> Op:
        query, key = (w.norm(f"self_attn.{own}_layernorm", self.head_size) for own in "qk")
        names = "q_proj k_proj v_proj out_proj"
        return self.attention(x, w, layer, names=names, norm=norm, query_norm=query, key_norm=key)

    def _convolution(self, x: Op, w: Weights, layer: int, norm: Norm) -> Op:
        w, size = w.at("conv.", biased=self.projection_bias), x.width
        parts = w.linear(x, "in_proj", 3 * size, norm=norm)
        gated = Elementwise(Columns(parts, 0, size), multiplier=Columns(parts, 2 * size, size))
        mixed = self.convolution(gated, w.at("conv."), layer, "none")
        return w.linear(Elementwise(mixed, multiplier=Columns(parts, size, size)), "out_proj", size)


class Lfm2Moe(Lfm2):
    gguf = GgufForm(
        "lfm2moe",
        _GGUF_KEYS | EXPERT_KEYS | {"num_dense_layers": "leading_dense_block_count"},
        _from_gguf,
        _GGUF_NAMES,
    )

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(
            hidden_size=2048,
            intermediate_size=7168,
            moe_intermediate_size=1792,
            num_experts=32,
            num_experts_per_tok=4,
        )
        config = super().parse(raw.replaced(block_auto_adjust_ff_dim=False))
        layers = range(raw.count("num_dense_layers", 2), len(config.rules))
        routing = sigmoid_routing(raw)
        experts = parse_experts(raw, "num_experts", "moe_intermediate_size", routing, layers)
        experts = replace(experts, epsilon=1e-6, scale=raw.positive("routed_scaling_factor", 1.0))
        return replace(config, experts=experts, choice_bias=raw.flag("use_expert_bias", True))
