"""The programs that turn Triton's kernels into machine code."""

from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.nvidia.compiler import get_ptxas_version

from echoic.errors import ConfigError


def check_compiler() -> None:
    """Triton builds its driver module at first use, which would otherwise be a request's."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        raise ConfigError(
            "Triton cannot start; it needs a C compiler (on PATH, or named by CC) and Python's "
            f"headers, or use device='cpu': {error}"
        ) from error


def describe(capability: int) -> dict[str, Any]:
    """The assembler's version, and the variables such as DISABLE_MMA_V3 that change its input."""
    return {
        "ptxas": " ".join(get_ptxas_version(capability).splitlines()[-2:]),
        "switches": sorted(get_cache_invalidating_env_vars().items()),
    }
