"""`generate` or `embed` with `--replicas`: a batch job on Ray Data."""

import logging
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any

from echoic.batch.embedding import OPTIONS
from echoic.batch.jobs import Job, JobRunner, Outcome
from echoic.batch.rows import all_keys, is_openai_request
from echoic.cluster.connection import (
    Allotment,
    absolute,
    connected,
    marking_errors,
    unmarked,
    with_absolute_paths,
)
from echoic.cluster.prefixes import blocks_of_fields
from echoic.cluster.settings import MOST_ATTEMPTS, ClusterSettings
from echoic.llm import LLM

_GROUPS_PER_REPLICA = 8
_CPU_ROWS, _GPU_ROWS = 64, 512  # In a group, which is what a kill can lose.


def group_by_prefix(jobs: list[Job], size: int) -> list[list[Job]]:
    """Groups of about that size, cut where neighbours have the least in common."""
    bodies = {n: f["body"] if isinstance(f, dict) and is_openai_request(f) else f for n, f in jobs}
    blocks = {n: blocks_of_fields(f) if isinstance(f, dict) else [] for n, f in bodies.items()}
    jobs = sorted(jobs, key=lambda job: blocks[job[0]])

    def cost(end: int) -> tuple[int, int]:
        after = blocks[jobs[end][0]] if end < len(jobs) else []
        pairs = zip(blocks[jobs[end - 1][0]], after, strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))), abs(end - start - size)

    groups, start = [], 0
    while start < len(jobs):
        ends = range(min(start + (size + 1) // 2, len(jobs)), min(start + 2 * size, len(jobs)) + 1)
        end = min(ends, key=cost)
        groups.append(jobs[start:end])
        start = end
    return groups


class _Worker:
    def __init__(
        self,
        model: str,
        settings: dict[str, Any],
        runner: Callable[[LLM], JobRunner],
        allotment: Allotment,
    ) -> None:
        with marking_errors():
            self._runner = runner(LLM(model, **allotment.alone(settings)))

    def __call__(self, batch: Any) -> dict[str, list[bytes]]:
        """Rows travel pickled, because their fields need not have one type in a column."""
        jobs = [job for group in batch["jobs"].to_pylist() for job in pickle.loads(group)]
        with marking_errors():
            return {"outcomes": [pickle.dumps(list(self._runner.run(jobs)))]}


def run_on_ray(
    given: Iterable[Job],
    model: str,
    settings: dict[str, Any],
    runner: Callable[[LLM], JobRunner],
    cluster: ClusterSettings,
) -> Iterator[Outcome]:
    """Yields each group's outcomes as it ends."""
    read = {*all_keys(), *OPTIONS}
    jobs: list[Job] = [
        (place, {key: f[key] for key in f.keys() & read} if isinstance(f, dict) else f)
        for place, f in given
    ]
    with connected(cluster, [settings]) as allotment:
        import pyarrow
        import ray.data

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        size = -(-len(jobs) // (cluster.replicas * _GROUPS_PER_REPLICA))
        groups = group_by_prefix(jobs, min(size, _GPU_ROWS if allotment.gpus else _CPU_ROWS))
        tables = [pyarrow.table({"jobs": [pickle.dumps(group)]}) for group in groups]
        results = ray.data.from_arrow(tables).map_batches(
            _Worker,
            fn_constructor_args=(absolute(model), with_absolute_paths(settings), runner, allotment),
            compute=ray.data.ActorPoolStrategy(
                size=min(cluster.replicas, len(groups)), max_tasks_in_flight_per_actor=1
            ),
            batch_size=None,
            batch_format="pyarrow",
            max_task_retries=MOST_ATTEMPTS - 1,
            **allotment.options,
        )
        try:
            for batch in results.iter_batches(
                batch_size=None, batch_format="pyarrow", prefetch_batches=0
            ):
                for outcomes in batch["outcomes"].to_pylist():
                    yield from pickle.loads(outcomes)
        except ray.exceptions.RayError as error:
            raise unmarked(error) from None
