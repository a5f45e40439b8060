"""Drawing and scoring tokens on the device.

Weights are fixed point, so their sums are exact in whatever order PyTorch adds them. Ties go to the
lowest token id.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from echoic.backends.torch.step import to_device
from echoic.ops import Draw, Floats, Score

_ONE = 2**38
_ROWS_AT_ONCE = 64  # Bounds the scratch memory.
_MASK = 2**64 - 1


class DeviceLogits:
    """Rows stay on the device until they are indexed. From then on the host's copy counts."""

    def __init__(self, values: torch.Tensor) -> None:
        self._values = values
        self._host: Floats | None = None
        self._on_host = np.zeros(len(values), bool)

    def __getitem__(self, index: int | slice) -> Floats:
        if self._host is None:
            self._host = np.empty(self._values.shape, np.float32)
        wanted = np.atleast_1d(np.arange(len(self._values))[index])
        if missing := wanted[~self._on_host[wanted]].tolist():
            self._host[missing] = self._values[missing].cpu().numpy()
            self._on_host[missing] = True
        found: Floats = self._host[index]
        return found

    def __setitem__(self, index: int, row: Floats) -> None:
        self[index][:] = row

    def on_device(self, rows: list[int]) -> torch.Tensor:
        if changed := sorted({row for row in rows if self._on_host[row]}):
            assert self._host is not None
            self._values[changed] = to_device(self._host[changed], self._values.device)
        if rows == list(range(rows[0], rows[0] + len(rows))):
            return self._values[rows[0] : rows[0] + len(rows)]
        return self._values[rows]

    def replace(self, row: int, values: torch.Tensor) -> None:
        self._values[row], self._on_host[row] = values, False


def sample(logits: DeviceLogits, draws: Sequence[Draw]) -> list[int]:
    peaks, best = logits.on_device([draw[0] for draw in draws]).max(1)
    tokens: list[int] = torch.where(peaks.isfinite(), best, -1).tolist()
    for part in _parts([i for i, draw in enumerate(draws) if draw[1] and tokens[i] >= 0]):
        for place, token in zip(part, _draw(logits, [draws[i] for i in part]), strict=True):
            tokens[place] = token
    return tokens


def score(
    logits: DeviceLogits, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
) -> list[Score]:
    scores = []
    for part in _parts(list(range(len(rows)))):
        x = logits.on_device([rows[i] for i in part])
        wanted = torch.tensor([[tokens[i]] for i in part], device=x.device)
        peaks, keys = x.amax(1, keepdim=True), _ranking_keys(x)
        best = keys.topk(min(x.shape[1], max(top[i] for i in part))).indices
        found = (
            peaks[:, 0],
            _fixed_point((x - peaks).double().exp()).sum(1),
            (keys > keys.gather(1, wanted)).sum(1) + 1,
            best,
            x.gather(1, torch.cat([wanted, best], 1)),
        )
        for place, peak, total, rank, ids, values in zip(
            part, *(tensor.tolist() for tensor in found), strict=True
        ):
            offset = peak + math.log(total / _ONE) if math.isfinite(peak) else math.nan
            own, *others = (float(np.float32(value - offset)) for value in values)
            scores.append((own, rank, ids[: top[place]], others[: top[place]]))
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


def _draw(logits: DeviceLogits, draws: list[Draw]) -> list[int]:
    x = logits.on_device([draw[0] for draw in draws])
    size = x.shape[1]
    settings = [
        (max(temperature, 1e-30), top_k if top_k > 0 else size, top_p, min_p, uniform(*counters))
        for _, temperature, top_k, top_p, min_p, *counters, _ in draws
    ]
    columns = torch.tensor(settings, dtype=torch.float64, device=x.device).T[:, :, None]
    temperature, top_k, top_p, min_p, fraction = columns
    scaled = (x - x.amax(1, keepdim=True)) / temperature
    shares = scaled.exp()
    kept = shares >= min_p
    weights = _fixed_point(shares) * kept
    if any(top_k < size or top_p < 1 for _, top_k, top_p, _, _ in settings):
        order = torch.sort(x, stable=True, dim=1, descending=True).indices
        within = torch.arange(size, device=x.device) < top_k
        heaviest = weights.gather(1, order) * within
        sums = heaviest.cumsum(1)
        within &= (top_p >= 1) | (sums - heaviest < (sums[:, -1:] * top_p).long().clamp(min=1))
        kept &= torch.empty_like(within).scatter_(1, order, within)
        weights *= kept
    sums = weights.cumsum(1)
    targets = torch.minimum((sums[:, -1:] * fraction).long(), sums[:, -1:] - 1)
    tokens: list[int] = torch.searchsorted(sums, targets, right=True)[:, 0].tolist()
    for place, (row, *_, writes_back) in enumerate(draws):
        if writes_back:
            logits.replace(row, torch.where(kept[place], scaled[place].float(), -math.inf))
    return tokens


def _fixed_point(shares: torch.Tensor) -> torch.Tensor:
    return (shares * _ONE).round().long()


def _ranking_keys(x: torch.Tensor) -> torch.Tensor:
    """Integers in the order of the logits, no two alike."""
    bits = (x + 0.0).view(torch.int32).long()
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return ordered * 2**32 - torch.arange(x.shape[1], device=x.device)


def _parts(items: list[Any]) -> Iterator[list[Any]]:
    return (items[first : first + _ROWS_AT_ONCE] for first in range(0, len(items), _ROWS_AT_ONCE))
