"""`Backend` for PyTorch."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton

from echoic.backends.loading import BackendPlan, LoadedBackend, count_pages, cross_batch
from echoic.backends.machine import usable_memory
from echoic.backends.torch import limits, memory, sampling, toolchain, warm_up
from echoic.backends.torch.encoder import TorchEncoder
from echoic.backends.torch.flashinfer_attention import HEAD_SIZES, FlashInfer
from echoic.backends.torch.graphs import Graphs, graph_sizes
from echoic.backends.torch.kernels import NUMERICS_VERSION
from echoic.backends.torch.kernels.attention import MAX_HEAD_SIZE, attending_rows
from echoic.backends.torch.kernels.common import INTERPRETED
from echoic.backends.torch.recorder import Recorder
from echoic.backends.torch.sampling import DeviceLogits
from echoic.backends.torch.step import Step, cut
from echoic.backends.torch.transfers import Transfers, host_memory
from echoic.errors import ConfigError
from echoic.graph.ops import Batch, Floats, Logits, Ops, SampleParams, Tensor, TokenLogprobs

logger = logging.getLogger("echoic")

_OLDEST_ARCHITECTURE = 8, 0


class TorchBackend:
    page_layout = "torch 1"
    kernels = "triton"
    threads = 1
    most_step_tokens = 4096
    memory = 0

    def __init__(self, plan: BackendPlan, beside: LoadedBackend | None = None) -> None:
        self._plan = plan
        self._device, self._dtype = torch.device(plan.device), getattr(torch, plan.dtype)
        self._on_gpu = plan.device == "cuda"
        self._warms_up = _warms_up(plan)
        self._encoder: TorchEncoder | None = None
        architecture = _check(plan)
        logger.info("running Triton %s on %s", triton.__version__, architecture)
        self.multiplies_per_second = 50e12 if self._on_gpu else 1e9
        layout, flashinfer = plan.layout, None
        with self._fitting("the model's weights"):
            if plan.attention == "FLASHINFER":
                flashinfer = FlashInfer(layout, plan.head_size, self._device, self._dtype)
            recorder = Recorder(
                plan.forward, self._device, self._dtype, plan.head_size, layout, flashinfer
            )
        self._program = recorder.program
        self._tile_rows = attending_rows(recorder.heads, plan.kv_heads, self._dtype)
        self._page_shape = layout.layers_per_page, 2, plan.kv_heads, layout.block, plan.head_size
        self.cost = recorder.tally.cost(int(np.prod(self._page_shape)) * self._dtype.itemsize)
        self.numerics: dict[str, Any] = {
            "backend": "torch",
            "version": NUMERICS_VERSION,
            "architecture": architecture,
            "torch": str(torch.__version__),
            "triton": triton.__version__,
        }
        if self._on_gpu:
            self.numerics |= toolchain.describe(int(architecture.removeprefix("sm_")))
        if flashinfer and flashinfer.layers:
            self.kernels, self.numerics["flashinfer"] = "flashinfer", flashinfer.version
        elif flashinfer:
            warnings.warn(
                "FlashInfer can run no layer of this model, so the Triton kernel runs them all: it "
                f"takes heads of size {HEAD_SIZES}, and no sinks or bias by distance",
                stacklevel=4,
            )
        self._cancelled = False

    def add_encoder(
        self, forward: Callable[[Ops], Tensor], heads: int, head_size: int
    ) -> TorchEncoder:
        _check_head_size(head_size)
        with self._fitting("the encoder's weights"):
            encoder = TorchEncoder(forward, self._device, self._dtype, heads, head_size)
        self.cost, self._encoder = self.cost.plus(encoder.weight_bytes), encoder
        return encoder

    def add_cross_writer(self, forward: Callable[[Ops], Tensor]) -> None:
        with self._fitting("the encoder's weights"):
            recorder = Recorder(forward, self._device, self._dtype, self._plan.head_size)
        self._cross_writer = recorder.program
        self.cost = self.cost.plus(recorder.tally.weight_bytes)

    def open_pool(self, step_rows: int) -> int:
        with self._fitting("a step beside the model's weights"):
            self.memory = self._measure_room(step_rows) if self._warms_up else usable_memory()
        count = count_pages(self._plan, self.cost.page_bytes, self.memory)
        with self._fitting("the KV pool"):
            self._allocate(count)
            if self._warms_up:
                self._capture_graphs(step_rows)
                self.pool.zero_()  # FlashInfer multiplies by what lies before a window.
            self._transfers = Transfers(self.pool)
        return count

    def _measure_room(self, step_rows: int) -> int:
        """What is free, less the peak of the graphs and the largest step on a pool of one page."""

        def work() -> None:
            self._allocate(1)
            self._capture_graphs(step_rows)
            self._run_largest_step(min(step_rows, warm_up.MOST_ROWS))

        peak = memory.peak_bytes(work)
        if self._encoder:  # Its inputs differ too much in size to keep room for the largest.
            encoded = self._encoder.warm_up()
            if self._plan.layout.crosses:
                self.write_cross(encoded, [0] * len(encoded) * len(self._plan.layout.layers))
        del self.pool, self._graphs
        free = memory.free_bytes()
        logger.info("a step takes up to %.2f of the free %.2f GB", peak / 1e9, free / 1e9)
        return max(free // 2, free - peak)

    def _allocate(self, pages: int) -> None:
        self.pool = torch.empty((pages, *self._page_shape), dtype=self._dtype, device=self._device)
        self._graphs = Graphs(self._program, self.pool, self._tile_rows)

    def _capture_graphs(self, step_rows: int) -> None:
        """Largest first, so that the others fit in its memory."""
        for rows in graph_sizes(step_rows):
            self._run(warm_up.made_up_batch(self._plan.layout, rows))

    def _run_largest_step(self, rows: int) -> None:
        if rows:
            logits = self._run_in_halves(warm_up.made_up_batch(self._plan.layout, rows))
            some = range(min(rows, sampling.ROWS_AT_ONCE))
            self.sample(logits, [(row, 1.0, 0, 0.5, 0.0, 0, 0, 0, True) for row in some])
            self.score(logits, some, [0] * len(some), [1] * len(some))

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

    def measure_bandwidth(self) -> float:
        return limits.measure_bandwidth(self._plan.device)

    def measure_operations(self, format: str) -> float:
        return limits.measure_operations(self._plan.device, format)

    def forward(self, batch: Batch) -> Logits | None:
        if self._cancelled:
            return None
        logits = self._run_in_halves(batch)
        if self._on_gpu:  # The engine paces itself by how long this call takes.
            torch.cuda.current_stream().synchronize()
        return logits

    def _run_in_halves(self, batch: Batch) -> DeviceLogits:
        """The halves' logits wait on the host, since they may be what there was no room for."""

        def run(rows: Sequence[int]) -> list[torch.Tensor]:
            if len(rows) == len(batch.tokens):
                return [self._run(batch)]
            return [self._run(cut(batch, rows[0], rows[-1] + 1)).to("cpu", copy=True)]

        parts = memory.in_halves(run, range(len(batch.tokens)))
        if len(parts) == 1:
            return DeviceLogits(parts[0])
        logger.warning("out of GPU memory: ran %d rows in %d parts", len(batch.tokens), len(parts))
        return DeviceLogits.on_host(torch.cat(parts).numpy(), self._device)

    def _run(self, batch: Batch) -> torch.Tensor:
        # FlashInfer plans each step on the host.
        logits = None if self.kernels == "flashinfer" else self._graphs.run(batch)
        if logits is None:
            logits = self._program.run(Step.of(batch, self.pool, self._tile_rows))
        return logits

    def write_cross(self, encoded: Floats, pages: list[int]) -> None:
        batch = cross_batch(encoded, pages, self._plan.layout)
        try:
            self._cross_writer.run(Step.of(batch, self.pool, self._tile_rows))
        except torch.OutOfMemoryError:
            raise MemoryError from None

    def copy_page(self, source: int, destination: int) -> None:
        self.pool[destination].copy_(self.pool[source])

    def export_pages(self, pages: Sequence[int]) -> list[memoryview]:
        return self._transfers.export_pages(pages)

    def import_pages(self, pages: Sequence[int], fill: Callable[[list[memoryview]], bool]) -> bool:
        return self._transfers.import_pages(pages, fill)

    def sample(self, logits: Logits, draws: Sequence[SampleParams]) -> list[int]:
        return sampling.sample(self._own(logits), draws) if draws else []

    def score(
        self, logits: Logits, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprobs]:
        return sampling.score(self._own(logits), rows, tokens, top)

    def cancel(self) -> None:
        self._cancelled = True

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
    for name, value in (
        ("quantization", plan.quantization),
        ("KvCacheConfig.dtype", None if plan.cache.dtype == "auto" else plan.cache.dtype),
    ):
        if value:
            raise ConfigError(
                f"{name}={value!r} is not supported on the torch back end; leave it out, or use "
                "device='cpu' and backend='cpu'"
            )
    _check_head_size(plan.head_size)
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


def _check_head_size(size: int) -> None:
    if size > MAX_HEAD_SIZE:
        raise ConfigError(f"head_dim={size} is past the torch back end's limit of {MAX_HEAD_SIZE}")
