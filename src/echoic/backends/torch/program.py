"""A compiled graph: its ops' functions, run one after another or replayed as a CUDA graph."""

import logging
from collections.abc import Iterator, Sequence
from time import perf_counter

import torch

from echoic.backends.torch.graphs import Graphs, Results
from echoic.backends.torch.lowering import LOWERINGS, Lowering
from echoic.backends.torch.memory import in_halves, raising_memory_error
from echoic.backends.torch.run_ahead import RunAhead
from echoic.backends.torch.sampling import DeviceLogits
from echoic.backends.torch.step import Step, cut
from echoic.graph.batch import SCRATCH_BLOCK, Batch, Outputs
from echoic.graph.graph import Graph
from echoic.graph.ops import Op
from echoic.graph.weights import Floats

logger = logging.getLogger("echoic")


class TorchProgram:
    def __init__(self, graph: Graph, lowering: Lowering, block: int, ahead: RunAhead) -> None:
        self._ahead, self._is_alone = ahead, lowering.shard.count == 1
        self.graph, self.cancelled = graph, False
        lowering.tokens_per_row = graph.tokens_per_row
        self._ops = [(op, LOWERINGS[type(op)](lowering, op), op.inputs) for op in graph.ops]
        self._last_use = {x: op for op in graph.ops for x in op.inputs.values()}
        self._tile_rows, self.is_encoder = lowering.tile_rows, lowering.scratch_page > 0
        self._block = SCRATCH_BLOCK if self.is_encoder else block
        shape = 0, lowering.scratch_page
        self._pool = torch.empty(shape, dtype=lowering.dtype, device=lowering.device)
        self._graphs: Graphs | None = None
        self._running: Iterator[Results | None] = iter(())

    def attach(self, pool: torch.Tensor, replays: bool) -> None:
        """`replays`: whether its decode steps become CUDA graphs."""
        if not self.is_encoder:
            self._pool = pool
            how = pool, self._block, self._tile_rows, self._run_whole
            self._graphs = Graphs(*how) if replays else None

    def close(self) -> None:
        if self._graphs:
            self._graphs.close()

    def run(self, batch: Batch) -> Outputs | None:
        """Without room it runs in halves. Their results wait on the host, where there is some."""

        def run(rows: Sequence[int]) -> list[tuple[Results, list[Floats]]]:
            if len(rows) == len(batch.tokens):
                return [self._run(batch)]
            results, probabilities = self._run(cut(batch, rows[0], rows[-1] + 1))
            on_host = {name: x.to("cpu", copy=True).float() for name, x in results.items()}
            return [(on_host, probabilities)]

        if self.cancelled:
            return None
        # A failed try may have moved a state on, and a picture's rows may need its later ones.
        # Other ranks would wait for the whole.
        rows, is_whole = range(len(batch.tokens)), batch.states or self.is_encoder
        is_whole = is_whole or _looks_ahead(batch) or not self._is_alone
        with raising_memory_error():
            parts = run(rows) if is_whole else in_halves(run, rows)
        (results, probabilities), *others = parts
        self._synchronize()
        if not others:
            return _outputs(results, probabilities)
        logger.warning("out of GPU memory: ran %d rows in %d parts", len(batch.tokens), len(parts))
        joined = {name: torch.cat([part[name] for part, _ in parts]).numpy() for name in results}
        on_host = {name: DeviceLogits.on_host(x, self._pool.device) for name, x in joined.items()}
        return Outputs(**on_host, probabilities=[row for _, rows in parts for row in rows])

    def start(self, batch: Batch) -> None:
        self._ahead.forget()
        with raising_memory_error():
            self._running = self._run_ops(self._step(batch))

    def resume(self, seconds: float) -> Outputs | None:
        deadline = perf_counter() + seconds
        self._ahead.forget()
        with raising_memory_error():
            for results in self._running:
                self._synchronize()
                if results is not None:
                    return _outputs(results, [])
                if perf_counter() >= deadline:
                    break
        return None

    def stop(self) -> None:
        self._running = iter(())

    def _run(self, batch: Batch) -> tuple[Results, list[Floats]]:
        results, graphs = self._ahead.take(batch, self._graphs), self._graphs
        if graphs and not results and (packed := graphs.pack(batch)):
            results = graphs.launch(batch, packed)
        if graphs and results:
            return self._ahead.prepare(batch, graphs, results) if self._is_alone else results, []
        results = self._run_whole(step := self._step(batch))
        return results, [row for _, row in sorted(step.probabilities.items())]

    def _step(self, batch: Batch) -> Step:
        pool = self._pool
        if self.is_encoder:
            pages = sum(len(table.pages) for table in batch.kinds[0].tables)
            pool = pool.new_empty((pages, pool.shape[1]))
        return Step.of(batch, pool, self._block, self._tile_rows)

    def _run_whole(self, step: Step) -> Results:
        *_, results = self._run_ops(step)
        return results or {}

    def _run_ops(self, step: Step) -> Iterator[Results | None]:
        """Yields None after each op, and then the results."""
        live: dict[Op, torch.Tensor] = {}
        for op, function, inputs in self._ops:
            values = {name: live[x] for name, x in inputs.items()}
            if values and not len(values["x"]):  # A chunk that needs no logits.
                live[op] = values["x"].new_empty((0, op.width))
            else:
                live[op] = function(step, **values)
            for x in {*inputs.values()}.difference(self.graph.results.values()):
                if self._last_use[x] is op:
                    del live[x]
            yield None
        yield {name: live[op] for name, op in self.graph.results.items()}

    def _synchronize(self) -> None:
        """The engine paces itself by the clock, which would otherwise time only launches."""
        if self._pool.is_cuda:
            torch.cuda.current_stream().synchronize()


def _looks_ahead(batch: Batch) -> bool:
    if not batch.feature_rows:
        return False
    slots = [slot + n for _, slot, count in batch.spans for n in range(count)]
    pairs = ((own.key_ranges[n], slots[n]) for own in batch.kinds for n in batch.feature_rows)
    return any(keys.end > slot + 1 for keys, slot in pairs)


def _outputs(results: Results, probabilities: list[Floats]) -> Outputs:
    return Outputs(**{n: DeviceLogits(x) for n, x in results.items()}, probabilities=probabilities)
