"""Qwen2-VL and Qwen2.5-VL: a tower with 2-D RoPE before a Qwen2 with M-RoPE."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from echoic.graph.ops import Features, JoinRows, Linear, Op, Rope
from echoic.inputs.media import Processor
from echoic.loading.gguf.forms import GgufForm, TowerForm
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.blocks import ACTIVATIONS
from echoic.models.layers.encoders import STORED_VISION_FIELDS, VisionEncoder, read_heads
from echoic.models.layers.rope import make_rope, rope_settings
from echoic.models.layers.weights import Weights
from echoic.models.qwen import Qwen2
from echoic.settings.identity import stored_as

STORED_TOWER = STORED_VISION_FIELDS + (
    "frames rope placeholders gated window windowed_layers positions_per_second"
)
_WHOLE_TILE, _WINDOW = 0, 1  # The key ranges of an encoder input.


@stored_as("QwenTower", STORED_TOWER)
@dataclass(frozen=True, kw_only=True)
class QwenVisionEncoder(VisionEncoder):
    frames: int
    rope: Rope
    placeholders: tuple[tuple[str, int], ...]
    gated: bool = False
    """Qwen2.5-VL's blocks: a gated MLP, and RMS norms."""
    window: int | None = None
    windowed_layers: tuple[int, ...] = ()
    positions_per_second: float | None = None

    @classmethod
    def parse(cls, raw: RawConfig, output_width: int) -> Self | None:
        vision = raw.section("vision_config")
        vision.expect(hidden_size=output_width)
        width = vision.size("embed_dim", 1280)
        inner = int(width * vision.positive("mlp_ratio", 4))
        return cls._parse(
            raw, vision.with_defaults(hidden_act="quick_gelu"), width, inner, output_width
        )

    @classmethod
    def _parse(
        cls, raw: RawConfig, vision: RawConfig, width: int, inner: int, output_width: int
    ) -> Self:
        vision.expect(in_channels=3, in_chans=3)
        heads = read_heads(vision.with_defaults(num_heads=16), "num_heads", width, 4)
        settings = vision.section("rope_parameters").with_defaults(rope_theta=10000.0)
        settings.expect(rope_type="axial")
        half = make_rope(settings.replaced(rope_type="default"), width // heads // 2).frequencies
        return cls(
            width=width,
            heads=heads,
            layers=vision.size("depth", 32, most=4096),
            inner_width=inner,
            activation=vision.choice("hidden_act", ACTIVATIONS),
            patch=vision.size("patch_size", 14),
            group=vision.size("spatial_merge_size", 2),
            output_width=output_width,
            frames=vision.size("temporal_patch_size", 2),
            rope=Rope(half * 2, axes=(1,) * len(half) + (2,) * len(half)),
            placeholders=(
                ("image", raw.count("image_token_id", 151655)),
                ("video", raw.count("video_token_id", 151656)),
            ),
        )

    def processor(self, saved: Mapping[str, Mapping[str, Any]]) -> Processor:
        from echoic.inputs.vision.qwen_vl import Geometry, QwenProcessor

        geometry = Geometry(
            self.patch, self.group, self.frames, self.window, self.positions_per_second
        )
        return QwenProcessor(saved, dict(self.placeholders), geometry)

    def forward(self, weights: Weights) -> Op:
        name = "model.visual." if "model.visual.patch_embed.proj.weight" in weights else "visual."
        body = weights.at(name, biased=True, centred=not self.gated, epsilon=1e-6)
        patch, first = (3, self.frames, self.patch, self.patch), weights.at(name, precision="full")
        x: Op = Linear(
            Features(math.prod(patch)), first.matrix({"patch_embed.proj": self.width}, *patch)
        )
        names = "gate_proj up_proj down_proj" if self.gated else "fc1 fc2"
        for layer in range(self.layers):
            w = body.at(f"blocks.{layer}.")
            keys, norm = _WINDOW if layer in self.windowed_layers else _WHOLE_TILE, w.norm("norm1")
            x += self.attention(x, w.at("attn."), keys, names="qkv proj", rope=self.rope, norm=norm)
            x += self.mlp(x, w.at("mlp."), names=names, gated=self.gated, norm=w.norm("norm2"))
        x = JoinRows(x.normalized(body.norm("merger.ln_q")), self.group**2)
        x = body.linear(x, "merger.mlp.0", x.width, activation="gelu")
        return body.linear(x, "merger.mlp.2", self.output_width)


@stored_as("Qwen25Tower", STORED_TOWER)
class Qwen25VisionEncoder(QwenVisionEncoder):
    @classmethod
    def parse(cls, raw: RawConfig, output_width: int) -> Self:
        vision = raw.section("vision_config").with_defaults(
            hidden_act="silu", fullatt_block_indexes=[7, 15, 23, 31]
        )
        vision.expect(out_hidden_size=output_width)
        width, inner = vision.size("hidden_size", 3584), vision.size("intermediate_size", 3420)
        tower = cls._parse(raw, vision, width, inner, output_width)
        window = vision.size("window_size", 112) // tower.group // tower.patch
        if window == 0:
            raise vision.unsupported("window_size", f"at least {tower.group * tower.patch}")
        full = vision.layer_numbers("fullatt_block_indexes") or []
        return replace(
            tower,
            gated=True,
            window=window,
            windowed_layers=tuple(layer for layer in range(tower.layers) if layer not in full),
            positions_per_second=vision.positive("tokens_per_second", 4),
        )


def _tower_from_gguf(keys: RawConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """For both generations. What the file lacks is as in the published models."""
    width, inner = keys.size("embedding_length"), keys.size("feed_forward_length")
    layers, patch = keys.size("block_count", most=4096), keys.size("patch_size")
    heads = keys.size("attention.head_count")
    vision: dict[str, Any] = {"depth": layers, "num_heads": heads, "patch_size": patch}
    if period := keys.count("n_wa_pattern", 0):
        own = {"hidden_size": width, "intermediate_size": inner, "tokens_per_second": 2}
        full = {"fullatt_block_indexes": list(range(period - 1, layers, period))}
        config = vision | own | full | {"window_size": keys.size("window_size", 112)}
    else:
        config = vision | {"embed_dim": width, "mlp_ratio": (inner + 0.5) / width}
    pixels = {"min_pixels": keys.size("image_min_pixels", 56 * 56)}
    pixels["max_pixels"] = keys.size("image_max_pixels", 28 * 28 * 16384)
    return {"vision_config": config}, pixels | {"patch_size": patch}


_GGUF_LAYER = {"norm1": "ln1", "norm2": "ln2", "attn.proj": "attn_out"}
_GGUF_LAYER |= {"mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"}
_GGUF_LAYER |= {f"mlp.{own}_proj": f"ffn_{own}" for own in ("gate", "up", "down")}
GGUF_TOWER = TowerForm(
    "qwen2vl",
    "qwen2vl_merger",
    {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"},
    _tower_from_gguf,
    {
        "visual.patch_embed.proj": "v.patch_embd",
        "visual.blocks.#.attn.qkv": "v.blk.#.attn_q v.blk.#.attn_k v.blk.#.attn_v",
        "visual.merger.ln_q": "v.post_ln",
        "visual.merger.mlp.0": "mm.0",
        "visual.merger.mlp.2": "mm.2",
    }
    | {f"visual.blocks.#.{name}": f"v.blk.#.{own}" for name, own in _GGUF_LAYER.items()},
)


def sections_from_gguf(keys: RawConfig) -> dict[str, Any]:
    return {"mrope_section": (keys.layer_numbers("rope.dimension_sections") or [])[:3]}


class Qwen2VL(Qwen2):
    gguf = GgufForm("qwen2vl", config=sections_from_gguf, model_type="qwen2")
    gguf_tower = GGUF_TOWER
    vision_encoder: ClassVar[type[VisionEncoder] | None] = QwenVisionEncoder

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        text = raw.text_part().with_defaults(
            vocab_size=152064,
            hidden_size=8192,
            intermediate_size=29568,
            num_hidden_layers=80,
            num_attention_heads=64,
            num_key_value_heads=8,
            rms_norm_eps=1e-5,
            rope_theta=1e6,
            max_window_layers=80,
        )
        settings = rope_settings(text).with_defaults(
            mrope_section=text.get("mrope_section") or [16, 24, 24]
        )
        settings.expect(mrope_interleaved=False)
        kind = "default" if settings.get("rope_type") == "mrope" else settings.get("rope_type")
        plain = dict(settings.replaced(rope_type=kind, mrope_section=None).values)
        tied = raw.flag("tie_word_embeddings") or text.flag("tie_word_embeddings")
        config = super().parse(text.replaced(rope_scaling=plain, tie_word_embeddings=tied))
        sections = settings.layer_numbers("mrope_section") or []
        if sum(sections) != config.head_size // 2 or min(sections) < 0:
            raise settings.unsupported(
                "mrope_section", f"sizes that add up to {config.head_size // 2}"
            )
        axes = tuple(axis % 3 for axis, size in enumerate(sections) for _ in range(size))
        return replace(config, ropes=tuple(replace(rope, axes=axes) for rope in config.ropes))


class Qwen25VL(Qwen2VL):
    gguf_tower = GGUF_TOWER._replace(projector="qwen2.5vl_merger")
    vision_encoder = Qwen25VisionEncoder
