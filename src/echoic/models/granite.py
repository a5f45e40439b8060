"""Granite 3: Llama, with factors on its embeddings, scores, branches and logits."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from echoic.graph.ops import Linear, Op
from echoic.loading.gguf.forms import GgufForm
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.weights import Weights
from echoic.models.llama import Llama


def _from_gguf(keys: RawConfig) -> dict[str, Any]:
    keys.expect(**{"rope.scaling.finetuned": True})  # Here it says whether heads rotate at all.
    return factors_from_gguf(keys)


def factors_from_gguf(keys: RawConfig) -> dict[str, Any]:
    head_size = max(keys.size("embedding_length") // keys.size("attention.head_count"), 1)
    return {
        "attention_multiplier": keys.number("attention.scale", 0) or math.sqrt(1 / head_size),
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "logits_scaling": keys.number("logit_scale", 0) or 1.0,
    }


@dataclass(frozen=True, kw_only=True)
class Granite(Llama):
    gguf = GgufForm("granite", config=_from_gguf, interleaved=True)

    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        return replace(
            super().parse(raw),
            embedding_scale=raw.positive("embedding_multiplier", 1.0),
            query_scale=raw.positive("attention_multiplier", 1.0),
            residual_multiplier=raw.positive("residual_multiplier", 1.0),
            logits_scaling=raw.positive("logits_scaling", 1.0),
        )

    def forward(self, weights: Weights) -> Op:
        x, body, head = self.embed(weights)
        factor = self.residual_multiplier
        for layer, w in self.layers(body):
            x += self.attention(x, w, layer, norm=w.norm("input_layernorm")) * factor
            x += self.mlp(x, w, norm=w.norm("post_attention_layernorm")) * factor
        return Linear(x, head, body.norm("norm").scaled(1 / self.logits_scaling))
