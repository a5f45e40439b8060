"""Llama 2, 3, 3.1 and 3.2, and SmolLM2."""

from dataclasses import replace

from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import Decoder, DecoderConfig, parse_decoder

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
    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
        raw = raw.with_defaults(**LLAMA_DEFAULTS)
        config = parse_decoder(raw)
        raw.expect(sliding_window=None, attention_chunk_size=None)
        raw.per_layer("layer_types", len(config.kinds), ["full_attention"])
        return replace(config, mlp_bias=raw.flag("mlp_bias"))
