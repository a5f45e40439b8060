"""Nemotron-H and Nemotron 3: a layer is Mamba-2, attention without RoPE, an MLP or experts."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from echoic.graph.ops import Linear, Op
from echoic.loading.gguf.forms import GgufForm, mlp_names
from echoic.loading.raw_config import RawConfig
from echoic.models.layers import blocks
from echoic.models.layers.decoder import parse_experts, sigmoid_routing
from echoic.models.layers.hybrid import (
    ATTENTION,
    LAYER_TYPES,
    NO_ROPE_KEYS,
    RECURRENT,
    Hybrid,
    attending_layers,
    check_step_limit,
    state_names,
    state_value_size,
)
from echoic.models.layers.weights import Weights

_MLP = "up_proj down_proj"
_TYPES = LAYER_TYPES | {"M": RECURRENT, "*": ATTENTION, "-": "mlp", "E": "moe"}
_TYPES |= {"mlp": "mlp", "moe": "moe"}
_DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "mlp_hidden_act": "relu2",
    "conv_kernel": 4,
    "mamba_num_heads": 128,
    "n_groups": 8,
    "ssm_state_size": 128,
    "mamba_head_dim": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
}
_OLDER_KEYS = {"conv_kernel": "mamba_d_conv", "n_groups": "mamba_n_groups"}
_OLDER_KEYS |= {"use_conv_bias": "mamba_conv_bias"}
_GGUF_KEYS = {
    "conv_kernel": "ssm.conv_kernel",
    "mamba_num_heads": "ssm.time_step_rank",
    "n_groups": "ssm.group_count",
    "ssm_state_size": "ssm.state_size",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_latent_size": "moe_latent_size",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "n_group": "expert_group_count",
}
_GGUF_NAMES = {
    **state_names("mixer."),
    **mlp_names("mixer."),
    **mlp_names("mixer.experts.#.", "_exps"),
    **mlp_names("mixer.shared_experts.", "_shexp"),
    **{f"layers.#.mixer.{own[0]}_proj": f"blk.#.attn_{own}" for own in ("q", "k", "v", "output")},
    "embeddings": "token_embd",
    "norm_f": "output_norm",
    "layers.#.norm": "blk.#.attn_norm",
    "layers.#.mixer.gate": "blk.#.ffn_gate_inp",
    "layers.#.mixer.gate.e_score_correction_bias": "blk.#.exp_probs_b.bias",
    "layers.#.mixer.fc1_latent_proj": "blk.#.ffn_latent_down",
    "layers.#.mixer.fc2_latent_proj": "blk.#.ffn_latent_up",
}


def _from_gguf(keys: RawConfig) -> dict[str, Any]:
    widths = keys.get("feed_forward_length.by_layer") or [0] * keys.size("block_count")
    mlp = "moe" if keys.get("expert_used_count") else "mlp"
    pairs = zip(attending_layers(keys), widths, strict=False)
    epsilon = keys.get("attention.layer_norm_epsilon")
    return {
        "layer_norm_epsilon": keys.get("attention.layer_norm_rms_epsilon") or epsilon,
        "layers_block_type": [mlp if width else own for own, width in pairs],
        "mamba_head_dim": state_value_size(keys),
    }


@dataclass(frozen=True, kw_only=True)
class NemotronH(Hybrid):
    gguf = GgufForm("nemotron_h nemotron_h_moe", _GGUF_KEYS, _from_gguf, _GGUF_NAMES)
    spare_tensors = ("mtp.",)
    table_name = "embeddings"
    locations: ClassVar[dict[str, str]] = {"backbone.": "lm_head", "model.": "lm_head"}

    latent_size: int = 0
    """The experts' width, if two projections wrap them."""

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        older = {key: raw.get(own) for key, own in _OLDER_KEYS.items() if own in raw.values}
        raw = raw.with_defaults(**_DEFAULTS).replaced(**older, **NO_ROPE_KEYS)
        raw.expect(mamba_hidden_act="silu", attention_bias=False, sliding_window=None, n_group=1)
        check_step_limit(raw)
        key = "layers_block_type" if raw.get("layers_block_type") else "hybrid_override_pattern"
        listed = raw.get(key) or "ME*-"
        raw = raw.replaced(**{key: list(listed) if isinstance(listed, str) else listed})
        count = raw.size("num_hidden_layers", len(listed) if isinstance(listed, str | list) else 1)
        types = tuple(_TYPES[own] for own in raw.per_layer(key, count, _TYPES) or ())
        own = {"num_hidden_layers": count, "rms_norm_eps": raw.number("layer_norm_epsilon", 1e-5)}
        config = cls.parse_common(raw.replaced(**own, hidden_act="silu")).without_rope()
        routing = sigmoid_routing(raw)
        experts, layers = None, [layer for layer in range(count) if types[layer] == "moe"]
        if layers:
            experts = replace(
                parse_experts(raw, "n_routed_experts", "moe_intermediate_size", routing, layers),
                gated=False,
                epsilon=1e-20,
                scale=raw.positive("routed_scaling_factor", 1.0),
                shared_width=raw.size("moe_shared_expert_intermediate_size"),
            )
        keys = "conv_kernel mamba_num_heads n_groups ssm_state_size mamba_head_dim"
        return replace(
            config.with_heads(raw, keys),
            layer_types=types,
            activation=raw.choice("mlp_hidden_act", blocks.ACTIVATIONS),
            mlp_bias=raw.flag("mlp_bias"),
            projection_bias=raw.flag("use_bias"),
            convolution_bias=raw.flag("use_conv_bias", True),
            experts=experts,
            latent_size=raw.count("moe_latent_size", 0),
        )

    def forward(self, weights: Weights) -> Op:
        x, body, head = self.embed(weights)
        for layer, w in self.layers(body):
            kind, norm, mixer = self.layer_types[layer], w.norm("norm"), w.at("mixer.")
            if kind == RECURRENT:
                x += self.mamba2(x, mixer, layer, norm=norm)
            elif kind == ATTENTION:
                shape = self.heads, self.kv_heads, self.head_size
                x += blocks.attention(x, mixer, layer, *shape, norm=norm)
            elif self.experts and layer in self.experts.layers:
                x = self._add_experts(x, x.normalized(norm), mixer, self.experts)
            else:
                x += self.mlp(x, mixer, "", names=_MLP, gated=False, norm=norm)
        return Linear(x, head, body.norm("norm_f"))

    def _add_experts(self, x: Op, normed: Op, w: Weights, config: blocks.ExpertsConfig) -> Op:
        w, activation = w.at(biased=self.mlp_bias), self.activation
        shared = w.at("shared_experts.")
        x += blocks.mlp(normed, shared, config.shared_width, activation, names=_MLP, gated=False)
        router = w.tensor("gate.weight", config.count, x.width)
        bias = w.tensor("gate.e_score_correction_bias", config.count)
        each = blocks.expert_weights(w.at("experts."), config, self.latent_size or x.width, _MLP)
        if not self.latent_size:
            return blocks.moe(normed, router, each, config, activation, x, bias)
        latent = w.linear(normed, "fc1_latent_proj", self.latent_size)
        mixed = blocks.moe(latent, router, each, config, activation, latent * 0, bias, normed)
        return x + w.linear(mixed, "fc2_latent_proj", x.width)
