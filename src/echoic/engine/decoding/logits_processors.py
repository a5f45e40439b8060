"""Changes to one sequence's logits before a token is drawn.

They use only addition, multiplication and division, which round alike on every processor.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from copy import copy
from typing import Self

import numpy as np

from echoic.errors import RequestError
from echoic.graph.batch import Penalty
from echoic.graph.weights import Floats
from echoic.sampling_params import LogitsProcessor, SamplingParams

Adjustment = Callable[[Floats, list[int]], None]
"""Edits a row of logits, given the prompt and the output so far."""


class Penalties:
    def __init__(self, params: SamplingParams, prompt_length: int) -> None:
        self._repetition = np.float32(params.repetition_penalty or 1)
        self._presence = np.float32(params.presence_penalty or 0)
        self._frequency = np.float32(params.frequency_penalty or 0)
        self._counts: dict[int, int] = defaultdict(int)
        self._counted = 0
        self._ignored = min(params.prompt_ignore_length or 0, prompt_length)

    def __call__(self, logits: Floats, tokens: list[int]) -> None:
        self.after(tokens).apply(logits)

    def after(self, tokens: list[int]) -> Penalty:
        for place, token in enumerate(tokens[self._counted :], self._counted):
            self._counts[token] += place >= self._ignored
        self._counted = len(tokens)
        seen = np.fromiter(self._counts, np.intp, len(self._counts))
        counts = np.fromiter(self._counts.values(), np.float32, len(self._counts))
        amounts = self._presence * (counts > 0), counts * self._frequency
        return Penalty(seen, self._repetition, *amounts)

    def __deepcopy__(self, memo: object) -> Self:
        twin = copy(self)
        twin._counts = copy(self._counts)
        return twin


class NoRepeatedNgrams:
    def __init__(self, size: int) -> None:
        self._lead = size - 1
        self._followers: dict[tuple[int, ...], frozenset[int]] = defaultdict(frozenset)
        self._indexed = self._lead

    def __call__(self, logits: Floats, tokens: list[int]) -> None:
        if len(tokens) <= self._lead:
            return
        for end in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[end - self._lead : end])] |= {tokens[end]}
        self._indexed = len(tokens)
        logits[list(self._followers.get(tuple(tokens[len(tokens) - self._lead :]), ()))] = -np.inf

    def __deepcopy__(self, memo: object) -> Self:
        twin = copy(self)
        twin._followers = copy(self._followers)
        return twin


def bias(biases: Mapping[int, float]) -> Adjustment:
    where, amounts = np.array(list(biases)), np.array(list(biases.values()), np.float32)

    def adjust(logits: Floats, tokens: list[int]) -> None:
        logits[where] += amounts

    return adjust


def ban_sequences(sequences: list[list[int]]) -> Adjustment:
    always = np.array([sequence[0] for sequence in sequences if len(sequence) == 1], np.intp)
    longer = [(sequence[:-1], sequence[-1]) for sequence in sequences if len(sequence) > 1]

    def adjust(logits: Floats, tokens: list[int]) -> None:
        logits[always] = -np.inf
        for lead, last in longer:
            if tokens[-len(lead) :] == lead:
                logits[last] = -np.inf

    return adjust


def ban_until(length: int, banned: Collection[int]) -> Adjustment:
    def adjust(logits: Floats, tokens: list[int]) -> None:
        if len(tokens) < length:
            logits[list(banned)] = -np.inf

    return adjust


def force_at(length: int, token: int) -> Adjustment:
    def adjust(logits: Floats, tokens: list[int]) -> None:
        if len(tokens) == length:
            logits[:] = -np.inf
            logits[token] = 0

    return adjust


def call_processor(processor: LogitsProcessor, request_id: int) -> Adjustment:
    def adjust(logits: Floats, tokens: list[int]) -> None:
        # A copy: a view would let the processor reach other requests' rows.
        own = logits.copy()
        try:
            returned = processor(request_id, own, [tokens.copy()], None, None)
            logits[:] = own if returned is None else np.reshape(returned, logits.shape)
        except BaseException as error:
            name = type(error).__name__
            raise RequestError(f"the logits processor raised {name}: {error}") from error

    return adjust


def make_adjustments(
    params: SamplingParams,
    request_id: int,
    prompt_length: int,
    banned: list[list[int]],
    ending: Collection[int],
) -> list[Adjustment]:
    """`ending` are the tokens that would end the output."""
    made = [call_processor(processor, request_id) for processor in params.logits_processors]
    if params.logit_bias:
        made.append(bias(params.logit_bias))
    if (
        params.repetition_penalty not in (None, 1)
        or params.presence_penalty
        or params.frequency_penalty
    ):
        made.append(Penalties(params, prompt_length))
    if params.no_repeat_ngram_size:
        made.append(NoRepeatedNgrams(params.no_repeat_ngram_size))
    if banned:
        made.append(ban_sequences(banned))
    if params.min_tokens and ending:
        made.append(ban_until(prompt_length + params.min_tokens, ending))
    return made
