"""Qwen3-VL, also with experts, and the tower that Qwen3.5 shares with it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import Any, ClassVar, Self

from echoic.graph.ops import (
    Columns,
    Concatenate,
    Elementwise,
    Embed,
    Features,
    JoinRows,
    Linear,
    MediaColumns,
    Op,
    Rope,
)
from echoic.inputs.media import Processor
from echoic.loading.gguf.forms import GgufForm, TowerForm
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.encoders import VisionEncoder
from echoic.models.layers.rope import rope_settings
from echoic.models.layers.weights import Weights
from echoic.models.qwen import EXPERT_KEYS, EXPERT_NAMES, Qwen3Moe, qwen_experts
from echoic.models.qwen_vl import GGUF_TOWER, STORED_TOWER, QwenVisionEncoder, sections_from_gguf
from echoic.settings.identity import stored_as


@stored_as("Qwen3Tower", STORED_TOWER)
@dataclass(frozen=True, kw_only=True)
class Qwen3VisionEncoder(QwenVisionEncoder):
    """Its rows have the embedding, and then what DeepStack adds after the first text layers."""

    is_optional = True

    table_side: int = 48
    stacked_layers: tuple[int, ...] = ()

    @classmethod
    def parse(cls, raw: RawConfig, output_width: int) -> Self | None:
        if not raw.get("vision_config"):
            return None
        usual = {"depth": 27, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh"}
        vision = raw.section("vision_config").with_defaults(**usual)
        vision.expect(out_hidden_size=output_width)
        width, inner = vision.size("hidden_size", 1152), vision.size("intermediate_size", 4304)
        tower = cls._parse(raw, vision, width, inner, output_width)
        side = math.isqrt(cells := vision.size("num_position_embeddings", 2304, most=1 << 16))
        if side**2 != cells:
            raise vision.unsupported("num_position_embeddings", "a square")
        return replace(tower, table_side=side, stacked_layers=_stacked_layers(raw))

    def processor(self, saved: Mapping[str, Mapping[str, Any]]) -> Processor:
        from echoic.inputs.vision.qwen3_vl import Qwen3Processor
        from echoic.inputs.vision.qwen_vl import Geometry

        geometry = Geometry(self.patch, self.group, self.frames, None, None)
        return Qwen3Processor(saved, dict(self.placeholders), geometry, self.table_side)

    def forward(self, weights: Weights) -> Op:
        name = "visual." if "visual.patch_embed.proj.weight" in weights else "model.visual."
        body = weights.at(name, biased=True, centred=True, epsilon=1e-6)
        x, stacked = self._embed(body.at(precision="full")), {}
        for layer in range(self.layers):
            w, names = body.at(f"blocks.{layer}."), "linear_fc1 linear_fc2"
            x += self.attention(
                x, w.at("attn."), names="qkv proj", rope=self.rope, norm=w.norm("norm1")
            )
            x += self.mlp(x, w.at("mlp."), names=names, gated=False, norm=w.norm("norm2"))
            if layer in self.stacked_layers:
                place = f"deepstack_merger_list.{self.stacked_layers.index(layer)}."
                w = w.at("merger.") if "merger.norm.weight" in w else body.at(place)  # As in GGUF.
                joined = JoinRows(x, self.group**2)
                stacked[layer] = self._merge(joined.normalized(w.norm("norm", joined.width)), w)
        joined = JoinRows(x.normalized(body.norm("merger.norm")), self.group**2)
        return reduce(Concatenate, stacked.values(), self._merge(joined, body.at("merger.")))

    def _embed(self, w: Weights) -> Op:
        """The table of positions is stretched over the picture: a patch mixes four of its cells."""
        patch, side = (3, self.frames, self.patch, self.patch), self.table_side
        features = Features((size := math.prod(patch)) + 4)
        x: Op = Linear(
            Columns(features, 0, size), w.matrix({"patch_embed.proj": self.width}, *patch)
        )
        table = w.table("pos_embed", side**2, "full")
        for corner, (down, right) in enumerate(product((0, 1), repeat=2)):
            rows, columns = ([min(n + by, side - 1) for n in range(side)] for by in (down, right))
            cells = tuple(row * side + column for row in rows for column in columns)
            moved = replace(table, parts=(table.parts[0].then("rows", cells),))
            x += Elementwise(Embed(moved), multiplier=Columns(features, size + corner, 1))
        return x

    def _merge(self, x: Op, w: Weights) -> Op:
        inner = w.linear(x, "linear_fc1", x.width, activation="gelu")
        return w.linear(inner, "linear_fc2", self.output_width)


def _stacked_layers(raw: RawConfig) -> tuple[int, ...]:
    vision = raw.section("vision_config")
    listed = vision.layer_numbers("deepstack_visual_indexes")
    usual = (8, 16, 24) if vision.values and "3_vl" in str(raw.get("model_type")) else ()
    return tuple(n for n in (usual if listed is None else listed) if n < vision.size("depth", 27))


def interleaved_axes(rope: Rope, settings: RawConfig, usual: list[int]) -> Rope:
    """Frequencies take time, height and width in turn, for as long as each one's section lasts."""
    sections = settings.layer_numbers("mrope_section") or usual
    if len(sections) != 3:
        raise settings.unsupported("mrope_section", "three sizes")
    pairs = range(len(rope.frequencies))
    return replace(rope, axes=tuple(n % 3 * (n < 3 * sections[n % 3]) for n in pairs))


