"""Qwen3-Next, Qwen3.5, 3.6 and 3.8: gated delta layers and gated attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar, Self

from echoic.graph.ops import Attention, Columns, Concatenate, Elementwise, Linear, Op, Recurrence
from echoic.graph.weights import Matrix, Norm, Transform, Weight
from echoic.loading.gguf.forms import GgufForm, mlp_names
from echoic.loading.raw_config import RawConfig
from echoic.models.layers import blocks
from echoic.models.layers.hybrid import ATTENTION, Hybrid, state_names, state_value_size
from echoic.models.layers.rope import partial_order, rope_settings
from echoic.models.layers.weights import Weights
from echoic.models.qwen import EXPERT_KEYS, EXPERT_NAMES, qwen_experts
from echoic.models.qwen3_vl import Qwen3VisionEncoder, gguf_tower, interleaved_axes
from echoic.models.qwen_vl import sections_from_gguf

_STATE_KEYS = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_num_key_heads": "ssm.group_count",
    "linear_key_head_dim": "ssm.state_size",
}
_GGUF_NAMES = {
    **state_names("linear_attn."),
    **EXPERT_NAMES,
    **mlp_names("mlp.shared_expert.", "_shexp"),
    "layers.#.mlp.shared_expert_gate": "blk.#.ffn_gate_inp_shexp",
    "layers.#.post_attention_layernorm": "blk.#.post_attention_norm",
    "layers.#.linear_attn.in_proj_qkv": "blk.#.attn_qkv",
    "layers.#.linear_attn.in_proj_z": "blk.#.attn_gate",
    "layers.#.linear_attn.in_proj_b": "blk.#.ssm_beta",
    "layers.#.linear_attn.in_proj_a": "blk.#.ssm_alpha",
    "layers.#.linear_attn.in_proj_ba": "blk.#.ssm_ba",
    "layers.#.linear_attn.in_proj_qkvz": "blk.#.ssm_in",
    "layers.#.mtp.fc": "blk.#.nextn.eh_proj",
    "layers.#.mtp.pre_fc_norm_embedding": "blk.#.nextn.enorm",
    "layers.#.mtp.pre_fc_norm_hidden": "blk.#.nextn.hnorm",
    "layers.#.mtp.norm": "blk.#.nextn.shared_head_norm",
}


def _gguf_form(architecture: str, *, experts: bool, tiled: bool) -> GgufForm:
    def config(keys: RawConfig) -> dict[str, Any]:
        recurrent = keys.per_layer("attention.recurrent_layers", keys.size("block_count"), [0, 1])
        return {
            "layer_types": ["mamba" if own else "attention" for own in recurrent or ()],
            "linear_value_head_dim": state_value_size(keys),
            "tiled_value_heads": tiled,
            **sections_from_gguf(keys),
        }

    keys = _STATE_KEYS | {"full_attention_interval": "full_attention_interval"}
    shared = {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
    keys |= EXPERT_KEYS | shared if experts else {}
    return GgufForm(architecture, keys, config, _GGUF_NAMES, norm_offset=1)


@dataclass(frozen=True, kw_only=True)
class Qwen35(Hybrid):
    gguf = _gguf_form("qwen35", experts=False, tiled=True)
    gguf_tower, vision_encoder = gguf_tower("qwen35"), Qwen3VisionEncoder
    spare_tensors = (*Hybrid.spare_tensors, "visual.", "mtp.")
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_num_value_heads": 32,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }

    tiled: bool = False
    """The order of the value heads, which conversion to GGUF changes."""

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        tied, has_tower = raw.get("tie_word_embeddings"), raw.get("vision_config")
        raw = raw.text_part().with_defaults(**cls.defaults)
        raw.expect(attention_bias=False, attn_output_gate=True, output_gate_type="swish")
        raw.expect(use_sliding_window=False, mtp_use_dedicated_embeddings=False)
        settings = rope_settings(raw).with_defaults(mrope_section=raw.get("mrope_section"))
        rope = settings.replaced(mrope_section=None).values
        config = cls.parse_common(raw.replaced(rope_scaling=rope), partial_rope=True)
        period, count = raw.size("full_attention_interval", 4), len(config.rules)
        if has_tower:
            by_axes = interleaved_axes(config.ropes[0], settings, [11, 11, 10])
            config = replace(config, ropes=(by_axes,) * count)
        usual = ("mamba" if (layer + 1) % period else "attention" for layer in range(count))
        keys = " ".join([*_STATE_KEYS, "linear_value_head_dim"])
        config = config.with_layers(raw, usual).with_heads(raw, keys)
        if "num_experts" in cls.defaults:
            size = raw.size("shared_expert_intermediate_size")
            config = replace(config, experts=replace(qwen_experts(raw, count), shared_width=size))
        return replace(config, tied=config.tied or bool(tied), tiled=raw.flag("tiled_value_heads"))

    def forward(self, weights: Weights) -> Op:
        x, body, head = self.embed(weights.at(norm_offset=1))
        for layer, w in self.layers(body):
            mix = self._attention if self.layer_types[layer] == ATTENTION else self._delta
            x += mix(x, w, layer, w.norm("input_layernorm"))
            x = self._add_mlp(x, w, bool(self.experts and layer in self.experts.layers))
        return Linear(x, head, body.norm("norm"))

    def predict_ahead(self, weights: Weights, embedded: Op, hidden: Op, layer: int) -> Op:
        head = weights.at("mtp.", norm_offset=1)
        embedded = embedded.normalized(head.norm("pre_fc_norm_embedding"))
        joined = Concatenate(embedded, hidden.normalized(head.norm("pre_fc_norm_hidden")))
        x: Op = head.linear(joined, "fc", self.hidden_size)
        w = head.at("layers.0.")
        x += self._attention(x, w, layer, w.norm("input_layernorm"))
        return self._add_mlp(x, w, bool(self.experts)).normalized(head.norm("norm"))

    def _attention(self, x: Op, w: Weights, layer: int, norm: Norm) -> Op:
        """In `q_proj`, each head's query is followed by a gate on its output."""
        w, size, rope = w.at("self_attn."), self.head_size, self.ropes[0]
        queries, keys = self.heads * size, self.kv_heads * size
        order = partial_order(rope) or range(size)
        first = w.at(precision="high") if self.kv_heads < self.heads else w
        matrix = first.matrix({"q_proj": 2 * queries, "k_proj": keys, "v_proj": keys}, x.width)
        q, k, v = matrix.parts
        q_rows = _heads(self.heads, 2 * size, range(size, 2 * size))
        q_rows += _heads(self.heads, 2 * size, order)
        parts = q.then("rows", q_rows), k.then("rows", _heads(self.kv_heads, size, order)), v
        both = Linear(x, replace(matrix, parts=parts), norm)
        norms: dict[str, Any] = {
            "query_norm": w.norm("q_norm", size).picked(order),
            "key_norm": w.norm("k_norm", size).picked(order),
        }
        qkv = Columns(both, queries, queries + 2 * keys)
        mixed = Attention(qkv, layer, self.heads, size, self.query_scale, rope, **norms)
        gated = Elementwise(Columns(both, 0, queries), activation="sigmoid", multiplier=mixed)
        return w.linear(gated, "o_proj", x.width)

    def reordering(self, weight: Weight) -> tuple[tuple[Transform, Any], ...]:
        if not (self.tiled and "linear_attn." in weight.name):
            return ()
        heads, layer = self.state.heads, weight.name.split(".")[-2]
        size = 1 if layer in ("in_proj_a", "in_proj_b") else self.state.value_size
        sources = [
            n % self.groups * (heads // self.groups) + n // self.groups for n in range(heads)
        ]
        before = weight.shape[layer == "out_proj"] - heads * size
        places = *range(before), *(before + n * size + at for n in sources for at in range(size))
        return (("columns" if layer == "out_proj" else "rows", places),)

    def _delta(self, x: Op, w: Weights, layer: int, norm: Norm) -> Op:
        w, (channels, _, heads, key_size, value_size) = w.at("linear_attn."), self.state
        size, exact, members = heads * value_size, w.at(precision="full"), heads // self.groups
        if "in_proj_qkvz.weight" in w:
            sizes = (key_size, key_size, members * value_size, members * value_size)
            both = Linear(x, self._by_part(w, "in_proj_qkvz", sizes), norm)
            qkv: Op = Columns(both, 0, channels)
            gate: Op = Elementwise(Columns(both, channels, size), activation="silu")
        else:
            qkv = w.linear(x, "in_proj_qkv", channels, norm=norm)
            gate = w.linear(x, "in_proj_z", size, norm=norm, activation="silu")
        if "in_proj_ba.weight" in w:
            gates = self._by_part(exact, "in_proj_ba", (members, members))
        else:
            gates = exact.matrix({"in_proj_b": heads, "in_proj_a": heads}, x.width)
        mixed = self.convolution(qkv, w.at("conv1d."), layer, self.activation)
        steps, shape = Linear(x, gates, norm), (heads, self.groups, key_size)
        y = Recurrence(mixed, steps, layer, "delta", *shape, *self.decay(w), tiled=self.tiled)
        each = w.at(norm_offset=0).norm("norm", value_size).picked([*range(value_size)] * heads)
        return w.linear(Elementwise(y, each, heads, multiplier=gate), "out_proj", x.width)

    def _by_part(self, w: Weights, name: str, sizes: Sequence[int]) -> Matrix:
        """Qwen3-Next's fused rows come group by group, each with parts of these sizes."""
        matrix = w.matrix({name: self.groups * sum(sizes)}, self.hidden_size)
        spans = (range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True))
        rows = tuple(row for span in spans for row in _heads(self.groups, sum(sizes), span))
        return replace(matrix, parts=(matrix.parts[0].then("rows", rows),))

    def _add_mlp(self, x: Op, w: Weights, has_experts: bool) -> Op:
        norm, experts = w.norm("post_attention_layernorm"), self.experts
        if not (experts and has_experts):
            return x + self.mlp(x, w, norm=norm)
        normed, w = x.normalized(norm), w.at("mlp.")
        share = w.at(precision="full").linear(normed, "shared_expert_gate", 1, activation="sigmoid")
        shared = blocks.mlp(normed, w.at("shared_expert."), experts.shared_width, self.activation)
        x += Elementwise(shared, multiplier=share)
        router = w.tensor("gate.weight", experts.count, x.width)
        each = blocks.expert_weights(w.at("experts."), experts, x.width)
        return blocks.moe(normed, router, each, experts, self.activation, residual=x)


class Qwen35Moe(Qwen35):
    gguf = _gguf_form("qwen35moe", experts=True, tiled=True)
    gguf_tower = gguf_tower("qwen35moe")
    defaults = Qwen35.defaults | {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }


class Qwen3Next(Qwen35):
    gguf = _gguf_form("qwen3next", experts=True, tiled=False)
    defaults = Qwen35Moe.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
    }


def _heads(count: int, size: int, elements: Sequence[int]) -> tuple[int, ...]:
    """The places of these elements in each of so many heads."""
    return tuple(head * size + at for head in range(count) for at in elements)
