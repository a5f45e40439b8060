"""The least time that some work could take on this machine."""

import resource
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from echoic.graph.weights import STORAGE
from echoic.llm import LLM, client_of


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
        cost, layout = (info := client_of(llm).info).cost, info.layout
        rows, seen, key_bytes = (end - start) * streams, 0, 0.0
        for kind in layout.all_kinds:
            ranges = map(kind.rule.keys, range(start, end))
            keys = sum(own.lead_end + own.end - own.begin for own in ranges) * streams
            seen += (keys := kind.layers * (rows * source if kind is layout.cross else keys))
            key_bytes += keys * kind.layer_bytes / layout.block
        state_bytes = layout.state_bytes * streams
        return cls(
            steps * (cost.step_bytes + state_bytes + key_bytes / (end - start)),
            2 * (rows * cost.multiplies + streams * steps * cost.output_multiplies),
            4 * seen * cost.query_width,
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
        client, dtype = client_of(llm), client_of(llm).info.dtype
        weights = "float32" if "fp8" in (own := client.info.weights) else own
        # The blocks of quantized files multiply with the instructions of these two.
        if weights not in (*STORAGE, "int8"):
            weights = "int8" if weights in ("Q8_0", "IQ4_NL", "IQ4_XS") else "int4"
        formats = (None, "float32", weights, dtype)
        rates = {format: client.measure(format) for format in set(formats)}
        return cls(*map(rates.__getitem__, formats))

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
