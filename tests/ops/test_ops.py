"""Every field of every op, on every back end: right, and the same in any batch.

A case takes `Arrays`, and returns an op. One with attention also returns its layers' storage.
"""

import dataclasses
import re
from functools import partial
from itertools import cycle
from typing import get_args

import numpy as np
import pytest

from echoic import ConfigError
from echoic.graph import ops
from echoic.graph.attention import Chunked, Full, Window
from echoic.graph.batch import Batch, Span
from echoic.graph.graph import Graph, output_rows
from echoic.graph.ops import Attention, Columns, Elementwise, Features, Linear, Rope
from echoic.graph.storage import KV, Recurrent, SharedKV
from echoic.graph.weights import Matrix

from support import references
from support.graphs import NO_STORAGE, VOCABULARY, Arrays, Loaded, Reference
from support.native import normal

every_backend = pytest.mark.every_backend(quick=True)

ERRORS = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 1e-1}
ROWS, CUTS = 140, (1, 63, 65, 139)
MIXING = ops.JoinRows, ops.Unfold, ops.LogMel


def linear(arrays, activation, gated):
    x, matrix = Features(75), arrays.matrix(75 * (1 + gated), 75, biased=True, gated=gated)
    return Linear(x, matrix, arrays.norm(75), activation, soft_cap=4, residual=x)


def elementwise(arrays, centred, groups):
    x = Features(150)
    low, high = Columns(x, 0, 75), Columns(x, 75, 75)
    return Elementwise(low, arrays.norm(75, centred), groups, "silu", high, 0.3, residual=high)


def experts(arrays, routing):
    x = Features(40)
    first = tuple(arrays.matrix(36, 40, biased=n > 0, gated=True) for n in range(3))
    second = tuple(arrays.matrix(40, 18, biased=True) for _ in range(3))
    return ops.Experts(x, Columns(x, 0, 3), first, second, 2, routing, "silu", residual=x)


def ungated_experts(arrays):
    x, bias = Features(40), arrays.random(5, scale=0.3)
    first, second = (tuple(arrays.matrix(*own) for _ in range(5)) for own in [(18, 40), (40, 18)])
    router = Columns(x, 3, 5)
    return ops.Experts(x, router, first, second, 2, "sigmoid_of_chosen", "relu2", x, bias, 0.1, 2.5)


def grouped_experts(arrays):
    x, bias, scales = Features(40), arrays.random(12, scale=0.3), arrays.random(12)
    first = tuple(Matrix((arrays.random(36, 40),), gated=True) for _ in range(12))
    second = tuple(Matrix((arrays.random(40, 18, scale=0.02),)) for _ in range(12))
    how = 3, "sigmoid_of_chosen", "clamped_gate", x, bias
    return ops.Experts(x, Columns(x, 3, 12), first, second, *how, 0.0, 1.0, scales, 4, 2)


def moved_columns(arrays):
    x = ops.Pick(Features(70), (*range(69, 0, -2), 0, 0, 3, 9))
    x = ops.Clamp(x, arrays.add([-0.5]), arrays.add([0.8])) + ops.Constant(x, arrays.random(39))
    return ops.GroupedLinear(x, tuple(arrays.matrix(7, 13) for _ in range(3)))


def media(arrays):
    table = arrays.matrix(VOCABULARY, 2)
    return ops.Embed(table) + ops.Embed(table, 2.0, takes_media=False) + ops.MediaColumns(1, 2)


def row_multiplier(arrays):
    x = Features(76)
    return Elementwise(ops.Concatenate(x, Columns(x, 5, 2)), groups=2, multiplier=Columns(x, 9, 1))


def convolution(arrays, taps, width=530):
    extras = (arrays.random(width), "silu") if taps > 3 else ()
    op = ops.Convolution(Features(width), 1, arrays.random(width, 1, taps), *extras)
    return op, [KV(Full(), 1, 2), Recurrent(width, taps)]


def recurrence(arrays, rule, key_size, value_size, heads=4, groups=2, tiled=False):
    """Behind a convolution and another layer's state, through pages that cut its rows."""
    x = Features(2 * groups * key_size + heads * value_size)
    mixed = ops.Convolution(x, 2, arrays.random(x.width, 1, 4, scale=0.4))
    gates = Columns(x, 3, heads * (2 if rule == "delta" else 1))
    rates, bias = arrays.add(-np.geomspace(0.01, 3, heads)), arrays.add(np.linspace(-6, 21, heads))
    skip = arrays.random(heads) if rule == "mamba2" else None
    op = ops.Recurrence(mixed, gates, 2, rule, heads, groups, key_size, rates, bias, skip, tiled)
    return op, [
        Recurrent(5, 2),
        KV(Full(), 1, 22),
        Recurrent(x.width, 4, heads, key_size, value_size),
    ]


