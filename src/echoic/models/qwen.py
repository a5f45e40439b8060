"""Qwen2 and 2.5, Qwen3 and Qwen3-MoE."""

from collections.abc import Iterator
from dataclasses import replace

from echoic.graph.ops import Routing, Tensor, Weight
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import (
    Decoder,
    DecoderConfig,
    Experts,
    parse_decoder,
    parse_experts,
    window_kinds,
)
from echoic.models.llama import LLAMA_DEFAULTS


def _parse(raw: RawConfig) -> DecoderConfig:
    raw = raw.with_defaults(
        vocab_size=151936,
        intermediate_size=22016,
        num_key_value_heads=32,
        max_position_embeddings=32768,
        sliding_window=4096,
    ).with_defaults(**LLAMA_DEFAULTS)
    raw.expect(dual_chunk_attention_config=None)
    config = parse_decoder(raw)
    slides = raw.flag("use_sliding_window") and raw.get("sliding_window") is not None
    first = raw.count("max_window_layers", 28)
    return replace(config, kinds=window_kinds(raw, lambda layer: slides and layer >= first))


class Qwen2(Decoder):
    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
        return replace(_parse(raw), qkv_bias=True, output_bias=False)


class Qwen3(Decoder):
    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
        return replace(_parse(raw.with_defaults(head_dim=128)), head_norms=True)


class Qwen3Moe(Decoder):
    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
        raw = raw.with_defaults(
            hidden_size=2048,
            intermediate_size=6144,
            num_hidden_layers=24,
            num_key_value_heads=4,
            moe_intermediate_size=768,
            num_experts=raw.get("num_local_experts") or 128,
            num_experts_per_tok=8,
        )
        config = _parse(raw.replaced(max_window_layers=0))  # Its window is for every layer.
        dense, step = raw.layer_numbers("mlp_only_layers") or [], raw.size("decoder_sparse_step", 1)
        layers = [layer for layer in range(step - 1, len(config.kinds), step) if layer not in dense]
        routing: Routing = "softmax_of_chosen" if raw.flag("norm_topk_prob") else "softmax"
        experts = parse_experts(raw, "num_experts", "moe_intermediate_size", routing, layers)
        return replace(config, head_norms=True, experts=experts)

    def add_feed_forward(self, x: Tensor, layer: int, name: str) -> Tensor:
        experts = self.config.experts
        if experts is None or layer not in experts.layers:
            return super().add_feed_forward(x, layer, name)
        normed = self.ops.norm(x, self.norm(f"{name}post_attention_layernorm"))
        weights = self._expert_weights(f"{name}mlp.experts.", experts)
        return self.mixture(normed, experts, f"{name}mlp.gate", weights, residual=x)

    def _expert_weights(self, name: str, experts: Experts) -> Iterator[tuple[list[Weight], Weight]]:
        hidden_size, width, stack = self.config.hidden_size, experts.width, self.checkpoint.stack
        if f"{name}gate_up_proj" in self.checkpoint:
            firsts = stack(f"{name}gate_up_proj", experts.count, 2 * width, hidden_size)
            seconds = stack(f"{name}down_proj", experts.count, hidden_size, width)
            yield from (([first], second) for first, second in zip(firsts, seconds, strict=True))
            return
        for expert in range(experts.count):
            first = {f"{name}{expert}.gate_proj": width, f"{name}{expert}.up_proj": width}
            yield (
                self.weights(first, hidden_size),
                self.weights({f"{name}{expert}.down_proj": hidden_size}, width)[0],
            )
