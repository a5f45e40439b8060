"""Runs one set of prompts in many ways, and compares every bit with lone, cold runs."""

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from echoic.config import KvCacheConfig
from echoic.errors import ConfigError
from echoic.graph.weights import Floats
from echoic.llm import LLM, client_of
from echoic.measure.prompts import image_prompts, source_prompts, text_tokens
from echoic.models.loader import Model
from echoic.outputs import RequestOutput
from echoic.sampling_params import SamplingParams

_OUTPUT_TOKENS = 12
_LONGEST_PROMPT = 270  # Past a boundary of every block size, and of the kernels' key tiles.
_SHORT_LENGTHS = (16, 13, 15, 9)  # One small block each, until they grow.
_WIDEST_CROSSED, _PAST_A_WINDOW = 1024, 140  # A model's wider windows take too long to cross.
_SHORTEST_CONTEXT = 48
_WINDOW, _SINKS = 70, 3
_COLD: dict[str, Any] = {"cache": {"enable_block_reuse": False}, "speculative_config": None}
_WORDS = ("tide", "moon", "rises", "the", "water", "slowly")
_NGRAMS = {"decoding_type": "NGram"}

Case = tuple[Any, SamplingParams]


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
class _Run:
    outputs: list[RequestOutput]
    steps: list[dict[str, Any]]

    def batching(self, key: str) -> list[int]:
        return [step["inflightBatchingStats"][key] for step in self.steps]


Evidence = Callable[[_Run], tuple[str, bool]]


def verify(model: str, **settings: Any) -> Iterator[Check]:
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
    cache = cache.replace(disk_cache_path=None, disk_cache_size=None)
    outline = Model(model, settings.get("revision"), settings.get("load_format") == "dummy")
    if not outline.generates():
        yield from _check_texts(partial(_open, model, settings, cache))
        return
    if outline.encoder:
        yield from _check_sources(partial(_open, model, settings, cache))
        return
    verifier = _Verifier(model, settings, cache)
    yield from verifier.checks()
    yield from verifier.picture_checks()
    if cache.max_attention_window or not verifier.takes_windows:
        return
    for name, sinks in ((f"window {_WINDOW}", 0), (f"window {_WINDOW}, {_SINKS} sinks", _SINKS)):
        narrowed = cache.replace(max_attention_window=[_WINDOW], sink_token_length=sinks)
        for check in _Verifier(model, settings, narrowed).checks():
            yield replace(check, name=f"{name}: {check.name}")


