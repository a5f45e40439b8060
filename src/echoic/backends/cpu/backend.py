"""The back end for CPUs: each graph becomes a native program, which a step replays in one call."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

from numpy.typing import NDArray

from echoic.backends.base import Backend, BackendPlan
from echoic.backends.cpu import _native, limits
from echoic.backends.cpu.kernels import NUMERICS_VERSION, choose_kernels
from echoic.backends.cpu.lowering import LOWERINGS, Lowering
from echoic.backends.cpu.packing import Packing
from echoic.backends.cpu.program import CpuProgram
from echoic.errors import ConfigError
from echoic.graph.adapters import LowRank
from echoic.graph.batch import Logits, SampleParams, TokenLogprobs
from echoic.graph.graph import Graph
from echoic.graph.storage import KV
from echoic.graph.weights import Checkpoint, DType, Floats, Quantization, Weight
from echoic.settings.machine import usable_cores, usable_memory

logger = logging.getLogger("echoic")

_GUESSED_MULTIPLIES_PER_THREAD = 25e9


class CpuBackend(Backend):
    name, page_format, lowerings = "cpu", "cpu 1", LOWERINGS
    max_head_size, most_step_tokens = _native.MAX_HEAD_SIZE, 1024

    def __init__(self, plan: BackendPlan, beside: Backend | None = None) -> None:
        self._format = _native.Format[
            plan.dtype if plan.cache.dtype == "auto" else plan.cache.dtype
        ]
        super().__init__(plan)
        self.kernels, self.threads = choose_kernels(), plan.threads or usable_cores()
        self.memory = usable_memory()
        self.multiplies_per_second = _GUESSED_MULTIPLIES_PER_THREAD * self.threads
        self.numerics = {"backend": "cpu", "kv": self._format.name, "version": NUMERICS_VERSION}
        logger.info("running the %s kernels on %d threads", self.kernels, self.threads)
        self.device: _native.Device = (
            beside.device
            if isinstance(beside, CpuBackend)
            else _native.Device(self.kernels, self.threads)
        )
        self._programs: list[CpuProgram] = []
        self._page_count, layout = self._count_pages(), self.layout
        widest = max(layout.kinds, key=lambda kind: kind.layer_bytes)
        shape = widest.layers_per_page, widest.kv_heads, widest.head_size, layout.block
        try:  # Only address space, until a page is first used.
            self.pool = _native.Pages(self._format, self._page_count, *shape)
        except MemoryError:
            gigabytes = self._page_count * layout.page_bytes / 1e9
            raise ConfigError(f"cannot reserve {gigabytes:.1f} GB for the KV pool") from None

    @classmethod
    def check_fit(
        cls,
        name: str,
        graphs: Sequence[Graph],
        dtype: DType,
        quantization: Quantization | None,
        scheme: str = "",
    ) -> None:
        packing = Packing(dtype, quantization, scheme)
        packing.check_fit(name, graphs)
        packing.warn_of_widening(name, graphs)

    def export_matrices(self) -> dict[str, NDArray[Any]]:
        """Scales come last, so that each matrix starts a cache line."""
        natives = {piece.name: own for whole in self.packed.values() for piece, own in whole}
        scales = {f"scales {name}": own.scales for name, own in natives.items() if len(own.scales)}
        return {name: own.memory for name, own in natives.items()} | scales

    def _layer_bytes(self, declared: KV) -> int:
        shape = declared.kv_heads, declared.head_size, self.plan.cache.tokens_per_block
        return _native.Pages(self._format, 1, 1, *shape).page_bytes

    def _compile(self, graph: Graph, checkpoint: Checkpoint) -> CpuProgram:
        self._programs.append(CpuProgram(self._lowering(checkpoint).lower(graph), graph))
        return self._programs[-1]

    def _lowering(self, checkpoint: Checkpoint) -> Lowering:
        return Lowering(self, self.device, self.pool, checkpoint)

    def pack_adapter(self, changes: Mapping[Weight, LowRank]) -> _native.Adapter:
        adapter = _native.Adapter()
        format = _native.Format["bfloat16" if self.plan.dtype == "bfloat16" else "float32"]
        for piece, native in (pair for whole in self.packed.values() for pair in whole):
            if change := LowRank.of_parts(piece.parts, changes):
                adapter.add(native, format, *change)
        return adapter

    def update(self, checkpoint: Checkpoint, names: Collection[str]) -> None:
        self._lowering(checkpoint).repack(names)
        for program in self._programs:  # A recording holds copies of the small weights.
            program.native = self._lowering(checkpoint).lower(program.graph)

    def open_pool(self, step_rows: int) -> int:
        return self._page_count

    def copy_page(self, source: int, destination: int) -> None:
        self.pool.copy(source, destination)

    def export_pages(self, pages: Sequence[int]) -> list[memoryview]:
        return [self.pool.memory(page).data for page in pages]

    def import_pages(self, pages: Sequence[int], fill: Callable[[list[memoryview]], bool]) -> bool:
        return fill(self.export_pages(pages))

    def sample(self, logits: Logits, draws: Sequence[SampleParams]) -> list[int]:
        return self.device.sample(cast(Floats, logits), draws)

    def score(
        self, logits: Logits, rows: Sequence[int], tokens: Sequence[int], top: Sequence[int]
    ) -> list[TokenLogprobs]:
        scores = self.device.score(cast(Floats, logits), rows, tokens, top)
        return list(map(TokenLogprobs._make, scores))

    def cancel(self) -> None:
        for program in self._programs:
            program.native.cancel()

    def measure(self, format: str | None) -> float:
        if format is None:
            return limits.measure_bandwidth(self.kernels, self.threads)
        return limits.measure_operations(self.kernels, self.threads, format)
