"""DeepSeek-V3 and GLM-4.7-Flash: attention over a cached latent (MLA), and grouped experts.

Queries always absorb the keys' matrix, for prompts and decoding alike. So there is one KV head,
which holds the latent and the rotated key, and the values' matrix follows the attention.
"""

from dataclasses import dataclass, replace
from decimal import Context, Decimal
from typing import Any, ClassVar, Self

from echoic.graph.ops import Attention, Columns, Concatenate, GroupedLinear, Linear, Op, Pick
from echoic.graph.weights import Matrix
from echoic.loading.gguf.forms import YARN_MULTIPLIER, GgufForm, mlp_names
from echoic.loading.raw_config import RawConfig
from echoic.models.layers import blocks
from echoic.models.layers.decoder import Decoder, parse_experts, sigmoid_routing
from echoic.models.layers.rope import rope_settings
from echoic.models.layers.weights import Weights

_MOST_CACHED = 576
_GGUF_KEYS = {
    "kv_lora_rank": "attention.value_length",
    "qk_rope_head_dim": "rope.dimension_count",
    "v_head_dim": "attention.value_length_mla",
    "first_k_dense_replace": "leading_dense_block_count",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "mscale_all_dim": YARN_MULTIPLIER,
}
_GGUF_ATTENTION = {f"{own}_proj": own for own in ("q_a", "q_b", "k_b", "v_b")}
_GGUF_ATTENTION |= {f"{own}_layernorm": f"{own}_norm" for own in ("q_a", "kv_a")}
_GGUF_ATTENTION |= {"kv_a_proj_with_mqa": "kv_a_mqa"}
_GGUF_NAMES = {
    **{f"layers.#.self_attn.{name}": f"blk.#.attn_{own}" for name, own in _GGUF_ATTENTION.items()},
    **mlp_names("mlp.experts.#.", "_exps"),
    **mlp_names("mlp.shared_experts.", "_shexp"),
    "layers.#.mlp.gate": "blk.#.ffn_gate_inp",
    "layers.#.mlp.gate.e_score_correction_bias": "blk.#.exp_probs_b.bias",
}


def _from_gguf(keys: RawConfig) -> dict[str, Any]:
    keys.expect(expert_gating_func=2)  # The sigmoid.
    scaling, weight = keys.get("rope.scaling"), round(10 * keys.number(YARN_MULTIPLIER, 0), 6)
    whole, rotated = keys.size("attention.key_length_mla"), keys.size("rope.dimension_count")
    return {
        "qk_nope_head_dim": whole - rotated,
        "q_lora_rank": keys.get("attention.q_lora_rank"),
        "partial_rotary_factor": None,
        "rope_scaling": scaling and scaling | {"mscale": weight, "mscale_all_dim": weight},
        "n_group": keys.size("expert_group_count", 1),
        "topk_group": keys.size("expert_group_used_count", 1),
        "norm_topk_prob": keys.flag("expert_weights_norm"),
        "routed_scaling_factor": keys.positive("expert_weights_scale", 1.0),
    }


