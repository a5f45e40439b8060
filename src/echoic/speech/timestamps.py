"""The rules that make Whisper's output a series of `start text end`, and reading that series."""

import math
from dataclasses import dataclass

import numpy as np

from echoic.graph.weights import Floats
from echoic.speech.vocabulary import Vocabulary

_NEGLIGIBLE = -16.0
_SQUARINGS = 16


class TimestampRules:
    """An adjustment of logits. It applies the model's suppress lists too."""

    def __init__(self, vocabulary: Vocabulary, prompt_length: int) -> None:
        self._vocabulary = vocabulary
        self._suppressed = np.array(vocabulary.suppressed, np.intp)
        self._prompt_length = prompt_length

    def __call__(self, logits: Floats, tokens: list[int]) -> None:
        vocabulary = self._vocabulary
        end, zero = vocabulary.end, vocabulary.first_timestamp
        said = tokens[self._prompt_length :]
        logits[self._suppressed] = logits[end + 1 : zero] = -np.inf
        if not said:
            logits[vocabulary.suppressed_first] = -np.inf
            logits[:zero] = logits[zero + vocabulary.latest_first_timestamp + 1 :] = -np.inf
            return
        latest = next(token for token in reversed(said) if token >= zero)
        if said[-1] < zero:  # A segment may end, later than it began.
            logits[zero : latest + 1] = -np.inf
        elif len(said) == 1 or said[-2] >= zero:  # One has begun.
            logits[zero:] = -np.inf
        else:  # One has ended.
            logits[:end] = logits[zero:latest] = -np.inf
        if _outweigh(logits[zero:], float(logits[:zero].max())):
            logits[:zero] = -np.inf


def _outweigh(logits: Floats, other: float) -> bool:
    """Whether these tokens together are likelier than one with the `other` logit."""
    peak = float(logits.max())
    if peak > other or not peak + len(logits).bit_length() > other:
        return peak > other
    # (1 + x/n)^n, because numpy's exponential differs between processors.
    weights = 1 + (logits[logits > other + _NEGLIGIBLE].astype(np.float64) - other) / 2**_SQUARINGS
    for _ in range(_SQUARINGS):
        weights *= weights
    return math.fsum(weights.tolist()) > 1


@dataclass(frozen=True)
class Span:
    """Text between two timestamps, which count the encoder's positions."""

    start: int
    end: int
    tokens: list[int]


def split_spans(said: list[int], vocabulary: Vocabulary, length: int) -> tuple[list[Span], bool]:
    """The spans in a window of `length` positions, and whether the model broke off after them."""
    spans: list[Span] = []
    start: int | None = None
    text: list[int] = []
    for token in said:
        time = min(token - vocabulary.first_timestamp, length)
        if token < vocabulary.end:
            text.append(token)
        elif time >= 0 and start is None:
            start = time
        elif time >= 0:
            spans.append(Span(start or 0, time, text))
            start, text = None, []
    if text and not spans:
        return [Span(start or 0, length, text)], False
    return spans, bool(spans) and (start is not None or said[-1] != vocabulary.end)
