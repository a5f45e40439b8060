"""Single ops through the `Ops` protocol, on every back end: right, and the same in any batch."""

import math
from itertools import pairwise

import numpy as np
import pytest

from echoic import KvCacheConfig
from echoic.backends.choice import place
from echoic.backends.loading import BackendPlan
from echoic.graph.attention import Chunked, Full, PageLayout, Window
from echoic.graph.ops import Batch, Norm, Rope, Weight

from support import references
from support.native import as_logits, normal
from support.references import FILTERS, draw, probabilities

pytestmark = pytest.mark.every_backend(quick=True)

BLOCK = 16
ERRORS = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 1e-1}
FUNCTIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "quick_gelu": lambda x: x / (1 + np.exp(-1.702 * x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def weight(values):
    return Weight(*values.shape, "float32", lambda: iter([values]))


def load(backend, record, width, dtype="float32", kind=Full(), kv_heads=1, size=2):  # noqa: B008
    placement = place(backend=backend)
    plan = BackendPlan(
        forward=lambda ops: ops.output_rows(record(ops, ops.features(width))),
        layout=PageLayout([kind], BLOCK),
        kv_heads=kv_heads,
        head_size=size,
        dtype=dtype,
        cache=KvCacheConfig(max_tokens=20 * BLOCK),
        device=placement.device,
    )
    loaded = placement.load(plan, None)
    loaded.open_pool(0)
    return loaded


def run(loaded, x, cuts=(), kind=None, start=0):
    """In chunks that end at `cuts`, on shuffled pages that were full of NaN."""
    table = np.random.default_rng(0).permutation(20).tolist()
    nan = b"\xff" * loaded.cost.page_bytes
    loaded.import_pages(table, lambda pages: [p.__setitem__(slice(None), nan) for p in pages])
    results = []
    for first, end in pairwise([0, *cuts, len(x)]):
        slots, rows = range(first, end), list(range(end - first))
        kinds = [(list(map(kind.keys, slots)), [(table, 0, 0)], 1)] if kind else []
        positions = [start + slot for slot in slots]
        batch = Batch(
            [0] * len(rows), positions, [(0, first, len(rows))], kinds, rows, x[first:end]
        )
        results.append(loaded.forward(batch)[:].copy())
    return np.concatenate(results)


def check(loaded, x, expected, dtype, cuts=(1, 2, 67), kind=None):
    whole = run(loaded, x, kind=kind)
    assert np.abs(whole - expected).max() < ERRORS[dtype] * max(1, np.abs(expected).max() / 3)
    assert np.array_equal(run(loaded, x, cuts, kind), whole)


def normalized(x, norm):
    x = x.astype(float) - (0 if norm.bias is None else x.mean(-1, keepdims=True))
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon) * norm.weights
    return x if norm.bias is None else x + norm.bias


@pytest.mark.parametrize("centred", [False, True])
def test_norms(backend, centred):
    x, norm = normal(70, 75) + 3, Norm(normal(75, seed=1), 1e-5, normal(75) if centred else None)
    loaded = load(backend, lambda ops, rows: ops.norm(rows, norm, residual=rows), 75)
    check(loaded, x, normalized(x, norm) + x, "float32")


@pytest.mark.parametrize(
    ("dtype", "activation", "gated"),
    [("float32", name, number % 2 == 0) for number, name in enumerate(FUNCTIONS)]
    + [("float16", "silu", True), ("bfloat16", "gelu", False)],
)
def test_linear(backend, dtype, activation, gated):
    x, norm = normal(140, 75), Norm(normal(75, seed=1), 1e-5)
    matrix, bias = normal(75 * (1 + gated), 75, seed=2) / 9, normal(75 * (1 + gated), seed=3)

    def record(ops, rows):
        packed = ops.matrix([weight(matrix)], bias=bias, gated=gated)
        return ops.linear(rows, packed, norm=norm, activation=activation, soft_cap=4, residual=rows)

    product = normalized(x, norm) @ matrix.T + bias
    expected = FUNCTIONS[activation](product[:, :75]) * (product[:, 75:] if gated else 1)
    check(load(backend, record, 75, dtype), x, 4 * np.tanh(expected / 4) + x, dtype)


def test_rows_past_the_range_of_float16(backend):
    x, matrix = normal(70, 75) * 1e6, normal(30, 75, seed=1)
    record = lambda ops, rows: ops.linear(rows, ops.matrix([weight(matrix)]))  # noqa: E731
    check(load(backend, record, 75, "float16"), x, x.astype(float) @ matrix.T, "float16")


@pytest.mark.parametrize(
    ("routing", "dtype"),
    [("softmax", "float32"), ("softmax_of_chosen", "float32"), ("sigmoid_input", "float16")],
)
def test_experts(backend, routing, dtype):
    x, firsts, seconds = (
        normal(150, 40),
        normal(3, 36, 40, seed=1) / 6,
        normal(3, 40, 18, seed=2) / 4,
    )
    first_biases, second_biases = normal(3, 36, seed=3), normal(3, 40, seed=4)
    x[:, :3] = np.round(x[:, :3] + [1, 0, 0])  # The router's logits, with many ties.

    def record(ops, rows):
        router = ops.linear(rows, ops.matrix([weight(np.eye(3, 40, dtype=np.float32))]))
        first = [
            ops.matrix([weight(firsts[n])], bias=first_biases[n], gated=True) for n in range(3)
        ]
        second = [ops.matrix([weight(seconds[n])], bias=second_biases[n]) for n in range(3)]
        how = {"top_k": 2, "routing": routing, "activation": "silu"}
        return ops.experts(rows, router, first, second, residual=rows, **how)

    expected = x.astype(float)
    for row, total in zip(x, expected, strict=True):
        chosen, shares = np.argsort(-row[:3], kind="stable")[:2], np.exp(row[:3])
        for expert in chosen:
            before, after = 1, shares[expert] / shares[chosen if "chosen" in routing else ...].sum()
            if routing == "sigmoid_input":
                before, after = 1 / (1 + np.exp(-row[expert])), 1
            gate, up = np.split(firsts[expert] @ (row * before) + first_biases[expert], 2)
            total += after * (
                seconds[expert] @ (FUNCTIONS["silu"](gate) * up) + second_biases[expert]
            )
    check(load(backend, record, 40, dtype), x, expected, dtype, cuts=[1])


def attending(backend, kind, heads, kv_heads, size, dtype):
    rope = Rope(tuple(references.frequencies(size)))
    record = lambda ops, qkv: ops.attention(qkv, 0, heads=heads, scale=size**-0.5, rope=rope)  # noqa: E731
    return load(backend, record, (heads + 2 * kv_heads) * size, dtype, kind, kv_heads, size)


@pytest.mark.parametrize("kind", [Full(), Window(20), Window(70, 3), Chunked(50)], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype"), [(2, 2, 20, "float32"), (3, 1, 64, "float16")]
)
def test_attention(backend, kind, heads, kv_heads, size, dtype):
    qkv = normal(140, (heads + 2 * kv_heads) * size)
    expected = references.attention(qkv, kind, heads, kv_heads)
    loaded = attending(backend, kind, heads, kv_heads, size, dtype)
    check(loaded, qkv, expected, dtype, [1, 63, 65, 139], kind)


@pytest.mark.parametrize(
    ("dtype", "size"), [("bfloat16", 128), ("float32", 128), ("bfloat16", 256)]
)
def test_attention_with_the_heads_of_real_models(backend, dtype, size):
    qkv, loaded = normal(70, 6 * size), attending(backend, Full(), 4, 1, size, dtype)
    check(loaded, qkv, references.attention(qkv, Full(), 4, 1), dtype, [69], Full())


def test_a_later_nan_reaches_no_earlier_row(backend):
    qkv, loaded = normal(9, 3 * 16), attending(backend, Full(), 1, 1, 16, "float16")
    clean = run(loaded, qkv, kind=Full())
    qkv[7], qkv[8] = np.nan, np.inf
    assert np.array_equal(run(loaded, qkv, kind=Full())[:7], clean[:7])


def test_rotation_is_right_at_position_a_million(backend):
    qkv = normal(20, 3 * 64)
    far = run(attending(backend, Full(), 1, 1, 64, "float32"), qkv, kind=Full(), start=10**6)
    assert np.abs(far - references.attention(qkv, Full(), 1, 1)).max() < 1e-5


@pytest.fixture
def loaded(backend):
    return load(backend, lambda ops, rows: rows, 5003)


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_follow_the_distribution_in_any_batch(loaded, filters):
    logits, count = as_logits(2 * normal(2, 301)), 4000
    draws = [draw(position=position, **filters) for position in range(count)]
    drawn = loaded.sample(logits, draws)
    expected, counts = (
        probabilities(logits[0], **filters) * count,
        np.bincount(drawn, minlength=301),
    )
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) < 5 * np.sqrt(expected) + 2).all()
    assert [loaded.sample(logits, [draw(1, top_k=2), own])[1] for own in draws[:30]] == drawn[:30]


