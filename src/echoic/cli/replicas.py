"""The flags that put a command on Ray."""

from collections.abc import Callable, Generator, Iterable
from functools import wraps
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click

from echoic.cli.options import Command

if TYPE_CHECKING:
    from echoic.batch.jobs import Job, JobRunner, Outcome
    from echoic.cluster.settings import ClusterSettings
    from echoic.llm import LLM


def cluster_options(command: Command) -> Command:
    """The command gets `cluster`, which is None without --replicas."""

    @click.option("--replicas", type=click.IntRange(1, 4096), help="Run so many engines on Ray.")
    @click.option("--ray-address", help="Of a running cluster.  [default: start a local one]")
    @click.option("--ray-dashboard", is_flag=True, help="Give the local Ray its dashboard.")
    @wraps(command)
    def run(
        replicas: int | None, ray_address: str | None, ray_dashboard: bool, **given: Any
    ) -> Any:
        if replicas is None:
            if ray_address is not None or ray_dashboard:
                raise click.UsageError("--ray-address and --ray-dashboard need --replicas")
            return command(cluster=None, **given)
        if find_spec("ray") is None:
            raise click.UsageError('--replicas needs the ray extra: pip install ".[ray]"')
        if ray_address == "":
            raise click.UsageError("--ray-address is empty")
        if ray_address and ray_dashboard:
            raise click.UsageError("--ray-dashboard is for a local Ray, not one at --ray-address")

        from echoic.cluster.settings import ClusterSettings

        return command(cluster=ClusterSettings(replicas, ray_address, ray_dashboard), **given)

    return run


def run_jobs(
    model: str,
    settings: dict[str, Any],
    runner: "Callable[[LLM], JobRunner]",
    cluster: "ClusterSettings | None",
    jobs: "Iterable[Job]",
) -> "Generator[Outcome, None, None]":
    """On the replicas, or in this process."""
    if cluster:
        from echoic.cluster.batch import run_on_ray

        yield from run_on_ray(jobs, model, settings, runner, cluster)
    else:
        from echoic.llm import LLM

        with LLM(model, **settings) as llm:
            yield from runner(llm).run(jobs)
