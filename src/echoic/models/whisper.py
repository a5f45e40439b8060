"""Whisper."""

from dataclasses import dataclass
from decimal import Context, Decimal, localcontext
from typing import Self

import numpy as np

from echoic.graph.ops import Embed, Features, Linear, LogMel, Op, Unfold
from echoic.graph.weights import Floats, Matrix
from echoic.inputs.audio.clips import SAMPLES_PER_POSITION, ClipReader
from echoic.inputs.audio.samples import RATE
from echoic.inputs.encoder_prompt import EncoderPromptReader
from echoic.loading.raw_config import RawConfig
from echoic.models.layers import bart_layers
from echoic.models.layers.bart_layers import HABITS, BartLikeEncoder, parse_decoder
from echoic.models.layers.decoder import Decoder
from echoic.models.layers.encoders import STORED_FIELDS
from echoic.models.layers.weights import Weights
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


@stored_as("WhisperEncoder", STORED_FIELDS + "mels")
@dataclass(frozen=True, kw_only=True)
class WhisperEncoder(BartLikeEncoder):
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

    def forward(self, weights: Weights) -> Op:
        """A row holds two frames. The first convolution does both, and the second has stride 2."""
        body, width, mels = weights.at("model.encoder.", **HABITS), self.width, self.mels
        x: Op = LogMel(Features(SAMPLES_PER_POSITION), mel_filters(mels))
        first = self._convolution(body, "conv1", mels, [(0, 1), (1, 0)])
        x = Linear(Unfold(x, -mels, 4 * mels), first, activation="gelu")
        second = self._convolution(body, "conv2", width, [(0, 0)])
        x = Linear(Unfold(x, -width, 3 * width), second, activation="gelu")
        x = bart_layers.positions(body, self.positions) + x
        return bart_layers.layers(x, body, self, norm_first=True).normalized(
            body.norm("layer_norm")
        )

    def _convolution(
        self, body: Weights, name: str, channels: int, paddings: list[tuple[int, int]]
    ) -> Matrix:
        """Its inputs frame by frame, once for each count of unused frames before and after."""
        stored = body.matrix({name: self.width}, channels, 3)
        order = [3 * channel + frame for frame in range(3) for channel in range(channels)]
        padded = [(*[-1] * channels * a, *order, *[-1] * channels * b) for a, b in paddings]
        parts = tuple(stored.parts[0].then("columns", places) for places in padded)
        return Matrix(parts, stored.biases * len(parts), precision="full")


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
    encoder = WhisperEncoder

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw.expect(scale_embedding=False)
        return parse_decoder(cls, raw.with_defaults(**_DEFAULTS), "max_target_positions")

    def forward(self, weights: Weights) -> Op:
        table, head = self.table_and_head(weights, "model.decoder.embed_tokens", "proj_out")
        body = weights.at("model.decoder.", **HABITS)
        x = bart_layers.positions(body, self.max_positions) + Embed(table)
        return Linear(
            bart_layers.layers(x, body, self, norm_first=True), head, body.norm("layer_norm")
        )
