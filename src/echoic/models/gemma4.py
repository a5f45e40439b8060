"""Gemma 4: two sizes of head, layers that share their KV, inputs for each layer, and experts."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from echoic.graph.attention import AttentionRule, Full
from echoic.graph.ops import (
    Attention,
    Columns,
    Concatenate,
    Constant,
    Elementwise,
    Embed,
    Linear,
    Op,
    Rope,
)
from echoic.graph.storage import KV, SharedKV, Storage
from echoic.graph.weights import Norm
from echoic.loading.gguf.forms import GgufForm, mlp_names
from echoic.loading.raw_config import RawConfig
from echoic.models.gemma import DEFAULTS, GGUF_NAMES
from echoic.models.gemma4_vision import GGUF_TOWER, Gemma4VisionEncoder
from echoic.models.layers import blocks
from echoic.models.layers.decoder import Decoder, parse_experts, window_rules
from echoic.models.layers.rope import make_rope
from echoic.models.layers.weights import Weights

_DEFAULTS: dict[str, Any] = DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
}
_DEFAULTS |= {"max_position_embeddings": 131072, "hidden_activation": "gelu_pytorch_tanh"}
_ROPES: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
    },
}
_GGUF_KEYS = {
    "head_dim": "attention.key_length_swa",
    "global_head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "num_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "widths": "feed_forward_length.by_layer",
    "kv_heads": "attention.head_count_kv.by_layer",
}
_GGUF_LAYER = {
    "layer_scalar": "layer_output_scale.weight",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "experts.scale": "ffn_down_exps.scale",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
}
_GGUF_NAMES = {
    **GGUF_NAMES,
    **mlp_names("experts.#.", "_exps"),
    **{f"layers.#.{name}": f"blk.#.{own}" for name, own in _GGUF_LAYER.items()},
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}


def _from_gguf(keys: RawConfig) -> dict[str, Any]:
    """The file does not say whether pictures attend both ways. The models without inputs for each
    layer do so."""
    slides = keys.per_layer("attention.sliding_window_pattern", keys.size("block_count"), [0, 1])
    heads, divisors = keys.get("attention.head_count_kv.by_layer"), keys.get("rope.divisors") or [1]
    full = {"rope_theta": keys.positive("rope.freq_base", 1e6)}
    full["partial_rotary_factor"] = divisors.count(1) / len(divisors)
    local = {"rope_theta": keys.positive("rope.freq_base_swa", 1e4)}
    is_small = keys.count("embedding_length_per_layer_input", 0) > 0
    return {
        "layer_types": ["sliding_attention" if own else "full_attention" for own in slides or ()],
        "num_global_key_value_heads": heads[-1] if heads else None,
        "attention_k_eq_v": "blk.#.attn_v" in keys.get("tensors.in_some_layers") and not is_small,
        "rope_parameters": {"full_attention": full, "sliding_attention": local},
        "use_double_wide_mlp": len(set(keys.get("feed_forward_length.by_layer") or ())) > 1,
        "enable_moe_block": keys.count("expert_count", 0) > 0,
        "use_bidirectional_attention": None if is_small else "vision",
    }


@dataclass(frozen=True, kw_only=True)
class Gemma4(Decoder):
    gguf, gguf_tower = GgufForm("gemma4", _GGUF_KEYS, _from_gguf, _GGUF_NAMES), GGUF_TOWER
    vision_encoder = Gemma4VisionEncoder
    spare_tensors = ("audio_tower.", "embed_audio.", "vision_tower.", "embed_vision.")

    full_heads: tuple[int, int] = (0, 0)
    """The count and the size of the KV heads in a layer of full attention."""
    keys_as_values: bool = False
    """In those layers."""
    shared_layers: int = 0
    shared_mlp_factor: int = 1
    layer_input_size: int = 0
    two_way: bool = False

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.text_part().with_defaults(**_DEFAULTS)
        if (ways := raw.get("use_bidirectional_attention")) not in (None, "vision"):
            raise raw.unsupported("use_bidirectional_attention", "vision")
        raw.expect(attention_bias=False)
        plain = dict.fromkeys(("use_bidirectional_attention", "rope_parameters", "rope_scaling"))
        config = cls.parse_common(raw.replaced(**plain, hidden_act=raw.get("hidden_activation")))
        rules = *window_rules(raw, lambda layer: (layer + 1) % 6 > 0)[:-1], Full()
        shared, full_heads = raw.count("num_kv_shared_layers", 0), _full_heads(raw, config)
        if set(rules[: max(0, len(rules) - shared)]) != set(rules):
            raise raw.unsupported(
                "num_kv_shared_layers", "a count that leaves a layer of each type"
            )
        local = _rope(raw, "sliding_attention", config.head_size)
        full, experts = _rope(raw, "full_attention", full_heads[1]), None
        if raw.flag("enable_moe_block"):
            sizes = raw.replaced(num_experts_per_tok=raw.size("top_k_experts"))
            keys = "num_experts", "moe_intermediate_size"
            experts = parse_experts(sizes, *keys, "softmax_of_chosen", range(len(rules)))
        if input_size := raw.count("hidden_size_per_layer_input", 256):
            raw.expect(vocab_size_per_layer_input=config.vocab_size)
        return replace(
            config,
            rules=rules,
            ropes=tuple(local if rule.reach else full for rule in rules),
            query_scale=1.0,
            embedding_scale=math.sqrt(config.hidden_size),
            logit_cap=raw.number("final_logit_softcapping", 0),
            experts=experts,
            full_heads=full_heads,
            keys_as_values=raw.flag("attention_k_eq_v"),
            shared_layers=shared,
            shared_mlp_factor=1 + raw.flag("use_double_wide_mlp"),
            layer_input_size=input_size,
            two_way=ways == "vision",
        )

    @property
    def storage(self) -> list[Storage]:
        owners = self.rules[: len(self.rules) - self.shared_layers]
        last = {rule: layer for layer, rule in enumerate(owners)}
        own = [KV(rule, *self._heads(rule), self.two_way and bool(rule.reach)) for rule in owners]
        return [*own, *(SharedKV(last[rule]) for rule in self.rules[len(owners) :])]

    def forward(self, weights: Weights) -> Op:
        x, body, head = self.embed(weights)
        size, first_shared = self.layer_input_size, len(self.rules) - self.shared_layers
        inputs = self._layer_inputs(x, body) if size else None
        for layer, w in self.layers(body):
            added = self._attention(x, w, layer, layer >= first_shared)
            x += added.normalized(w.norm("post_attention_layernorm"))
            width = self.intermediate_size * (
                self.shared_mlp_factor if layer >= first_shared else 1
            )
            norm = w.norm("pre_feedforward_layernorm")
            added = blocks.mlp(x, w.at("mlp."), width, self.activation, norm=norm)
            if self.experts:
                added = added.normalized(w.norm("post_feedforward_layernorm_1"))
                added += self._experts(x, w, self.experts)
            x += added.normalized(w.norm("post_feedforward_layernorm"))
            if inputs:
                gate = w.linear(x, "per_layer_input_gate", size, activation=self.activation)
                gated = Elementwise(gate, multiplier=Columns(inputs, layer * size, size))
                added = w.linear(gated, "per_layer_projection", x.width)
                x += added.normalized(w.norm("post_per_layer_input_norm"))
            x = Elementwise(x, multiplier=Constant(x, w.tensor("layer_scalar", 1)))
        return Linear(x, head, body.norm("norm"), soft_cap=self.logit_cap)

    def _heads(self, rule: AttentionRule) -> tuple[int, int]:
        return (self.kv_heads, self.head_size) if rule.reach else self.full_heads

    def _layer_inputs(self, x: Op, w: Weights) -> Op:
        size, count = self.layer_input_size, len(self.rules)
        table = w.at(width=count * size).table("embed_tokens_per_layer", self.vocab_size, "normal")
        projected = w.linear(x, "per_layer_model_projection", count * size) * x.width**-0.5
        norm = w.norm("per_layer_projection_norm", size).picked([*range(size)] * count)
        looked_up = Embed(table, math.sqrt(size / 2), takes_media=False)
        return looked_up + Elementwise(projected, norm, count, scale=math.sqrt(0.5))

    def _attention(self, x: Op, weights: Weights, layer: int, is_shared: bool) -> Op:
        rule, w = self.rules[layer], weights.at("self_attn.", precision="high")
        (count, size), key_norm = self._heads(rule), None
        queries, keys = self.heads * size, count * size
        names = {"q_proj": queries, "k_proj": keys}
        names |= {} if self.keys_as_values and not rule.reach else {"v_proj": keys}
        if is_shared:  # Some checkpoints keep these tensors, though nothing reads them.
            shapes = {"k_proj": (keys, x.width), "v_proj": (keys, x.width), "k_norm": (size,)}
            for name in (name for name in shapes if f"{name}.weight" in w):
                w.tensor(f"{name}.weight", *shapes[name])
            names = {"q_proj": queries}
        qkv: Op = Linear(x, w.matrix(names, x.width), weights.norm("input_layernorm"))
        if not is_shared:
            values = Elementwise(Columns(qkv, qkv.width - keys, keys), w.plain_norm(keys), count)
            qkv = Concatenate(Columns(qkv, 0, queries + keys), values)
            key_norm = w.norm("k_norm", size)
        how = self.heads, size, self.query_scale, self.ropes[layer]
        mixed = Attention(qkv, layer, *how, query_norm=w.norm("q_norm", size), key_norm=key_norm)
        return weights.linear(mixed, "self_attn.o_proj", x.width)

    def _experts(self, x: Op, w: Weights, config: blocks.ExpertsConfig) -> Op:
        scale = w.tensor("router.scale", x.width).then("scale", x.width**-0.5)
        routed, normed = (
            x.normalized(Norm(scale, self.epsilon)),
            w.norm("pre_feedforward_layernorm_2"),
        )
        router = w.tensor("router.proj.weight", config.count, x.width)
        each = list(blocks.expert_weights(w.at("experts."), config, x.width))
        mixed = blocks.moe(
            x.normalized(normed), router, each, config, self.activation, x * 0, None, routed
        )
        is_gguf = "experts.scale" in w
        if not (is_gguf and each[0][1].encoding == "NVFP4"):  # There they are the blocks' factors.
            name = "experts.scale" if is_gguf else "router.per_expert_scale"
            mixed = replace(mixed, expert_scales=w.tensor(name, config.count))
        return mixed.normalized(w.norm("post_feedforward_layernorm_2"))


def _full_heads(raw: RawConfig, config: Decoder) -> tuple[int, int]:
    """Newer configs list them for each layer."""
    listed = raw.section("per_layer_config")
    own = listed.section(next(iter(listed.values), ""))
    if any(other != own.values for other in listed.values.values()):
        raise raw.unsupported("per_layer_config", "the same heads in all layers of full attention")
    usual = raw.size("num_global_key_value_heads", config.kv_heads)
    count = own.size(
        "num_key_value_heads", usual if raw.flag("attention_k_eq_v") else config.kv_heads
    )
    size = own.size(
        "head_dim",
        config.head_size if "per_layer_config" in raw.values else raw.size("global_head_dim", 512),
    )
    if config.heads % count or size % 2 or size > 512:
        raise raw.unsupported("global_head_dim", "an even size up to 512, in heads that divide all")
    return count, size


def _rope(raw: RawConfig, layer_type: str, size: int) -> Rope:
    """`proportional` leaves out the slowest of a whole head's frequencies."""
    settings = (
        raw.section("rope_parameters").section(layer_type).with_defaults(**_ROPES[layer_type])
    )
    if settings.get("rope_type") != "proportional":
        return make_rope(settings, size)
    settings.expect(factor=1)
    pairs = int(settings.positive("partial_rotary_factor", 1) * size // 2)
    whole = make_rope(settings.replaced(rope_type="default", partial_rotary_factor=None), size)
    return Rope(tuple(own * (pair < pairs) for pair, own in enumerate(whole.frequencies)))
