"""The decoder-only transformer that the families share. A family overrides what differs."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from echoic.config import MAX_POSITIONS
from echoic.errors import CheckpointError
from echoic.graph.attention import AttentionKind, Full, Window
from echoic.graph.ops import (
    Activation,
    Floats,
    Matrix,
    Norm,
    Ops,
    Precision,
    Rope,
    Routing,
    Tensor,
    Weight,
)
from echoic.loading.checkpoint import Checkpoint, same_weights
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.encoder import Encoder
from echoic.models.layers.rope import context_length, make_rope, rope_settings
from echoic.models.layers.vision_encoder import VisionEncoder
from echoic.settings.identity import stored_as

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "quick_gelu": "quick_gelu",
}


_MULTIMODAL_NAMES = (
    ("language_model.model.", "language_model.lm_head.weight"),
    ("model.language_model.", "lm_head.weight"),
)
_LAYER_TYPES = ("full_attention", "sliding_attention")


@stored_as("Experts", "count chosen=top_k width routing layers")
@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    top_k: int
    """For each token."""
    width: int
    routing: Routing
    layers: tuple[int, ...]


@stored_as(
    "DecoderConfig",
    "vocabulary=vocab_size context=max_positions hidden=hidden_size "
    "intermediate=intermediate_size heads kv_heads head_size epsilon activation tied kinds "
    "ropes query_scale qkv_bias output_bias mlp_bias embedding_scale attention_cap logit_cap "
    "head_norms experts",
)
@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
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
    kinds: tuple[AttentionKind, ...]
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
    experts: Experts | None = None


def parse_decoder(raw: RawConfig) -> DecoderConfig:
    """The keys that all families spell alike, with full attention in every layer."""
    raw.expect(rope_interleaved=False, is_causal=True, use_bidirectional_attention=False)
    layers = raw.size("num_hidden_layers", most=4096)
    hidden_size, heads = raw.size("hidden_size"), raw.size("num_attention_heads", most=4096)
    kv_heads, head_size = (
        raw.size("num_key_value_heads", heads),
        raw.size("head_dim", hidden_size // heads),
    )
    if heads % kv_heads:
        raise raw.unsupported("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if head_size % 2 or not 0 < head_size <= 512:
        raise CheckpointError(
            f"head_dim={head_size} is unsupported: it must be even, and at most 512"
        )
    settings = rope_settings(raw)
    return DecoderConfig(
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
        kinds=(Full(),) * layers,
        ropes=(make_rope(settings, head_size),) * layers,
        query_scale=1 / math.sqrt(head_size),
        qkv_bias=raw.flag("attention_bias"),
        output_bias=raw.flag("attention_bias"),
    )


def window_kinds(raw: RawConfig, by_default: Callable[[int], bool]) -> tuple[AttentionKind, ...]:
    """Gives a window to the layers that `layer_types` names, or else that `by_default` does."""
    layers = raw.size("num_hidden_layers")
    types = raw.per_layer("layer_types", layers, _LAYER_TYPES)
    slides = (
        [kind == "sliding_attention" for kind in types] if types else map(by_default, range(layers))
    )
    return tuple(
        Window(raw.size("sliding_window", most=MAX_POSITIONS)) if s else Full() for s in slides
    )


def parse_experts(
    raw: RawConfig, count_key: str, width_key: str, routing: Routing, layers: Iterable[int]
) -> Experts:
    count = raw.size(count_key, most=4096)
    top_k, width = raw.size("num_experts_per_tok", most=count), raw.size(width_key)
    return Experts(count=count, top_k=top_k, width=width, routing=routing, layers=tuple(layers))


class Decoder:
    """Describes a forward pass to `ops`, loading each weight where it is used."""

    tower: ClassVar[type[VisionEncoder] | None] = None
    """The family's vision tower, which also brings its input processor."""
    source_encoder: ClassVar[type[Encoder] | None] = None
    """The encoder whose output every layer attends to, in an encoder-decoder model."""
    spare_tensors: ClassVar[tuple[str, ...]] = ("rotary_emb.inv_freq",)
    """Parts of the names of tensors that a checkpoint may hold, and that text does not need."""

    def __init__(self, config: DecoderConfig, checkpoint: Checkpoint, ops: Ops) -> None:
        self.config = config
        self.checkpoint = checkpoint
        self.ops = ops

    @classmethod
    def parse(cls, raw: RawConfig) -> DecoderConfig:
        raise NotImplementedError

    def forward(self) -> Tensor:
        config, ops = self.config, self.ops
        body, head_name = self.locate()
        table, head = self.embedding_and_head(f"{body}embed_tokens.weight", head_name)
        x = ops.embed(table, config.embedding_scale)
        for layer in range(len(config.kinds)):
            name = f"{body}layers.{layer}."
            mixed = self.attend(x, layer, name)
            if layer == len(config.kinds) - 1:  # Nothing further reaches the cache.
                x, mixed = ops.output_rows(x), ops.output_rows(mixed)
            x = self.add_attention(x, mixed, name)
            x = self.add_feed_forward(x, layer, name)
        return ops.linear(x, head(), norm=self.norm(f"{body}norm"), soft_cap=config.logit_cap)

    def embedding_and_head(
        self, name: str, head_name: str, bias: Floats | None = None
    ) -> tuple[Matrix, Callable[[], Matrix]]:
        """The head is packed when it is asked for, so that matrices lie in the order of use."""
        config, ops = self.config, self.ops
        embedding = self.checkpoint.matrix(name, config.vocab_size, config.hidden_size)
        if not config.tied or head_name in self.checkpoint:
            head = self.checkpoint.matrix(head_name, config.vocab_size, config.hidden_size)
            if not (config.tied and same_weights(head, embedding)):
                return ops.matrix([embedding]), lambda: ops.matrix(
                    [head], bias=bias, precision="high"
                )
        table = ops.matrix([embedding], bias=bias, precision="high")
        return table, lambda: table

    def locate(self) -> tuple[str, str]:
        """What the names of the body's tensors start with, and the name of the head."""
        for body, head in _MULTIMODAL_NAMES:
            if f"{body}embed_tokens.weight" in self.checkpoint:
                return body, head
        return "model.", "lm_head.weight"

    def attend(self, x: Tensor, layer: int, name: str) -> Tensor:
        config = self.config
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        rows = {"q": queries, "k": keys, "v": keys}
        parts = {f"{name}self_attn.{part}_proj": count for part, count in rows.items()}
        weights = self.weights(parts, config.hidden_size)
        weights[:2] = [self.arrange_heads(weight) for weight in weights[:2]]
        # An error in a value that several heads share costs the most, and the matrix is then small.
        precision: Precision = "high" if config.kv_heads < config.heads else "normal"
        matrix = self.ops.matrix(
            weights, bias=self.bias(parts, config.qkv_bias), precision=precision
        )
        query_norm, key_norm = self.head_norms(layer, name)
        return self.ops.attention(
            self.ops.linear(x, matrix, norm=self.norm(f"{name}input_layernorm")),
            layer,
            heads=config.heads,
            scale=config.query_scale,
            rope=config.ropes[layer],
            soft_cap=config.attention_cap,
            query_norm=query_norm,
            key_norm=key_norm,
        )

    def arrange_heads(self, weight: Weight) -> Weight:
        """Puts the rows of queries or keys in the order that `Rope` pairs them."""
        return weight

    def head_norms(self, layer: int, name: str) -> tuple[Norm | None, Norm | None]:
        if not self.config.head_norms:
            return None, None
        size = self.config.head_size
        return self.norm(f"{name}self_attn.q_norm", size), self.norm(
            f"{name}self_attn.k_norm", size
        )

    def add_attention(self, x: Tensor, mixed: Tensor, name: str) -> Tensor:
        return self.ops.linear(mixed, self.attention_output(name), residual=x)

    def add_feed_forward(self, x: Tensor, layer: int, name: str) -> Tensor:
        return self.mlp(x, f"{name}mlp.", self.norm(f"{name}post_attention_layernorm"), residual=x)

    def attention_output(self, name: str) -> Matrix:
        config = self.config
        parts = {f"{name}self_attn.o_proj": config.hidden_size}
        weights = self.weights(parts, config.heads * config.head_size)
        return self.ops.matrix(weights, bias=self.bias(parts, config.output_bias))

    def mlp(
        self,
        x: Tensor,
        name: str,
        norm: Norm | None,
        *,
        residual: Tensor | None,
        width: int | None = None,
    ) -> Tensor:
        config, ops = self.config, self.ops
        width = width or config.intermediate_size
        parts = {f"{name}gate_proj": width, f"{name}up_proj": width}
        bias = self.bias(parts, config.mlp_bias)
        gate_and_up = ops.matrix(self.weights(parts, config.hidden_size), bias=bias, gated=True)
        parts = {f"{name}down_proj": config.hidden_size}
        down = ops.matrix(self.weights(parts, width), bias=self.bias(parts, config.mlp_bias))
        inner = ops.linear(x, gate_and_up, norm=norm, activation=config.activation)
        return ops.linear(inner, down, residual=residual)

    def mixture(
        self,
        x: Tensor,
        experts: Experts,
        router_name: str,
        weights: Iterable[tuple[list[Weight], Weight]],
        *,
        residual: Tensor,
    ) -> Tensor:
        """`x` is normalized. `weights` has each expert's gate and up rows, and its down matrix."""
        config, ops = self.config, self.ops
        # Rounding the router would send tokens to other experts.
        router = ops.matrix(
            self.weights({router_name: experts.count}, config.hidden_size), precision="full"
        )
        packed = [
            (ops.matrix(first, gated=True), ops.matrix([second])) for first, second in weights
        ]
        gate_and_up, down = zip(*packed, strict=True)
        return ops.experts(
            x,
            ops.linear(x, router),
            gate_and_up,
            down,
            top_k=experts.top_k,
            routing=experts.routing,
            activation=config.activation,
            residual=residual,
        )

    def norm(self, name: str, size: int | None = None) -> Norm:
        weights = self.checkpoint.vector(f"{name}.weight", size or self.config.hidden_size)
        return Norm(weights, self.config.epsilon)

    def weights(self, parts: dict[str, int], columns: int) -> list[Weight]:
        """`parts` maps the names of linear layers to their row counts."""
        return [
            self.checkpoint.matrix(f"{name}.weight", rows, columns) for name, rows in parts.items()
        ]

    def bias(self, parts: dict[str, int], present: bool) -> Floats | None:
        if not present:
            return None
        return np.concatenate(
            [self.checkpoint.vector(f"{n}.bias", rows) for n, rows in parts.items()]
        )
