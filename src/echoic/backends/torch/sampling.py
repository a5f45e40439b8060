"""Drawing and scoring tokens on the device.

Weights are fixed point, so their sums are exact in whatever order PyTorch adds them. Ties go to the
lowest token id.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from echoic.backends.torch.memory import in_halves
from echoic.backends.torch.step import to_device
from echoic.graph.batch import Penalty, SampleParams, TokenLogprobs
from echoic.graph.weights import Floats

_ONE = 2**38
ROWS_AT_ONCE = 64  # Bounds the scratch memory.
_MASK = 2**64 - 1
_DIGIT_BITS = 13

Fetch = Callable[[torch.Tensor, torch.Tensor, list[int]], list[int]]
"""Brings tokens to the host. It also gets the logits, and the rows that they were drawn from."""


class DeviceLogits:
    """Rows stay on the device until they are indexed. From then on the host's copy counts."""

    def __init__(self, values: torch.Tensor) -> None:
        self._values = values
        self._host: Floats | None = None
        self._on_host = np.zeros(len(values), bool)
        self._penalties: dict[int, Penalty] = {}

    @classmethod
    def on_host(cls, rows: Floats, device: torch.device) -> "DeviceLogits":
        """They take room on the device only while they are used."""
        made = cls(torch.empty(0, device=device))
        made._host, made._on_host = rows, np.ones(len(rows), bool)
        return made

    def __getitem__(self, index: int | slice) -> Floats:
        if self._host is None:
            self._host = np.empty(self._values.shape, np.float32)
        wanted = np.atleast_1d(np.arange(len(self._on_host))[index])
        if missing := wanted[~self._on_host[wanted]].tolist():
            self._host[missing] = in_halves(self._fetch, missing)
            self._on_host[missing] = True
        found: Floats = self._host[index]
        return found

    def __setitem__(self, index: int, row: Floats) -> None:
        self[index][:] = row

    def penalize(self, row: int, penalty: Penalty) -> None:
        """On the device, those of all rows are applied together, before a row is next read."""
        if self._on_host[row] or row in self._penalties:
            penalty.apply(self[row])
        else:
            self._penalties[row] = penalty

    def on_device(self, rows: list[int]) -> torch.Tensor:
        if changed := sorted({row for row in rows if self._on_host[row]}):
            assert self._host is not None
            if not len(self._values):
                return to_device(self._host[rows], self._values.device)
            self._values[changed] = to_device(self._host[changed], self._values.device)
        return self._rows(rows)

    def replace(self, row: int, values: torch.Tensor) -> None:
        """Allocates nothing on the device."""
        if len(self._values):
            self._values[row], self._on_host[row] = values, False
        else:
            self[row] = values.cpu().numpy()

    def _fetch(self, rows: Sequence[int]) -> list[Floats]:
        return list(self._rows(rows).cpu().float().numpy())

    def _apply_penalties(self) -> None:
        """The host's operations in the host's order, and so its bits."""
        penalties, device = self._penalties.values(), self._values.device
        sizes = [len(own.tokens) for own in penalties]
        places = np.repeat([*self._penalties], sizes), np.hstack([own.tokens for own in penalties])
        terms = np.hstack([np.broadcast_arrays(*own[1:]) for own in penalties])
        where = tuple(to_device(np.array(places), device))
        x, (factor, present, frequent) = self._values[where], to_device(terms, device)
        self._values[where] = torch.where(x < 0, x * factor, x / factor) - present - frequent
        self._penalties.clear()

    def _rows(self, rows: Sequence[int]) -> torch.Tensor:
        if self._penalties:
            self._apply_penalties()
        if rows == list(range(rows[0], rows[0] + len(rows))):
            return self._values[rows[0] : rows[0] + len(rows)]
        return self._values[rows]


def sample(logits: DeviceLogits, draws: Sequence[SampleParams], fetch: Fetch) -> list[int]:
    """The host waits once, at the end."""
    order = sorted(range(len(draws)), key=lambda place: draws[place][1] > 0)
    greedy, drawn = ([own for own in draws if (own[1] > 0) == is_drawn] for is_drawn in (0, 1))
    parts = in_halves(partial(_best, logits), greedy) if greedy else []
    tokens = torch.cat(parts + _in_parts(partial(_draw, logits), drawn))
    if greedy and drawn:
        tokens = tokens[to_device(np.argsort(order), tokens.device)]
    return fetch(tokens, logits._values, [draw[0] for draw in draws])


def score(
    logits: DeviceLogits, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
) -> list[TokenLogprobs]:
    return _in_parts(partial(_score, logits), list(zip(rows, tokens, top, strict=True)))


def _best(logits: DeviceLogits, draws: Sequence[SampleParams]) -> list[torch.Tensor]:
    peaks, best = logits.on_device([draw[0] for draw in draws]).max(1)
    return [torch.where(peaks.isfinite(), best, -1)]


