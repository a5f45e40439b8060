"""The text of Ministral 3: Mistral under YaRN, with queries that grow with their position."""

from dataclasses import replace
from typing import Any, Self

from echoic.loading.gguf.forms import YARN_MULTIPLIER, GgufForm
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.rope import rope_settings
from echoic.models.mistral import Mistral

_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384}
_YARN |= {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_DEFAULTS = {"vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128, "rms_norm_eps": 1e-5}


def _from_gguf(keys: RawConfig) -> dict[str, Any]:
    own = {"mscale": 1.0, "mscale_all_dim": keys.number(YARN_MULTIPLIER, 0)}
    own["llama_4_scaling_beta"] = keys.number("attention.temperature_scale", 0)
    scaling = keys.get("rope.scaling")
    return {"rope_scaling": scaling and scaling | own, "rope_parameters": None}


class Ministral3(Mistral):
    gguf = GgufForm("mistral3", {"mscale_all_dim": YARN_MULTIPLIER}, _from_gguf, interleaved=True)
    spare_tensors = (*Mistral.spare_tensors, "vision_tower.", "multi_modal_projector.")

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        text, tied = raw.text_part(), raw.flag("tie_word_embeddings", "text_config" in raw.values)
        if text.get("model_type") != "mistral":  # Mistral Small has the same outer config.
            usual = {"rope_parameters": _YARN, "max_position_embeddings": 262144}
            text = text.with_defaults(**_DEFAULTS, **usual, sliding_window=None)
        config, settings = super().parse(text), rope_settings(text)
        rope = config.ropes[0]
        if growth := settings.number("llama_4_scaling_beta", 0):
            period = settings.size("original_max_position_embeddings")
            rope = replace(rope, query_growth=growth, growth_period=period, growth_offset=0)
        return replace(config, ropes=(rope,) * len(config.rules), tied=config.tied or tied)
