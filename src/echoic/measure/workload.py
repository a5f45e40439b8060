"""Running a file of requests in `trtllm-bench`'s format, a limited number at a time."""

import asyncio
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Self

import numpy as np

from echoic.errors import ConfigError, RequestError
from echoic.inputs.prompts import Prompt
from echoic.llm import LLM, client_of
from echoic.measure.limits import Limits, Work
from echoic.sampling_params import SamplingParams
from echoic.settings.validation import check_integer, check_type

PERCENTILES = (50, 90, 95, 99)


@dataclass(frozen=True)
class Task:
    prompt: Prompt
    output_tokens: int

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        if fields.get("media_paths"):
            raise ConfigError("media_paths is not supported: a workload is text")
        count = check_integer("output_tokens", fields.get("output_tokens"), 1)
        if fields.get("input_ids") is not None:
            return cls(check_type("input_ids", fields["input_ids"], list, "a list"), count)
        if fields.get("prompt") is None:
            raise ConfigError("a request needs input_ids or a prompt")
        return cls(check_type("prompt", fields["prompt"], str, "a string"), count)


@dataclass
class WorkloadResult:
    seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    first_token: list[float] = field(default_factory=list)
    per_token: list[float] = field(default_factory=list)
    latency: list[float] = field(default_factory=list)
    steps: list[Work] = field(default_factory=list)

    def summary(self, limits: Limits) -> dict[str, Any]:
        least = sum(limits.least_seconds(work)[0] for work in self.steps)
        return {
            "requests": len(self.latency),
            "seconds": self.seconds,
            "requests_per_second": len(self.latency) / self.seconds,
            "prompt_tokens": self.prompt_tokens,
            "output_tokens": self.output_tokens,
            "output_tokens_per_second": self.output_tokens / self.seconds,
            "hit_rate": self.cached_tokens / self.prompt_tokens,
            "share_of_limit": least / self.seconds,
            "time_to_first_token_ms": distribution(self.first_token),
            "time_per_token_ms": distribution(self.per_token),
            "latency_ms": distribution(self.latency),
        }


def distribution(seconds: list[float]) -> dict[str, float]:
    """The mean and percentiles, in milliseconds."""
    if not seconds:
        return {}
    values = np.array(seconds) * 1000
    return {"mean": float(values.mean())} | {
        f"p{p}": float(np.percentile(values, p)) for p in PERCENTILES
    }


def run_workload(llm: LLM, tasks: list[Task], concurrency: int | None) -> WorkloadResult:
    result, queue = WorkloadResult(), iter(enumerate(tasks, 1))
    cost = client_of(llm).info.cost

    def count_steps() -> None:
        for step in llm.get_stats():
            batch = step["inflightBatchingStats"]
            rows, streams = batch["numCtxTokens"] + batch["numGenRequests"], batch["numGenRequests"]
            operations = 2 * (rows * cost.multiplies + streams * cost.output_multiplies)
            result.steps.append(Work(cost.step_bytes, operations))

    async def client() -> None:
        for number, task in queue:
            params = SamplingParams(max_tokens=task.output_tokens, ignore_eos=True)
            sent, first = perf_counter(), 0.0
            try:
                output = llm.generate_async(task.prompt, params, streaming=True)
            except ValueError as error:
                raise RequestError(f"request {number}: {error}") from None
            async for _ in output:
                first = first or perf_counter()
            ended, count = perf_counter(), output.outputs[0].length
            if count < task.output_tokens:
                raise RequestError(
                    f"request {number}: only {count} of its {task.output_tokens} output tokens fit"
                )
            result.first_token.append(first - sent)
            result.latency.append(ended - sent)
            if count > 1:
                result.per_token.append((ended - first) / (count - 1))
            result.prompt_tokens += len(output.prompt_token_ids)
            result.cached_tokens += output.cached_tokens
            result.output_tokens += count
            count_steps()

    async def run_clients() -> None:
        await asyncio.gather(*(client() for _ in tasks[:concurrency]))

    llm.reset_prefix_cache()
    llm.get_stats()
    started = perf_counter()
    asyncio.run(run_clients())
    result.seconds = perf_counter() - started
    return result