def _tower_from_gguf(keys: RawConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    layers, patch = keys.size("block_count", most=4096), keys.size("patch_size")
    stacked = keys.per_layer("is_deepstack_layers", layers, [0, 1]) or []
    vision = {
        "depth": layers,
        "hidden_size": keys.size("embedding_length"),
        "intermediate_size": keys.size("feed_forward_length"),
        "num_heads": keys.size("attention.head_count"),
        "patch_size": patch,
        "spatial_merge_size": keys.size("spatial_merge_size", 2),
        "num_position_embeddings": (keys.size("image_size") // patch) ** 2,
        "deepstack_visual_indexes": [layer for layer, own in enumerate(stacked) if own],
    }
    return {"vision_config": vision}, {}


def gguf_tower(architecture: str) -> TowerForm:
    names = {"pos_embed": "v.position_embd", "merger.norm": "v.post_ln"}
    names |= {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    layer = {"attn.qkv": "attn_qkv", "mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
    names |= {f"blocks.#.{name}": f"v.blk.#.{own}" for name, own in layer.items()}
    for name in ("norm", "linear_fc1", "linear_fc2"):
        names[f"blocks.#.merger.{name}"] = f"v.deepstack.#.{name.removeprefix('linear_')}"
    known = {**GGUF_TOWER.names, **{f"visual.{name}": own for name, own in names.items()}}
    return TowerForm(architecture, "qwen3vl_merger", GGUF_TOWER.tokens, _tower_from_gguf, known)


@dataclass(frozen=True, kw_only=True)
class Qwen3VL(Qwen3Moe):
    gguf = GgufForm("qwen3vl", config=sections_from_gguf)
    gguf_tower = gguf_tower("qwen3vl")
    vision_encoder: ClassVar[type[VisionEncoder] | None] = Qwen3VisionEncoder
    spare_tensors = (*Qwen3Moe.spare_tensors, "visual.")
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_key_value_heads": 32,
        "head_dim": 128,
    }

    stacked: int = 0
    """After each of so many first layers, a picture's rows gain more of its features."""

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        usual = {"max_position_embeddings": 128000, "rope_theta": 500000.0}
        text = raw.text_part().with_defaults(**cls.defaults | usual)
        settings = rope_settings(text).with_defaults(mrope_section=text.get("mrope_section"))
        plain = settings.replaced(mrope_section=None).values
        config = super().parse(text.replaced(rope_scaling=plain))
        count, has_experts = len(config.rules), "num_experts" in cls.defaults
        sizes = {"num_experts": text.get("num_local_experts") or text.get("num_experts")}
        return replace(
            config,
            tied=raw.flag("tie_word_embeddings") or (config.tied and not has_experts),
            ropes=(interleaved_axes(config.ropes[0], settings, [24, 20, 20]),) * count,
            experts=qwen_experts(text.replaced(**sizes, norm_topk_prob=True), count)
            if has_experts
            else None,
            stacked=min(len(_stacked_layers(raw)), count),
        )

    def forward(self, weights: Weights) -> Op:
        x, body, head = self.embed(weights)
        for layer, w in self.layers(body):
            x = self.add_layer(x, w, layer)
            if layer < self.stacked:
                x += MediaColumns((layer + 1) * x.width, x.width)
        return Linear(x, head, body.norm("norm"))


class Qwen3VLMoe(Qwen3VL):
    gguf = GgufForm("qwen3vlmoe", EXPERT_KEYS, sections_from_gguf, EXPERT_NAMES)
    gguf_tower = gguf_tower("qwen3vlmoe")
    defaults: ClassVar[dict[str, Any]] = {
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "moe_intermediate_size": 1408,
        "num_experts": 60,
        "num_experts_per_tok": 4,
    }