class _Verifier:
    def __init__(self, model: str, settings: dict[str, Any], cache: KvCacheConfig) -> None:
        self._model, self._settings, self._cache = model, settings, cache
        self._drafting = settings.get("speculative_config") or _NGRAMS
        self._open_cold = partial(self._open, **_COLD)
        with self._open_cold() as llm:
            room = min(llm.max_seq_len, client_of(llm).info.inputs.pool_capacity)
            if room < _SHORTEST_CONTEXT:
                raise ConfigError(f"verify needs room for {_SHORTEST_CONTEXT} tokens, not {room}")
            reaches = [
                kind.rule.reach for kind in client_of(llm).info.layout.kinds if kind.rule.reach
            ]
            crossed = [
                r
                for r in reaches
                if r <= _WIDEST_CROSSED or r in (cache.max_attention_window or ())
            ]
            wanted = max([_LONGEST_PROMPT, *(reach + _PAST_A_WINDOW for reach in crossed)])
            self._longest = min(wanted, room - _OUTPUT_TOKENS)
            if self._longest <= max(reaches, default=0) < room:
                warnings.warn(
                    f"prompts of {self._longest} tokens stay within this model's "
                    f"window or chunk of {max(reaches)}",
                    stacklevel=1,
                )
            self._cases = _make_cases(text_tokens(llm), self._longest)
            if processor := client_of(
                llm
            ).info.inputs.processor:  # A reply is sent back as a prompt of text.
                banned = list(processor.placeholders.values())
                self._cases = [(p, s.replace(bad_token_ids=banned)) for p, s in self._cases]
            self._threads = llm.num_threads
            self._has_state = client_of(llm).info.layout.state_pages > 0
            self.takes_windows = _takes_windows(llm)
            self._cold = [llm.generate(*case) for case in self._cases]

    def checks(self) -> Iterator[Check]:
        with self._open(max_batch_size=len(self._cases), max_num_tokens=512) as llm:
            yield self._check(llm, "in one batch", _batched)
            yield self._check(llm, "repeated", _hits)
            yield self._check_replies_as_prompts(llm)
        with self._open(speculative_config=self._drafting) as llm:
            yield _check_speculation(llm, self._open_cold, self._cases[4:])
        yield _check_disk(self._open, self._cases[4:5], self._cold[4:5], self._longest // 2)
        for size, policy in ((7, "FIRST_COME_FIRST_SERVED"), (33, "EQUAL_PROGRESS")):
            scheduling = {"context_chunking_policy": policy}
            with self._open(max_num_tokens=size, scheduler_config=scheduling) as llm:
                yield self._check(llm, f"chunks of {size}", _chunked)
        with self._open(
            cache={"tokens_per_block": 16, "max_tokens": 16 * self._blocks_to_start()},
            max_batch_size=len(_SHORT_LENGTHS),
            max_num_tokens=512,
            scheduler_config={"capacity_scheduler_policy": "MAX_UTILIZATION"},
        ) as llm:
            yield self._check(llm, "preempted", _preempted, len(_SHORT_LENGTHS))
        for block, threads in ((16, self._threads + 1), (128, 1 if self._threads > 1 else 3)):
            pool = {"tokens_per_block": block, "max_tokens": self._longest + _OUTPUT_TOKENS}
            with self._open(cache=pool, num_threads=threads) as llm:
                name = f"blocks of {block}, {threads} thread{'s' * (threads > 1)}, small pool"
                yield self._check(llm, name, lambda run: (_hits(run)[0], True))

    def picture_checks(self) -> Iterator[Check]:
        """Picture A, then B behind the same text, then A with another question, and so on."""
        with self._open_cold() as llm:
            cases = [(prompt, self._cases[1][1]) for prompt in image_prompts(llm)]
            cold = [llm.generate(*case) for case in cases]
            if not cases:
                return
            media = client_of(llm).info.inputs.accept(*cases[0], None, False)[1].media
        assert media is not None
        start, end = media.tiles[0].start, media.tiles[-1].end

        def evidence(run: _Run) -> tuple[str, bool]:
            _, other, again = (output.cached_tokens for output in run.outputs[:3])
            found = f"picture at {start}-{end}; B hits {other}, A hits {again}"
            return found, other <= start and again >= end - slack

        is_to_the_token = self._cache.enable_partial_reuse and not self._has_state
        slack = 0 if is_to_the_token else self._cache.tokens_per_block
        with self._open() as llm:
            outputs = [llm.generate(*case) for case in cases]
            yield _judge("pictures A, B, A in turn", _Run(outputs, []), cold, evidence)
            for length in (start + 1, (start + end) // 2, end - 1):
                # Scoring from inside the picture is what makes a hit end there.
                scoring = cases[0][1].replace(prompt_logprobs=0, prompt_logprobs_start=length + 1)
                yield _judge(
                    f"a hit of {length}, in the picture",
                    _run(llm, [(cases[0][0], scoring)]),
                    cold[:1],
                    _hits,
                )
        yield _check_disk(self._open, cases[:2], cold[:2], 1)
        for size in (512, 7):
            with self._open(max_num_tokens=size) as llm:
                yield _judge(
                    f"pictures together, chunks of {size}", _run(llm, cases), cold, evidence
                )

    def _open(self, cache: dict[str, Any] | None = None, **changes: Any) -> LLM:
        return _open(self._model, self._settings, self._cache, cache, **changes)

    def _blocks_to_start(self) -> int:
        """So many hold the short prompts and their states, with no room to grow."""
        count, states = len(_SHORT_LENGTHS), 0
        if self._has_state:
            with self._open({"tokens_per_block": 16}) as llm:
                layout = client_of(llm).info.layout
            # One request's two states come on top of `max_tokens`.
            pages = (count - 1) * layout.running_state_pages(reuse=True)
            states = -(-pages // layout.pages_per_full_block)
        return count + states

    def _check(self, llm: LLM, name: str, evidence: Evidence, count: int | None = None) -> Check:
        return _judge(name, _run(llm, self._cases[:count]), self._cold[:count], evidence)

    def _check_replies_as_prompts(self, llm: LLM) -> Check:
        llm.reset_prefix_cache()
        params = SamplingParams(max_tokens=1, return_generation_logits=True)
        prompts = [cold.prompt_token_ids + cold.outputs[0].token_ids[:-1] for cold in self._cold]
        run = _run(llm, [(prompt, params) for prompt in prompts])
        pairs = [
            (_logits(output), _logits(cold)[-1:])
            for output, cold in zip(run.outputs, self._cold, strict=True)
        ]
        evidence = f"{len(pairs) * (_OUTPUT_TOKENS - 1)} output tokens sent as input"
        return Check("replies as prompts", len(pairs), evidence, True, *_compare(pairs))


def _open(
    model: str,
    settings: dict[str, Any],
    base: KvCacheConfig,
    cache: dict[str, Any] | None = None,
    **changes: Any,
) -> LLM:
    return LLM(model, **settings | changes, kv_cache_config=base.replace(**cache or {}))


def _check_sources(open_llm: Callable[..., LLM]) -> Iterator[Check]:
    """For an encoder-decoder model: inputs X, Y, X and Z, behind one decoder prompt."""
    with open_llm(**_COLD) as llm:
        params = _make_cases(text_tokens(llm), _SHORTEST_CONTEXT)[1][1].replace(max_tokens=40)
        prompts, length, decoder_length = source_prompts(llm)
        cases = [(prompt, params) for prompt in prompts]
        cold, threads = [llm.generate(*case) for case in cases], llm.num_threads

    def evidence(run: _Run) -> tuple[str, bool]:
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
            yield _judge(name, _run(llm, cases), cold, evidence)
    with open_llm(speculative_config=_NGRAMS) as llm:
        yield _check_speculation(llm, partial(open_llm, **_COLD), cases[:2])
    yield _check_disk(open_llm, cases[:2], cold[:2], length)
    # `max_tokens` buys both kinds of page, so two inputs fit, but not with their replies.
    blocks = -(-length // 16) + -(-decoder_length // 16)
    with open_llm(
        {"tokens_per_block": 16, "max_tokens": 16 * blocks},
        max_batch_size=4,
        scheduler_config={"capacity_scheduler_policy": "MAX_UTILIZATION"},
    ) as llm:
        yield _judge("preempted and evicted", _run(llm, cases), cold, _preempted)


def _check_texts(open_llm: Callable[..., LLM]) -> Iterator[Check]:
    """For an embedder or a reranker: its vectors or scores take the place of logits."""

    def run(llm: LLM, texts: list[str]) -> tuple[Floats, _Run]:
        client = client_of(llm)
        if "embed" in client.info.tasks:
            call = client.prepare_pooling("embed", texts, truncate=True)
        else:
            call = client.prepare_pooling("rerank", _WORDS[0], texts, truncate=True)
        llm.get_stats()
        client.submit(call.requests)
        return call.result(), _Run([own.output for own in call.requests], llm.get_stats())

    def check(llm: LLM, name: str, evidence: Evidence) -> Check:
        found, ran = run(llm, texts)
        return Check(name, len(texts), *evidence(ran), *_compare([(found, cold)]))

    numbers = random.Random(0)
    texts = [" ".join(numbers.choices(_WORDS, k=n)) for n in (1, *_SHORT_LENGTHS, _LONGEST_PROMPT)]
    with open_llm(**_COLD) as llm:
        cold, threads = np.concatenate([run(llm, [own])[0] for own in texts]), llm.num_threads
    with open_llm(max_batch_size=len(texts), max_num_tokens=512) as llm:
        yield check(llm, "in one batch", _batched)
        yield check(llm, "repeated", _hits)
    with open_llm(max_batch_size=2, max_num_tokens=512, num_threads=threads + 1) as llm:
        yield check(llm, f"in pairs, {threads + 1} threads", _batched)


def _check_disk(
    open_llm: Callable[..., LLM], cases: list[Case], cold: list[RequestOutput], least: int
) -> Check:
    """`least` is the fewest tokens that each case must hit."""

    def evidence(run: _Run) -> tuple[str, bool]:
        return _hits(run)[0], all(output.cached_tokens >= least for output in run.outputs)

    with TemporaryDirectory() as folder:
        disk = {
            "disk_cache_path": folder,
            "tokens_per_block": 16,
            "secondary_offload_min_priority": None,
        }
        for _ in range(2):
            with open_llm(disk) as llm:
                run = _run(llm, cases)
    return _judge("from the disk, after a restart", run, cold, evidence)


def _check_speculation(llm: LLM, open_cold: Callable[[], LLM], cases: list[Case]) -> Check:
    """Replies of only two tokens give any model guesses that are right, and some that are wrong."""
    favoured = dict.fromkeys(text_tokens(llm)[:2], 40.0)
    changes = {"logit_bias": favoured, "frequency_penalty": 0.5, "max_tokens": 2 * _OUTPUT_TOKENS}
    cases = [(prompt, params.replace(**changes)) for prompt, params in cases[:3]]
    with open_cold() as plain:
        cold = [plain.generate(*case) for case in cases]

    def evidence(run: _Run) -> tuple[str, bool]:
        drafted, accepted = (
            sum(step["specDecodingStats"][key] for step in run.steps)
            for key in ("numDraftTokens", "numAcceptedTokens")
        )
        return f"{accepted} of {drafted} guesses right", drafted > 0

    return _judge("speculating", _run(llm, cases), cold, evidence)


def _judge(name: str, run: _Run, cold: list[RequestOutput], evidence: Evidence) -> Check:
    pairs = list(zip(run.outputs, cold, strict=True))
    unlike = sum(
        (a.outputs[0].token_ids, a.outputs[0].logprobs)
        != (b.outputs[0].token_ids, b.outputs[0].logprobs)
        for a, b in pairs
    )
    compared, differing = _compare([(_logits(a), _logits(b)) for a, b in pairs])
    return Check(name, len(pairs), *evidence(run), compared, differing or unlike)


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
    greedy = SamplingParams(
        max_tokens=_OUTPUT_TOKENS, ignore_eos=True, logprobs=2, return_generation_logits=True
    )
    sampled = greedy.replace(temperature=0.9, top_p=0.95, seed=1)
    return [(prompt, sampled if number % 2 else greedy) for number, prompt in enumerate(prompts)]


def _run(llm: LLM, cases: Sequence[Case]) -> _Run:
    llm.get_stats()
    outputs = llm.generate([case[0] for case in cases], [case[1] for case in cases], use_tqdm=False)
    return _Run(outputs, llm.get_stats())


def _logits(output: RequestOutput) -> Floats:
    logits = output.outputs[0].generation_logits
    assert logits is not None
    return logits


def _compare(pairs: list[tuple[Floats, Floats]]) -> tuple[int, int]:
    """How many logits there are, and how many differ in any bit."""
    differing = sum(
        int(np.count_nonzero(a.view(np.uint32) != b.view(np.uint32)))
        if a.shape == b.shape
        else b.size
        for a, b in pairs
    )
    return sum(b.size for _, b in pairs), differing


def _batched(run: _Run) -> tuple[str, bool]:
    most = max(run.batching("numScheduledRequests"))
    return f"up to {most} in a step", most > 1


def _hits(run: _Run) -> tuple[str, bool]:
    cached = sum(output.cached_tokens for output in run.outputs)
    return f"{cached} tokens from the cache", cached > 0


def _chunked(run: _Run) -> tuple[str, bool]:
    chunks = sum(run.batching("numContextRequests"))
    return f"{chunks} chunks", chunks > len(run.outputs)


def _preempted(run: _Run) -> tuple[str, bool]:
    count = sum(run.batching("numPausedRequests"))
    return f"{count} preemptions", count > 0
