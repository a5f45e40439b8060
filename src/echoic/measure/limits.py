"""The least time that some work could take on this machine."""

import resource
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from echoic.llm import LLM


@dataclass(frozen=True)
class Work:
    bytes_read: float = 0
    weight_operations: float = 0
    attention_operations: float = 0

    @classmethod
    def of(cls, llm: LLM, start: int, end: int, streams: int, steps: int, source: int = 0) -> Self:
        """Computing positions `start` to `end` of each stream, in so many steps in all.

        Each also attends to the `source` positions of an encoder's output.
        """
        parts = llm._parts
        cost, config, layout = parts.cost, parts.model.config, parts.layout
        rows = (end - start) * streams
        seen = streams * sum(
            layout.layers.count(kind) * (lead_end + stop - begin)
            for kind in layout.kinds
            for lead_end, begin, stop, _ in map(kind.keys, range(start, end))
        )
        seen += rows * len(layout.layers) * source
        key_bytes = cost.page_bytes / layout.layers_per_page / layout.block
        return cls(
            steps * (cost.step_bytes + key_bytes * seen / (end - start)),
            2 * (rows * cost.multiplies + streams * steps * cost.output_multiplies),
            4 * seen * config.heads * config.head_size,
        )


@dataclass(frozen=True)
class Limits:
    """Each is a rate a second."""

    bandwidth: float
    fma: float
    weight_operations: float
    """With the instructions that multiply by this model's weights, which may beat FMA."""
    attention_operations: float

    @classmethod
    def measure(cls, llm: LLM) -> Self:
        backend, dtype = llm._parts.backend(), llm._parts.dtype
        assert backend is not None
        formats = ("float32", llm.args.quantization or dtype, dtype)
        rates = {format: backend.measure_operations(format) for format in set(formats)}
        return cls(backend.measure_bandwidth(), *(rates[format] for format in formats))

    def least_seconds(self, work: Work) -> tuple[float, str]:
        """The time, and which limit sets it."""
        arithmetic = (
            work.weight_operations / self.weight_operations
            + work.attention_operations / self.attention_operations
        )
        return max((work.bytes_read / self.bandwidth, "bandwidth"), (arithmetic, "arithmetic"))


def peak_memory() -> int:
    """The most bytes that this process has held."""
    with suppress(OSError, IndexError):  # On Linux, the other figure starts at the parent's.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
