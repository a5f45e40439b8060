"""Tensor parallelism: rank 0 as a back end, which has every other rank do what it does."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from echoic.backends.base import Backend, BackendPlan, Program
from echoic.backends.torch.backend import TorchBackend
from echoic.backends.torch.ranks import Followers
from echoic.backends.torch.shards import Shard
from echoic.errors import ConfigError, EngineError
from echoic.graph.adapters import LowRank
from echoic.graph.batch import Batch, Outputs
from echoic.graph.graph import Graph
from echoic.graph.weights import Checkpoint, Matrix, Weight


class _Adapter(dict[Matrix, Any]):
    number: int


class ParallelBackend(TorchBackend):
    """Only this rank samples. Outside it, a page has the bytes that one GPU's would."""

    def __init__(self, plan: BackendPlan, beside: Backend | None = None) -> None:
        if plan.device == "cuda" and (found := torch.cuda.device_count()) < plan.ranks:
            raise ConfigError(
                f"tensor_parallel_size={plan.ranks} needs as many GPUs, and {found} are visible"
            )
        self._followers = followers = Followers(plan.ranks, plan.device)
        self._led, self._drafts = list[_LedProgram](), list[Backend]()
        if isinstance(beside, ParallelBackend):
            beside._drafts.append(self)
        self._adapters, self._numbers = WeakValueDictionary[int, _Adapter](), itertools.count(1)
        shard = Shard(0, plan.ranks, followers.group.exchange)
        _, others = followers.call(partial(super().__init__, plan, beside, shard), "create", plan)
        if unlike := [own for own in others if own != self.numerics]:
            followers.close()
            raise ConfigError(f"the ranks' GPUs must be alike: {self.numerics}, and {unlike[0]}")
        join = partial(followers.group.join, followers.folder, 0, plan.ranks, plan.device)
        followers.call(join, "join", followers.folder)

    def _compile(self, graph: Graph, checkpoint: Checkpoint) -> Program:
        # With the ops first, in their order, pickle need not recurse through the whole model.
        message = "compile", graph.ops, graph, checkpoint
        own, _ = self._followers.call(partial(super()._compile, graph, checkpoint), *message)
        self._led.append(_LedProgram(own, len(self._led), self._followers))
        return self._led[-1]

    def open_pool(self, step_rows: int) -> int:
        own = partial(super().open_pool, step_rows)
        return self._followers.call(own, "open_pool", step_rows)[0]

    def pack_adapter(self, changes: Mapping[Weight, LowRank]) -> _Adapter:
        """The others drop the adapters that this rank has dropped."""
        number, own = next(self._numbers), partial(super().pack_adapter, changes)
        packed, _ = self._followers.call(own, "pack_adapter", number, changes, set(self._adapters))
        self._adapters[number] = adapter = _Adapter(packed)
        adapter.number = number
        return adapter

    def update(self, checkpoint: Checkpoint, names: Collection[str]) -> None:
        own = partial(super().update, checkpoint, names)
        self._followers.call(own, "update", checkpoint, set(names))

    def copy_page(self, source: int, destination: int) -> None:
        own = partial(super().copy_page, source, destination)
        self._followers.call(own, "copy_page", source, destination)

    def export_pages(self, pages: Sequence[int]) -> list[memoryview]:
        ranks = range(0, self.plan.ranks, self.plan.ranks // self._page_parts)
        own = partial(super().export_pages, pages)
        first, others = self._followers.call(own, "export_pages", list(pages), ranks)
        parts = zip(first, *filter(None, others), strict=True)
        return [np.hstack(list(map(self._by_heads, page))).ravel().data for page in parts]

    def import_pages(self, pages: Sequence[int], fill: Callable[[list[memoryview]], bool]) -> bool:
        staged = [np.empty(self.layout.page_bytes, np.uint8).data for _ in pages]
        if is_filled := fill(staged):
            self.copy_from_host(pages, staged)
        return is_filled

    def copy_to_host(self, pages: Sequence[int], slots: Sequence[memoryview]) -> None:
        Backend.copy_to_host(self, pages, slots)

    def copy_from_host(self, pages: Sequence[int], slots: Sequence[memoryview]) -> None:
        split = (np.hsplit(self._by_heads(own), self._page_parts) for own in slots)
        parts: Any = [[own.flatten() for own in part] for part in zip(*split, strict=True)]
        own = partial(super().copy_from_host, pages, parts[0])
        self._followers.call(own, "import_pages", list(pages), parts)

    def cancel(self) -> None:
        for program in self._led:
            program.cancelled = True

    def close(self) -> None:
        for draft in self._drafts:
            draft.close()
        self._followers.close()
        for program in self._programs:
            program.close()
        self._followers.await_abort()

    def _by_heads(self, page: Any) -> np.typing.NDArray[np.uint8]:
        """A row for the keys of each layer, and one for its values."""
        rows = 2 * self.layout.kinds[0].layers_per_page if self._page_parts > 1 else 1
        return np.frombuffer(page, np.uint8).reshape(rows, -1)


class _LedProgram:
    def __init__(self, own: Program, number: int, followers: Followers) -> None:
        self._own, self._number, self._followers = own, number, followers
        self.cancelled = False

    def run(self, batch: Batch) -> Outputs | None:
        if self.cancelled:
            return None
        return self._call(partial(self._own.run, batch), "run", _numbered(batch))

    def start(self, batch: Batch) -> None:
        self._call(partial(self._own.start, batch), "start", _numbered(batch))

    def resume(self, seconds: float) -> Outputs | None:
        """Op by op, since each rank's own clock would stop it at another one."""
        deadline, each = perf_counter() + seconds, seconds if math.isinf(seconds) else -1.0
        while True:
            outputs = self._call(partial(self._own.resume, each), "resume", each)
            if outputs is not None or perf_counter() >= deadline:
                return outputs

    def stop(self) -> None:
        self._own.stop()
        with suppress(EngineError):  # A shutdown must go on, and any later call raises it again.
            self._call(self._own.stop, "stop")

    def _call(self, own: Callable[[], Outputs | None], name: str, *more: Any) -> Outputs | None:
        return self._followers.call(own, name, self._number, *more)[0]


def _numbered(batch: Batch) -> Batch:
    return batch._replace(adapters=[None if own is None else own.number for own in batch.adapters])