def _score(logits: DeviceLogits, asked: Sequence[tuple[int, int, int]]) -> list[TokenLogprobs]:
    rows, tokens, tops = zip(*asked, strict=True)
    x = logits.on_device(list(rows))
    wanted = torch.tensor(tokens, device=x.device)[:, None]
    peaks, keys = x.amax(1, keepdim=True), _ranking_keys(x)
    best = keys.topk(min(x.shape[1], max(tops))).indices
    found = (
        peaks[:, 0],
        _fixed_point((x - peaks).double().exp()).sum(1),
        (keys > keys.gather(1, wanted)).sum(1) + 1,
        best,
        x.gather(1, torch.cat([wanted, best], 1)),
    )
    scores = []
    for top, peak, total, rank, ids, values in zip(tops, *(t.tolist() for t in found), strict=True):
        offset = peak + math.log(total / _ONE) if math.isfinite(peak) else math.nan
        own, *others = (float(np.float32(value - offset)) for value in values)
        scores.append(TokenLogprobs(own, rank, ids[:top], others[:top]))
    return scores


def uniform(*counters: int) -> float:
    """The CPU back end's number in [0, 1): SplitMix64's mixer over each counter in turn."""
    state = 0
    for counter in counters:
        state = (state + counter + 0x9E3779B97F4A7C15) & _MASK
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
        state ^= state >> 31
    return (state >> 11) * 2.0**-53


def _draw(logits: DeviceLogits, draws: Sequence[SampleParams]) -> list[torch.Tensor]:
    x = logits.on_device([draw[0] for draw in draws])
    size = x.shape[1]
    settings = [
        (max(temperature, 1e-30), top_k if top_k > 0 else size, top_p, min_p, uniform(*counters))
        for _, temperature, top_k, top_p, min_p, *counters, _ in draws
    ]
    columns = torch.tensor(settings, dtype=torch.float64, device=x.device).T[:, :, None]
    temperature, top_k, top_p, min_p, fraction = columns
    scaled = (x - (peaks := x.amax(1, keepdim=True))) / temperature
    shares = scaled.exp()
    kept = shares >= min_p
    weights = _fixed_point(shares) * kept
    limits_count, limits_share = (
        any(own[n] < most for own in settings) for n, most in ((1, size), (2, 1))
    )
    keys = _ranking_keys(x) if limits_count or limits_share else x
    if limits_count:
        kept &= _leading(keys, torch.ones_like(keys), top_k.clamp(max=size).long())
        weights *= kept
    if limits_share:
        wanted = (weights.sum(1, keepdim=True) * top_p).long().clamp(min=1)
        kept &= (top_p >= 1) | _leading(keys, weights, wanted)
        weights *= kept
    sums = weights.cumsum(1)
    targets = torch.minimum((sums[:, -1:] * fraction).long(), sums[:, -1:] - 1)
    tokens = torch.where(peaks.isfinite(), torch.searchsorted(sums, targets, right=True), -1)
    if written := [place for place, (*_, writes_back) in enumerate(draws) if writes_back]:
        # After the last allocation: a draw that is repeated must find its row as it was.
        filtered = torch.where(kept, scaled.float(), -math.inf)
        for place in written:
            logits.replace(draws[place][0], filtered[place])
    return [tokens[:, 0]]


def _leading(keys: torch.Tensor, amounts: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """The fewest tokens, the best first, whose amounts reach what is wanted.

    It finds the last one's key digit by digit, from sums by digit, and so sorts nothing.
    """
    bits, prefix = 32 + (keys.shape[1] - 1).bit_length(), torch.zeros_like(wanted)
    for shift in reversed(range(0, bits, _DIGIT_BITS)):
        head = keys >> shift
        sums = wanted.new_zeros((len(keys), 1 + (1 << _DIGIT_BITS)))
        falling = (1 << _DIGIT_BITS) - (head & (1 << _DIGIT_BITS) - 1)
        sums = sums.scatter_add_(1, falling, amounts * (head >> _DIGIT_BITS == prefix)).cumsum(1)
        place = (sums[:, 1:-1] < wanted).sum(1, keepdim=True)
        wanted = wanted - sums.gather(1, place)
        prefix = (prefix + 1 << _DIGIT_BITS) - 1 - place
    return keys >= prefix


def _fixed_point(shares: torch.Tensor) -> torch.Tensor:
    return (shares * _ONE).round().long()


def _ranking_keys(x: torch.Tensor) -> torch.Tensor:
    """Natural numbers in the order of the logits, no two alike."""
    bits = (x + 0.0).view(torch.int32).long()
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return (ordered + 2**31) * x.shape[1] + torch.arange(x.shape[1] - 1, -1, -1, device=x.device)


def _in_parts(work: Callable[[Sequence[Any]], list[Any]], items: list[Any]) -> list[Any]:
    parts = (items[first : first + ROWS_AT_ONCE] for first in range(0, len(items), ROWS_AT_ONCE))
    return [result for part in parts for result in in_halves(work, part)]
