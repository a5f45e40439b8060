"""Llama 2, 3, 3.1 and 3.2, and SmolLM2."""

from dataclasses import replace
from typing import Self

from echoic.graph.ops import Linear, Op
from echoic.loading.gguf.forms import GgufForm
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import Decoder
from echoic.models.layers.weights import Weights

LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}


class Llama(Decoder):
    gguf = GgufForm("llama", interleaved=True)

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(**LLAMA_DEFAULTS)
        config = cls.parse_common(raw)
        raw.expect(sliding_window=None, attention_chunk_size=None)
        raw.per_layer("layer_types", len(config.rules), ["full_attention"])
        return replace(config, mlp_bias=raw.flag("mlp_bias"))

    def forward(self, weights: Weights) -> Op:
        x, body, head = self.embed(weights)
        for layer, w in self.layers(body):
            x += self.attention(x, w, layer, norm=w.norm("input_layernorm"))
            x += self.mlp(x, w, norm=w.norm("post_attention_layernorm"))
        return Linear(x, head, body.norm("norm"))
