"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import Decoder, DecoderConfig, parse_decoder, window_kinds
from echoic.models.llama import LLAMA_DEFAULTS


class Mistral(Decoder):
    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
        raw = raw.with_defaults(
            intermediate_size=14336,
            num_key_value_heads=8,
            max_position_embeddings=131072,
            sliding_window=4096,
        ).with_defaults(**LLAMA_DEFAULTS)
        config = parse_decoder(raw)
        return replace(
            config, kinds=window_kinds(raw, lambda _: raw.get("sliding_window") is not None)
        )
