"""BERT, RoBERTa, XLM-RoBERTa and MPNet, as embedders and cross-encoders."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from echoic.graph.attention import Full
from echoic.graph.ops import Embed, EmbedPositions, Features, Linear, Op, Rope
from echoic.graph.weights import Matrix, Norm, Weight
from echoic.loading.raw_config import RawConfig
from echoic.models.layers import blocks, decoder
from echoic.models.layers.blocks import ACTIVATIONS
from echoic.models.layers.decoder import Decoder
from echoic.models.layers.encoders import read_heads
from echoic.models.layers.relative_bias import relative_bias
from echoic.models.layers.weights import Weights
from echoic.settings.identity import stored_as


@stored_as("Bert", decoder.STORED_FIELDS + " depth token_types padding")
@dataclass(frozen=True, kw_only=True)
class Bert(Decoder):
    """Its one rule only shapes a pool that is never used: all layers share scratch pages."""

    is_bidirectional = True
    spare_tensors = ("pooler.", "cls.", "lm_head.", "_ids")
    prefix: ClassVar[str] = "bert."
    classifier: ClassVar[tuple[str, str]] = ("bert.pooler.dense", "classifier")
    attention_names: ClassVar[str] = "self.query self.key self.value output.dense"
    attention_norm: ClassVar[str] = "attention.output.LayerNorm"

    depth: int
    token_types: int
    padding: int | None = None
    """The token that has no position, and from whose number on the others count."""

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw = raw.with_defaults(hidden_act="gelu")
        raw.expect(position_embedding_type="absolute", is_decoder=False)
        width = raw.size("hidden_size", 768)
        heads = read_heads(
            raw.with_defaults(num_attention_heads=12), "num_attention_heads", width, 2
        )
        return cls(
            vocab_size=raw.size("vocab_size"),
            max_positions=raw.size("max_position_embeddings", 512, most=1 << 16),
            hidden_size=width,
            intermediate_size=raw.size("intermediate_size", 3072),
            heads=heads,
            kv_heads=heads,
            head_size=width // heads,
            epsilon=raw.number("layer_norm_eps", 1e-12),
            activation=raw.choice("hidden_act", ACTIVATIONS),
            tied=False,
            rules=(Full(),),
            ropes=(Rope.none(width // heads),),
            query_scale=1 / math.sqrt(width // heads),
            depth=raw.size("num_hidden_layers", 12, most=4096),
            token_types=raw.size("type_vocab_size", 2, most=64),
        )

    def forward(self, weights: Weights) -> Op:
        """Every row's last hidden state. Its features are its token types, one-hot."""
        prefix = self.prefix * (f"{self.prefix}embeddings.word_embeddings.weight" in weights)
        body = weights.at(prefix, biased=True, centred=True, precision="high")
        x, bias = self._embed(body.at("embeddings.")), self.score_bias(body)
        shape = self.heads, self.heads, self.head_size
        options: dict[str, Any] = {"names": self.attention_names, "pages": "scratch", "bias": bias}
        inner = self.intermediate_size, self.activation
        for layer in range(self.depth):
            w = body.at(f"encoder.layer.{layer}.")
            x += blocks.attention(x, w.at("attention."), 0, *shape, **options)
            x = x.normalized(_norm(w, self.attention_norm))
            x += blocks.mlp(x, w, *inner, names="intermediate.dense output.dense", gated=False)
            x = x.normalized(_norm(w, "output.LayerNorm"))
        return x

    def score_bias(self, body: Weights) -> Weight | None:
        return None

    def _embed(self, w: Weights) -> Op:
        x: Op = Embed(w.table("word_embeddings", self.vocab_size, "high"))
        if self.token_types:
            types = w.tensor("token_type_embeddings.weight", self.token_types, self.hidden_size)
            x += Linear(
                Features(self.token_types), Matrix((types.then("transpose"),), precision="full")
            )
        count = self.max_positions + (0 if self.padding is None else self.padding + 1)
        x += EmbedPositions(w.table("position_embeddings", count, "full"))
        return x.normalized(_norm(w, "LayerNorm"))


class Roberta(Bert):
    prefix, classifier = "roberta.", ("classifier.dense", "classifier.out_proj")

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        config, padding = super().parse(raw), raw.count("pad_token_id", 1)
        if padding + 1 >= config.max_positions:
            raise raw.unsupported("pad_token_id", "one below max_position_embeddings")
        return replace(config, padding=padding, max_positions=config.max_positions - padding - 1)


class MPNet(Roberta):
    prefix = "mpnet."
    attention_names, attention_norm = "attn.q attn.k attn.v attn.o", "attention.LayerNorm"

    @classmethod
    def parse(cls, raw: RawConfig) -> Self:
        raw.expect(relative_attention_num_buckets=32)
        return replace(super().parse(raw.replaced(pad_token_id=1)), token_types=0)

    def score_bias(self, body: Weights) -> Weight:
        table = body.tensor("encoder.relative_attention_bias.weight", 32, self.heads)
        return relative_bias(table, 128, two_way=True)


def _norm(w: Weights, name: str) -> Norm:
    if f"{name}.gamma" not in w:
        return w.norm(name)
    gamma, beta = (w.tensor(f"{name}.{own}", w.width) for own in ("gamma", "beta"))
    return Norm(gamma, w.epsilon, beta)
