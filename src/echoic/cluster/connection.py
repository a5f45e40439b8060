"""Starts or joins Ray, and divides its machines among the replicas."""

import logging
import os
import re
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from echoic.backends.base import DEFAULT_MEMORY_FRACTIONS
from echoic.cluster.settings import ClusterSettings
from echoic.config import KvCacheConfig, with_memory_fraction
from echoic.errors import ConfigError, EchoicError, EngineError
from echoic.settings.machine import usable_cores

_CONNECT_SECONDS = 10


class Allotment(NamedTuple):
    """What each replica asks Ray for."""

    cpus: float
    gpus: int

    @property
    def options(self) -> dict[str, Any]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """For `LLM`. Ray does not keep a process to its cores."""
        if self.gpus or given.get("backend") == "torch":
            return dict(given)
        threads = given.get("num_threads") or max(1, int(self.cpus))
        return {"device": "cpu", **given, "num_threads": threads}

    def alone(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """In a replica that has one model: its settings, with its part of the memory."""
        cache = KvCacheConfig.coerce("kv_cache_config", given.get("kv_cache_config"))
        if not self.gpus and (cache.memory_fraction or not cache.max_tokens):
            whole = cache.memory_fraction or DEFAULT_MEMORY_FRACTIONS["cpu"]
            cache = with_memory_fraction(cache, whole * self.memory_portion())
        return self.settings({**given, "kv_cache_config": cache})

    def memory_portion(self) -> float:
        """In a replica: its part of the machine's memory is its part of the cores."""
        import ray

        node = ray.get_runtime_context().get_node_id()
        cores = next(n["Resources"].get("CPU", 1) for n in ray.nodes() if n["NodeID"] == node)
        return 1.0 if self.gpus else min(1.0, float(self.cpus / cores))


def allot(
    replicas: int, nodes: Sequence[Mapping[str, float]], settings: Sequence[Mapping[str, Any]]
) -> Allotment:
    """`nodes` has each machine's resources, and `settings` each model's."""
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    may_use_gpu = any("cpu" not in (own.get("device"), own.get("backend")) for own in settings)
    if (gpus and may_use_gpu) or any(own.get("device") == "cuda" for own in settings):
        sizes = (own.get("tensor_parallel_size") for own in settings)
        each = max(size if isinstance(size, int) and size > 0 else 1 for size in sizes)
        if replicas > sum(int(node.get("GPU", 0)) // each for node in nodes):
            share = "a GPU each" if each == 1 else f"{each} GPUs each, on one machine"
            raise ConfigError(
                f"{replicas} replicas take {share}, and the cluster has {gpus}; see --device cpu"
            )
        return Allotment(0, each)
    cores = [int(node.get("CPU", 0)) for node in nodes]
    if not any(cores):
        raise ConfigError("the Ray cluster has no CPUs")
    threads = [own.get("num_threads") for own in settings]
    wanted = max(cores) if None in threads else max(t if isinstance(t, int) else 1 for t in threads)
    for each in range(min(wanted, max(cores)), 0, -1):
        if sum(count // each for count in cores) >= replicas:
            return Allotment(each, 0)
    return Allotment(10_000 // -(-replicas // sum(cores)) / 10_000, 0)


@contextmanager
def connected(
    cluster: ClusterSettings, settings: Sequence[Mapping[str, Any]]
) -> Iterator[Allotment]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    options: dict[str, Any] = {"address": cluster.address}
    if cluster.address is None:
        # On Linux too, it is this that keeps Ray to the loopback address.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        options = {
            "address": "local",
            "num_cpus": usable_cores(),
            "include_dashboard": cluster.dashboard,
        }
    elif cluster.address != "auto":
        _check_reachable(cluster.address)
    import ray

    try:
        context = ray.init(logging_level=logging.ERROR, **options)
    except (ConnectionError, ValueError, RuntimeError) as error:
        action = f"join Ray at {cluster.address}" if cluster.address else "start Ray"
        raise ConfigError(f"cannot {action}: {error}") from None
    if cluster.dashboard:
        logging.getLogger("echoic").warning(
            "Ray's dashboard is at http://%s", context.dashboard_url
        )
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        with redirect_stdout(sys.stderr):  # Ray prints its news there, amid a job's results.
            yield allot(cluster.replicas, nodes, settings)
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    host, _, port = address.rpartition(":")
    if "/" in host or not port.isdecimal() or int(port) > 65_535:
        raise ConfigError(f"--ray-address must be the head node's HOST:PORT or auto, not {address}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot join Ray at {address}: {error}") from None


def absolute(model: str) -> str:
    """A cluster's workers have another working folder. A Hub id stays as it is."""
    if os.path.isdir(model):
        return str(Path(model).resolve())
    # A GGUF file is not resolved, since its other parts lie beside a link. A folder may have a tag.
    is_local = os.path.exists(model) or os.path.isdir(model.rpartition(":")[0])
    return str(Path(model).absolute()) if is_local else model


def with_absolute_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Of those for `LLM`, as the command line gives them."""
    found = dict(settings)
    for name, value in settings.items():
        if name in ("kv_cache_config", "speculative_config") and isinstance(value, dict):
            found[name] = with_absolute_paths(value)
        elif name in ("tokenizer", "speculative_model") and isinstance(value, str):
            found[name] = absolute(value)
        elif name == "disk_cache_path" and value and isinstance(value, str | Path):
            is_at_home = str(value).startswith("~")
            found[name] = value if is_at_home else str(Path(value).absolute())
    return found


@contextmanager
def marking_errors() -> Iterator[None]:
    """Ray passes on the failure of a worker's start only as text, within its tracebacks."""
    try:
        yield
    except EchoicError as error:
        raise RuntimeError(f"[echoic[{error}]echoic]") from None


def unmarked(error: Exception | str) -> EchoicError:
    if found := re.findall(r"RuntimeError: \[echoic\[(.*?)\]echoic\]", str(error), re.DOTALL):
        return ConfigError(found[-1])
    return EngineError(f"a replica has failed: {str(error).strip()[-500:]}")
