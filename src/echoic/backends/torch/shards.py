"""One rank's share of a model. Ranks split outputs and gather them, and never add."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from echoic.graph.storage import PageLayout
from echoic.graph.weights import Matrix

_UNIT = 16  # Of outputs.


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    count: int = 1
    exchange: Callable[[Tensor], Tensor] = lambda x: x[None]
    """Every rank's tensor, stacked in their order."""

    def bounds(self, matrix: Matrix) -> list[int]:
        """Where each rank's outputs start, and the last one's end. A small matrix stays whole."""
        width = matrix.size[0] // (1 + matrix.gated)
        if matrix.precision == "full" or (units := width // _UNIT) < self.count:
            return [0, width]
        return [*(rank * units // self.count * _UNIT for rank in range(self.count)), width]

    def outputs(self, bounds: list[int]) -> range:
        return range(*bounds[self.rank :][:2]) if len(bounds) > 2 else range(*bounds)

    def rows(self, matrix: Matrix) -> list[range]:
        """Its runs of the matrix's rows: of a gated one, the same from each half."""
        own, half = self.outputs(self.bounds(matrix)), matrix.size[0] // 2
        return [own, *[range(own.start + half, own.stop + half)] * matrix.gated]

    def part_of(self, matrix: Matrix) -> Matrix:
        """Its biases stay whole."""
        if len(self.bounds(matrix)) == 2:
            return matrix
        parts = []
        for run in self.rows(matrix):
            first = 0
            for part in matrix.parts:
                if rows := range(max(run.start - first, 0), min(run.stop - first, part.size[0])):
                    parts.append(part if len(rows) == part.size[0] else part.then("rows", rows))
                first += part.size[0]
        return replace(matrix, parts=tuple(parts))

    def columns(self, x: Tensor, bounds: list[int]) -> Tensor:
        own = self.outputs(bounds)
        return x if len(bounds) == 2 else x.narrow_copy(1, own.start, len(own))

    def gather(self, x: Tensor, bounds: list[int]) -> Tensor:
        if len(bounds) == 2:
            return x
        widths = [end - start for start, end in pairwise(bounds)]
        if missing := max(widths) - x.shape[1]:
            x = torch.nn.functional.pad(x, (0, missing))
        return torch.cat([own[:, :n] for own, n in zip(self.exchange(x), widths, strict=True)], 1)

    def look_up(self, read: Callable[[Tensor], Tensor], rows: Tensor, bounds: list[int]) -> Tensor:
        """Rows of a table. `read` takes their numbers within this rank's part."""
        if len(bounds) == 2:
            return read(rows)
        own = self.outputs(bounds)
        x, *others = self.exchange(read(rows.clamp(own.start, own.stop - 1) - own.start))
        for start, other in zip(bounds[1:], others, strict=False):
            x = torch.where(rows[:, None] >= start, other, x)
        return x

    def page_parts(self, layout: PageLayout) -> int:
        """Into how many parts the KV heads are split, each of which some ranks keep.

        A page may hold any kind, so it is split only if the same cut suits them all.
        """
        if layout.cross or layout.state_pages or len({k.layer_bytes for k in layout.kinds}) > 1:
            return 1
        return math.gcd(self.count, *(kind.kv_heads for kind in layout.kinds))

    def share(self, size: int, parts: int) -> slice:
        """Of something that is split into so many parts. Neighbouring ranks have the same."""
        part = self.rank * parts // self.count
        return slice(part * size // parts, (part + 1) * size // parts)

    def gather_parts(self, x: Tensor, parts: int) -> Tensor:
        return x if parts == 1 else torch.cat([*self.exchange(x)[:: self.count // parts]], 1)

    def least(self, number: int, device: torch.device) -> int:
        return int(self.exchange(torch.tensor([number], device=device)).min())
