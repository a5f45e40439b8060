"""A rank above 0, as a program. It does what rank 0 sends, and ends when that does."""

import os
import sys
import threading
import warnings
from collections.abc import Collection, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from echoic.backends.base import BackendPlan, Program
from echoic.backends.torch.backend import TorchBackend
from echoic.backends.torch.ranks import Group, describe_failure
from echoic.backends.torch.shards import Shard
from echoic.graph.adapters import LowRank
from echoic.graph.batch import Batch
from echoic.graph.graph import Graph
from echoic.graph.weights import Checkpoint, Weight


class Follower:
    """Programs and adapters go by the numbers that rank 0 gives them."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._group, self._programs, self._adapters = Group(), list[Program](), dict[int, Any]()

    def create(self, plan: BackendPlan) -> dict[str, Any]:
        self._shard = Shard(self._rank, plan.ranks, self._group.exchange)
        self._backend = TorchBackend(plan, shard=self._shard)
        return self._backend.numerics

    def join(self, folder: str) -> None:
        self._group.join(folder, self._shard.rank, self._shard.count, self._backend.plan.device)

    def compile(self, _: object, graph: Graph, checkpoint: Checkpoint) -> None:
        self._programs.append(self._backend.compile(graph, checkpoint))

    def open_pool(self, step_rows: int) -> None:
        self._backend.open_pool(step_rows)

    def pack_adapter(self, number: int, changes: Mapping[Weight, LowRank], kept: set[int]) -> None:
        self._adapters = {own: self._adapters[own] for own in kept & self._adapters.keys()}
        self._adapters[number] = self._backend.pack_adapter(changes)

    def update(self, checkpoint: Checkpoint, names: Collection[str]) -> None:
        self._backend.update(checkpoint, names)

    def copy_page(self, source: int, destination: int) -> None:
        self._backend.copy_page(source, destination)

    def export_pages(self, pages: Sequence[int], ranks: Collection[int]) -> list[bytes]:
        own = self._backend.export_pages(pages) if self._shard.rank in ranks else []
        return list(map(bytes, own))

    def import_pages(self, pages: Sequence[int], parts: Sequence[Sequence[memoryview]]) -> None:
        self._backend.copy_from_host(pages, parts[self._shard.share(len(parts), len(parts)).start])

    def run(self, program: int, batch: Batch) -> None:
        self._programs[program].run(self._with_adapters(batch))

    def start(self, program: int, batch: Batch) -> None:
        self._programs[program].start(self._with_adapters(batch))

    def resume(self, program: int, seconds: float) -> None:
        self._programs[program].resume(seconds)

    def stop(self, program: int) -> None:
        self._programs[program].stop()

    def _with_adapters(self, batch: Batch) -> Batch:
        return batch._replace(adapters=[own and self._adapters[own] for own in batch.adapters])

    def serve(self, connection: Connection) -> NoReturn:
        try:
            while True:
                name, *arguments = connection.recv()
                connection.send(getattr(self, name)(*arguments))
        except Exception as error:
            connection.send(describe_failure(self._rank, error))
        finally:
            os._exit(1)  # Without waiting for the group, whose other ranks may wait for this one.


def _end_with_parent() -> None:
    """The main thread may be waiting for a rank that is gone."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # Rank 0 gives the same ones.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    Follower(int(sys.argv[2])).serve(Connection(int(sys.argv[1])))
