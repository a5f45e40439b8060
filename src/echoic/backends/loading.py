"""What every back end is made from, and what it offers while an engine is put together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from echoic.config import KvCacheConfig
from echoic.errors import ConfigError
from echoic.graph.attention import PageLayout
from echoic.graph.ops import (
    Backend,
    Batch,
    DType,
    Floats,
    ModelCost,
    Ops,
    Quantization,
    RunningEncoder,
    Tensor,
)

DEFAULT_MEMORY_FRACTIONS = {"cpu": 0.25, "cuda": 0.9}
_MAX_PAGES = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class BackendPlan:
    forward: Callable[[Ops], Tensor]
    layout: PageLayout
    kv_heads: int
    head_size: int
    dtype: DType
    cache: KvCacheConfig
    device: str = "cpu"
    quantization: Quantization | None = None
    attention: str = "auto"
    threads: int | None = None


class LoadedBackend(Backend, Protocol):
    kernels: str
    threads: int
    cost: ModelCost
    numerics: dict[str, Any]
    """All that the back end adds to a fingerprint."""
    page_layout: str
    """Changes whenever the bytes of a page change their meaning."""
    multiplies_per_second: float
    """A guess, which the pacer corrects after one step."""
    most_step_tokens: int
    memory: int
    """The bytes that the pool's fraction is of, once it is open."""

    def add_encoder(
        self, forward: Callable[[Ops], Tensor], heads: int, head_size: int
    ) -> RunningEncoder: ...

    def add_cross_writer(self, forward: Callable[[Ops], Tensor]) -> None:
        """`forward` takes an encoder's output as its features, and returns no rows."""

    def open_pool(self, step_rows: int) -> int:
        """Once all weights are loaded. Gets ready for steps of so many rows; returns the pages."""

    def host_memory(self, size: int) -> memoryview | None:
        """Room for pages that leave the device. None if the pool is on the host itself."""

    def measure_bandwidth(self) -> float:
        """Bytes a second."""

    def measure_operations(self, format: str) -> float:
        """Multiplications plus additions a second."""


def count_pages(plan: BackendPlan, page_bytes: int, memory: int) -> int:
    """The smaller of the user's two limits. A lone `max_tokens` is not cut by the default one."""
    cache, per_block = plan.cache, plan.layout.pages_per_position_block
    block_bytes = per_block * page_bytes
    fraction = cache.memory_fraction or DEFAULT_MEMORY_FRACTIONS[plan.device]
    blocks = int(memory * fraction) // block_bytes
    if cache.max_tokens is not None:
        wanted = -(-cache.max_tokens // plan.layout.block)
        blocks = min(blocks, wanted) if cache.memory_fraction else wanted
    if blocks == 0:
        raise ConfigError(
            f"free_memory_fraction={fraction} leaves no room for one block of {block_bytes} bytes"
        )
    if blocks * block_bytes > memory:
        raise ConfigError(
            f"KvCacheConfig.max_tokens={cache.max_tokens} needs {blocks * block_bytes / 1e9:.1f} "
            f"GB, and this process may use {memory / 1e9:.1f} GB"
        )
    return min(blocks, _MAX_PAGES // per_block) * per_block


def cross_batch(encoded: Floats, pages: list[int], layout: PageLayout) -> Batch:
    """The input of a cross writer."""
    rows = len(encoded)
    kinds = [([(0, 0, 0, 0)] * rows, [(pages, 0, 0)], layout.pages_per_full_block)]
    return Batch([0] * rows, [0] * rows, [(0, 0, rows)], kinds, [], encoded)