def attention(arrays, rule=Full(), heads=2, kv_heads=2, size=20, **fields):  # noqa: B008
    fields = {"rope": Rope(tuple(references.frequencies(size)))} | fields
    x = Features((heads + 2 * kv_heads) * size)
    return Attention(x, 0, heads, size, size**-0.5, **fields), [KV(rule, kv_heads, size)]


def attention_with_all_fields(arrays):
    rope = Rope((1.0, 0.5, 0.2, 0.1, 0.0, 0.0), 1.3, 0.5, 7, (0, 1, 2, 1, 0, 0), 0)
    norms = {"query_norm": arrays.norm(12), "key_norm": arrays.norm(12)}
    norms["sink_logits"] = arrays.random(2)
    return attention(arrays, size=12, rope=rope, soft_cap=2.0, bias=arrays.random(2, 9), **norms)


def layers_of_several_shapes(arrays):
    """Two of the small layers share a page with room to spare, and the last has no pages."""
    storage = [KV(Window(20), 1, 16), KV(Full(), 2, 24), KV(Window(20), 1, 16), SharedKV(2)]
    x = Features(48)
    for layer, own in enumerate(storage):
        size, kv_heads = (own.head_size, own.kv_heads) if layer < 3 else (16, 0)
        qkv = Linear(x, arrays.matrix((2 + 2 * kv_heads) * size, 48))
        mixed = Attention(qkv, layer, 2, size, 0.25, Rope(tuple(references.frequencies(size))))
        x += Linear(mixed, arrays.matrix(48, 2 * size))
    return x, storage


def cross_attention(arrays):
    x = Features(3 * 32)
    writes = [Attention(Columns(x, 32 * n, 64), n, 0, 16, pages="cross") for n in (0, 1)]
    read = Attention(Columns(x, 0, 32), 1, 2, 16, 0.25, pages="cross")
    return read, [KV(Window(5), 2, 16)] * 2, *writes


def encoder_attention(arrays):
    mixed = Attention(Features(3 * 32), 1, 2, 16, 0.25, pages="scratch")
    return mixed, [KV(Full(), 2, 16), KV(Chunked(30), 2, 16)]


def embeddings(arrays):
    tokens = ops.Embed(arrays.matrix(VOCABULARY, 30), 3.0)
    return ops.OutputRows(ops.EmbedPositions(arrays.matrix(ROWS + 2, 30), 2) + tokens)


CASES = {
    **{
        f"linear, {name}": ("float32", partial(linear, activation=name, gated=number % 2 == 0))
        for number, name in enumerate(get_args(ops.Activation))
    },
    "linear, float16": ("float16", partial(linear, activation="silu", gated=True)),
    "linear, bfloat16": ("bfloat16", partial(linear, activation="gelu", gated=False)),
    "rms norm": ("float32", partial(elementwise, centred=False, groups=1)),
    "layer norm by groups": ("float32", partial(elementwise, centred=True, groups=3)),
    **{
        f"experts, {name}": (dtype, partial(experts, routing=name))
        for name, dtype in zip(get_args(ops.Routing), cycle(["float32"] * 2 + ["float16"]))
    },
    "ungated experts with a bias on the choice": ("float32", ungated_experts),
    "experts in groups": ("float32", grouped_experts),
    "moved columns": ("float32", moved_columns),
    "media": ("float32", media),
    "one wide head for many": ("float16", partial(attention, heads=20, kv_heads=1, size=576)),
    "one multiplier for each row": ("float32", row_multiplier),
    **{f"convolution of {n} taps": ("float32", partial(convolution, taps=n)) for n in (2, 3, 4)},
    "delta rule": ("float32", partial(recurrence, rule="delta", key_size=12, value_size=37)),
    "delta rule, tiled": (
        "float32",
        partial(recurrence, rule="delta", key_size=128, value_size=32, tiled=True),
    ),
    "mamba-2": ("float32", partial(recurrence, rule="mamba2", key_size=20, value_size=10)),
    **{
        f"attention, {rule}, {dtype}": (dtype, partial(attention, rule=rule, **shape))
        for rule in (Full(), Window(20), Window(70, 3), Chunked(50))
        for dtype, shape in (("float32", {}), ("float16", {"heads": 3, "kv_heads": 1, "size": 64}))
    },
    **{
        f"heads of {size}, {dtype}": (dtype, partial(attention, heads=4, kv_heads=1, size=size))
        for dtype, size in (("bfloat16", 128), ("float32", 128), ("bfloat16", 256))
    },
    "attention with all fields": ("float32", attention_with_all_fields),
    "layers of several shapes": ("float32", layers_of_several_shapes),
    "cross-attention": ("float32", cross_attention),
    "an encoder's attention": ("float32", encoder_attention),
    "embeddings": ("float32", embeddings),
    "joined and unfolded": ("float32", lambda _: ops.JoinRows(ops.Unfold(Features(5), -7, 13), 4)),
    "log mel": ("float32", lambda _: ops.LogMel(Features(320), np.abs(normal(7, 201)))),
}


