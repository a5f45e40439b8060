"""Gemma 4's tower: Gemma's own layers over patches, with 2-D RoPE and at times clamped products."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from echoic.graph.ops import (
    Attention,
    Clamp,
    Concatenate,
    Constant,
    Elementwise,
    Embed,
    EmbedPositions,
    Features,
    Linear,
    Op,
    Pick,
    Rope,
)
from echoic.graph.weights import Matrix
from echoic.inputs.media import Processor
from echoic.loading.gguf.forms import TowerForm
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.blocks import ACTIVATIONS
from echoic.models.layers.encoders import (
    STORED_VISION_FIELDS,
    VisionEncoder,
    read_heads,
    sum_of_rows,
)
from echoic.models.layers.rope import make_rope
from echoic.models.layers.weights import Weights
from echoic.settings.identity import digest, stored_as

_TOKENS = {"boi_token_id": 255999, "image_token_id": 258880, "eoi_token_id": 258882}


@stored_as("Gemma4Tower", STORED_VISION_FIELDS + "epsilon rope table_size tokens two_way")
@dataclass(frozen=True, kw_only=True)
class Gemma4VisionEncoder(VisionEncoder):
    is_optional = True

    epsilon: float
    rope: Rope
    table_size: int
    tokens: tuple[int, int, int]
    two_way: bool

    @classmethod
    def parse(cls, raw: RawConfig, output_width: int) -> Self | None:
        if not raw.get("vision_config"):
            return None
        usual = {"num_attention_heads": 12, "hidden_activation": "gelu_pytorch_tanh"}
        vision, text = raw.section("vision_config").with_defaults(**usual), raw.text_part()
        heads = read_heads(
            vision, "num_attention_heads", width := vision.size("hidden_size", 768), 4
        )
        vision.expect(head_dim=width // heads, num_key_value_heads=heads, attention_bias=False)
        text.expect(pad_token_id=0)  # A picture's rows look up token 0 for each layer.
        settings = vision.section("rope_parameters").with_defaults(rope_theta=100.0)
        half = make_rope(settings.replaced(rope_type="default"), width // heads // 2).frequencies
        start, token, end = (raw.count(key, default) for key, default in _TOKENS.items())
        if max(start, end) >= text.size("vocab_size", 262144):
            raise raw.unsupported("eoi_token_id", "it and boi_token_id within the vocabulary")
        return cls(
            width=width,
            heads=heads,
            layers=vision.size("num_hidden_layers", 16, most=4096),
            inner_width=vision.size("intermediate_size", 3072),
            activation=vision.choice("hidden_activation", ACTIVATIONS),
            patch=vision.size("patch_size", 16),
            group=vision.size("pooling_kernel_size", 3),
            output_width=output_width,
            epsilon=vision.number("rms_norm_eps", 1e-6),
            rope=Rope(half * 2, axes=(1,) * len(half) + (2,) * len(half)),
            table_size=vision.size("position_embedding_size", 10240),
            tokens=(start, token, end),
            two_way=text.get("use_bidirectional_attention") == "vision",
        )

    def processor(self, saved: Mapping[str, Mapping[str, Any]]) -> Processor:
        from echoic.inputs.vision.gemma import Gemma4Processor, Tower

        shape = self.patch, self.group, self.table_size
        return Gemma4Processor(
            saved["image"], Tower(digest(self), *shape, self.tokens, self.two_way)
        )

    def forward(self, weights: Weights) -> Op:
        body = weights.at("model.vision_tower.", epsilon=self.epsilon)
        x = self._embed(body.at("patch_embedder."))
        for layer in range(self.layers):
            w = body.at(f"encoder.layers.{layer}.")
            added = self._attention(x.normalized(w.norm("input_layernorm")), w.at("self_attn."))
            x += added.normalized(w.norm("post_attention_layernorm"))
            normed = x.normalized(w.norm("pre_feedforward_layernorm"))
            gate, up = (
                _linear(normed, w, f"mlp.{n}_proj", self.inner_width) for n in ("gate", "up")
            )
            inner = Elementwise(gate, activation=self.activation, multiplier=up)
            added = _linear(inner, w, "mlp.down_proj", self.width)
            x += added.normalized(w.norm("post_feedforward_layernorm"))
        x = sum_of_rows(x, self.group**2) * (math.sqrt(self.width) / self.group**2)
        if "std_bias" in body:
            x += Constant(x, body.tensor("std_bias", self.width).then("scale", -1))
            x = Elementwise(x, multiplier=Constant(x, body.tensor("std_scale", self.width)))
        name, norm = "model.embed_vision.embedding_projection", body.plain_norm(self.width)
        return weights.linear(x, name, self.output_width, norm=norm)

    def _embed(self, w: Weights) -> Op:
        area = self.patch**2
        if "kernel.weight" in w:  # As in GGUF, channel by channel.
            kernel = w.tensor("kernel.weight", self.width, 3, self.patch, self.patch)
        else:
            order = tuple(3 * pixel + channel for channel in range(3) for pixel in range(area))
            kernel = w.tensor("input_proj.weight", self.width, 3 * area).then("columns", order)
        tables = w.stack("position_embedding_table", 2, self.table_size, self.width)
        by_column, by_row, projection = (
            Matrix((own,), precision="full") for own in (*tables, kernel)
        )
        return Embed(by_column) + EmbedPositions(by_row) + Linear(Features(3 * area), projection)

    def _attention(self, x: Op, w: Weights) -> Op:
        """Each half of a head rotates within itself, so its quarters change places for `Rope`."""
        size, width = self.width // self.heads, self.width
        order = [part * size // 4 + at for part in (0, 2, 1, 3) for at in range(size // 4)]
        q, k, v = (_linear(x, w, f"{own}_proj", width) for own in "qkv")
        places = tuple(first + at for first in range(0, 2 * width, size) for at in order)
        values = Elementwise(v, w.plain_norm(width), self.heads)
        qkv = Concatenate(Pick(Concatenate(q, k), places), values)
        query, key = (w.norm(f"{own}_norm", size).picked(order) for own in "qk")
        mixed = Attention(
            qkv, 0, self.heads, size, 1.0, self.rope, 0.0, query, key, pages="scratch"
        )
        return _linear(mixed, w, "o_proj", width)


def _linear(x: Op, w: Weights, name: str, rows: int) -> Op:
    def clamped(x: Op, side: str) -> Op:
        if f"{name}.{side}_min" not in w:
            return x
        return Clamp(x, w.tensor(f"{name}.{side}_min"), w.tensor(f"{name}.{side}_max"))

    return clamped(w.linear(clamped(x, "input"), f"{name}.linear", rows), "output")


def _from_gguf(keys: RawConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    vision = {
        "hidden_size": keys.size("embedding_length"),
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": keys.size("attention.head_count"),
        "patch_size": keys.size("patch_size"),
        "pooling_kernel_size": keys.size("projector.scale_factor", 3),
    }
    return {"vision_config": vision}, {}


def _gguf_names() -> dict[str, str]:
    products = {f"self_attn.{own[0]}_proj": f"attn_{own}" for own in ("q", "k", "v", "out")}
    products |= {f"mlp.{own}_proj": f"ffn_{own}" for own in ("gate", "up", "down")}
    layer = {"input_layernorm": "ln1", "pre_feedforward_layernorm": "ln2"}
    layer |= {"post_attention_layernorm": "attn_post_norm"}
    layer |= {"post_feedforward_layernorm": "ffn_post_norm"}
    layer |= {f"self_attn.{own}_norm": f"attn_{own}_norm" for own in "qk"}
    for name, own in products.items():
        layer[f"{name}.linear"] = own
        for bound in ("input_min", "input_max", "output_min", "output_max"):
            layer[f"{name}.{bound}"] = f"{own}.{bound}"
    names = {f"encoder.layers.#.{name}": f"v.blk.#.{own}" for name, own in layer.items()}
    names |= {"std_bias": "v.std_bias", "std_scale": "v.std_scale"}
    names |= {"patch_embedder.kernel": "v.patch_embd"}
    names |= {"patch_embedder.position_embedding_table": "v.position_embd.weight"}
    tower = {f"vision_tower.{name}": own for name, own in names.items()}
    return tower | {"embed_vision.embedding_projection": "mm.input_projection"}


_GGUF_TOKENS = {
    "image_token_id": "<|image|>",
    "boi_token_id": "<|image>",
    "eoi_token_id": "<image|>",
}
GGUF_TOWER = TowerForm("gemma4", "gemma4v", _GGUF_TOKENS, _from_gguf, _gguf_names())
