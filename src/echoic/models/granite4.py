"""Granite 4: Mamba-2 or attention, then a shared MLP beside any experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from echoic.graph.ops import Linear, Op
from echoic.graph.weights import Weight
from echoic.loading.gguf.forms import GgufForm, mlp_names
from echoic.loading.raw_config import RawConfig
from echoic.models.granite import factors_from_gguf
from echoic.models.layers import blocks
from echoic.models.layers.decoder import parse_experts
from echoic.models.layers.hybrid import (
    ATTENTION,
    NO_ROPE_KEYS,
    Hybrid,
    attending_layers,
    check_step_limit,
    state_names,
    state_value_size,
)
from echoic.models.layers.weights import Weights
from echoic.models.llama import LLAMA_DEFAULTS

_DEFAULTS = {
    "shared_intermediate_size": 1024,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "mamba_d_conv": 4,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
}
_GGUF_KEYS = {
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_n_heads": "ssm.time_step_rank",
    "mamba_n_groups": "ssm.group_count",
    "mamba_d_state": "ssm.state_size",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}
_GGUF_NAMES = {
    **state_names("mamba."),
    **mlp_names("shared_mlp.", "_shexp"),
    **mlp_names("block_sparse_moe.experts.#.", "_exps"),
    "layers.#.block_sparse_moe.router": "blk.#.ffn_gate_inp",
}


def _from_gguf(keys: RawConfig) -> dict[str, Any]:
    width = keys.size("feed_forward_length")
    return factors_from_gguf(keys) | {
        "layer_types": attending_layers(keys),
        "position_embedding_type": "rope" if keys.flag("rope.scaling.finetuned", True) else "nope",
        "mamba_d_head": state_value_size(keys),
        "num_local_experts": keys.count("expert_count", 0),
        "shared_intermediate_size": keys.size("expert_shared_feed_forward_length", width),
    }


@dataclass(frozen=True, kw_only=True)
class Granite4(Hybrid):
    gguf = GgufForm("granitehybrid", _GGUF_KEYS, _from_gguf, _GGUF_NAMES, interleaved=True)

    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(**LLAMA_DEFAULTS | _DEFAULTS)
        check_step_limit(raw)
        if raw.get("mamba_d_head") in (None, "auto"):
            size = raw.size("mamba_expand", 2) * raw.size("hidden_size")
            raw = raw.replaced(mamba_d_head=size // raw.size("mamba_n_heads"))
        if raw.get("position_embedding_type") == "rope":
            config = cls.parse_common(raw)
        else:
            raw.expect(position_embedding_type="nope")
            config = cls.parse_common(raw.replaced(**NO_ROPE_KEYS)).without_rope()
        factor, layers = raw.positive("residual_multiplier", 1.0), range(len(config.rules))
        if raw.count("num_local_experts", 0):
            experts = parse_experts(
                raw, "num_local_experts", "intermediate_size", "softmax_of_chosen", layers
            )
            config = replace(config, experts=replace(experts, scale=factor))
        keys = "mamba_d_conv mamba_n_heads mamba_n_groups mamba_d_state mamba_d_head"
        return replace(
            config.with_layers(raw, ["mamba"] * len(layers)).with_heads(raw, keys),
            intermediate_size=raw.size("shared_intermediate_size"),
            projection_bias=raw.flag("mamba_proj_bias"),
            convolution_bias=raw.flag("mamba_conv_bias", True),
            embedding_scale=raw.positive("embedding_multiplier", 1.0),
            query_scale=raw.positive("attention_multiplier", 1.0),
            residual_multiplier=factor,
            logits_scaling=raw.positive("logits_scaling", 1.0),
        )

    def forward(self, weights: Weights) -> Op:
        x, body, head = self.embed(weights)
        factor, experts = self.residual_multiplier, self.experts
        for layer, w in self.layers(body):
            norm = w.norm("input_layernorm")
            if self.layer_types[layer] == ATTENTION:
                x += self.attention(x, w, layer, norm=norm) * factor
            else:
                x += self.mamba2(x, w.at("mamba."), layer, norm=norm) * factor
            normed = x.normalized(w.norm("post_attention_layernorm"))
            x += self._shared_mlp(normed, w) * factor
            if experts:
                w = w.at("block_sparse_moe.")
                name = w.first_present("router.layer", "router")
                router = w.tensor(f"{name}.weight", experts.count, x.width)
                each = self._expert_weights(w, experts)
                x = blocks.moe(normed, router, each, experts, self.activation, residual=x)
        return Linear(x, head, body.norm("norm").scaled(1 / self.logits_scaling))

    def _shared_mlp(self, x: Op, w: Weights) -> Op:
        for place in ("mlp.", "shared_mlp."):  # A GGUF file has the gate apart.
            if f"{place}gate_proj.weight" in w:
                return self.mlp(x, w, place)
        return self.mlp(x, w, "shared_mlp.", names="input_linear output_linear")

    def _expert_weights(
        self, w: Weights, config: blocks.ExpertsConfig
    ) -> Iterator[tuple[Sequence[Weight], Weight]]:
        if "input_linear.weight" in w:
            names = "input_linear.weight", "output_linear.weight"
            return blocks.stacked_experts(w, config, self.hidden_size, *names)
        return blocks.expert_weights(w.at("experts."), config, self.hidden_size)
