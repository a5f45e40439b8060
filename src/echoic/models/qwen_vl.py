"""Qwen2-VL and Qwen2.5-VL: a tower with 2-D RoPE before a Qwen2 with M-RoPE."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from echoic.graph.ops import Ops, Rope, Tensor
from echoic.inputs.media import Processor
from echoic.loading.checkpoint import Checkpoint
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import ACTIVATIONS, DecoderConfig
from echoic.models.layers.rope import make_rope, rope_settings
from echoic.models.layers.vision_encoder import TowerWeights, VisionEncoder, read_heads
from echoic.models.qwen import Qwen2
from echoic.settings.identity import stored_as

_EPSILON = 1e-6
_WHOLE_TILE, _WINDOW = 0, 1  # The key ranges of an encoder input.


@stored_as(
    "QwenTower",
    "width heads layers inner_width activation patch group output_width frames rope "
    "placeholders gated window windowed_layers positions_per_second",
)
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
    def parse(cls, raw: RawConfig, output_width: int) -> Self:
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

    def forward(self, ops: Ops, checkpoint: Checkpoint) -> Tensor:
        nested = "model.visual.patch_embed.proj.weight" in checkpoint
        load = TowerWeights(ops, checkpoint, "model.visual." if nested else "visual.")
        width, inner, centred = self.width, self.inner_width, not self.gated
        up_names, down_name = (
            (["gate_proj", "up_proj"], "down_proj") if self.gated else (["fc1"], "fc2")
        )
        kernel = load.embedding("patch_embed.proj", width, 3, self.frames, self.patch, self.patch)
        x = ops.linear(ops.features(3 * self.frames * self.patch**2), kernel)
        for layer in range(self.layers):
            name = f"blocks.{layer}."
            first, second = (
                load.norm(f"{name}norm{n}", width, _EPSILON, centred=centred) for n in "12"
            )
            qkv = ops.linear(
                x, load.linear(f"{name}attn.qkv", shape=(3 * width, width)), norm=first
            )
            keys = _WINDOW if layer in self.windowed_layers else _WHOLE_TILE
            mixed = self.attend(ops, qkv, keys, self.rope)
            x = ops.linear(mixed, load.linear(f"{name}attn.proj", shape=(width, width)), residual=x)
            up = load.linear(
                *(f"{name}mlp.{n}" for n in up_names), shape=(inner, width), gated=self.gated
            )
            wide = ops.linear(x, up, norm=second, activation=self.activation)
            x = ops.linear(
                wide, load.linear(f"{name}mlp.{down_name}", shape=(width, inner)), residual=x
            )
        x = ops.norm(x, load.norm("merger.ln_q", width, _EPSILON, centred=centred))
        x, joined = ops.join_rows(x, self.group**2), width * self.group**2
        x = ops.linear(x, load.linear("merger.mlp.0", shape=(joined, joined)), activation="gelu")
        return ops.linear(x, load.linear("merger.mlp.2", shape=(self.output_width, joined)))


@stored_as(
    "Qwen25Tower",
    "width heads layers inner_width activation patch group output_width frames rope "
    "placeholders gated window windowed_layers positions_per_second",
)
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


class Qwen2VL(Qwen2):
    tower: ClassVar[type[VisionEncoder] | None] = QwenVisionEncoder

    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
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
        settings = rope_settings(text).with_defaults(mrope_section=[16, 24, 24])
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
    tower = Qwen25VisionEncoder
