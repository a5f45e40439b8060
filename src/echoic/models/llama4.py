"""The text of Llama 4: chunked layers with RoPE, full layers without, and experts."""

from dataclasses import replace
from typing import Any, Self

from echoic.config import MAX_POSITIONS
from echoic.graph.attention import Chunked, Full
from echoic.graph.ops import Linear, Op, Rope
from echoic.loading.gguf.forms import GgufForm, mlp_names
from echoic.loading.raw_config import RawConfig
from echoic.models.layers import blocks
from echoic.models.layers.decoder import Decoder, parse_experts, rotating_layers
from echoic.models.layers.weights import Weights


def _from_gguf(keys: RawConfig) -> dict[str, Any]:
    """The file does not say whether heads are normalized. Those of Maverick are not."""
    config: dict[str, Any] = {"use_qk_norm": keys.count("expert_count") != 128}
    return config | (
        {"attention_chunk_size": None} if keys.get("attention.sliding_window") == 0 else {}
    )


class Llama4(Decoder):
    gguf = GgufForm(
        "llama4",
        {
            "num_local_experts": "expert_count",
            "num_experts_per_tok": "expert_used_count",
            "intermediate_size": "expert_feed_forward_length",
            "intermediate_size_mlp": "feed_forward_length",
            "interleave_moe_layer_step": "interleave_moe_layer_step",
            "no_rope_layers": "attention.rope_pattern",
        },
        _from_gguf,
        {
            "layers.#.feed_forward.router": "blk.#.ffn_gate_inp",
            **mlp_names("feed_forward."),
            **mlp_names("feed_forward.experts.#.", "_exps"),
            **mlp_names("feed_forward.shared_expert.", "_shexp"),
        },
    )
    spare_tensors = (*Decoder.spare_tensors, "vision_model.", "multi_modal_projector.")

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.text_part().with_defaults(
            vocab_size=202048,
            hidden_size=5120,
            intermediate_size=8192,
            num_hidden_layers=48,
            num_attention_heads=40,
            num_key_value_heads=8,
            head_dim=128,
            hidden_act="silu",
            max_position_embeddings=131072,
            rms_norm_eps=1e-5,
            rope_theta=500000.0,
            num_local_experts=16,
            num_experts_per_tok=1,
            attention_chunk_size=8192,
        )
        raw.expect(attention_bias=False)
        config = cls.parse_common(raw)
        count, rope = len(config.rules), config.ropes[0]
        head_norms = raw.flag("use_qk_norm", True)
        if head_norms and rope.amplitude != 1:  # Its norm follows the rotation, and undoes that.
            rope = replace(rope, amplitude=1.0)
        unrotated = replace(
            Rope.none(config.head_size),
            query_growth=raw.number("attn_scale", 0.1) * raw.flag("attn_temperature_tuning", True),
            growth_period=raw.size("floor_scale", 8192),
        )
        rotates = rotating_layers(raw, count)
        chunked = [bool(has_rope and raw.get("attention_chunk_size")) for has_rope in rotates]
        if types := raw.per_layer("layer_types", count, ["chunked_attention", "full_attention"]):
            chunked = [kind == "chunked_attention" for kind in types]

        step, listed = raw.size("interleave_moe_layer_step", 1), raw.layer_numbers("moe_layers")
        layers = range(step - 1, count, step) if listed is None else listed
        return replace(
            config,
            intermediate_size=raw.size("intermediate_size_mlp", 16384),
            rules=tuple(
                Chunked(raw.size("attention_chunk_size", most=MAX_POSITIONS))
                if is_chunked
                else Full()
                for is_chunked in chunked
            ),
            ropes=tuple(rope if has_rope else unrotated for has_rope in rotates),
            head_norms=head_norms,
            experts=parse_experts(
                raw, "num_local_experts", "intermediate_size", "sigmoid_input", layers
            ),
        )

    def forward(self, weights: Weights) -> Op:
        x, body, head = self.embed(weights)
        # The checkpoint rotates neighbouring elements with each other.
        order = [*range(0, self.head_size, 2), *range(1, self.head_size, 2)]
        unweighted = body.plain_norm(self.head_size)
        for layer, w in self.layers(body):
            own = unweighted if self.head_norms and any(self.ropes[layer].frequencies) else None
            heads = {"head_order": order, "query_norm": own, "key_norm": own}
            x += self.attention(x, w, layer, norm=w.norm("input_layernorm"), **heads)
            norm, w = w.norm("post_attention_layernorm"), w.at("feed_forward.")
            if self.experts and layer in self.experts.layers:
                x = self._add_experts(x, x.normalized(norm), w, self.experts)
            else:
                x += self.mlp(x, w, "", norm=norm)
        return Linear(x, head, body.norm("norm"))

    def _add_experts(self, x: Op, normed: Op, w: Weights, config: blocks.ExpertsConfig) -> Op:
        x += blocks.mlp(normed, w.at("shared_expert."), config.width, self.activation)
        if "experts.0.gate_proj.weight" in w:  # As quantized checkpoints have them.
            each = list(blocks.expert_weights(w.at("experts."), config, x.width))
        else:
            firsts = w.stack("experts.gate_up_proj", config.count, x.width, 2 * config.width)
            seconds = w.stack("experts.down_proj", config.count, config.width, x.width)
            pairs = zip(firsts, seconds, strict=True)
            each = [([one.then("transpose")], two.then("transpose")) for one, two in pairs]
        router = w.tensor("router.weight", config.count, x.width)
        return blocks.moe(normed, router, each, config, self.activation, residual=x)
