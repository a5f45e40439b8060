"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from dataclasses import replace
from typing import Self

from echoic.graph.ops import Rope
from echoic.loading.gguf.forms import GgufForm
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import rotating_layers, window_rules
from echoic.models.llama import LLAMA_DEFAULTS, Llama


class SmolLM3(Llama):
    gguf = GgufForm("smollm3", {"no_rope_layers": "attention.rope_pattern"}, interleaved=True)

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(
            vocab_size=128256,
            hidden_size=2048,
            num_hidden_layers=36,
            num_attention_heads=16,
            num_key_value_heads=4,
            max_position_embeddings=32768,
            rope_theta=2e6,
            tie_word_embeddings=True,
        ).with_defaults(**LLAMA_DEFAULTS)
        config = cls.parse_common(raw)
        rotates = rotating_layers(raw, len(config.rules))
        slides = raw.flag("use_sliding_window") and raw.get("sliding_window") is not None
        return replace(
            config,
            rules=window_rules(raw, lambda layer: slides and not rotates[layer]),
            ropes=tuple(config.ropes[0] if own else Rope.none(config.head_size) for own in rotates),
            mlp_bias=raw.flag("mlp_bias"),
        )
