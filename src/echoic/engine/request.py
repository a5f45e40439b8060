"""A request inside the engine: its choices, when they end, and what its reader is told."""

from collections.abc import Callable, Hashable, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from echoic.engine.decoding.detokenizer import Detokenizer, StopStrings
from echoic.engine.decoding.logits_processors import Adjustment, force_at, make_adjustments
from echoic.engine.model_sequence import ModelSequence
from echoic.engine.multimodal.attention_capture import AttentionCapture
from echoic.engine.multimodal.media_state import MediaState
from echoic.engine.pooling.vectors import RowReader
from echoic.errors import EchoicError
from echoic.graph.adapters import Adapter
from echoic.graph.batch import SampleParams
from echoic.graph.weights import Floats
from echoic.inputs.encoder_prompt import EncoderPrompt
from echoic.inputs.media import MediaPrompt
from echoic.outputs import Delta, FinishReason, Logprobs, RequestOutput, Update
from echoic.retention import DEFAULT_RETENTION, Retention
from echoic.sampling_params import SamplingParams

if TYPE_CHECKING:
    from echoic.engine.decoding.grammars import GrammarMask


@lru_cache(4096)
def length_weight(length: int, penalty: float | None) -> float:
    # In decimal, because libm's powers differ between machines.
    return float(Context().power(max(1, length), Decimal(penalty or 0)))


_KNOWN_TOKENS_AT_ONCE = 64


@dataclass(frozen=True, slots=True)
class RequestSpec:
    """A request that has been checked, with its strings resolved to tokens."""

    prompt: list[int]
    media: MediaPrompt | None
    source: EncoderPrompt | None
    params: SamplingParams
    max_tokens: int
    """Cut to what the context and the pool allow."""
    seed: int | None
    end_ids: frozenset[int]
    stop_ids: Mapping[int, int | str]
    """Each with its `stop_reason`."""
    banned: list[list[int]]
    root: Hashable
    streaming: bool
    vocab_size: int
    decode: Callable[[list[int]], str] | None
    rules: tuple[Adjustment, ...] = ()
    """Adjustments beyond those of `params`. They keep no state."""
    capture: AttentionCapture | None = None
    retention: Retention = DEFAULT_RETENTION
    mask: "GrammarMask | None" = None
    """Each choice takes a copy."""
    marks: frozenset[int] = frozenset()
    answer_start: Callable[[str], int | None] | None = None
    """For a chat: where in its text stop strings begin to count, once that is known."""
    adapter: Adapter | None = None
    reader: RowReader | None = None
    """It takes the prompt's output rows, and nothing is generated."""

    @property
    def first_scored(self) -> int:
        """The first prompt token with a logprob. Nothing predicts token 0."""
        return max(1, self.params.prompt_logprobs_start or 0)


