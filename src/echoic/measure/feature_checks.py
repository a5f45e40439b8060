"""The checks for what only some models or requests have."""

import random
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import combinations, cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from echoic.config import DraftTargetDecodingConfig, MTPDecodingConfig
from echoic.errors import PromptTooLongError
from echoic.graph.weights import Floats
from echoic.llm import LLM, client_of
from echoic.loading.recipe import Task
from echoic.lora import LoRARequest
from echoic.measure.checks import (
    COLD,
    GREEDY,
    OUTPUT_TOKENS,
    SAMPLED,
    Check,
    Evidence,
    Open,
    Run,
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
from echoic.measure.prompts import media_prompts, random_adapter, source_prompts, text_tokens

NGRAMS = {"decoding_type": "NGram"}
_WORDS = ("tide", "moon", "rises", "the", "water", "slowly")
_WORD_COUNTS = (1, 16, 13, 15, 9, 270)


def check_speculation(open_llm: Open, prompts: list[Any], drafting: Any) -> Iterator[Check]:
    """Whatever the weights, some guesses are right and some wrong.

    A reply of two tokens in the order of a coin's throws does that for n-grams. A model that drafts
    draws the target's random numbers, so it is right where the temperature leaves nothing else.
    """
    with open_llm(**COLD) as llm:
        two, longer = text_tokens(llm)[:2], GREEDY.replace(max_tokens=2 * OUTPUT_TOKENS)
        flat = GREEDY.replace(temperature=1e20, seed=1)
        coin = longer.replace(logit_bias=dict.fromkeys(two, 1e5), temperature=1e3, seed=1)
        favoured = longer.replace(logit_bias=dict.fromkeys(two, 40.0), frequency_penalty=0.5)
        cases = list(zip(cycle(prompts), (flat, coin, favoured)))
        cold = [llm.generate(*case) for case in cases]

    def evidence(run: Run) -> tuple[str, bool]:
        drafted, right = (
            sum(step["specDecodingStats"][key] for step in run.steps)
            for key in ("numDraftTokens", "numAcceptedTokens")
        )
        # A draft model with a wider or narrower vocabulary may never be right.
        may_miss = isinstance(llm.args.speculative_config, DraftTargetDecodingConfig)
        return f"{right} of {drafted} guesses right", drafted > right and (right > 0 or may_miss)

    # The first guesses are made before any is timed, so all prompts must end in one step.
    room = {"max_batch_size": len(cases), "max_num_tokens": 512}
    with open_llm(speculative_config=drafting, **room) as llm:
        has_head = isinstance(llm.args.speculative_config, MTPDecodingConfig)
        name = "speculating" + " with its own head" * has_head
        yield judge(name, run_cases(llm, cases), cold, evidence)
        if has_head:  # Its keys and its state lie in the model's pages, and are reused with them.
            yield judge(f"{name}, repeated", run_cases(llm, cases), cold, hits)


def check_media(open_llm: Open, kind: str) -> Iterator[Check]:
    """Picture or video A, then B behind the same text, then A with another question, and so on."""
    noun = "picture" if kind == "image" else kind
    with open_llm(**COLD) as llm:
        inputs = client_of(llm).info.inputs
        cases = [(prompt, SAMPLED) for prompt in media_prompts(llm, kind)]
        cold = [llm.generate(*case) for case in cases]
        media = inputs.accept(*cases[0], None, False)[1].media
    assert media is not None
    start, end = media.tiles[0].start, media.tiles[-1].end

    def evidence(run: Run) -> tuple[str, bool]:
        _, other, again = (output.cached_tokens for output in run.outputs[:3])
        found = f"{noun} at {start}-{end}; B hits {other}, A hits {again}"
        return found, other <= start and again >= end - slack

    def ends_at(length: int, run: Run) -> tuple[str, bool]:
        return hits(run) if slack else (hits(run)[0], run.outputs[0].cached_tokens == length)

    with open_llm() as llm:
        cache = llm.args.kv_cache_config
        is_to_the_token = cache.enable_partial_reuse and not client_of(llm).info.layout.state_pages
        slack = 0 if is_to_the_token else cache.tokens_per_block
        outputs = [llm.generate(*case) for case in cases]
        yield judge(f"{noun}s A, B, A in turn", Run(outputs, []), cold, evidence)
        for length in (start + 1, (start + end) // 2, end - 1):
            # Scoring from inside the picture is what makes a hit end there.
            scoring = SAMPLED.replace(prompt_logprobs=0, prompt_logprobs_start=length + 1)
            run = run_cases(llm, [(cases[0][0], scoring)])
            name = f"a hit of {length}, in the {noun}"
            yield judge(name, run, cold[:1], partial(ends_at, length))
    yield check_disk(open_llm, cases[:2], cold[:2], 1)
    for size in (512, 7):
        with open_llm(max_num_tokens=size) as llm:
            name = f"{noun}s together, chunks of {size}"
            yield judge(name, run_cases(llm, cases), cold, evidence)


def check_adapters(open_llm: Open, prompt: Any, given: LoRARequest | None) -> Iterator[Check]:
    """One prompt under no adapter, A, B, and A again. Both are random, unless A is `given`."""
    with TemporaryDirectory() as folder:
        with open_llm(**COLD) as llm:
            a = given or random_adapter(llm, Path(folder, "a"), seed=0)
            b = random_adapter(llm, Path(folder, "b"), seed=1)
            cold = [llm.generate(prompt, SAMPLED, lora_request=own) for own in (None, a, b)]
        # An adapter that is dropped everywhere would give equal bits too.
        differ = all(compare([pair])[1] for pair in combinations(map(logits_of, cold), 2))
        each, cold = [None, a, b, a], [*cold, cold[1]]

        def apart(run: Run) -> tuple[str, bool]:
            _, first, other, again = (output.cached_tokens for output in run.outputs)
            if not differ:
                return "an adapter changes nothing", False
            return f"A hits {first}, B hits {other}, A hits {again}", first == other == 0 < again

        limit = llm.args.kv_cache_config.max_tokens  # Adapters share no page.
        pool = {"tokens_per_block": 16, "max_tokens": limit and limit * len(each)}
        with open_llm(pool, max_batch_size=len(each), max_num_tokens=512) as llm:
            outputs = [llm.generate(prompt, SAMPLED, lora_request=own) for own in each]
            yield judge("adapters A, B, A in turn", Run(outputs, []), cold, apart)
            if not llm.is_encoder_decoder:  # Its inputs are encoded in turn, and may never meet.
                llm.reset_prefix_cache()
            run = run_cases(llm, [(prompt, SAMPLED)] * len(each), lora_request=each)
            yield judge("adapters in one batch", run, cold, batched)


def check_sources(open_llm: Open, adapter: LoRARequest | None) -> Iterator[Check]:
    """For an encoder-decoder model: inputs X, Y, X and Z, behind one decoder prompt."""
    with open_llm(**COLD) as llm:
        params = SAMPLED.replace(max_tokens=40)
        prompts, length, decoder_length = source_prompts(llm)
        cases = [(prompt, params) for prompt in prompts]
        cold, threads = [llm.generate(*case) for case in cases], llm.num_threads

    def evidence(run: Run) -> tuple[str, bool]:
        _, other, again, _ = (output.cached_tokens for output in run.outputs)
        return f"Y hits {other}, X hits {again}", other == 0 and again >= length

    for name, changes in (
        ("X, Y, X in turn", {"max_batch_size": 1}),
        ("X, Y, X in one batch", {"max_batch_size": 4}),
        ("chunks of 3", {"max_num_tokens": 3}),
        (
            f"blocks of 128, {threads + 1} threads",
            {"cache": {"tokens_per_block": 128}, "num_threads": threads + 1},
        ),
    ):
        with open_llm(**changes) as llm:
            yield judge(name, run_cases(llm, cases), cold, evidence)
    yield from check_speculation(open_llm, prompts[:2], NGRAMS)
    yield from check_adapters(open_llm, prompts[0], adapter)
    yield check_disk(open_llm, cases[:2], cold[:2], length)
    # `max_tokens` buys both kinds of page, so two inputs fit, but not with their replies.
    blocks = -(-length // 16) + -(-decoder_length // 16)
    with open_llm(
        {"tokens_per_block": 16, "max_tokens": 16 * blocks},
        max_batch_size=4,
        scheduler_config={"capacity_scheduler_policy": "MAX_UTILIZATION"},
    ) as llm:
        yield judge("preempted and evicted", run_cases(llm, cases), cold, preempted)


def check_vectors(open_llm: Open, task: Task) -> Iterator[Check]:
    """For an embedder or a reranker: its vectors or scores take the place of logits."""

    def prepare(llm: LLM, texts: list[str]) -> Any:
        query = [_WORDS[0]] * (task == "rerank")
        return client_of(llm).prepare_pooling(task, *query, texts, truncate=True)

    def run(llm: LLM, texts: list[str]) -> tuple[Floats, Run]:
        call = prepare(llm, texts)
        llm.get_stats()
        client_of(llm).submit(call.requests)
        return call.result(), Run([own.output for own in call.requests], llm.get_stats())

    def check(llm: LLM, name: str, evidence: Evidence) -> Check:
        found, ran = run(llm, texts)
        return Check(f"{task}: {name}", len(texts), *evidence(ran), *compare([(found, cold)]))

    numbers = random.Random(0)
    texts = [" ".join(numbers.choices(_WORDS, k=count)) for count in _WORD_COUNTS]
    with open_llm(**COLD) as llm:
        info = client_of(llm).info
        try:
            # A decoder that pools all of its rows has to compute them all again.
            can_hit = any(own.spec.reader.first for own in prepare(llm, texts).requests)
        except PromptTooLongError as error:
            if not info.generates:
                raise
            warnings.warn(f"{task} is not checked: {error}", stacklevel=1)
            return
        cold = np.concatenate([run(llm, [own])[0] for own in texts])
    with open_llm(max_batch_size=len(texts), max_num_tokens=512) as llm:
        yield check(llm, "in one batch", batched)
        if can_hit:
            yield check(llm, "repeated", hits)
    with open_llm(max_batch_size=2, max_num_tokens=512, num_threads=info.threads + 1) as llm:
        yield check(llm, f"in pairs, {info.threads + 1} threads", batched)
    if not info.poolers[task].is_bidirectional:
        with open_llm(max_num_tokens=33) as llm:
            yield check(llm, "chunks of 33", chunked)
