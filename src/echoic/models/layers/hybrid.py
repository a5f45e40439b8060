"""What the families with recurrent layers share."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from echoic.graph.ops import Activation, Columns, Convolution, Elementwise, Op, Recurrence, Rope
from echoic.graph.storage import KV, Recurrent, Stateless, Storage
from echoic.graph.weights import Weight
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.decoder import Decoder
from echoic.models.layers.weights import Weights

ATTENTION, RECURRENT = "attention", "recurrent"
LAYER_TYPES = dict.fromkeys(("full_attention", "attention"), ATTENTION)
LAYER_TYPES |= dict.fromkeys(("linear_attention", "mamba", "conv"), RECURRENT)
NO_ROPE_KEYS: Mapping[str, Any] = dict.fromkeys(
    ("rope_scaling", "rope_parameters", "partial_rotary_factor")
) | {"rope_theta": 1.0}
"""For a config that has RoPE's keys although its model does not rotate."""

_MOST_TAPS, _MOST_SIZE = 16, 4096


def state_names(place: str) -> dict[str, str]:
    """The GGUF names that both kinds of recurrence use. `A` is -exp(`A_log`)."""
    names = {"conv1d": "conv1d", "norm": "norm", "in_proj": "in", "out_proj": "out"}
    names |= {"A": "a", "D": "d", "dt_bias": "dt.bias"}
    return {f"layers.#.{place}{name}": f"blk.#.ssm_{own}" for name, own in names.items()}


def attending_layers(keys: RawConfig) -> list[str]:
    """From a GGUF file, in which a recurrent layer has no KV heads."""
    heads = keys.get("attention.head_count_kv.by_layer") or [1] * keys.size("block_count")
    return ["full_attention" if own else "linear_attention" for own in heads]


def state_value_size(keys: RawConfig) -> int:
    """From a GGUF file, whose `time_step_rank` counts the heads."""
    return keys.size("ssm.inner_size") // keys.size("ssm.time_step_rank")


@dataclass(frozen=True, kw_only=True)
class Hybrid(Decoder):
    layer_types: tuple[str, ...] = ()
    """`ATTENTION`, `RECURRENT`, or a family's name for a layer that keeps nothing."""
    state: Recurrent = Recurrent(0, 0)  # noqa: RUF009
    groups: int = 1
    """Of heads that share their queries and keys."""
    projection_bias: bool = False
    convolution_bias: bool = False

    @property
    def storage(self) -> list[Storage]:
        """Snapshots hang on blocks, so a model without attention gets blocks that stay empty."""
        usual = KV(self.rules[0], self.kv_heads, self.head_size)
        kinds: dict[str, Storage] = {ATTENTION: usual, RECURRENT: self.state}
        found = [kinds.get(own, Stateless()) for own in self.layer_types]
        return found + [usual] * (ATTENTION not in self.layer_types)

    def with_layers(self, raw: RawConfig, usual: Iterable[str]) -> Self:
        listed = raw.per_layer("layer_types", len(self.rules), LAYER_TYPES)
        return replace(self, layer_types=tuple(map(LAYER_TYPES.__getitem__, listed or usual)))

    def with_heads(self, raw: RawConfig, keys: str) -> Self:
        """`keys` name the taps, the heads, their groups, and the sizes of a key and a value."""
        taps, *others = keys.split()
        heads, groups, key_size, value_size = (raw.size(key, most=_MOST_SIZE) for key in others)
        if heads % groups:
            raise raw.unsupported(others[1], f"a divisor of the {heads} heads")
        channels = 2 * groups * key_size + heads * value_size
        state = Recurrent(channels, read_taps(raw, taps), heads, key_size, value_size)
        return replace(self, state=state, groups=groups)

    def without_rope(self) -> Self:
        return replace(self, ropes=(Rope.none(self.head_size),) * len(self.rules))

    def convolution(self, x: Op, w: Weights, layer: int, activation: Activation) -> Op:
        bias = w.tensor("bias", x.width) if self.convolution_bias else None
        filters = w.tensor("weight", x.width, 1, self.state.taps)
        return Convolution(x, layer, filters, bias, activation)

    def decay(self, w: Weights) -> tuple[Weight, Weight]:
        """A recurrence's rates and step biases."""
        heads = self.state.heads
        if "A" in w:
            return w.tensor("A", heads), w.tensor("dt_bias", heads)
        return w.tensor("A_log", heads).then("exp").then("scale", -1), w.tensor("dt_bias", heads)

    def mamba2(self, x: Op, w: Weights, layer: int, **fields: Any) -> Op:
        """`fields` are those of the first `Linear`. The gate comes before the norm."""
        channels, _, heads, key_size, value_size = self.state
        size, w = heads * value_size, w.at(biased=self.projection_bias)
        parts = w.linear(x, "in_proj", size + channels + heads, **fields)
        mixed = self.convolution(Columns(parts, size, channels), w.at("conv1d."), layer, "silu")
        steps, shape = Columns(parts, size + channels, heads), (heads, self.groups, key_size)
        y = Recurrence(mixed, steps, layer, "mamba2", *shape, *self.decay(w), w.tensor("D", heads))
        y_gated = Elementwise(Columns(parts, 0, size), activation="silu", multiplier=y)
        return w.linear(
            Elementwise(y_gated, w.norm("norm", size), self.groups), "out_proj", x.width
        )


def read_taps(raw: RawConfig, key: str) -> int:
    if (taps := raw.size(key, most=_MOST_TAPS)) < 2:
        raise raw.unsupported(key, f"2 to {_MOST_TAPS}")
    return taps


def check_step_limit(raw: RawConfig) -> None:
    unbounded = [0, math.inf], [0, {"__float__": "Infinity"}], [0, None], None
    for key in ("time_step_limit", "mamba_dt_limit"):
        if raw.get(key) not in unbounded:
            raise raw.unsupported(key, "[0, Infinity]")
