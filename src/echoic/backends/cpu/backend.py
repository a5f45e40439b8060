"""`Backend` for the CPU: replays the recorded program, one native call for each step."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from echoic.attention import PageLayout
from echoic.backends.cpu import _native
from echoic.backends.cpu.arrays import padded_rows
from echoic.backends.cpu.encoder import CpuEncoder
from echoic.backends.cpu.kernels import NUMERICS_VERSION, choose_kernels
from echoic.backends.cpu.machine import usable_cores, usable_memory
from echoic.backends.cpu.recorder import Recorder
from echoic.config import KvCacheConfig
from echoic.errors import ConfigError
from echoic.ops import Batch, Draw, DType, Floats, ModelCost, Ops, Quantization, Score, Tensor

logger = logging.getLogger("echoic")

DEFAULT_MEMORY_FRACTION = 0.25
_MAX_PAGES = 2**31 - 1


class CpuBackend:
    page_layout = "cpu 1"
    """Raise it whenever the bytes of a page change their meaning."""

    def __init__(
        self,
        forward: Callable[[Ops], Tensor],
        layout: PageLayout,
        *,
        kv_heads: int,
        head_size: int,
        dtype: DType,
        quantization: Quantization | None,
        cache: KvCacheConfig,
        threads: int | None,
        device: _native.Device | None = None,
    ) -> None:
        """`device` is another back end's, whose threads this one is to share."""
        if head_size > _native.MAX_HEAD_SIZE:
            raise ConfigError(f"head_dim={head_size} is past the limit of {_native.MAX_HEAD_SIZE}")
        self.kernels = choose_kernels()
        self.threads = threads or usable_cores()
        logger.info("running the %s kernels on %d threads", self.kernels, self.threads)
        self.device = device or _native.Device(self.kernels, self.threads)

        kv_format = _native.Format[dtype if cache.dtype == "auto" else cache.dtype]
        shape = (layout.layers_per_page, kv_heads, head_size, layout.block)
        page_bytes = _native.Pages(kv_format, 1, *shape).page_bytes
        self.page_count = _page_count(cache, layout, page_bytes)
        try:
            self.pages = _native.Pages(kv_format, self.page_count, *shape)
        except MemoryError:
            gigabytes = self.page_count * page_bytes / 1e9
            raise ConfigError(f"cannot reserve {gigabytes:.1f} GB for the KV pool") from None

        recorder = Recorder(self.device, self.pages, layout.place, dtype, quantization)
        recorder.cross_kind = len(layout.kinds)
        self._layout = layout
        self._program = recorder.program
        self._program.finish(forward(recorder))
        self.cost = ModelCost(
            recorder.weight_bytes,
            recorder.step_bytes,
            recorder.multiplies,
            recorder.output_multiplies,
            page_bytes,
        )
        self.numerics = {"backend": "cpu", "kv": kv_format.name, "version": NUMERICS_VERSION}
        """All that the back end adds to a fingerprint."""
        self._formats = dtype, quantization
        self._width = self._program.result_width
        self._logits = padded_rows(1, self._width)

    def add_encoder(
        self, forward: Callable[[Ops], Tensor], heads: int, head_size: int
    ) -> CpuEncoder:
        encoder = CpuEncoder(self.device, forward, heads, head_size, *self._formats)
        self.cost = replace(self.cost, weight_bytes=self.cost.weight_bytes + encoder.weight_bytes)
        return encoder

    def add_cross_writer(self, forward: Callable[[Ops], Tensor]) -> None:
        """`forward` takes an encoder's output as its features, and returns no rows."""
        recorder = Recorder(self.device, self.pages, self._layout.place, *self._formats)
        self._cross_writer = recorder.program
        self._cross_writer.finish(forward(recorder))
        self.cost = replace(self.cost, weight_bytes=self.cost.weight_bytes + recorder.weight_bytes)

    def write_cross(self, encoded: Floats, pages: list[int]) -> None:
        rows, writer = len(encoded), self._cross_writer
        kinds = [([(0, 0, 0, 0)] * rows, [(pages, 0, 0)], self._layout.pages_per_full_block)]
        result = padded_rows(0, writer.result_width)
        writer.run([0] * rows, [0] * rows, [(0, 0, rows)], kinds, [], result, encoded)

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

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[int]:
        return self.device.sample(logits, draws)

    def score(
        self, logits: Floats, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[Score]:
        return self.device.score(logits, rows, tokens, top)

    def cancel(self) -> None:
        self._program.cancel()


def _page_count(cache: KvCacheConfig, layout: PageLayout, page_bytes: int) -> int:
    """The smaller of the user's two limits. A lone `max_tokens` is not cut by the default one."""
    memory, per_block = usable_memory(), layout.pages_per_position_block
    block_bytes = per_block * page_bytes
    blocks = int(memory * (cache.memory_fraction or DEFAULT_MEMORY_FRACTION)) // block_bytes
    if cache.max_tokens is not None:
        wanted = -(-cache.max_tokens // layout.block)
        blocks = min(blocks, wanted) if cache.memory_fraction else wanted
    if blocks == 0:
        raise ConfigError(
            f"free_memory_fraction={cache.memory_fraction} leaves no room for one block "
            f"of {block_bytes} bytes"
        )
    if blocks * block_bytes > memory:
        raise ConfigError(
            f"KvCacheConfig.max_tokens={cache.max_tokens} needs {blocks * block_bytes / 1e9:.1f} "
            f"GB, and this process may use {memory / 1e9:.1f} GB"
        )
    return min(blocks, _MAX_PAGES // per_block) * per_block