def build(case):
    """The graph, its weights, its storage, and an input."""
    made = case(arrays := Arrays())
    result, storage, *effects = made if isinstance(made, tuple) else (made, NO_STORAGE)
    graph = Graph(*effects, hidden=result)
    x = normal(ROWS, next((op.size for op in graph.ops if isinstance(op, Features)), 3))
    x[:, :3] = np.round(x[:, :3])  # For a router, many ties.
    return graph, arrays, storage, x


@pytest.mark.every_backend(
    quick=[f"-{name}]" for name in CASES if not re.search("delta|wide|[34] taps", name)]
)
@pytest.mark.parametrize("name", CASES)
def test_against_float64_and_in_chunks(backend, name):
    dtype, case = CASES[name]
    graph, arrays, storage, x = build(case)
    loaded, expected = (
        Loaded(backend, graph, arrays, storage, dtype),
        Reference(arrays, storage, x).run(graph),
    )
    whole = loaded.run(x)
    assert np.abs(whole - expected).max() < ERRORS[dtype] * max(1, np.abs(expected).max() / 3)
    if not any(isinstance(op, MIXING) or getattr(op, "pages", "") == "scratch" for op in graph.ops):
        assert np.array_equal(loaded.run(x, CUTS), whole)


def test_the_cases_set_every_field_of_every_op():
    records = [op for _, case in CASES.values() for op in build(case)[0].ops]
    records += [op.rope for op in records if getattr(op, "rope", None)]

    def fields(record):
        return {
            (record.__name__, field.name): field.default for field in dataclasses.fields(record)
        }

    used = {
        key
        for r in records
        for key, usual in fields(type(r)).items()
        if getattr(r, key[1]) is not usual
    }
    own = [op for op in ops.Op.__subclasses__() if op.__module__ == ops.__name__]
    assert used == {key for record in (*own, Rope) for key in fields(record)}


@every_backend
def test_an_op_that_is_lacking_is_refused_before_a_weight_is_read(backend):
    class Novel(ops.Op):
        x: ops.Op

    unreadable = Matrix((Arrays().find("missing", 2, 2),))
    with pytest.raises(ConfigError, match=f"the {backend} back end cannot run Novel"):
        Loaded(backend, Graph(hidden=Novel(Linear(Features(2), unreadable))), Arrays())


@every_backend
def test_a_pass_returns_logits_and_hidden_rows(backend):
    arrays, x = Arrays(), normal(5, 9)
    hidden = Features(9).normalized(arrays.norm(9))
    logits = Linear(hidden, arrays.matrix(7, 9))
    loaded = Loaded(backend, Graph(logits=output_rows(logits), hidden=hidden), arrays)
    outputs = loaded.program.run(Batch([0] * 5, [0] * 5, [Span(0, 0, 5)], [], [1, 4], x))
    expected = [Reference(arrays, (), x).run(Graph(hidden=op)) for op in (hidden, logits)]
    assert np.abs(outputs.hidden[:] - expected[0]).max() < 1e-5
    assert np.abs(outputs.logits[:] - expected[1][[1, 4]]).max() < 1e-5


@every_backend
def test_rows_past_the_range_of_float16(backend):
    graph, arrays, storage, x = build(lambda arrays: Linear(Features(75), arrays.matrix(30, 75)))
    found = Loaded(backend, graph, arrays, dtype="float16").run(x * 1e6)
    assert np.abs(found - Reference(arrays, storage, x * 1e6).run(graph)).max() < 1e4


@every_backend
def test_a_later_nan_reaches_no_earlier_row(backend):
    graph, arrays, storage, x = build(partial(attention, heads=1, kv_heads=1, size=16))
    loaded, x = Loaded(backend, graph, arrays, storage, "float16"), x[:9]
    clean = loaded.run(x)
    x[7], x[8] = np.nan, np.inf
    assert np.array_equal(loaded.run(x)[:7], clean[:7])


@every_backend
def test_rotation_is_right_at_position_a_million(backend):
    graph, arrays, storage, x = build(partial(attention, heads=1, kv_heads=1, size=64))
    far = Loaded(backend, graph, arrays, storage).run(x[:20], start=10**6)
    assert np.abs(far - references.attention(x[:20], Full(), 1, 1)).max() < 1e-5
