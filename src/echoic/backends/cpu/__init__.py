"""The CPU back end."""

from echoic.backends.cpu.backend import CpuBackend
from echoic.backends.cpu.limits import measure_bandwidth, measure_operations

__all__ = ["CpuBackend", "measure_bandwidth", "measure_operations"]