class Choice:
    """One of the sequences that a request generates."""

    def __init__(self, request: "Request", index: int) -> None:
        spec, params = request.spec, request.spec.params
        self.request = request
        self.index = index
        length = len(spec.prompt)
        self.tokens = spec.prompt.copy()
        self.sequence = ModelSequence(
            tokens=(spec.media.keys if spec.media else spec.prompt).copy(),
            final_length=length + max(0, spec.max_tokens - 1),
            logits_from=length - 1 if index else request.first_logits,
            open_ended=params.max_tokens is None,
            root=("lora", spec.adapter.digest, spec.root) if spec.adapter else spec.root,
            adapter=spec.adapter,
            source=spec.source,
            capture=spec.capture,
            retention=spec.retention,
            marks={*spec.marks, request.first_logits},
            media=MediaState(spec.media) if spec.media else None,
        )
        self.adjustments = make_adjustments(
            params, request.id, length, spec.banned, spec.end_ids | spec.stop_ids.keys()
        )
        self.mask = spec.mask and deepcopy(spec.mask)
        self.adjustments += filter(None, (*spec.rules, self.mask))
        if spec.source and spec.source.first_token is not None:
            self.adjustments.append(force_at(length, spec.source.first_token))
        self.generated = self.steps = 0
        self.known: list[int] = []
        """The start of its output, if another engine has generated that before."""
        self.score = 0.0
        """A beam's total."""
        self.finish_reason: FinishReason | None = None
        self.logprobs: list[Logprobs] = []
        self.logits: list[Floats] = []  # Only those that are not yet sent.
        self._spec = spec
        self._stop_reason: str | int | None = None
        self._detokenizer = Detokenizer(spec.decode, spec.prompt) if spec.decode else None
        self._stops: StopStrings | None = None
        if params.stop:
            self._stops = StopStrings(
                params.stop_strings, params.include_stop_str_in_output, spec.answer_start
            )
        self._kept = 0  # Tokens of the output; a stop may cut some of those generated.
        self._decoded = self._sent_tokens = self._sent_text = 0
        self._sent_logprob = 0.0

    def draw_ahead(self, row: int, guesses: int) -> SampleParams:
        """The draw that follows so many guesses, with the random number that the target uses."""
        return SampleParams(row, *self.request.draw_settings, self.index, self.generated + guesses)

    def draft_known_tokens(self) -> None:
        if self.generated < len(self.known):
            room = min(_KNOWN_TOKENS_AT_ONCE, self.sequence.final_length - len(self.tokens))
            self.sequence.draft = self.known[self.generated : self.generated + room]

    def accept(self, token: int) -> None:
        spec = self._spec
        self.tokens.append(token)
        self.sequence.tokens.append(token)
        self._kept = self.generated = self.generated + 1
        if token in spec.end_ids:
            self.finish_reason = "stop"
        elif token in spec.stop_ids:
            self.finish_reason, self._stop_reason = "stop", spec.stop_ids[token]
            self._kept -= not spec.params.include_stop_str_in_output
        elif self._stops:
            self._find_stop_string(self._stops)
        if self.generated >= spec.max_tokens and not self.finish_reason:
            self.finish_reason = "length"

    def rank(self) -> float:
        params = self._spec.params
        total = self.score if params.use_beam_search else self._logprob_of(0, self.generated)
        return total / length_weight(self.generated, params.length_penalty)

    def fork(self) -> "Choice":
        twin = copy(self)
        twin.sequence, twin.tokens = self.sequence.twin(), self.tokens.copy()
        twin.logprobs, twin.logits = self.logprobs.copy(), self.logits.copy()
        shared = {id(rule): rule for rule in self._spec.rules}
        twin.adjustments, twin.mask = deepcopy((self.adjustments, self.mask), shared)
        twin._detokenizer = self._detokenizer and self._detokenizer.twin()
        twin._stops = self._stops and self._stops.twin()
        return twin

    def take_delta(self, index: int) -> Delta:
        """What can no longer change and has not been sent."""
        params, start = self._spec.params, self._sent_tokens
        text, end = self._decode(), self._kept
        if self._stops and not self.finish_reason:
            text = text[: self._stops.safe_length(text)]
            end = self._stops.tokens_before(len(text))
        fresh_text, self._sent_text, self._sent_tokens = text[self._sent_text :], len(text), end
        logits = None
        if params.return_generation_logits:
            logits = self.logits[: end - start] or [
                np.empty((0, self._spec.vocab_size), np.float32)
            ]
            del self.logits[: end - start]
        if self.request.scores_output:
            self._sent_logprob = self._logprob_of(start, end, self._sent_logprob)
        return Delta(
            index,
            fresh_text,
            self._output(start, end),
            None if params.logprobs is None else self.logprobs[start:end],
            logits,
            self._sent_logprob if self.request.scores_output else None,
            self.finish_reason,
            self._stop_reason,
        )

    def _output(self, start: int, end: int) -> list[int]:
        first = self.sequence.prompt_length
        return self.tokens[first + start : first + end]

    def _logprob_of(self, start: int, end: int, total: float = 0.0) -> float:
        # Not `sum`, whose rounding differs between versions of Python.
        for token, logprobs in zip(self._output(start, end), self.logprobs[start:end], strict=True):
            total += logprobs[token].logprob
        return total

    def _decode(self) -> str:
        detokenizer = self._detokenizer
        if detokenizer is None:
            return ""
        if self._decoded < self._kept:
            detokenizer.feed(self._output(self._decoded, self._kept))
            self._decoded = self._kept
        if self.finish_reason:
            detokenizer.flush()
        return detokenizer.text

    def _find_stop_string(self, stops: StopStrings) -> None:
        assert self._detokenizer is not None
        stops.mark_token(self._detokenizer.text)
        text = self._decode()
        if self.generated <= (self._spec.params.min_tokens or 0):
            stops.skip(text)
        elif found := stops.find(text):
            self._stop_reason, cut = found
            self.finish_reason = "stop"
            self._detokenizer.text = text[:cut]
            self._kept = stops.tokens_before(cut)


class Request:
    def __init__(self, spec: RequestSpec, output: RequestOutput) -> None:
        params, length = spec.params, len(spec.prompt)
        self.spec = spec
        self.output = output
        self.id = output.request_id
        self.error: EchoicError | None = None
        count = params.best_of or params.n
        self.scores_output = (
            params.logprobs is not None or count > params.n or params.use_beam_search
        )
        count = 1 if params.use_beam_search else count  # Beams come by forking.
        self.draw_settings = (
            0.0 if params.greedy else params.temperature or 1.0,
            params.top_k or 0,
            params.top_p or 1.0,
            params.min_p or 0.0,
            (spec.seed or 0) % 2**64,
        )

        self.first_logits = spec.reader.first if spec.reader else length - 1
        self.prompt_logprobs: list[Logprobs | None] | None = None
        self.context_logits: Floats | None = None
        if params.prompt_logprobs is not None:
            self.prompt_logprobs = [None] * length
            self.first_logits = spec.first_scored - 1
        if params.return_context_logits:
            self.context_logits = np.empty((length, spec.vocab_size), np.float32)
            self.first_logits = 0
        self.scores_prompt = self.prompt_logprobs is not None or params.return_context_logits

        self.choices = [Choice(self, index) for index in range(count)]
        self.unfinished = count

    def take_update(self, changed: list[Choice]) -> Update | None:
        """What to tell the reader, after a step in which these choices moved on."""
        finished = self.unfinished == 0
        if self.spec.streaming:
            deltas = [choice.take_delta(choice.index) for choice in changed]
            deltas = [d for d in deltas if d.token_ids or d.text or d.finish_reason]
            if not deltas and not finished:
                return None
        elif finished:
            wanted, choices = self.spec.params.n, self.choices
            if len(choices) > wanted:
                choices = sorted(choices, key=Choice.rank, reverse=True)[:wanted]
            deltas = [choice.take_delta(index) for index, choice in enumerate(choices)]
        else:
            return None
        first = self.choices[0].sequence
        logits = self.context_logits
        if logits is not None and first.logits_from < len(logits):
            logits = logits[: first.logits_from]
        results = self.prompt_logprobs, logits, finished, self.error, self.choices[0].steps
        return Update(deltas, first.cached or 0, *results, first.miss)
