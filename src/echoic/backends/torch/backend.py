"""`Backend` for PyTorch."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
import triton

from echoic.backends.cpu.machine import usable_memory
from echoic.backends.loading import BackendPlan, LoadedBackend, count_pages, cross_batch
from echoic.backends.torch import limits, sampling
from echoic.backends.torch.encoder import TorchEncoder
from echoic.backends.torch.flashinfer_attention import HEAD_SIZES, FlashInfer
from echoic.backends.torch.graphs import Graphs
from echoic.backends.torch.kernels import NUMERICS_VERSION
from echoic.backends.torch.kernels.attention import MAX_HEAD_SIZE, attending_rows
from echoic.backends.torch.kernels.common import INTERPRETED
from echoic.backends.torch.recorder import Recorder
from echoic.backends.torch.sampling import DeviceLogits
from echoic.backends.torch.step import Step, to_device
from echoic.backends.torch.transfers import Transfers, host_memory
from echoic.errors import ConfigError
from echoic.ops import Batch, Draw, Floats, Logits, Ops, Score, Tensor

logger = logging.getLogger("echoic")

_OLDEST_ARCHITECTURE = 8, 0
_SCRATCH_ROWS = 2048  # Of logits: as much as the graphs and the sampler take.


class TorchBackend:
    page_layout = "torch 1"
    kernels = "triton"
    threads = 1
    most_step_tokens = 4096

    def __init__(self, plan: BackendPlan, beside: LoadedBackend | None = None) -> None:
        self._plan = plan
        self._device, self._dtype = torch.device(plan.device), getattr(torch, plan.dtype)
        self._on_gpu = plan.device == "cuda"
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
        self._tile_rows = attending_rows(recorder.heads, plan.kv_heads)
        self._page_shape = layout.layers_per_page, 2, plan.kv_heads, layout.block, plan.head_size
        self.cost = recorder.tally.cost(int(np.prod(self._page_shape)) * self._dtype.itemsize)
        self.numerics: dict[str, Any] = {
            "backend": "torch",
            "version": NUMERICS_VERSION,
            "architecture": architecture,
            "torch": str(torch.__version__),
            "triton": triton.__version__,
        }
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
        self.cost = self.cost.plus(encoder.weight_bytes)
        return encoder

    def add_cross_writer(self, forward: Callable[[Ops], Tensor]) -> None:
        with self._fitting("the encoder's weights"):
            recorder = Recorder(forward, self._device, self._dtype, self._plan.head_size)
        self._cross_writer = recorder.program
        self.cost = self.cost.plus(recorder.tally.weight_bytes)

    @cached_property
    def memory(self) -> int:
        """What is free, less the room for a step in which every row needs logits."""
        if not self._on_gpu:
            return usable_memory()
        torch.cuda.empty_cache()
        free = int(torch.cuda.mem_get_info()[0])
        rows = (self._plan.step_tokens or self.most_step_tokens) + _SCRATCH_ROWS
        return max(free // 2, free - 4 * rows * max(self._program.widths))

    def open_pool(self) -> int:
        count = count_pages(self._plan, self.cost.page_bytes, self.memory)
        with self._fitting("the KV pool"):
            self.pool = torch.empty(
                (count, *self._page_shape), dtype=self._dtype, device=self._device
            )
            if self._on_gpu:
                self.pool.zero_()  # FlashInfer multiplies by what lies before a window.
            self._graphs = Graphs(self._program, self.pool, self._tile_rows)
            self._transfers = Transfers(self.pool)
        return count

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
        # FlashInfer plans each step on the host.
        logits = None if self.kernels == "flashinfer" else self._graphs.run(batch)
        if logits is None:
            logits = self._program.run(Step.of(batch, self.pool, self._tile_rows))
        if self._on_gpu:  # The engine paces itself by how long this call takes.
            torch.cuda.current_stream().synchronize()
        return DeviceLogits(logits)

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

    def sample(self, logits: Logits, draws: Sequence[Draw]) -> list[int]:
        return sampling.sample(self._own(logits), draws) if draws else []

    def score(
        self, logits: Logits, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[Score]:
        return sampling.score(self._own(logits), rows, tokens, top)

    def cancel(self) -> None:
        self._cancelled = True

    def _own(self, logits: Logits) -> DeviceLogits:
        if isinstance(logits, DeviceLogits):
            return logits
        return DeviceLogits(to_device(logits[:], self._device))

    @contextmanager
    def _fitting(self, what: str) -> Iterator[None]:
        try:
            # The engine's thread could not write to what a caller's inference mode has made.
            with torch.inference_mode(False):
                yield
        except torch.OutOfMemoryError:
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
    return f"sm_{found[0]}{found[1]}"


def _check_head_size(size: int) -> None:
    if size > MAX_HEAD_SIZE:
        raise ConfigError(f"head_dim={size} is past the torch back end's limit of {MAX_HEAD_SIZE}")
