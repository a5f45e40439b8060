"""The blocks of every transformer here. Each returns what it adds to the residual stream."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from echoic.graph.ops import Activation, Attention, Experts, Linear, Op, Routing
from echoic.graph.weights import Matrix, Norm, Weight
from echoic.models.layers.weights import Weights
from echoic.settings.identity import stored_as

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu2",
    "quick_gelu": "quick_gelu",
}


def attention(
    x: Op,
    weights: Weights,
    layer: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    *,
    names: str = "q_proj k_proj v_proj o_proj",
    norm: Norm | None = None,
    output_bias: bool | None = None,
    head_order: Sequence[int] = (),
    **fields: Any,
) -> Op:
    """`names` has three input projections or a fused one. With no `kv_heads`, that has queries.

    `head_order` puts the elements of unbiased queries and keys in the order that `Rope` pairs
    them. `fields` are further ones of `Attention`.
    """
    *inputs, output = names.split()
    queries, keys = heads * head_size, kv_heads * head_size
    sizes = [queries, keys, keys] if inputs[1:] else [queries + 2 * keys]
    # An error in a value that several heads share costs the most, and the matrix is then small.
    first = weights.at(precision="high") if 0 < kv_heads < heads else weights
    matrix = first.matrix(dict(zip(inputs, sizes, strict=True)), x.width)
    if head_order:
        order = [head * head_size + at for head in range(heads + kv_heads) for at in head_order]
        parts, order = list(matrix.parts), [*order, *range(len(order), sum(sizes))]
        for number, size in enumerate(sizes[:2]):  # A part starts at a head, as the order does.
            parts[number] = parts[number].then("rows", tuple(order[:size]))
        matrix = replace(matrix, parts=tuple(parts))
    fields = {"scale": 1 / math.sqrt(head_size)} | fields
    mixed = Attention(Linear(x, matrix, norm), layer, heads, head_size, **fields)
    last = weights if output_bias is None else weights.at(biased=output_bias)
    return last.linear(mixed, output, x.width)


def mlp(
    x: Op,
    weights: Weights,
    size: int,
    activation: Activation,
    *,
    names: str = "gate_proj up_proj down_proj",
    gated: bool = True,
    norm: Norm | None = None,
) -> Op:
    """If it is gated and `names` has one input projection, that holds the gate's rows first."""
    *inputs, output = names.split()
    layers = dict.fromkeys(inputs, size * (1 + gated) // len(inputs))
    inner = Linear(x, weights.matrix(layers, x.width, gated=gated), norm, activation)
    return weights.linear(inner, output, x.width)


@stored_as("Experts", "count chosen=top_k width routing layers")
@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    top_k: int
    width: int
    routing: Routing
    layers: tuple[int, ...]
    gated: bool = True
    epsilon: float = 0.0
    scale: float = 1.0
    shared_width: int = 0
    """Of an MLP that every token takes, if that differs from the experts'."""
    groups: int = 1
    top_groups: int = 1


def moe(
    x: Op,
    router: Weight,
    experts: Iterable[tuple[Sequence[Weight], Weight]],
    config: ExpertsConfig,
    activation: Activation,
    residual: Op,
    choice_bias: Weight | None = None,
    routed_by: Op | None = None,
) -> Experts:
    """Returns the sum, which starts from `residual`. An expert is gate and up rows, then down."""
    # Rounding would reroute tokens.
    logits = Linear(routed_by or x, Matrix((router,), precision="full"))
    pairs = [(Matrix(tuple(one), gated=config.gated), Matrix((two,))) for one, two in experts]
    gate_and_up, down = zip(*pairs, strict=True)
    how = config.top_k, config.routing, activation, residual, choice_bias
    return Experts(
        x,
        logits,
        gate_and_up,
        down,
        *how,
        config.epsilon,
        config.scale,
        None,
        config.groups,
        config.top_groups,
    )


def expert_weights(
    w: Weights, config: ExpertsConfig, size: int, names: str = "gate_proj up_proj down_proj"
) -> Iterator[tuple[Sequence[Weight], Weight]]:
    """A checkpoint has them stacked, or one by one under these `names`."""
    if (stack := "gate_up_proj" if config.gated else "up_proj") in w:
        yield from stacked_experts(w, config, size, stack, "down_proj")
        return
    *inputs, output = names.split()
    for n in range(config.count):
        first = [w.tensor(f"{n}.{name}.weight", config.width, size) for name in inputs]
        yield first, w.tensor(f"{n}.{output}.weight", size, config.width)


def stacked_experts(
    w: Weights, config: ExpertsConfig, size: int, first: str, second: str
) -> Iterator[tuple[Sequence[Weight], Weight]]:
    """Some checkpoints' matrices have a row for each input."""
    count, width, inner = config.count, config.width, (1 + config.gated) * config.width
    shapes = (
        [(count, size, inner), (count, inner, size)],
        [(count, width, size), (count, size, width)],
    )
    telling = int(inner == size)  # Of the two, one that is not square.
    usual = shapes[telling][1]
    turned = w.in_any_shape((first, second)[telling], *shapes[telling][::-1], usual).shape != usual
    firsts, seconds = (
        [own.then("transpose") if turned else own for own in w.stack(name, *both[not turned])]
        for name, both in zip((first, second), shapes, strict=True)
    )
    return (([one], two) for one, two in zip(firsts, seconds, strict=True))
