"""Whisper."""

from dataclasses import dataclass
from decimal import Context, Decimal, localcontext
from typing import Self

import numpy as np

from echoic.graph.ops import Floats, Ops, Tensor
from echoic.inputs.audio.clips import SAMPLES_PER_POSITION, ClipReader
from echoic.inputs.audio.samples import RATE
from echoic.inputs.encoder_prompt import EncoderPromptReader
from echoic.loading.checkpoint import Checkpoint, from_array, to_array
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.biased_blocks import (
    BiasedEncoder,
    decoder_blocks,
    decoder_layers,
    parse_biased_decoder,
)
from echoic.models.layers.decoder import Decoder, DecoderConfig
from echoic.settings.identity import stored_as

_DEFAULTS = {
    "vocab_size": 51865,
    "d_model": 384,
    "num_mel_bins": 80,
    "max_source_positions": 1500,
    "max_target_positions": 448,
    "activation_function": "gelu",
} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 4), ("ffn_dim", 1536), ("attention_heads", 6))
}
_BINS = 201


@stored_as(
    "WhisperEncoder",
    "vocabulary=vocab_size width inner_width heads head_size layers activation positions "
    "decoder_layers mels",
)
@dataclass(frozen=True, kw_only=True)
class WhisperEncoder(BiasedEncoder):
    norm_first = True
    mels: int

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(**_DEFAULTS)
        return cls(
            **cls.read_fields(raw, "max_source_positions"), mels=raw.size("num_mel_bins", most=1024)
        )

    def reader(self, generation: RawConfig) -> EncoderPromptReader:
        """An empty prompt means English, transcribed, without timestamps."""
        prefix = [self.token(generation, "decoder_start_token_id", 50257)]
        if generation.flag("is_multilingual", True) and generation.get("lang_to_id"):
            prefix.append(self.token(generation.section("lang_to_id"), "<|en|>"))
            prefix.append(self.token(generation.section("task_to_id"), "transcribe"))
        if generation.get("no_timestamps_token_id") is not None:
            prefix.append(self.token(generation, "no_timestamps_token_id"))
        max_positions = generation.size("max_target_positions", 448)
        return ClipReader(self.vocab_size, max_positions, self.positions, tuple(prefix))

    def forward(self, ops: Ops, checkpoint: Checkpoint) -> Tensor:
        blocks = self.blocks(ops, checkpoint)
        frames = ops.log_mel(ops.features(SAMPLES_PER_POSITION), mel_filters(self.mels))
        x = self._convolve(
            ops, checkpoint, frames, blocks.positions("model.encoder.", self.positions)
        )
        for layer in range(self.layers):
            x = blocks.layer(x, f"model.encoder.layers.{layer}.", 0)
        return ops.norm(x, blocks.norm("model.encoder.layer_norm"))

    def _convolve(self, ops: Ops, checkpoint: Checkpoint, frames: Tensor, places: Tensor) -> Tensor:
        """A row holds two frames. The first convolution does both, and the second has stride 2."""
        width, mels = self.width, self.mels

        def load(name: str, channels: int) -> tuple[Floats, Floats]:
            kernel = to_array(checkpoint.matrix(f"model.encoder.{name}.weight", width, channels, 3))
            by_frame = kernel.reshape(width, channels, 3).transpose(0, 2, 1).reshape(width, -1)
            return by_frame, checkpoint.vector(f"model.encoder.{name}.bias", width)

        kernel, bias = load("conv1", mels)
        both = [from_array(np.pad(kernel, ((0, 0), pad))) for pad in ((0, mels), (mels, 0))]
        first = ops.matrix(both, bias=np.tile(bias, 2), precision="full")
        x = ops.linear(ops.unfold(frames, -mels, 4 * mels), first, activation="gelu")
        kernel, bias = load("conv2", width)
        second = ops.matrix([from_array(kernel)], bias=bias, precision="full")
        return ops.linear(
            ops.unfold(x, -width, 3 * width), second, activation="gelu", residual=places
        )


def mel_filters(count: int) -> Floats:
    """Triangles of equal area on Slaney's scale, which is linear below 1 kHz."""
    with localcontext(Context(prec=30)):
        growth = Decimal("6.4").ln() / 27
        top = 15 + (Decimal(RATE // 2) / 1000).ln() / growth
        mels = [top * step / (count + 1) for step in range(count + 2)]
        hertz = [mel * 200 / 3 if mel < 15 else 1000 * ((mel - 15) * growth).exp() for mel in mels]
    corners = np.array(hertz, np.float64)[:, None]
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(_BINS) * (RATE / 2 / (_BINS - 1))
    triangles = np.minimum((bins - low) / (peak - low), (high - bins) / (high - peak))
    return np.asarray(np.maximum(triangles, 0) * 2 / (high - low), np.float32)


class Whisper(Decoder):
    source_encoder = WhisperEncoder

    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
        raw.expect(scale_embedding=False)
        return parse_biased_decoder(raw.with_defaults(**_DEFAULTS), "max_target_positions")

    def forward(self) -> Tensor:
        config, ops = self.config, self.ops
        table, head = self.embedding_and_head(
            "model.decoder.embed_tokens.weight", "proj_out.weight"
        )
        blocks = decoder_blocks(ops, self.checkpoint, config, norm_first=True)
        x = ops.norm(
            ops.embed(table),
            None,
            residual=blocks.positions("model.decoder.", config.max_positions),
        )
        x = decoder_layers(blocks, x, len(config.kinds))
        return ops.linear(x, head(), norm=blocks.norm("model.decoder.layer_norm"))
