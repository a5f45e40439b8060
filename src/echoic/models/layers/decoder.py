"""What the families share: the usual config, and the usual blocks under it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from echoic.config import MAX_POSITIONS
from echoic.errors import CheckpointError, ConfigError
from echoic.graph.attention import AttentionRule, Full, Window
from echoic.graph.ops import Activation, Embed, Op, Rope, Routing
from echoic.graph.storage import KV, Storage
from echoic.graph.weights import Matrix, Transform, Weight
from echoic.loading.gguf.forms import GgufForm, TowerForm
from echoic.loading.raw_config import RawConfig
from echoic.models.layers import blocks
from echoic.models.layers.blocks import ACTIVATIONS, ExpertsConfig
from echoic.models.layers.encoders import Encoder, VisionEncoder
from echoic.models.layers.rope import context_length, make_rope, rope_settings
from echoic.models.layers.weights import Weights
from echoic.settings.identity import stored_as

STORED_FIELDS = (
    "vocabulary=vocab_size context=max_positions hidden=hidden_size intermediate=intermediate_size "
    "heads kv_heads head_size epsilon activation tied kinds=rules ropes query_scale qkv_bias "
    "output_bias mlp_bias embedding_scale attention_cap logit_cap head_norms experts"
)


@stored_as("DecoderConfig", STORED_FIELDS)
@dataclass(frozen=True, kw_only=True)
class Decoder(ABC):
    """A family is a subclass, and a model's parsed config is an instance of it.

    The fields are in the fingerprint, so `forward` may depend on nothing but them and the weights.
    This class gets no more of them: a family adds its own.
    """

    vision_encoder: ClassVar[type[VisionEncoder] | None] = None
    encoder: ClassVar[type[Encoder] | None] = None
    """The one whose output every layer attends to, in an encoder-decoder model."""
    is_bidirectional: ClassVar[bool] = False
    """Every position sees all of its text, and `forward` gives hidden rows: it cannot generate."""
    gguf: ClassVar[GgufForm | None] = None
    """How it lies in a GGUF file. Each family states its own."""
    gguf_tower: ClassVar[TowerForm | None] = None
    """How its tower lies in an `mmproj` file."""
    spare_tensors: ClassVar[tuple[str, ...]] = ("rotary_emb.inv_freq",)
    """Parts of the names of tensors that a checkpoint may hold, and that are not needed."""
    locations: ClassVar[dict[str, str]] = {
        "language_model.model.": "language_model.lm_head",
        "model.language_model.": "lm_head",
        "model.": "lm_head",
    }
    """Where a checkpoint may keep the body, each with its head. The last is the usual one."""
    table_name: ClassVar[str] = "embed_tokens"

    vocab_size: int
    max_positions: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    activation: Activation
    tied: bool
    rules: tuple[AttentionRule, ...]
    ropes: tuple[Rope, ...]
    query_scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    attention_cap: float = 0.0
    logit_cap: float = 0.0
    head_norms: bool = False
    """Queries and keys are normalized head by head."""
    experts: ExpertsConfig | None = None

    @classmethod
    @abstractmethod
    def parse(cls, raw: RawConfig) -> Self: ...

    @abstractmethod
    def forward(self, weights: Weights) -> Op:
        """Every row's logits."""

    def is_spare(self, name: str) -> bool:
        return any(part in name for part in self.spare_tensors)

    def reordering(self, weight: Weight) -> tuple[tuple[Transform, Any], ...]:
        """From the order of the Hub's tensor to that of this one, where a conversion changed it."""
        return ()

    def predict_ahead(self, weights: Weights, embedded: Op, hidden: Op, layer: int) -> Op:
        """The family's head for multi-token prediction, whose attention is that of `layer`: from
        the normalized hidden row of one position and the next token, that of the next position."""
        raise ConfigError("this family has none")

    @property
    def storage(self) -> list[Storage]:
        """What each layer keeps in the cache."""
        return [KV(rule, self.kv_heads, self.head_size) for rule in self.rules]

    @classmethod
    def parse_common(cls, raw: RawConfig, *, partial_rope: bool = False) -> Self:
        """The keys that all families spell alike, with full attention in every layer."""
        raw.expect(rope_interleaved=False, is_causal=True, use_bidirectional_attention=False)
        layers, hidden_size = raw.size("num_hidden_layers", most=4096), raw.size("hidden_size")
        heads = raw.size("num_attention_heads", most=4096)
        kv_heads = raw.size("num_key_value_heads", heads)
        head_size = raw.size("head_dim", hidden_size // heads)
        if heads % kv_heads:
            raise raw.unsupported(
                "num_key_value_heads", f"a divisor of the {heads} attention heads"
            )
        if head_size % 2 or not 0 < head_size <= 512:
            raise CheckpointError(
                f"in {raw.file}, head_dim={head_size} is unsupported: "
                "it must be even, and at most 512"
            )
        settings = rope_settings(raw)
        return cls(
            vocab_size=raw.size("vocab_size"),
            max_positions=context_length(settings),
            hidden_size=hidden_size,
            intermediate_size=raw.size("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            epsilon=raw.number("rms_norm_eps"),
            activation=raw.choice("hidden_act", ACTIVATIONS),
            tied=raw.flag("tie_word_embeddings"),
            rules=(Full(),) * layers,
            ropes=(make_rope(settings, head_size, partial=partial_rope),) * layers,
            query_scale=1 / math.sqrt(head_size),
            qkv_bias=raw.flag("attention_bias"),
            output_bias=raw.flag("attention_bias"),
        )

    def embed(self, weights: Weights) -> tuple[Op, Weights, Matrix]:
        """The embedded tokens, the place of the body, and the head."""
        # The last norm shows where the body is, if a tied table is stored only as the head.
        marks = f"{self.table_name}.weight", "norm.weight"
        present = (body for mark in marks for body in self.locations if body + mark in weights)
        body = next(present, list(self.locations)[-1])
        head_name = weights.first_present(self.locations[body], *self.locations.values())
        table, head = self.table_and_head(weights, body + self.table_name, head_name)
        return Embed(table, self.embedding_scale), weights.at(body), head

    def table_and_head(
        self, weights: Weights, table_name: str, head_name: str, *bias: Weight
    ) -> tuple[Matrix, Matrix]:
        """A stored head counts even in a tied model, if it differs from the table."""
        if self.tied:
            table_name = weights.first_present(table_name, head_name)
        table = weights.table(table_name, self.vocab_size, "high")
        if not self.tied or (head_name != table_name and f"{head_name}.weight" in weights):
            head = weights.table(head_name, self.vocab_size, "high")
            if not (self.tied and weights.checkpoint.are_equal(head, table)):
                return replace(table, precision="normal"), replace(head, biases=bias)
        return (tied := replace(table, biases=bias)), tied

    def layers(self, body: Weights) -> Iterator[tuple[int, Weights]]:
        return ((layer, body.at(f"layers.{layer}.")) for layer in range(len(self.rules)))

    def attention(self, x: Op, weights: Weights, layer: int, **options: Any) -> Op:
        """`blocks.attention` as the config has it, unless `options` say otherwise."""
        own = weights.at("self_attn.", biased=self.qkv_bias)
        usual: dict[str, Any] = {"scale": self.query_scale, "rope": self.ropes[layer]}
        usual |= {"soft_cap": self.attention_cap, "output_bias": self.output_bias}
        if self.head_norms and "query_norm" not in options:
            usual["query_norm"] = own.norm("q_norm", self.head_size)
            usual["key_norm"] = own.norm("k_norm", self.head_size)
        shape = self.heads, self.kv_heads, self.head_size
        return blocks.attention(x, own, layer, *shape, **usual | options)

    def mlp(self, x: Op, weights: Weights, name: str = "mlp.", **options: Any) -> Op:
        own = weights.at(name, biased=self.mlp_bias)
        return blocks.mlp(x, own, self.intermediate_size, self.activation, **options)


def window_rules(raw: RawConfig, by_default: Callable[[int], bool]) -> tuple[AttentionRule, ...]:
    """Gives a window to the layers that `layer_types` names, or else that `by_default` does."""
    layers = raw.size("num_hidden_layers")
    types = raw.per_layer("layer_types", layers, ["full_attention", "sliding_attention"])
    slides = map("sliding_attention".__eq__, types) if types else map(by_default, range(layers))
    return tuple(
        Window(raw.size("sliding_window", most=MAX_POSITIONS)) if s else Full() for s in slides
    )


def rotating_layers(raw: RawConfig, layers: int) -> list[int]:
    """Despite its name, `no_rope_layers` has a 1 for each layer with RoPE."""
    interval = raw.size("no_rope_layer_interval", 4)
    listed = raw.per_layer("no_rope_layers", layers, [0, 1])
    return listed or [(layer + 1) % interval for layer in range(layers)]


def sigmoid_routing(raw: RawConfig) -> Routing:
    return "sigmoid_of_chosen" if raw.flag("norm_topk_prob", True) else "sigmoid"


def parse_experts(
    raw: RawConfig, count_key: str, width_key: str, routing: Routing, layers: Iterable[int]
) -> ExpertsConfig:
    count = raw.size(count_key, most=4096)
    top_k, width = raw.size("num_experts_per_tok", most=count), raw.size(width_key)
    return ExpertsConfig(
        count=count, top_k=top_k, width=width, routing=routing, layers=tuple(layers)
    )
