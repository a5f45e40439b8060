"""Mistral: Llama with a sliding window."""

from dataclasses import replace
from typing import Self

from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import window_rules
from echoic.models.llama import LLAMA_DEFAULTS, Llama


class Mistral(Llama):
    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(
            intermediate_size=14336,
            num_key_value_heads=8,
            max_position_embeddings=131072,
            sliding_window=4096,
        ).with_defaults(**LLAMA_DEFAULTS)
        config, slides = cls.parse_common(raw), raw.get("sliding_window") is not None
        return replace(config, rules=window_rules(raw, lambda _: slides))