@dataclass(frozen=True, kw_only=True)
class DeepSeekV3(Decoder):
    gguf = GgufForm("deepseek2", _GGUF_KEYS, _from_gguf, _GGUF_NAMES)
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }

    query_rank: int = 0
    sizes: tuple[int, int, int] = (0, 0, 0)
    """Of a head's key, the plain part and the rotated one; and of its value."""
    adjacent_pairs: bool = True

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(**cls.defaults)
        raw.expect(attention_bias=False, scoring_func="sigmoid", topk_method="noaux_tc")
        raw.expect(moe_layer_freq=1)
        latent, rotated = raw.size("kv_lora_rank", 512), raw.size("qk_rope_head_dim", 64)
        if latent % 2 or latent + rotated > _MOST_CACHED:
            raise raw.unsupported("kv_lora_rank", f"an even size up to {_MOST_CACHED - rotated}")
        config = cls.parse_common(raw.replaced(head_dim=rotated, num_key_value_heads=1))
        rope, count, plain = config.ropes[0], len(config.rules), raw.size("qk_nope_head_dim")
        return replace(
            config,
            head_size=latent + rotated,
            ropes=(replace(rope, frequencies=rope.frequencies + (0.0,) * (latent // 2)),) * count,
            query_scale=_query_scale(rope_settings(raw), plain + rotated),
            experts=_parse_experts(raw, count),
            query_rank=raw.count("q_lora_rank", 0),
            sizes=(plain, rotated, raw.size("v_head_dim")),
            adjacent_pairs=raw.flag("rope_interleave", True),
        )

    def is_spare(self, name: str) -> bool:
        """The layer after the last is a head for multi-token prediction."""
        return super().is_spare(name) or f".layers.{len(self.rules)}." in name

    def forward(self, weights: Weights) -> Op:
        (x, body, head), experts = self.embed(weights), self.experts
        for layer, w in self.layers(body):
            x += self._attention(x.normalized(w.norm("input_layernorm")), w.at("self_attn."), layer)
            norm = w.norm("post_attention_layernorm")
            if not (experts and layer in experts.layers):
                x += self.mlp(x, w, norm=norm)
                continue
            normed, w = x.normalized(norm), w.at("mlp.")
            x += blocks.mlp(normed, w.at("shared_experts."), experts.shared_width, self.activation)
            router = w.tensor("gate.weight", experts.count, x.width)
            bias = w.tensor("gate.e_score_correction_bias", experts.count)
            each = blocks.expert_weights(w.at("experts."), experts, x.width)
            x = blocks.moe(normed, router, each, experts, self.activation, x, bias)
        return Linear(x, head, body.norm("norm"))

    def _attention(self, x: Op, w: Weights, layer: int) -> Op:
        (plain, rotated, _), heads, first = self.sizes, range(self.heads), w.at(precision="high")
        rank, whole = self.head_size - rotated, plain + rotated
        if self.query_rank:
            low, norm = (
                first.linear(x, "q_a_proj", self.query_rank),
                w.norm("q_a_layernorm", self.query_rank),
            )
            queries = w.linear(low, "q_b_proj", self.heads * whole, norm=norm)
        else:
            queries = w.linear(x, "q_proj", self.heads * whole)
        to_latent, to_values = self._head_matrices(w, rank)
        unrotated = Pick(queries, tuple(n * whole + at for n in heads for at in range(plain)))
        absorbed = Concatenate(GroupedLinear(unrotated, to_latent), queries)
        compressed = first.linear(x, "kv_a_proj_with_mqa", rank + rotated)
        latent = Columns(compressed, 0, rank).normalized(w.norm("kv_a_layernorm", rank))
        cached = Concatenate(latent, Columns(compressed, rank, rotated))

        places = [self._head(n * rank, self.heads * rank + n * whole + plain) for n in heads]
        places += [self._head(absorbed.width, absorbed.width + rank)] * 2
        qkv = Pick(Concatenate(absorbed, cached), tuple(at for own in places for at in own))
        mixed = Attention(qkv, layer, self.heads, self.head_size, self.query_scale, self.ropes[0])
        kept = [at for at, source in enumerate(self._head(0, rank)) if source < rank]
        latents = Pick(mixed, tuple(n * self.head_size + at for n in heads for at in kept))
        return w.linear(GroupedLinear(latents, to_values), "o_proj", x.width)

    def _head(self, latent: int, rotated: int) -> list[int]:
        """From where its two parts start, a head's columns in the order in which `Rope` pairs."""
        pairs, half = self.sizes[1] // 2, (self.head_size - self.sizes[1]) // 2
        step, apart = (2, 1) if self.adjacent_pairs else (1, pairs)
        low = range(rotated, rotated + step * pairs, step)
        first = [*low, *range(latent, latent + half)]
        return first + [at + apart for at in low] + [at + half for at in first[pairs:]]

    def _head_matrices(self, w: Weights, rank: int) -> list[tuple[Matrix, ...]]:
        """For each head: from its query to the latent, and from the latent to its value."""
        (plain, _, size), count = self.sizes, self.heads
        if "k_b_proj.weight" in w:  # As in GGUF.
            keys = w.stack("k_b_proj.weight", count, rank, plain)
            values = w.stack("v_b_proj.weight", count, size, rank)
        else:
            shapes = (count, plain + size, rank), (count * (plain + size), rank)
            both = w.in_any_shape("kv_b_proj.weight", *shapes)
            each = [replace(both, shape=shapes[0], index=n) for n in range(count)]
            keys = [own.then("rows", tuple(range(plain))).then("transpose") for own in each]
            values = [own.then("rows", tuple(range(plain, plain + size))) for own in each]
        return [tuple(Matrix((own,), precision="high") for own in part) for part in (keys, values)]


class Glm4MoeLite(DeepSeekV3):
    defaults = DeepSeekV3.defaults | {
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }


def _query_scale(settings: RawConfig, size: int) -> float:
    """YaRN's growth is for the whole key, and not only for its rotated part."""
    growth, factor, exact = Decimal(1), settings.positive("factor", 1), Context(prec=30)
    if settings.get("rope_type") != "default" and factor > 1:
        growth += Decimal(settings.number("mscale_all_dim", 0)) * exact.ln(Decimal(factor)) / 10
    return float(growth * growth / exact.sqrt(size))


def _parse_experts(raw: RawConfig, count: int) -> blocks.ExpertsConfig:
    types, first = (
        raw.per_layer("mlp_layer_types", count, ["dense", "sparse"]),
        raw.count("first_k_dense_replace"),
    )
    layers = [n for n in range(count) if (types[n] == "sparse" if types else n >= first)]
    routing = sigmoid_routing(raw)
    config = parse_experts(raw, "n_routed_experts", "moe_intermediate_size", routing, layers)
    groups = raw.size("n_group", 1)
    if config.count % groups or (groups > 1 and config.count < 2 * groups):
        raise raw.unsupported(
            "n_group", f"equal groups of two or more of the {config.count} experts"
        )
    return replace(
        config,
        epsilon=1e-20,
        scale=raw.positive("routed_scaling_factor"),
        shared_width=raw.size("n_shared_experts", 1) * config.width,
        groups=groups,
        top_groups=raw.size("topk_group", 1, most=groups),
    )
