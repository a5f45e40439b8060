"""The text of Llama 4: chunked layers with RoPE, full layers without, and experts."""

from dataclasses import replace

import numpy as np

from echoic.config import MAX_POSITIONS
from echoic.graph.attention import Chunked, Full
from echoic.graph.ops import Norm, Rope, Tensor, Weight
from echoic.loading.checkpoint import reordered, transposed
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import Decoder, DecoderConfig, parse_decoder, parse_experts


class Llama4(Decoder):
    spare_tensors = (*Decoder.spare_tensors, "vision_model.", "multi_modal_projector.")

    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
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
        config = parse_decoder(raw)
        count, rope = len(config.kinds), config.ropes[0]
        head_norms = raw.flag("use_qk_norm", True)
        if head_norms and rope.amplitude != 1:  # Its norm follows the rotation, and undoes that.
            rope = replace(rope, amplitude=1.0)
        unrotated = replace(
            Rope.none(config.head_size),
            query_growth=raw.number("attn_scale", 0.1) * raw.flag("attn_temperature_tuning", True),
            growth_period=raw.size("floor_scale", 8192),
        )
        # Despite its name, this list has a 1 for each layer with RoPE.
        interval = raw.size("no_rope_layer_interval", 4)
        rotates = raw.per_layer("no_rope_layers", count, [0, 1])
        rotates = rotates or [(layer + 1) % interval for layer in range(count)]
        chunked = [bool(has_rope and raw.get("attention_chunk_size")) for has_rope in rotates]
        if types := raw.per_layer("layer_types", count, ["chunked_attention", "full_attention"]):
            chunked = [kind == "chunked_attention" for kind in types]

        step, listed = raw.size("interleave_moe_layer_step", 1), raw.layer_numbers("moe_layers")
        layers = range(step - 1, count, step) if listed is None else listed
        return replace(
            config,
            intermediate_size=raw.size("intermediate_size_mlp", 16384),
            kinds=tuple(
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

    def arrange_heads(self, weight: Weight) -> Weight:
        # The checkpoint rotates neighbouring elements with each other.
        pairs = np.arange(weight.rows).reshape(-1, self.config.head_size // 2, 2)
        return reordered(weight, pairs.transpose(0, 2, 1).reshape(-1))

    def head_norms(self, layer: int, name: str) -> tuple[Norm | None, Norm | None]:
        config = self.config
        if not config.head_norms or not any(config.ropes[layer].frequencies):
            return None, None
        norm = Norm(np.ones(config.head_size, np.float32), config.epsilon)
        return norm, norm

    def add_feed_forward(self, x: Tensor, layer: int, name: str) -> Tensor:
        experts, hidden_size = self.config.experts, self.config.hidden_size
        norm = self.norm(f"{name}post_attention_layernorm")
        name += "feed_forward."
        if experts is None or layer not in experts.layers:
            return self.mlp(x, name, norm, residual=x)
        normed = self.ops.norm(x, norm)
        x = self.mlp(normed, f"{name}shared_expert.", None, residual=x, width=experts.width)
        stack = self.checkpoint.stack
        firsts = stack(f"{name}experts.gate_up_proj", experts.count, hidden_size, 2 * experts.width)
        seconds = stack(f"{name}experts.down_proj", experts.count, experts.width, hidden_size)
        weights = (([transposed(a)], transposed(b)) for a, b in zip(firsts, seconds, strict=True))
        return self.mixture(normed, experts, f"{name}router", weights, residual=x)
