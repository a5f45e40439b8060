"""Chooses a device and a back end. PyTorch is imported only where it may be used."""

import os
from importlib.util import find_spec
from typing import NamedTuple

from echoic.backends.base import Backend
from echoic.errors import ConfigError

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # The second is WSL's.
_INSTALL = 'pip install ".[cuda]"'


class Placement(NamedTuple):
    device: str
    backend: str

    def load_on(self, ranks: int) -> type[Backend]:
        if ranks == 1:
            return self.load
        if self.backend == "cpu":
            raise ConfigError(
                f"tensor_parallel_size={ranks} needs as many GPUs; on a CPU, threads share the work"
            )
        from echoic.backends.torch.parallel import ParallelBackend

        return ParallelBackend

    @property
    def load(self) -> type[Backend]:
        if self.backend == "cpu":
            from echoic.backends.cpu import CpuBackend

            return CpuBackend
        from echoic.backends.torch import TorchBackend

        return TorchBackend


def place(device: str = "auto", backend: str = "auto") -> Placement:
    if backend == "cpu" and device == "cuda":
        raise ConfigError("device='cuda' needs backend='torch', not 'cpu'")
    if backend == "torch" or device == "cuda":
        asked = "backend='torch'" if backend == "torch" else "device='cuda'"
        if missing := _missing_packages():
            raise ConfigError(f"{asked} needs {' and '.join(missing)}: {_INSTALL}")
    if backend == "cpu" or device == "cpu" or not has_gpu():
        if device == "cuda":
            raise ConfigError("device='cuda', but PyTorch finds no CUDA GPU")
        return Placement("cpu", "torch" if backend == "torch" else "cpu")
    return Placement("cuda", "torch")


def has_gpu() -> bool:
    if not any(map(os.path.exists, _DRIVER_FILES)) or _missing_packages():
        return False
    import torch

    return bool(torch.cuda.is_available())


def _missing_packages() -> list[str]:
    return [name for name in ("torch", "triton") if find_spec(name) is None]
