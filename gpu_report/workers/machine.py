"""The versions, the CPU and the GPU. It needs no build, and does without what is missing."""

import os
import platform
import subprocess
from importlib import metadata
from importlib.util import find_spec

from gpu_report.rows import add_row

_PACKAGES = "torch triton transformers numpy tokenizers flashinfer-python scikit-build-core pytest"
_COMMANDS = {
    "Commit": "git describe --always --dirty",
    "C++ compiler": "c++ --version",
    "ptxas on PATH": "ptxas --version",
    "nvidia-smi": "nvidia-smi --query-gpu=name,driver_version,memory.used --format=csv",
}


def fact(name: str, value: object) -> None:
    add_row("Facts", {"Fact": name, "Value": value})


def output_of(command: str) -> str:
    try:
        return subprocess.run(command.split(), capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def describe_gpu() -> None:
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        return fact("No GPU", f"this Python lacks {' and '.join(missing)}")
    import torch

    if not torch.cuda.is_available():
        return fact("No GPU", f"PyTorch {torch.__version__} sees none")
    gpu = torch.cuda.get_device_properties(0)
    return fact("GPU", f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB)")


def main() -> None:
    fact("System", platform.platform())
    fact("Python", platform.python_version())
    for name in _PACKAGES.split():
        fact(name, next((d.version for d in metadata.distributions(name=name)), "not installed"))
    for name, value in os.environ.items():
        if name.startswith(("TRITON_", "DISABLE_MMA", "CUDA_VISIBLE", "PYTORCH_", "ECHOIC_KERN")):
            fact(name, value)
    describe_gpu()
    for name, command in _COMMANDS.items():
        fact(name, output_of(command).strip() or "not found")
    for line in output_of("lscpu").splitlines():
        if not line.startswith("Vulnerability"):
            fact(*line.partition(":")[::2])


if __name__ == "__main__":
    main()
