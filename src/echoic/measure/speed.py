"""Prefill and decode speed on random tokens."""

import random
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from echoic.errors import ConfigError
from echoic.llm import LLM
from echoic.measure.limits import Work
from echoic.measure.prompts import text_tokens
from echoic.sampling_params import SamplingParams

SHALLOW = 8
"""The prompt length of a decode with no depth to speak of."""


@dataclass(frozen=True)
class Timing:
    name: str
    tokens: int
    steps: int
    """For decoding, the tokens of each stream. For a prefill, 1."""
    seconds: list[float]
    """Of each repeat."""
    work: Work | None
    """None for an encoder, whose work is not counted."""

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / min(self.seconds)


def random_prompt(llm: LLM, length: int) -> list[int]:
    return random.choices(text_tokens(llm), k=length)


def time_prefill(llm: LLM, length: int, repeats: int) -> Timing:
    seconds = time_first_tokens(llm, [random_prompt(llm, length) for _ in range(repeats)])
    return Timing(f"prefill {length}", length, 1, seconds, Work.of(llm, 0, length, 1, 1))


def time_decode(llm: LLM, depth: int, streams: int, tokens: int, repeats: int) -> Timing:
    """Timed from outside. The prompts are cached first, so that each step decodes."""
    prompts = [random_prompt(llm, depth) for _ in range(streams)]
    llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
    seconds = []
    for _ in range(repeats):
        elapsed, steps = time_streams(llm, prompts, tokens, f"at depth {depth}")
        missed = _prompt_seconds(steps, streams)  # Those steps gave the first tokens.
        seconds.append((elapsed - missed) * tokens / (tokens - 1) if missed else elapsed)
    name = f"decode at depth {depth}" + f", {streams} streams" * (streams > 1)
    work = Work.of(llm, depth - 1, depth - 1 + tokens, streams, tokens)
    return Timing(name, streams * tokens, tokens, seconds, work)


def time_first_tokens(llm: LLM, prompts: list[Any]) -> list[float]:
    """Of each alone, with an empty cache."""
    seconds = []
    for prompt in prompts:
        llm.reset_prefix_cache()
        started = perf_counter()
        llm.generate(prompt, SamplingParams(max_tokens=1))
        seconds.append(perf_counter() - started)
    return seconds


def time_streams(
    llm: LLM, prompts: list[Any], tokens: int, where: str
) -> tuple[float, list[dict[str, Any]]]:
    """The seconds in which all generate so many tokens together, and those steps' statistics."""
    params, streams = SamplingParams(max_tokens=tokens, ignore_eos=True), len(prompts)
    llm.get_stats()
    started = perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    elapsed, steps = perf_counter() - started, llm.get_stats()
    if any(output.outputs[0].length < tokens for output in outputs):
        room = min(llm.max_seq_len, llm.get_kv_cache_capacity()["maxNumTokens"] // streams)
        raise ConfigError(f"{tokens} tokens {where} do not fit in {room} positions")
    together = max(step["inflightBatchingStats"]["numScheduledRequests"] for step in steps)
    if together < streams:
        raise ConfigError(
            f"the engine's limits let only {together} of {streams} streams run together"
        )
    return elapsed, steps


def _prompt_seconds(steps: list[dict[str, Any]], streams: int) -> float:
    """Time spent on prompts that missed the cache, as they do with reuse off."""
    counts = [step["inflightBatchingStats"]["numCtxTokens"] for step in steps]
    if sum(counts) <= streams:
        return 0.0
    return (
        sum(float(step["iterLatencyMS"]) for step, n in zip(steps, counts, strict=True) if n) / 1000
    )