@pytest.mark.parametrize("filters", FILTERS[2:], ids=str)
def test_filters_keep_exactly_the_right_tokens(loaded, filters):
    values = np.round(3 * normal(1, 5003), 1)  # With many ties.
    logits = loaded.forward(Batch([0], [0], [(0, 0, 1)], [], [0], values))
    loaded.sample(logits, [draw(write_back=True, **filters)])
    assert np.array_equal(logits[0] > -np.inf, probabilities(values[0], **filters) > 0)


def test_ties_and_rows_without_an_answer(loaded):
    rows = [[1, 3, 3], [1, np.nan, 3], [1, np.inf, 3], [-np.inf] * 3, [-np.inf, 0, -np.inf]]
    logits = as_logits(np.array(rows, np.float32))
    assert loaded.sample(logits, [draw(row, 0.0) for row in range(5)]) == [1, -1, -1, -1, 1]
    assert loaded.sample(logits, [draw(row, top_k=1) for row in range(5)]) == [1, -1, -1, -1, 1]


def test_scores(loaded):
    logits = as_logits(np.round(3 * normal(2, 1001)))
    logprob, rank, tokens, logprobs = loaded.score(logits, [0, 1], [3, 17], [9, 5])[1]
    expected = np.log(probabilities(logits[1]))
    order = np.argsort(-expected, kind="stable").tolist()
    assert (rank, tokens) == (order.index(17) + 1, order[:5])
    assert [logprob, *logprobs] == pytest.approx(expected[[17, *tokens]], abs=1e-5)
