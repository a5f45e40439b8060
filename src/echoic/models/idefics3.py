"""Idefics3 and SmolVLM: a SigLIP tower before a Llama."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from echoic.graph.ops import Ops, Rope, Tensor
from echoic.inputs.media import Processor
from echoic.loading.checkpoint import Checkpoint
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import ACTIVATIONS, DecoderConfig
from echoic.models.layers.vision_encoder import TowerWeights, VisionEncoder, read_heads
from echoic.models.llama import Llama
from echoic.settings.identity import stored_as


@stored_as(
    "SiglipTower",
    "width heads layers inner_width activation patch group output_width side epsilon token",
)
@dataclass(frozen=True, kw_only=True)
class SiglipEncoder(VisionEncoder):
    side: int
    epsilon: float
    token: int

    @classmethod
    def parse(cls, raw: RawConfig, output_width: int) -> Self:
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

    def forward(self, ops: Ops, checkpoint: Checkpoint) -> Tensor:
        load = TowerWeights(ops, checkpoint, "model.vision_model.")
        width, inner, patch = self.width, self.inner_width, self.patch
        places = load.embedding("embeddings.position_embedding", (self.side // patch) ** 2, width)
        kernel = load.embedding("embeddings.patch_embedding", width, 3, patch, patch, bias=True)
        x = ops.linear(ops.features(3 * patch**2), kernel, residual=ops.embed(places))
        for layer in range(self.layers):
            name = f"encoder.layers.{layer}."
            first, second = (load.norm(f"{name}layer_norm{n}", width, self.epsilon) for n in "12")
            qkv = load.linear(
                *(f"{name}self_attn.{part}_proj" for part in "qkv"), shape=(width, width)
            )
            mixed = self.attend(ops, ops.linear(x, qkv, norm=first), 0, Rope.none(self.head_size))
            x = ops.linear(
                mixed, load.linear(f"{name}self_attn.out_proj", shape=(width, width)), residual=x
            )
            up = load.linear(f"{name}mlp.fc1", shape=(inner, width))
            wide = ops.linear(x, up, norm=second, activation=self.activation)
            x = ops.linear(wide, load.linear(f"{name}mlp.fc2", shape=(width, inner)), residual=x)
        x = ops.join_rows(
            ops.norm(x, load.norm("post_layernorm", width, self.epsilon)), self.group**2
        )
        connector = TowerWeights(ops, checkpoint, "model.connector.modality_projection.")
        shape = (self.output_width, width * self.group**2)
        return ops.linear(x, connector.linear("proj", shape=shape, bias=False))


class Idefics3(Llama):
    tower = SiglipEncoder

    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
        text = raw.section("text_config")
        text.expect(model_type="llama", use_resampler=False, qk_layer_norms=False)
        return super().parse(text.replaced(tie_word_embeddings=raw.flag("tie_word_embeddings")))

    def locate(self) -> tuple[str, str]:
        return "model.text_model.", "lm_head.weight"
