"""The back end for CUDA: each graph becomes a list of kernel launches."""

import logging
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
import triton

from echoic.backends.base import Backend, BackendPlan, Program
from echoic.backends.torch import limits, memory, sampling, toolchain
from echoic.backends.torch.adapters import DeviceLowRank
from echoic.backends.torch.flashinfer_attention import HEAD_SIZES, FlashInfer
from echoic.backends.torch.graphs import graph_sizes
from echoic.backends.torch.kernels import NUMERICS_VERSION
from echoic.backends.torch.kernels.attention import MAX_HEAD_SIZE
from echoic.backends.torch.kernels.common import INTERPRETED
from echoic.backends.torch.kernels.matmul import TILES
from echoic.backends.torch.lowering import LOWERINGS, Lowering
from echoic.backends.torch.program import TorchProgram
from echoic.backends.torch.run_ahead import RunAhead
from echoic.backends.torch.sampling import DeviceLogits
from echoic.backends.torch.shards import Shard
from echoic.backends.torch.transfers import Transfers, host_memory
from echoic.backends.torch.warm_up import MOST_ROWS, made_up_batch
from echoic.backends.torch.weights import DeviceWeights
from echoic.errors import ConfigError
from echoic.graph.adapters import LowRank
from echoic.graph.batch import Logits, Penalty, SampleParams, TokenLogprobs
from echoic.graph.graph import Graph
from echoic.graph.storage import KV
from echoic.graph.weights import Checkpoint, Matrix, Weight
from echoic.settings.machine import usable_memory

logger = logging.getLogger("echoic")

_OLDEST_ARCHITECTURE = 8, 0


