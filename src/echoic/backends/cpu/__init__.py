"""The CPU back end."""

from echoic.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
