"""Choosing a kernel set."""

import os
import warnings
from functools import cache

from echoic.backends.cpu import _native
from echoic.errors import ConfigError

NUMERICS_VERSION = 1
"""Raised by every change that alters a bit of any logit, logprob or draw."""


def choose_kernels() -> str:
    """The set that `ECHOIC_KERNELS` names, or else the best one that proves right."""
    supported = _native.supported_sets()
    if forced := os.environ.get("ECHOIC_KERNELS"):
        if forced not in supported:
            raise ConfigError(
                f"ECHOIC_KERNELS={forced} cannot run here; this CPU has {', '.join(supported)}"
            )
        return forced
    for name in supported[:-1]:
        if _is_right(name):
            return name
        warnings.warn(
            f"the {name} kernels disagree with the portable ones; skipping them", stacklevel=2
        )
    return supported[-1]


@cache
def _is_right(name: str) -> bool:
    return _native.agrees_with_portable(name)
