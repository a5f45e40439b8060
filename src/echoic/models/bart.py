"""BART."""

import math
from dataclasses import dataclass, replace
from typing import Self

from echoic.graph.ops import Matrix, Ops, Tensor
from echoic.inputs.encoder_prompt import EncoderPromptReader, TextReader
from echoic.loading.checkpoint import Checkpoint, to_array
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.biased_blocks import (
    BiasedEncoder,
    Blocks,
    decoder_blocks,
    decoder_layers,
    parse_biased_decoder,
)
from echoic.models.layers.decoder import Decoder, DecoderConfig
from echoic.models.layers.encoder import first_present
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
_SHARED = "model.shared.weight"
_ENCODERS, _DECODERS = (f"model.{side}.embed_tokens.weight" for side in ("encoder", "decoder"))


def _embedding_scale(raw: RawConfig) -> float:
    return math.sqrt(raw.size("d_model")) if raw.flag("scale_embedding") else 1.0


def _embed(blocks: Blocks, name: str, table: Matrix, scale: float, positions: int) -> Tensor:
    ops = blocks.ops
    x = ops.norm(
        ops.embed(table, scale), None, residual=blocks.positions(name, positions, _POSITION_OFFSET)
    )
    return ops.norm(x, blocks.norm(f"{name}layernorm_embedding"))


@stored_as(
    "BartEncoder",
    "vocabulary=vocab_size width inner_width heads head_size layers activation positions "
    "decoder_layers embedding_scale",
)
@dataclass(frozen=True, kw_only=True)
class BartEncoder(BiasedEncoder):
    norm_first = False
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

    def forward(self, ops: Ops, checkpoint: Checkpoint) -> Tensor:
        blocks = self.blocks(ops, checkpoint)
        name = first_present(checkpoint, _ENCODERS, _SHARED, _DECODERS)
        table = ops.matrix([checkpoint.matrix(name, self.vocab_size, self.width)], precision="high")
        x = _embed(blocks, "model.encoder.", table, self.embedding_scale, self.positions)
        for layer in range(self.layers):
            x = blocks.layer(x, f"model.encoder.layers.{layer}.", 0)
        return x


class Bart(Decoder):
    source_encoder = BartEncoder
    spare_tensors = (_SHARED, "coder.version")

    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
        raw = raw.with_defaults(**_DEFAULTS)
        raw.expect(
            normalize_before=False, add_final_layer_norm=False, static_position_embeddings=False
        )
        return replace(
            parse_biased_decoder(raw, "max_position_embeddings"),
            embedding_scale=_embedding_scale(raw),
        )

    def forward(self) -> Tensor:
        config, checkpoint = self.config, self.checkpoint
        bias = None
        if "final_logits_bias" in checkpoint:
            bias = to_array(checkpoint.matrix("final_logits_bias", 1, config.vocab_size))[0]
        name = first_present(checkpoint, _DECODERS, _SHARED, _ENCODERS)
        table, head = self.embedding_and_head(name, "lm_head.weight", bias)
        blocks = decoder_blocks(self.ops, checkpoint, config, norm_first=False)
        x = _embed(blocks, "model.decoder.", table, config.embedding_scale, config.max_positions)
        return self.ops.linear(decoder_layers(blocks, x, len(config.kinds)), head())
