"""Running a graph of ops on a back end, and working it out in float64."""

import math
from itertools import pairwise

import numpy as np

from echoic import KvCacheConfig
from echoic.backends.base import BackendPlan
from echoic.backends.choice import place
from echoic.graph import ops
from echoic.graph.attention import Full
from echoic.graph.batch import SCRATCH_BLOCK, Batch, KindBatch, PageTable, Span, StateTable
from echoic.graph.storage import KV, SharedKV
from echoic.graph.weights import Checkpoint, Matrix, Norm, Weight

from support.native import normal

BLOCK, VOCABULARY = 16, 11
NO_STORAGE = (KV(Full(), 1, 2),)
FUNCTIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "quick_gelu": lambda x: x / (1 + np.exp(-1.702 * x)),
    "clamped_gate": lambda x: FUNCTIONS["quick_gelu"](np.minimum(x, 7)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


class Arrays(dict, Checkpoint):
    """A checkpoint in memory, which makes up the weights that it is asked for."""

    def find(self, name, *shape):
        return Weight(name, shape)

    def stored_slabs(self, weight):
        yield self[weight.name].reshape(weight.stored_size)

    def digest(self):
        return ""

    def add(self, values):
        self[name := str(len(self))] = np.asarray(values, np.float32)
        return self.find(name, *self[name].shape)

    def random(self, *shape, scale=1.0):
        return self.add(normal(*shape, seed=len(self) + 1) * scale)

    def matrix(self, rows, columns, biased=False, gated=False):
        weight = self.random(rows, columns, scale=columns**-0.5)
        return Matrix((weight,), (self.random(rows),) * biased, gated)

    def norm(self, size, centred=False):
        return Norm(self.random(size), 1e-5, self.random(size) if centred else None)


class Loaded:
    """An op's rows come back as `hidden`. Row n has token n % VOCABULARY."""

    def __init__(self, backend, graph, arrays, storage=NO_STORAGE, dtype="float32"):
        placement, self.graph = place(backend=backend), graph
        crosses = any(getattr(op, "pages", "") == "cross" for op in graph.ops)
        cache = KvCacheConfig(max_tokens=10 * BLOCK, tokens_per_block=BLOCK)
        self.backend = placement.load(BackendPlan(storage, dtype, cache, crosses, placement.device))
        self.program, self.pages = self.backend.compile(graph, arrays), self.backend.open_pool(0)

    def run(self, x, cuts=(), start=0):
        """In chunks that end at `cuts`, on shuffled pages that were full of NaN."""
        layout, free = (
            self.backend.layout,
            np.random.default_rng(0).permutation(self.pages).tolist(),
        )
        nan = b"\xff" * layout.page_bytes
        self.backend.import_pages(free, lambda own: [p.__setitem__(slice(None), nan) for p in own])
        kinds = [
            (k.rule, [free.pop() for _ in range(10 * k.pages)], k.pages) for k in layout.all_kinds
        ]
        if any(getattr(op, "pages", "") == "scratch" for op in self.graph.ops):
            kinds = [(k.rule, list(range(-(-len(x) // SCRATCH_BLOCK))), 1) for k in layout.kinds]
        has_features = any(isinstance(op, ops.Features) for op in self.graph.ops)
        results, states = [], [[free.pop() for _ in range(layout.state_pages)] for _ in range(2)]
        for first, end in pairwise([0, *cuts, len(x)]):
            slots = range(first, end)
            live, spare = states[:: 1 if len(results) % 2 else -1]
            saves = [(1, live), (len(slots), spare)]  # The next chunk goes on from the second.
            batch = Batch(
                [slot % VOCABULARY for slot in slots],
                (start + positions(len(x))[:, first:end]).ravel().tolist(),
                [Span(0, first, len(slots))],
                [KindBatch(list(map(r.keys, slots)), [PageTable(own)], n) for r, own, n in kinds],
                [slot - first for slot in slots if slot % 3],
                x[first:end] if has_features else None,
                states=[StateTable(live, saves)] if live else [],
            )
            if _has_media(self.graph):
                odd = [slot for slot in slots if slot % 2]
                rows = [slot - first for slot in odd]
                batch = batch._replace(features=x[odd] if odd else None, feature_rows=rows)
            results.append(self.program.run(batch).hidden[:].copy())
        return np.concatenate(results)


def _has_media(graph):
    """Then every other row takes its features."""
    return any(isinstance(op, ops.MediaColumns) for op in graph.ops)


def positions(rows):
    return np.arange(rows) // np.array([[1], [2], [3]])


class Reference:
    """A method for each op, under its name. It takes the op, and its inputs' values."""

    def __init__(self, arrays, storage, x):
        self.arrays, self.storage, self.x, self.written = arrays, storage, x.astype(float), {}

    def run(self, graph):
        values, self.has_media = {}, _has_media(graph)
        for op in graph.ops:
            inputs = {name: values[own] for name, own in op.inputs.items()}
            values[op] = getattr(self, type(op).__name__.lower())(op, **inputs)
        return values[graph.results["hidden"]]

    def features(self, op):
        return self.x

    def embed(self, op):
        x = self._values(op.table.parts)[np.arange(len(self.x)) % VOCABULARY] * op.scale
        if self.has_media and op.takes_media:
            x[1::2] = self.x[1::2, : op.width]
        return x

    def mediacolumns(self, op):
        return np.where(np.arange(len(self.x))[:, None] % 2, self.x[:, op.start :][:, : op.size], 0)

    def groupedlinear(self, op, x):
        return np.hstack(list(map(self._product, np.split(x, len(op.groups), 1), op.groups)))

    def pick(self, op, x):
        return x[:, op.places]

    def constant(self, op, x):
        return np.tile(self._values([op.values]), (len(x), 1))

    def clamp(self, op, x):
        return x.clip(*self._values([op.least, op.most]))

    def embedpositions(self, op):
        return self._values(op.table.parts)[np.arange(len(self.x)) + op.offset]

    def linear(self, op, x, residual=0):
        x = self._product(self._normalized(x, op.norm), op.matrix, op.activation)
        return _capped(x, op.soft_cap) + residual

    def elementwise(self, op, x, multiplier=1, residual=0):
        x = self._normalized(x.reshape(len(x), op.groups, -1), op.norm, op.groups).reshape(x.shape)
        return FUNCTIONS[op.activation](x) * multiplier * op.scale + residual

    def columns(self, op, x):
        return x[:, op.start : op.start + op.size]

    def concatenate(self, op, x, right):
        return np.hstack([x, right])

    def experts(self, op, x, router, residual):
        total, bias = residual.copy(), self._values([op.choice_bias]) if op.choice_bias else 0
        for row, logits in enumerate(router):
            shares = np.exp(logits) / np.exp(logits).sum()
            shares = FUNCTIONS["sigmoid"](logits) if "sigmoid" in op.routing else shares
            scores = (shares + bias).reshape(op.groups, -1)
            scores[np.argsort(-np.sort(scores)[:, -2:].sum(1), kind="stable")[op.top_groups :]] = -9
            top = np.argsort(-scores.ravel(), kind="stable")[: op.top_k]
            shares /= shares[top].sum() + op.epsilon if "chosen" in op.routing else 1
            shares *= self._values([op.expert_scales]) if op.expert_scales else 1
            for expert in top:
                before, after = (shares[expert], 1)[:: 1 if op.routing == "sigmoid_input" else -1]
                inner = self._product(x[row] * before, op.gate_and_up[expert], op.activation)
                total[row] += op.scale * after * self._product(inner, op.down[expert])
        return total

    def convolution(self, op, x):
        filters, padded = self._values([op.filters]), np.pad(x, ((op.taps - 1, 0), (0, 0)))
        x = sum(padded[tap:][: len(x)] * filters[:, 0, tap] for tap in range(op.taps))
        return FUNCTIONS[op.activation](x + (self._values([op.bias]) if op.bias else 0))

    def recurrence(self, op, x, gates):
        size, heads, is_delta = op.groups * op.key_size, np.arange(op.heads), op.rule == "delta"
        queries, keys, values = (
            np.split(x, [size, 2 * size], 1)
            if is_delta
            else np.split(x, [op.width, op.width + size], 1)[::-1]
        )
        group = heads % op.groups if op.tiled else heads * op.groups // op.heads
        queries, keys = (own.reshape(len(x), op.groups, -1)[:, group] for own in (queries, keys))
        values = values.reshape(len(x), op.heads, -1)
        steps = np.logaddexp(0, gates[:, -op.heads :] + self._values([op.step_bias]))
        if is_delta:
            keys = keys / np.sqrt((keys**2).sum(-1, keepdims=True) + 1e-6)
            queries = queries / np.sqrt(((queries**2).sum(-1, keepdims=True) + 1e-6) * op.key_size)
        state, results = np.zeros((op.heads, op.key_size, values.shape[2])), []
        for query, key, value, step, own in zip(queries, keys, values, steps, gates, strict=True):
            state *= np.exp(self._values([op.rates]) * step)[:, None, None]
            update = step[:, None] * value
            if is_delta:
                strength = FUNCTIONS["sigmoid"](own[: op.heads, None])
                update = strength * (value - np.einsum("hkv,hk->hv", state, key))
            state += key[:, :, None] * update[:, None]
            results.append(np.einsum("hkv,hk->hv", state, query))
        skipped = self._values([op.skip])[:, None] * values if op.skip else 0
        return (np.array(results) + skipped).reshape(len(x), -1)

    def attention(self, op, x):
        own, layer = self.storage[op.layer], op.layer
        if isinstance(own, SharedKV):
            own, layer = self.storage[own.layer], own.layer
        rule, rope = (
            Full() if op.pages == "cross" else own.rule,
            op.rope or ops.Rope.none(op.head_size),
        )
        heads, places = x.reshape(len(x), -1, op.head_size), positions(len(x))
        queries, keys, values = np.split(heads, [op.heads, op.heads + op.kv_heads], 1)
        if op.kv_heads:
            keys = _rotated(self._normalized(keys, op.key_norm), rope, places)
            self.written[op.pages, layer] = keys, values
        if not op.heads:
            return None
        keys, values = (
            np.repeat(a, op.heads // a.shape[1], 1) for a in self.written[op.pages, layer]
        )
        growth = 1 + rope.query_growth * np.log1p(
            (places[0] + rope.growth_offset) // rope.growth_period
        )
        queries = self._normalized(queries, op.query_norm) * growth[:, None, None]
        results = []
        for row, turned in enumerate(_rotated(queries, rope, places)):
            lead_end, begin, end, lead_position = rule.keys(row)
            at_sinks = _rotated(queries[row : row + 1], rope, np.full((3, 1), lead_position))
            scores = np.concatenate([keys[:lead_end] * at_sinks, keys[begin:end] * turned]).sum(-1)
            scores, seen = scores * op.scale, [*range(lead_end), *range(begin, end)]
            if op.bias:
                reach = op.bias.shape[1] // 2
                scores += self._values([op.bias]).T[
                    np.clip(np.subtract(seen, row), -reach, reach) + reach
                ]
            weights = np.exp(_capped(scores, op.soft_cap))
            total = weights.sum(0) + (
                np.exp(self._values([op.sink_logits])) if op.sink_logits else 0
            )
            results.append(((weights / total)[..., None] * values[seen]).sum(0).ravel())
        return np.array(results)

    def outputrows(self, op, x):
        return x[np.arange(len(x)) % 3 > 0]

    def joinrows(self, op, x):
        return x.reshape(-1, x.shape[1] * op.count)

    def unfold(self, op, x):
        signal = np.pad(x.ravel(), 1000)
        return np.array(
            [signal[1000 + at + op.start :][: op.size] for at in range(0, x.size, x.shape[1])]
        )

    def logmel(self, op, x):
        signal = np.pad(x.ravel(), 200, "reflect")
        frames = np.array([signal[at : at + 400] for at in range(0, x.size, 160)])
        logs = np.log10(np.abs(np.fft.rfft(frames * np.hanning(401)[:-1])) ** 2 @ op.filters.T)
        return ((np.maximum(logs, logs.max() - 8) + 4) / 4).reshape(len(x), -1)

    def _values(self, weights):
        return np.concatenate([self.arrays[weight.name] for weight in weights]).astype(float)

    def _product(self, x, matrix, activation="none"):
        x = x @ self._values(matrix.parts).T + (self._values(matrix.biases) if matrix.biases else 0)
        gate, up = np.split(x, 2, -1) if matrix.gated else (x, 1)
        if matrix.gated and activation == "clamped_gate":
            up = up.clip(-7, 7) + 1
        return FUNCTIONS[activation](gate) * up

    def _normalized(self, x, norm, groups=1):
        if norm is None:
            return x
        x = x - (x.mean(-1, keepdims=True) if norm.bias else 0)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon)
        bias = self._values([norm.bias]).reshape(groups, -1) if norm.bias else 0
        return x * self._values([norm.weights]).reshape(groups, -1) + bias


def _capped(x, cap):
    return cap * np.tanh(x / cap) if cap else x


def _rotated(heads, rope, places):
    frequencies = np.array(rope.frequencies)
    angles = (places[list(rope.axes or [0] * len(frequencies))].T * frequencies)[:, None]
    cos, sin = (f(angles) * np.where(frequencies, rope.amplitude, 1) for f in (np.cos, np.sin))
    low, high = np.split(heads, 2, -1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)
