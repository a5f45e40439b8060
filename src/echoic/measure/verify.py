"""Runs one set of prompts in many ways, and compares every bit with lone, cold runs."""

import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from echoic.config import KvCacheConfig, MTPDecodingConfig
from echoic.errors import ConfigError
from echoic.llm import LLM, client_of
from echoic.lora import LoRARequest
from echoic.measure.checks import (
    COLD,
    GREEDY,
    OUTPUT_TOKENS,
    SAMPLED,
    Case,
    Check,
    Evidence,
    Open,
    batched,
    check_disk,
    chunked,
    compare,
    hits,
    judge,
    logits_of,
    preempted,
    run_cases,
)
from echoic.measure.feature_checks import (
    NGRAMS,
    check_adapters,
    check_media,
    check_sources,
    check_speculation,
    check_vectors,
)
from echoic.measure.prompts import media_prompts, text_tokens
from echoic.models.loader import Model
from echoic.sampling_params import SamplingParams

_LONGEST_PROMPT = 270  # Past a boundary of every block size, and of the kernels' key tiles.
_SHORT_LENGTHS = (16, 13, 15, 9)  # One small block each, until they grow.
_WIDEST_CROSSED, _PAST_A_WINDOW = 1024, 140  # A model's wider windows take too long to cross.
_SHORTEST_CONTEXT = 48
_WINDOW, _SINKS = 70, 3


def verify(
    model: str, *, lora_request: LoRARequest | None = None, **settings: Any
) -> Iterator[Check]:
    """`settings` are `LLM`'s. Each check loads the model anew, with one or two of them changed."""
    cache = KvCacheConfig.coerce("kv_cache_config", settings.pop("kv_cache_config", None))
    if not cache.enable_block_reuse:
        raise ConfigError("verify compares runs with reuse on and off; leave reuse on")
    if not settings.pop("enable_chunked_prefill", True):
        raise ConfigError("verify compares runs with and without chunks; leave chunked prefill on")
    if cache.disk_cache_path is not None:  # Warm from one check, it would answer the next.
        warnings.warn(
            f"verify leaves {cache.disk_cache_path} alone, and checks a temporary disk cache",
            stacklevel=1,
        )
    # In whole blocks, so that smaller ones leave the pool no less room than the cold runs had.
    size = cache.max_tokens and cache.max_tokens + -cache.max_tokens % cache.tokens_per_block
    cache = cache.replace(max_tokens=size, disk_cache_path=None, disk_cache_size=None)
    open_llm = partial(_open, model, settings, cache)
    outline = Model(model, settings.get("revision"), settings.get("load_format") == "dummy")
    if not outline.generates():
        assert outline.recipe is not None
        if lora_request:
            raise ConfigError(f"{model} does not generate, so it takes no adapter")
        yield from check_vectors(open_llm, outline.recipe.task)
        return
    if outline.encoder:
        yield from check_sources(open_llm, lora_request)
        return
    chosen = settings.get("speculative_config")
    verifier = _Verifier(open_llm, chosen or NGRAMS, lora_request)
    yield from verifier.checks()
    if not chosen and outline.take_head_if_present():
        yield from check_speculation(open_llm, verifier.to_guess_at, MTPDecodingConfig())
    yield from verifier.feature_checks()
    if cache.max_attention_window or not verifier.takes_windows:
        return
    for name, sinks in ((f"window {_WINDOW}", 0), (f"window {_WINDOW}, {_SINKS} sinks", _SINKS)):
        narrowed = cache.replace(max_attention_window=[_WINDOW], sink_token_length=sinks)
        for check in _Verifier(
            partial(_open, model, settings, narrowed), chosen or NGRAMS
        ).checks():
            yield replace(check, name=f"{name}: {check.name}")


