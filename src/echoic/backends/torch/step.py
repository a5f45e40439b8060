"""A batch as the kernels read it: one array of integers, which reaches the device in one copy."""

from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from echoic.backends.torch.kernels.paging import KindInputs
from echoic.graph.batch import Batch, KindBatch, Span
from echoic.graph.weights import Floats

Integers = NDArray[np.int32]
_ALIGNMENT = 4  # In integers.


@dataclass(frozen=True)
class Packed:
    numbers: Integers
    shapes: list[tuple[int, ...]]
    """Of the arrays in it. The page tables follow them."""


def pack(
    batch: Batch, block: int, tile_rows: Mapping[int, int], padded: int | None = None
) -> Packed:
    """With `padded`, every shape depends on that alone. Rows of padding read and write no page."""
    rows = len(batch.tokens)
    first_rows, first_slots, counts = np.array(batch.spans).T
    span = np.repeat(np.arange(len(counts)), counts)
    offsets = np.arange(rows) - first_rows[span]
    slots = first_slots[span] + offsets
    positions = np.broadcast_to(np.reshape(batch.positions, (-1, rows)), (3, rows)).T
    arrays: list[tuple[Any, int]] = [
        (part, 0) for part in (batch.tokens, positions, slots, batch.output_rows)
    ]
    tables: list[list[int]] = []
    states, length = np.zeros((len(batch.states), 5), np.int32), 0
    for number, (live, saves) in enumerate(batch.states):
        states[number] = first_rows[number], counts[number], first_slots[number], length, len(saves)
        tables.append([*live, *(n for before, pages in saves for n in (before, *pages))])
        length += len(tables[-1])
    arrays.append((states, 0))
    for kind, (keys, own, per_block) in enumerate(batch.kinds):
        heads = np.flatnonzero(offsets % (most := tile_rows.get(kind, rows)) == 0)
        places = []
        for pages, gap_start, gap in own:
            places.append((length, gap_start, gap))
            tables.append(pages)
            length += len(pages)
        start, gap_start, gap = np.array(places)[span].T
        blocks = slots // block
        entries = start + np.where(blocks < gap_start, blocks, blocks - gap) * per_block
        tiles = [np.arange(rows), np.minimum(counts[span] - offsets, most), start]
        arrays += [
            (keys, 0),
            (entries, -1),
            (np.stack([*tiles, gap_start, gap, slots], 1)[heads], 0),
        ]

    shapes = [(padded or len(part), *np.shape(part[:1])[1:]) for part, _ in arrays]
    ends = _ends(shapes)
    numbers = np.empty(ends[-1] + length, np.int32)
    for (part, filler), start, end in zip(arrays, [0, *ends], ends, strict=False):
        flat = np.ravel(part)
        numbers[start : start + len(flat)], numbers[start + len(flat) : end] = flat, filler
    numbers[ends[-1] :] = np.fromiter(chain.from_iterable(tables), np.int32, length)
    return Packed(numbers, shapes)


def cut(batch: Batch, first: int, end: int) -> Batch:
    """These rows as a batch of their own, to be run after the rows before them."""

    def within(rows: Sequence[int]) -> slice:
        return slice(bisect_left(rows, first), bisect_left(rows, end))

    kept, spans = [], []
    for number, (row, slot, count) in enumerate(batch.spans):
        if (begin := max(row, first)) < (stop := min(row + count, end)):
            kept.append(number)
            spans.append(Span(begin - first, slot + begin - row, stop - begin))
    featured = within(batch.feature_rows) if batch.feature_rows else slice(first, end)
    return Batch(
        batch.tokens[first:end],
        np.reshape(batch.positions, (-1, len(batch.tokens)))[:, first:end].ravel().tolist(),
        spans,
        [
            KindBatch(keys[first:end], [own[n] for n in kept], pages)
            for keys, own, pages in batch.kinds
        ],
        [row - first for row in batch.output_rows[within(batch.output_rows)]],
        None if batch.features is None else batch.features[featured],
        [row - first for row in batch.feature_rows[featured]],
        [own._replace(row=own.row - first) for own in batch.captures if first <= own.row < end],
        adapters=[batch.adapters[n] for n in kept if batch.adapters],
    )


def _ends(shapes: list[tuple[int, ...]]) -> list[int]:
    sizes = [-(-shape[0] * (*shape, 1)[1] // _ALIGNMENT) * _ALIGNMENT for shape in shapes]
    return list(map(int, np.cumsum(sizes)))


@dataclass
class Step:
    """The inputs of one run of a program."""

    batch: Batch
    """A CUDA graph sees only its first one, so nothing that a graph may hold can read this."""
    pool: torch.Tensor
    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    output_rows: torch.Tensor
    kinds: list[KindInputs]
    states: torch.Tensor
    tables: torch.Tensor
    """Those of the states and of all kinds."""
    shared: dict[Hashable, Any] = field(default_factory=dict)
    """What one layer works out for the later ones."""
    probabilities: dict[int, Floats] = field(default_factory=dict)
    """By the number of their capture."""

    @classmethod
    def over(
        cls, numbers: torch.Tensor, packed: Packed, batch: Batch, pool: torch.Tensor
    ) -> "Step":
        """`numbers` has the packed ones, on the device."""
        ends = _ends(packed.shapes)
        tokens, positions, slots, output_rows, states, *rest = (
            numbers[start : start + int(np.prod(shape))].view(shape)
            for start, shape in zip([0, *ends], packed.shapes, strict=False)
        )
        kinds = [
            KindInputs(*parts, numbers[ends[-1] :], kind.pages_per_block)
            for parts, kind in zip(
                zip(rest[::3], rest[1::3], rest[2::3], strict=True), batch.kinds, strict=True
            )
        ]
        return cls(
            batch, pool, tokens, positions, slots, output_rows, kinds, states, numbers[ends[-1] :]
        )

    @classmethod
    def of(
        cls, batch: Batch, pool: torch.Tensor, block: int, tile_rows: Mapping[int, int]
    ) -> "Step":
        packed = pack(batch, block, tile_rows)
        return cls.over(to_device(packed.numbers, pool.device), packed, batch, pool)


def to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """A copy, whose rows lie end to end."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device, copy=True)