class TorchBackend(Backend):
    name, page_format, lowerings = "torch", "torch 1", LOWERINGS
    max_head_size, most_step_tokens = MAX_HEAD_SIZE, 4096
    kernels, threads = "triton", 1

    def __init__(
        self, plan: BackendPlan, beside: Backend | None = None, shard: Shard | None = None
    ) -> None:
        architecture = _check(plan)
        self._device, self._dtype = torch.device(plan.device), getattr(torch, plan.dtype)
        super().__init__(plan)
        logger.info("running Triton %s on %s", triton.__version__, architecture)
        self._on_gpu, self._programs = plan.device == "cuda", list[TorchProgram]()
        self._shard, self._ahead = shard or Shard(), RunAhead(self.layout)
        self._weights = DeviceWeights(self._device, plan.dtype, plan.quantization, self._shard)
        self.packed, self._page_parts = self._weights.packed, self._shard.page_parts(self.layout)
        self.multiplies_per_second = 50e12 if self._on_gpu else 1e9
        self.numerics = {
            "backend": "torch",
            "version": NUMERICS_VERSION,
            "architecture": architecture,
        }
        self.numerics |= {"torch": str(torch.__version__), "triton": triton.__version__}
        if self._on_gpu:
            self.numerics |= toolchain.describe(int(architecture.removeprefix("sm_")))
        with self._fitting("FlashInfer's workspace"):
            wanted = plan.attention == "FLASHINFER"
            self._flashinfer = (
                FlashInfer(self.layout, self._device, self._dtype) if wanted else None
            )

    def _layer_bytes(self, declared: KV) -> int:
        elements = 2 * declared.kv_heads * self.plan.cache.tokens_per_block * declared.head_size
        return int(elements * self._dtype.itemsize)

    def _compile(self, graph: Graph, checkpoint: Checkpoint) -> Program:
        if checkpoint.is_packed:
            raise ConfigError(
                "the torch back end cannot run a saved model, which is packed for CPUs; load what "
                "it was saved from, or use device='cpu' and backend='cpu'"
            )
        with self._fitting("the model's weights"):
            lowering = Lowering(self, checkpoint, self._flashinfer, self._weights, self._shard)
            self._programs.append(TorchProgram(graph, lowering, self.layout.block, self._ahead))
        return self._programs[-1]

    def pack_adapter(self, changes: Mapping[Weight, LowRank]) -> dict[Matrix, DeviceLowRank]:
        packed = {}
        with self._fitting("an adapter"):
            for matrix in self.packed:
                if change := LowRank.of_parts(matrix.parts, changes):
                    own = change.transformed([("rows", [*chain(*self._shard.rows(matrix))])])
                    packed[matrix] = DeviceLowRank.of(own, self._device, self._dtype)
        return packed

    def update(self, checkpoint: Checkpoint, names: Collection[str]) -> None:
        self._ahead.forget()
        self._weights.update(checkpoint, names)

    def open_pool(self, step_rows: int) -> int:
        if self._flashinfer and self._flashinfer.layers:
            self.kernels, self.numerics["flashinfer"] = "flashinfer", self._flashinfer.version
        elif self._flashinfer:
            warnings.warn(
                "FlashInfer can run no layer of this model, so the Triton kernel runs them all: it "
                f"takes heads of size {HEAD_SIZES}, and no sinks or bias by distance",
                stacklevel=4,
            )
        warms_up = step_rows > 0 and _warms_up(self.plan)
        with self._fitting("a step beside the model's weights"):
            room = self._measure_room(step_rows) if warms_up else usable_memory()
            self.memory = self._shard.least(room, self._device) * self._page_parts
        count = self._count_pages()
        with self._fitting("the KV pool"):
            self._allocate(count, step_rows * warms_up)
            if self._on_gpu:
                self.pool.zero_()  # FlashInfer multiplies by what lies before a window.
            self._transfers = Transfers(self.pool)
        return count

    def _measure_room(self, step_rows: int) -> int:
        """What is free, less the peak of the graphs and the largest step on a pool of one page."""
        decoder, *others = self._programs

        def work() -> None:
            self._allocate(1, step_rows)
            outputs = decoder.run(made_up_batch(decoder, self.layout, min(step_rows, MOST_ROWS)))
            if not outputs or "logits" not in decoder.graph.results:
                return
            rows = range(min(step_rows, sampling.ROWS_AT_ONCE))
            self.sample(
                outputs.logits, [SampleParams(n, 1.0, 0, 0.5, 0.0, 0, 0, 0, True) for n in rows]
            )
            self.score(outputs.logits, rows, [0] * len(rows), [1] * len(rows))

        peak = memory.peak_bytes(work)
        for program in others:  # An encoder's inputs differ too much to keep room for the largest.
            for rows in (*TILES, 2 * max(TILES)):
                program.start(made_up_batch(program, self.layout, rows))
                program.resume(math.inf)
                program.stop()
        self._allocate(0, 0)
        free = memory.free_bytes()
        logger.info("a step takes up to %.2f of the free %.2f GB", peak / 1e9, free / 1e9)
        return max(free // 2, free - peak)

    def _allocate(self, pages: int, step_rows: int) -> None:
        """Also captures the graphs of such steps, largest first, so that all fit in its memory."""
        self._ahead.forget()
        elements = self.layout.page_bytes // self._page_parts // self._dtype.itemsize
        shape, decoder = (pages, elements), self._programs[0]
        self.pool = torch.empty(shape, dtype=self._dtype, device=self._device)
        for program in self._programs:  # FlashInfer plans each step on the host.
            program.attach(self.pool, program is decoder and self.kernels != "flashinfer")
        for rows in graph_sizes(step_rows):
            decoder.run(made_up_batch(decoder, self.layout, rows))

    def host_memory(self, size: int) -> memoryview | None:
        if size > usable_memory():
            raise ConfigError(
                f"host_cache_size={size} is more than the {usable_memory() / 1e9:.1f} GB "
                "that this process may use"
            )
        try:
            return host_memory(size, pinned=self._on_gpu)
        except (MemoryError, RuntimeError) as error:
            raise ConfigError(f"cannot pin host_cache_size={size} bytes: {error}") from None

    def measure(self, format: str | None) -> float:
        device = self.plan.device
        return (
            limits.measure_operations(device, format)
            if format
            else limits.measure_bandwidth(device)
        )

    def copy_page(self, source: int, destination: int) -> None:
        self._ahead.forget()
        self.pool[destination].copy_(self.pool[source])

    def export_pages(self, pages: Sequence[int]) -> list[memoryview]:
        return self._transfers.export_pages(pages)

    def import_pages(self, pages: Sequence[int], fill: Callable[[list[memoryview]], bool]) -> bool:
        self._ahead.forget()
        return self._transfers.import_pages(pages, fill)

    def copy_to_host(self, pages: Sequence[int], slots: Sequence[memoryview]) -> None:
        self._transfers.copy_to_host(pages, slots)

    def copy_from_host(self, pages: Sequence[int], slots: Sequence[memoryview]) -> None:
        self._ahead.forget()
        self._transfers.copy_from_host(pages, slots)

    def penalize(self, logits: Logits, row: int, penalty: Penalty) -> None:
        self._own(logits).penalize(row, penalty)

    def sample(self, logits: Logits, draws: Sequence[SampleParams]) -> list[int]:
        with memory.raising_memory_error():
            return sampling.sample(self._own(logits), draws, self._ahead.fetch) if draws else []

    def score(
        self, logits: Logits, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprobs]:
        return sampling.score(self._own(logits), rows, tokens, top)

    def cancel(self) -> None:
        for program in self._programs:
            program.cancelled = True

    def _own(self, logits: Logits) -> DeviceLogits:
        if isinstance(logits, DeviceLogits):
            return logits
        return DeviceLogits.on_host(logits[:], self._device)

    @contextmanager
    def _fitting(self, what: str) -> Iterator[None]:
        try:
            # The engine's thread could not write to what a caller's inference mode has made.
            with torch.inference_mode(False):
                yield
        except (torch.OutOfMemoryError, MemoryError):
            if not self._on_gpu:
                raise
            total = torch.cuda.mem_get_info()[1] / 1e9
            raise ConfigError(f"there is no room for {what} in the GPU's {total:.0f} GB") from None


def _check(plan: BackendPlan) -> str:
    """Refuses what this back end lacks. Returns the name of the architecture."""
    if plan.cache.dtype != "auto":
        raise ConfigError(
            f"KvCacheConfig.dtype={plan.cache.dtype!r} is not supported on the torch back end; "
            "leave it out, or use device='cpu' and backend='cpu'"
        )
    if plan.device == "cpu":
        if not INTERPRETED:
            raise ConfigError(
                "backend='torch' needs a CUDA GPU; to test it without one, set TRITON_INTERPRET=1"
            )
        return "the interpreter"
    if INTERPRETED:
        raise ConfigError("TRITON_INTERPRET is set, which goes only with device='cpu'")
    if current := torch.cuda.current_device():  # Each of the engine's threads starts on device 0.
        raise ConfigError(
            f"PyTorch's current device is {current}, and the engine runs on the first visible GPU; "
            "choose one with CUDA_VISIBLE_DEVICES instead of torch.cuda.set_device"
        )
    if (found := torch.cuda.get_device_capability()) < _OLDEST_ARCHITECTURE:
        raise ConfigError(
            f"this GPU's compute capability is {found[0]}.{found[1]}, and the kernels need 8.0; "
            "use device='cpu'"
        )
    toolchain.check_compiler()
    return f"sm_{found[0]}{found[1]}"


def _warms_up(plan: BackendPlan) -> bool:
    """The interpreter compiles nothing, and would take minutes over the largest step."""
    return plan.device == "cuda"