class _Verifier:
    """For a decoder. It keeps the cold runs that most checks share."""

    def __init__(self, open_llm: Open, drafting: Any, adapter: LoRARequest | None = None) -> None:
        self._open, self._drafting, self._adapter = open_llm, drafting, adapter
        with open_llm(**COLD) as llm:
            self._info = info = client_of(llm).info
            if adapter:  # One that does not fit is refused before the first check.
                client_of(llm).load_adapter(adapter)
            self._longest = _longest_prompt(llm)
            self._cases = _make_cases(text_tokens(llm), self._longest)
            if processor := info.inputs.processor:  # A reply is sent back as a prompt of text.
                banned = list(processor.placeholders.values())
                self._cases = [(p, s.replace(bad_token_ids=banned)) for p, s in self._cases]
            self.to_guess_at = [self._cases[number][0] for number in (0, 5, 4)]
            self._to_adapt = media_prompts(llm, "image")[0] if processor else self._cases[5][0]
            self.takes_windows = _takes_windows(llm)
            self._cold = [llm.generate(*case) for case in self._cases]

    def checks(self) -> Iterator[Check]:
        with self._open(max_batch_size=len(self._cases), max_num_tokens=512) as llm:
            yield self._check(llm, "in one batch", batched)
            yield self._check(llm, "repeated", hits)
            yield self._check_replies_as_prompts(llm)
        yield from check_speculation(self._open, self.to_guess_at, self._drafting)
        yield check_disk(self._open, self._cases[4:5], self._cold[4:5], self._longest // 2)
        for size, policy in ((7, "FIRST_COME_FIRST_SERVED"), (33, "EQUAL_PROGRESS")):
            scheduling = {"context_chunking_policy": policy}
            with self._open(max_num_tokens=size, scheduler_config=scheduling) as llm:
                yield self._check(llm, f"chunks of {size}", chunked)
        with self._open(
            cache={"tokens_per_block": 16, "max_tokens": 16 * self._blocks_to_start()},
            max_batch_size=len(_SHORT_LENGTHS),
            max_num_tokens=512,
            scheduler_config={"capacity_scheduler_policy": "MAX_UTILIZATION"},
        ) as llm:
            yield self._check(llm, "preempted", preempted, len(_SHORT_LENGTHS))
        usual = self._info.threads
        for block, threads in ((16, usual + 1), (128, 1 if usual > 1 else 3)):
            pool = {"tokens_per_block": block, "max_tokens": self._longest + OUTPUT_TOKENS}
            with self._open(cache=pool, num_threads=threads) as llm:
                name = f"blocks of {block}, {threads} thread{'s' * (threads > 1)}, small pool"
                yield self._check(llm, name, lambda run: (hits(run)[0], True))

    def feature_checks(self) -> Iterator[Check]:
        inputs = self._info.inputs
        for kind in inputs.processor.placeholders if inputs.processor else ():
            if kind == "video" and not inputs.tokenizer:  # Some models spell the frames' times.
                warnings.warn("videos are not checked without a tokenizer", stacklevel=1)
            else:
                yield from check_media(self._open, kind)
        yield from check_adapters(self._open, self._to_adapt, self._adapter)
        for task in self._info.poolers if inputs.tokenizer else ():
            yield from check_vectors(self._open, task)

    def _blocks_to_start(self) -> int:
        """So many hold the short prompts and their states, with no room to grow."""
        count, states = len(_SHORT_LENGTHS), 0
        if self._info.layout.state_pages:
            with self._open({"tokens_per_block": 16}) as llm:
                layout = client_of(llm).info.layout
            # One request's two states come on top of `max_tokens`.
            pages = (count - 1) * layout.running_state_pages(reuse=True)
            states = -(-pages // layout.pages_per_full_block)
        return count + states

    def _check(self, llm: LLM, name: str, evidence: Evidence, count: int | None = None) -> Check:
        return judge(name, run_cases(llm, self._cases[:count]), self._cold[:count], evidence)

    def _check_replies_as_prompts(self, llm: LLM) -> Check:
        llm.reset_prefix_cache()
        params = SamplingParams(max_tokens=1, return_generation_logits=True)
        prompts = [cold.prompt_token_ids + cold.outputs[0].token_ids[:-1] for cold in self._cold]
        run = run_cases(llm, [(prompt, params) for prompt in prompts])
        pairs = [
            (logits_of(output), logits_of(cold)[-1:])
            for output, cold in zip(run.outputs, self._cold, strict=True)
        ]
        evidence = f"{len(pairs) * (OUTPUT_TOKENS - 1)} output tokens sent as input"
        return Check("replies as prompts", len(pairs), evidence, True, *compare(pairs))


def _open(
    model: str,
    settings: dict[str, Any],
    base: KvCacheConfig,
    cache: dict[str, Any] | None = None,
    **changes: Any,
) -> LLM:
    return LLM(model, **settings | changes, kv_cache_config=base.replace(**cache or {}))


def _longest_prompt(llm: LLM) -> int:
    """One that goes past the windows, as far as there is room."""
    info, own = client_of(llm).info, llm.args.kv_cache_config.max_attention_window or ()
    room = min(llm.max_seq_len, info.inputs.pool_capacity)
    if room < _SHORTEST_CONTEXT:
        raise ConfigError(f"verify needs room for {_SHORTEST_CONTEXT} tokens, not {room}")
    reaches = [kind.rule.reach for kind in info.layout.kinds if kind.rule.reach]
    crossed = [reach for reach in reaches if reach <= _WIDEST_CROSSED or reach in own]
    wanted = max([_LONGEST_PROMPT, *(reach + _PAST_A_WINDOW for reach in crossed)])
    longest = min(wanted, room - OUTPUT_TOKENS)
    if longest <= max(reaches, default=0) < room:
        warnings.warn(
            f"prompts of {longest} tokens stay within this model's "
            f"window or chunk of {max(reaches)}",
            stacklevel=1,
        )
    return longest


def _takes_windows(llm: LLM) -> bool:
    try:
        Model(llm.args.model, llm.args.revision, dummy=True).spec([_WINDOW], _SINKS)
    except ConfigError:
        return False
    return True


def _make_cases(vocabulary: Sequence[int], longest: int) -> list[Case]:
    """Short unrelated prompts, then some that part from the longest at odd and even places."""
    numbers = random.Random(0)

    def tokens(count: int) -> list[int]:
        return [numbers.choice(vocabulary) for _ in range(count)]

    stem = tokens(longest)
    prompts = [*map(tokens, _SHORT_LENGTHS), stem, stem[:32], stem[:1]]
    prompts += [stem[:cut] + tokens(3) for cut in (longest // 2, longest - 5)]
    return [(prompt, SAMPLED if number % 2 else GREEDY) for number, prompt in enumerate(prompts)]
