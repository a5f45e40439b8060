"""BART."""

import math
from dataclasses import dataclass
from typing import Self

from echoic.graph.ops import Embed, Linear, Op
from echoic.graph.weights import Matrix
from echoic.inputs.encoder_prompt import EncoderPromptReader, TextReader
from echoic.loading.raw_config import RawConfig
from echoic.models.layers import bart_layers
from echoic.models.layers.bart_layers import HABITS, BartLikeEncoder, parse_decoder
from echoic.models.layers.decoder import Decoder
from echoic.models.layers.encoders import STORED_FIELDS
from echoic.models.layers.weights import Weights
from echoic.settings.identity import stored_as

_DEFAULTS = {
    "vocab_size": 50265,
    "d_model": 1024,
    "max_position_embeddings": 1024,
    "activation_function": "gelu",
} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 12), ("ffn_dim", 4096), ("attention_heads", 16))
}
_POSITION_OFFSET = 2
_SHARED, _HEAD = "model.shared", "lm_head"
_ENCODERS, _DECODERS = "model.encoder.embed_tokens", "model.decoder.embed_tokens"


def _embedding_scale(raw: RawConfig) -> float:
    return math.sqrt(raw.size("d_model")) if raw.flag("scale_embedding") else 1.0


def _embed(weights: Weights, table: Matrix, scale: float, positions: int) -> Op:
    x = bart_layers.positions(weights, positions, _POSITION_OFFSET) + Embed(table, scale)
    return x.normalized(weights.norm("layernorm_embedding"))


@stored_as("BartEncoder", STORED_FIELDS + "embedding_scale")
@dataclass(frozen=True, kw_only=True)
class BartEncoder(BartLikeEncoder):
    embedding_scale: float

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(**_DEFAULTS)
        return cls(
            **cls.read_fields(raw, "max_position_embeddings"), embedding_scale=_embedding_scale(raw)
        )

    def reader(self, generation: RawConfig) -> EncoderPromptReader:
        key = "forced_bos_token_id"
        first = None if generation.get(key) is None else self.token(generation, key)
        return TextReader(
            self.vocab_size,
            self.positions,
            self.token(generation, "decoder_start_token_id", 2),
            first,
        )

    def forward(self, weights: Weights) -> Op:
        name = weights.first_present(_ENCODERS, _SHARED, _DECODERS, _HEAD)
        table = weights.table(name, self.vocab_size, "high")
        body = weights.at("model.encoder.", **HABITS)
        x = _embed(body, table, self.embedding_scale, self.positions)
        return bart_layers.layers(x, body, self, norm_first=False)


class Bart(Decoder):
    encoder = BartEncoder
    spare_tensors = ("shared.weight", "coder.version")

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(**_DEFAULTS)
        raw.expect(
            normalize_before=False, add_final_layer_norm=False, static_position_embeddings=False
        )
        scale = _embedding_scale(raw)
        return parse_decoder(cls, raw, "max_position_embeddings", embedding_scale=scale)

    def forward(self, weights: Weights) -> Op:
        name = weights.first_present(_DECODERS, _SHARED, _ENCODERS)
        bias = [
            weights.tensor(n, 1, self.vocab_size) for n in ["final_logits_bias"] if n in weights
        ]
        table, head = self.table_and_head(weights, name, _HEAD, *bias)
        body = weights.at("model.decoder.", **HABITS)
        x = _embed(body, table, self.embedding_scale, self.max_positions)
        return Linear(bart_layers.layers(x, body, self, norm_first=False), head)
