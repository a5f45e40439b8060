"""`Backend` for the CPU: replays the recorded program, one native call for each step."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, cast

from echoic.backends.cpu import _native, limits
from echoic.backends.cpu.arrays import padded_rows
from echoic.backends.cpu.encoder import CpuEncoder
from echoic.backends.cpu.kernels import NUMERICS_VERSION, choose_kernels
from echoic.backends.cpu.recorder import Recorder
from echoic.backends.loading import BackendPlan, LoadedBackend, count_pages, cross_batch
from echoic.backends.machine import usable_cores, usable_memory
from echoic.errors import ConfigError
from echoic.graph.ops import Batch, Floats, Logits, Ops, SampleParams, Tensor, TokenLogprobs

logger = logging.getLogger("echoic")

_GUESSED_MULTIPLIES_PER_THREAD = 25e9


class CpuBackend:
    page_layout = "cpu 1"
    most_step_tokens = 1024

    def __init__(self, plan: BackendPlan, beside: LoadedBackend | None = None) -> None:
        layout, dtype, head_size = plan.layout, plan.dtype, plan.head_size
        if head_size > _native.MAX_HEAD_SIZE:
            raise ConfigError(f"head_dim={head_size} is past the limit of {_native.MAX_HEAD_SIZE}")
        self.kernels = choose_kernels()
        self.threads = plan.threads or usable_cores()
        self.memory = usable_memory()
        self.multiplies_per_second = _GUESSED_MULTIPLIES_PER_THREAD * self.threads
        logger.info("running the %s kernels on %d threads", self.kernels, self.threads)
        self.device: _native.Device = (
            beside.device
            if isinstance(beside, CpuBackend)
            else _native.Device(self.kernels, self.threads)
        )

        kv_format = _native.Format[dtype if plan.cache.dtype == "auto" else plan.cache.dtype]
        shape = (layout.layers_per_page, plan.kv_heads, head_size, layout.block)
        page_bytes = _native.Pages(kv_format, 1, *shape).page_bytes
        self._page_count = count_pages(plan, page_bytes, self.memory)
        try:
            self.pages = _native.Pages(kv_format, self._page_count, *shape)
        except MemoryError:
            gigabytes = self._page_count * page_bytes / 1e9
            raise ConfigError(f"cannot reserve {gigabytes:.1f} GB for the KV pool") from None

        self._formats = dtype, plan.quantization
        recorder = Recorder(self.device, self.pages, layout.place, *self._formats)
        recorder.cross_kind = len(layout.kinds)
        self._layout = layout
        self._program = recorder.program
        self._program.finish(plan.forward(recorder))
        self.cost = recorder.tally.cost(page_bytes)
        self.numerics: dict[str, Any] = {
            "backend": "cpu",
            "kv": kv_format.name,
            "version": NUMERICS_VERSION,
        }
        self._width = self._program.result_width
        self._logits = padded_rows(1, self._width)

    def add_encoder(
        self, forward: Callable[[Ops], Tensor], heads: int, head_size: int
    ) -> CpuEncoder:
        encoder = CpuEncoder(self.device, forward, heads, head_size, *self._formats)
        self.cost = self.cost.plus(encoder.weight_bytes)
        return encoder

    def add_cross_writer(self, forward: Callable[[Ops], Tensor]) -> None:
        recorder = Recorder(self.device, self.pages, self._layout.place, *self._formats)
        self._cross_writer = recorder.program
        self._cross_writer.finish(forward(recorder))
        self.cost = self.cost.plus(recorder.tally.weight_bytes)

    def open_pool(self, step_rows: int) -> int:
        return self._page_count

    def host_memory(self, size: int) -> None:
        return None

    def measure_bandwidth(self) -> float:
        return limits.measure_bandwidth(self.kernels, self.threads)

    def measure_operations(self, format: str) -> float:
        return limits.measure_operations(self.kernels, self.threads, format)

    def write_cross(self, encoded: Floats, pages: list[int]) -> None:
        writer, batch = self._cross_writer, cross_batch(encoded, pages, self._layout)
        writer.run(*batch[:5], padded_rows(0, writer.result_width), encoded)

    def forward(self, batch: Batch) -> Floats | None:
        rows = len(batch.output_rows)
        if rows > len(self._logits):
            self._logits = padded_rows(rows, self._width)
        if not self._program.run(*batch[:5], self._logits[:rows], *batch[5:]):
            return None
        return self._logits[:rows, : self._width]

    def copy_page(self, source: int, destination: int) -> None:
        self.pages.copy(source, destination)

    def export_pages(self, pages: Sequence[int]) -> list[memoryview]:
        return [self.pages.memory(page).data for page in pages]

    def import_pages(self, pages: Sequence[int], fill: Callable[[list[memoryview]], bool]) -> bool:
        return fill(self.export_pages(pages))

    def sample(self, logits: Logits, draws: Sequence[SampleParams]) -> list[int]:
        return self.device.sample(cast(Floats, logits), draws)

    def score(
        self, logits: Logits, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprobs]:
        return self.device.score(cast(Floats, logits), rows, tokens, top)

    def cancel(self) -> None:
        self._program.cancel()
