"""Idefics3 and SmolVLM: a SigLIP tower before a Llama."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from echoic.graph.ops import Embed, Features, JoinRows, Linear, Op
from echoic.inputs.media import Processor
from echoic.loading.gguf.forms import TowerForm
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.blocks import ACTIVATIONS
from echoic.models.layers.encoders import STORED_VISION_FIELDS, VisionEncoder, read_heads
from echoic.models.layers.weights import Weights
from echoic.models.llama import Llama
from echoic.settings.identity import stored_as


@stored_as("SiglipTower", STORED_VISION_FIELDS + "side epsilon token")
@dataclass(frozen=True, kw_only=True)
class SiglipEncoder(VisionEncoder):
    side: int
    epsilon: float
    token: int

    @classmethod
    def parse(cls, raw: RawConfig, output_width: int) -> Self | None:
        vision = raw.section("vision_config").with_defaults(
            num_attention_heads=16, hidden_act="gelu_pytorch_tanh"
        )
        vision.expect(num_channels=3)
        width, side = vision.size("hidden_size", 1152), vision.size("image_size", 224)
        patch, group = vision.size("patch_size", 32, most=side), raw.size("scale_factor", 2)
        if side // patch % group:
            raise raw.unsupported(
                "scale_factor", f"a divisor of the {side // patch} patches in a row"
            )
        return cls(
            width=width,
            heads=read_heads(vision, "num_attention_heads", width, 2),
            layers=vision.size("num_hidden_layers", 12, most=4096),
            inner_width=vision.size("intermediate_size", 3072),
            activation=vision.choice("hidden_act", ACTIVATIONS),
            patch=patch,
            group=group,
            output_width=output_width,
            side=side,
            epsilon=vision.number("layer_norm_eps", 1e-6),
            token=raw.count("image_token_id", 128257),
        )

    def processor(self, saved: Mapping[str, Mapping[str, Any]]) -> Processor:
        from echoic.inputs.vision.idefics3 import Idefics3Processor

        return Idefics3Processor(saved["image"], self.token, self.side, self.patch, self.group)

    def forward(self, weights: Weights) -> Op:
        x = JoinRows(self.patch_rows(weights.at("model.vision_model.")), self.group**2)
        return weights.linear(x, "model.connector.modality_projection.proj", self.output_width)

    def patch_rows(self, weights: Weights) -> Op:
        body = weights.at(biased=True, centred=True, epsilon=self.epsilon)
        patch, first = self.patch, body.at("embeddings.", precision="full")
        x: Op = Embed(first.table("position_embedding", (self.side // patch) ** 2, "full"))
        kernel = first.matrix({"patch_embedding": self.width}, 3, patch, patch)
        x += Linear(Features(3 * patch**2), kernel)
        for layer in range(self.layers):
            w, names = body.at(f"encoder.layers.{layer}."), "q_proj k_proj v_proj out_proj"
            x += self.attention(x, w.at("self_attn."), names=names, norm=w.norm("layer_norm1"))
            x += self.mlp(x, w.at("mlp."), names="fc1 fc2", gated=False, norm=w.norm("layer_norm2"))
        return x.normalized(body.norm("post_layernorm"))


def siglip_from_gguf(keys: RawConfig) -> dict[str, Any]:
    return {
        "hidden_size": keys.size("embedding_length"),
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": keys.size("attention.head_count"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "image_size": keys.size("image_size"),
        "patch_size": keys.size("patch_size"),
    }


def _tower_from_gguf(keys: RawConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    side, vision = keys.size("image_size"), siglip_from_gguf(keys)
    config = {"vision_config": vision, "scale_factor": keys.size("projector.scale_factor")}
    return config, {"size": {"longest_edge": keys.size("preproc_image_size", 4 * side)}}


_GGUF_LAYER = {
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}
_GGUF_LAYER |= {f"self_attn.{own}_proj": f"attn_{own}" for own in ("q", "k", "v", "out")}


def siglip_names(place: str) -> dict[str, str]:
    names = {f"encoder.layers.#.{name}": f"v.blk.#.{own}" for name, own in _GGUF_LAYER.items()}
    names |= {f"embeddings.{own}_embedding": f"v.{own}_embd" for own in ("patch", "position")}
    return {place + name: own for name, own in (names | {"post_layernorm": "v.post_ln"}).items()}


_GGUF_NAMES = siglip_names("vision_model.") | {"connector.modality_projection.proj": "mm.model.fc"}


class Idefics3(Llama):
    gguf_tower = TowerForm(
        "llama", "idefics3", {"image_token_id": "<image>"}, _tower_from_gguf, _GGUF_NAMES
    )
    vision_encoder = SiglipEncoder
    locations: ClassVar = {"model.text_model.": "lm_head"}

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        text = raw.section("text_config").replaced(max_seq_len=raw.get("max_seq_len"))
        text.expect(model_type="llama", use_resampler=False, qk_layer_norms=False)
        return super().parse(text.replaced(tie_word_embeddings=raw.flag("tie_word_embeddings")))
