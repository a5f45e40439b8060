"""What some ops should give, in float64."""

import numpy as np


def frequencies(size):
    return 100.0 ** (-np.arange(size // 2) * 2 / size)


def rotate(heads, position):
    low, high = np.split(heads, 2, axis=-1)
    angles = np.multiply.outer(position, frequencies(heads.shape[-1]))[..., None, :]
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def attention(qkv, kind, heads, kv_heads):
    """Each row gathers the keys that it sees and numbers them from 0."""
    rows = qkv.astype(float).reshape(len(qkv), heads + 2 * kv_heads, -1)
    queries, keys, values = np.split(rows, [heads, heads + kv_heads], axis=1)
    keys, values = (np.repeat(x, heads // kv_heads, axis=1) for x in (keys, values))
    results = []
    for position, query in enumerate(queries):
        lead_end, begin, end, _ = kind.keys(position)
        seen = [*range(lead_end), *range(begin, end)]
        rotated = rotate(keys[seen], np.arange(len(seen)))
        scores = (rotated * rotate(query, len(seen) - 1)).sum(-1) / np.sqrt(query.shape[-1])
        weights = np.exp(scores) / np.exp(scores).sum(0)
        results.append((weights[..., None] * values[seen]).sum(0).reshape(-1))
    return np.array(results)


def draw(row=0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, position=0, write_back=False):
    return row, temperature, top_k, top_p, min_p, 5, 0, position, write_back


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    weights = np.exp((logits.astype(float) - logits.max()) / temperature)
    weights[weights < min_p] = 0
    order = np.argsort(-weights, kind="stable")
    weights[order[top_k or len(order) :]] = 0
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= top_p * weights.sum() + (top_p == 1)]] = 0
    return weights / weights.sum()


FILTERS = [
    {},
    {"temperature": 0.5},
    {"top_k": 7},
    {"top_p": 0.7},
    {"min_p": 0.1},
    {"temperature": 2.0, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
]
