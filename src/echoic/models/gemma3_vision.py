"""Gemma 3's tower: SigLIP, whose patches are averaged in squares."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from echoic.graph.ops import Linear, Op
from echoic.graph.weights import Matrix
from echoic.inputs.media import Processor
from echoic.loading.gguf.forms import TowerForm
from echoic.loading.raw_config import RawConfig
from echoic.models.idefics3 import SiglipEncoder, siglip_from_gguf, siglip_names
from echoic.models.layers.encoders import sum_of_rows
from echoic.models.layers.weights import Weights
from echoic.settings.identity import digest

_TOKENS = {"boi_token_index": 255999, "image_token_index": 262144, "eoi_token_index": 256000}
_PLACES = "vision_tower.vision_model.", "model.vision_tower.vision_model.", "model.vision_tower."


@dataclass(frozen=True, kw_only=True)
class Gemma3VisionEncoder(SiglipEncoder):
    is_optional, is_in_fingerprint = True, False

    ends: tuple[int, int] = (0, 0)

    @classmethod
    def parse(cls, raw: RawConfig, output_width: int) -> Self | None:
        """A config whose tokens or sizes fit no tower is that of a text model."""
        usual = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
        vision = raw.section("vision_config").with_defaults(**usual)
        start, token, end = (raw.count(key, default) for key, default in _TOKENS.items())
        patches = vision.size("image_size", 224) // vision.size("patch_size")
        group = patches // math.isqrt(raw.size("mm_tokens_per_image", 256))
        vocab_size = raw.text_part().size("vocab_size", 262208)
        token *= token < vocab_size  # Some GGUF files end before it, and no row of it is read.
        is_known = max(start, end) < vocab_size
        if not (raw.get("vision_config") and is_known and group and patches % group == 0):
            return None
        own = raw.replaced(vision_config=vision.values, scale_factor=group, image_token_id=token)
        tower = super().parse(own, output_width)
        return tower and replace(tower, ends=(start, end))

    def processor(self, saved: Mapping[str, Mapping[str, Any]]) -> Processor:
        from echoic.inputs.vision.gemma import Gemma3Processor, Tower

        tokens, patches = (self.ends[0], self.token, self.ends[1]), self.side // self.patch
        tower = Tower(digest(self), self.patch, self.group, patches, tokens, two_way=True)
        return Gemma3Processor(saved["image"], tower)

    def forward(self, weights: Weights) -> Op:
        present = (own for own in _PLACES if f"{own}post_layernorm.weight" in weights)
        place = next(present, "vision_tower.")
        x = sum_of_rows(self.patch_rows(weights.at(place)), self.group**2) * self.group**-2
        w = weights.at(f"{place.split('vision_tower')[0]}multi_modal_projector.")
        projection = w.tensor("mm_input_projection_weight", self.width, self.output_width)
        norm = w.at(norm_offset=1, epsilon=self.epsilon).norm("mm_soft_emb_norm")
        return Linear(x, Matrix((projection.then("transpose"),), precision="high"), norm)


def _from_gguf(keys: RawConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    side = keys.size("image_size") // keys.size("patch_size")
    count = (side // keys.size("projector.scale_factor", 4)) ** 2
    return {"vision_config": siglip_from_gguf(keys), "mm_tokens_per_image": count}, {}


GGUF_TOWER = TowerForm(
    "gemma3",
    "gemma3",
    {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"},
    _from_gguf,
    siglip_names("vision_tower.")
    | {"multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight"}
    | {"multi_modal_projector.mm_soft_emb_norm": "mm.soft_emb_norm"},
)
