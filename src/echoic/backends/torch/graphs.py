"""Replays decode steps as CUDA graphs: one launch in place of some hundreds."""

import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from echoic.backends.torch.step import Packed, Step, pack
from echoic.graph.batch import Batch

MOST_ROWS = 256
_MOST_NUMBERS = 1 << 20
_CAPTURING = threading.Lock()  # PyTorch allows one capture at a time in a process.

Results = dict[str, torch.Tensor]


def graph_sizes(step_rows: int) -> list[int]:
    """Those that steps of up to so many rows use, largest first."""
    powers = (MOST_ROWS >> shift for shift in range(MOST_ROWS.bit_length()))
    return [rows for rows in powers if rows < 2 * step_rows]


class Graphs:
    """There is one for each power of two. It runs the kernels that any other step runs."""

    def __init__(
        self,
        pool: torch.Tensor,
        block: int,
        tile_rows: Mapping[int, int],
        run: Callable[[Step], Results],
    ) -> None:
        """`run` is a method of its owner."""
        self._run = weakref.WeakMethod(run)
        self._pool, self._block, self._tile_rows = pool, block, tile_rows
        self._numbers = pool.new_empty(_MOST_NUMBERS, dtype=torch.int32)
        self._steps: dict[int, Step] = {}
        self._captured: dict[int, tuple[torch.cuda.CUDAGraph, Results]] = {}
        self._memory = torch.cuda.graph_pool_handle() if pool.is_cuda else None

    def pack(self, batch: Batch) -> Packed | None:
        """None if this is no decode step."""
        rows = len(batch.tokens)
        has_extras = batch.features is not None or batch.captures or batch.adapters
        if rows > MOST_ROWS or len(batch.output_rows) < rows or has_extras:
            return None
        packed = pack(batch, self._block, self._tile_rows, 1 << (rows - 1).bit_length())
        return packed if len(packed.numbers) <= _MOST_NUMBERS else None

    def launch(self, batch: Batch, packed: Packed, tokens: torch.Tensor | None = None) -> Results:
        """Waits for nothing. `tokens` replace the batch's. The results last until the next call."""
        rows, (padded,), numbers = len(batch.tokens), packed.shapes[0], packed.numbers
        source = torch.from_numpy(numbers)
        source = source.pin_memory() if self._pool.is_cuda else source
        self._numbers[: len(numbers)].copy_(source, non_blocking=True)
        if padded not in self._steps:
            self._steps[padded] = Step.over(self._numbers, packed, batch, self._pool)
        if tokens is not None:
            self._steps[padded].tokens[:rows] = tokens
        run = self._run()
        assert run is not None
        results = self._replay(padded, lambda: run(replace(self._steps[padded], shared={})))
        return {name: x[:rows] for name, x in results.items()}

    def close(self) -> None:
        """Destroys the graphs now, even if a traceback still refers to one."""
        while self._captured:
            _, (graph, _) = self._captured.popitem()
            graph.reset()

    def _replay(self, padded: int, run: Callable[[], Results]) -> Results:
        if not self._pool.is_cuda:
            return run()
        if padded not in self._captured:
            first = run()  # Compiles and loads the kernels. A capture runs none.
            graph = torch.cuda.CUDAGraph()
            # Other threads go on copying pages to and from the slower tiers.
            with (
                _CAPTURING,
                torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"),
            ):
                results = run()
            self._captured[padded] = graph, results
            return first
        graph, results = self._captured[padded]
        graph.replay()
        return results
