"""What all of `verify`'s checks are made of: a run, its comparison, and its evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from echoic.graph.weights import Floats
from echoic.llm import LLM
from echoic.outputs import RequestOutput
from echoic.sampling_params import SamplingParams

OUTPUT_TOKENS = 12
GREEDY = SamplingParams(
    max_tokens=OUTPUT_TOKENS, ignore_eos=True, logprobs=2, return_generation_logits=True
)
SAMPLED = GREEDY.replace(temperature=0.9, top_p=0.95, seed=1)
COLD: dict[str, Any] = {"cache": {"enable_block_reuse": False}, "speculative_config": None}

Case = tuple[Any, SamplingParams]
Open = Callable[..., LLM]
"""Loads the model, with changes to the user's `KvCacheConfig` and other arguments."""


@dataclass(frozen=True)
class Check:
    name: str
    requests: int
    evidence: str
    """What shows that the case really came about."""
    happened: bool
    compared: int
    differing: int

    @property
    def passed(self) -> bool:
        return self.happened and self.differing == 0


@dataclass(frozen=True)
class Run:
    outputs: list[RequestOutput]
    steps: list[dict[str, Any]]

    def batching(self, key: str) -> list[int]:
        return [step["inflightBatchingStats"][key] for step in self.steps]


Evidence = Callable[[Run], tuple[str, bool]]


def run_cases(llm: LLM, cases: Sequence[Case], **options: Any) -> Run:
    llm.get_stats()
    prompts, params = zip(*cases, strict=True)
    outputs = llm.generate(list(prompts), params, use_tqdm=False, **options)
    return Run(outputs, llm.get_stats())


def judge(name: str, run: Run, cold: list[RequestOutput], evidence: Evidence) -> Check:
    pairs = list(zip(run.outputs, cold, strict=True))
    unlike = sum(
        (a.outputs[0].token_ids, a.outputs[0].logprobs)
        != (b.outputs[0].token_ids, b.outputs[0].logprobs)
        for a, b in pairs
    )
    compared, differing = compare([(logits_of(a), logits_of(b)) for a, b in pairs])
    return Check(name, len(pairs), *evidence(run), compared, differing or unlike)


def check_disk(open_llm: Open, cases: list[Case], cold: list[RequestOutput], least: int) -> Check:
    """`least` is the fewest tokens that each case must hit."""

    def evidence(run: Run) -> tuple[str, bool]:
        return hits(run)[0], all(output.cached_tokens >= least for output in run.outputs)

    with TemporaryDirectory() as folder:
        disk = {
            "disk_cache_path": folder,
            "tokens_per_block": 16,
            "secondary_offload_min_priority": None,
        }
        for _ in range(2):
            with open_llm(disk) as llm:
                run = run_cases(llm, cases)
    return judge("from the disk, after a restart", run, cold, evidence)


def logits_of(output: RequestOutput) -> Floats:
    logits = output.outputs[0].generation_logits
    assert logits is not None
    return logits


def compare(pairs: list[tuple[Floats, Floats]]) -> tuple[int, int]:
    """How many logits there are, and how many differ in any bit."""
    differing = sum(
        int(np.count_nonzero(a.view(np.uint32) != b.view(np.uint32)))
        if a.shape == b.shape
        else b.size
        for a, b in pairs
    )
    return sum(b.size for _, b in pairs), differing


def batched(run: Run) -> tuple[str, bool]:
    most = max(run.batching("numScheduledRequests"))
    return f"up to {most} in a step", most > 1


def hits(run: Run) -> tuple[str, bool]:
    cached = sum(output.cached_tokens for output in run.outputs)
    return f"{cached} tokens from the cache", cached > 0


def chunked(run: Run) -> tuple[str, bool]:
    chunks = sum(run.batching("numContextRequests"))
    return f"{chunks} chunks", chunks > len(run.outputs)


def preempted(run: Run) -> tuple[str, bool]:
    count = sum(run.batching("numPausedRequests"))
    return f"{count} preemptions", count > 0
