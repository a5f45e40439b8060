"""Structured output: grammars compiled by llguidance, as masks over the logits."""

import copy
import re
import threading
from collections.abc import Collection
from functools import lru_cache
from typing import Any, Literal, Self

import llguidance
import numpy as np

from echoic.engine.decoding.compiling import compile_grammar
from echoic.errors import RequestError
from echoic.graph.weights import Floats
from echoic.guided import GuidedDecodingParams, lark_for_schema
from echoic.inputs.gbnf import respelled
from echoic.inputs.tokenizer import Tokenizer

_CACHED_GRAMMARS = 64
# For each byte of a mask, what its eight tokens' logits gain.
_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)
_MEANINGS = {
    "NoExtensionBias": "no text can match it",
    "symbols.len() < u16::MAX": "it has too many symbols",
}

_Format = Literal["regex", "grammar"]


class Grammars:
    """One model's compiled grammars. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> None:
        if not end_ids:
            raise RequestError("guided decoding needs an EOS token, and this model names none")
        try:
            tokens = llguidance.LLTokenizer(
                tokenizer.definition, max(vocab_size, tokenizer.size), sorted(end_ids)
            )
        except ValueError as error:
            raise RequestError(f"guided decoding cannot use this tokenizer: {error}") from None

        def compile(format: _Format, text: str) -> Any:
            grammar = llguidance.grammar_from(
                format, text if format == "regex" else respelled(text)
            )
            return compile_grammar(tokens, grammar)

        self._compile = lru_cache(_CACHED_GRAMMARS)(compile)
        self._lock = threading.Lock()

    def matcher(self, guide: GuidedDecodingParams) -> Any:
        """One of the caller's own, at the start of the grammar."""
        try:
            if guide.regex is not None:
                compiled = self._compile("regex", guide.regex)
            else:
                text = guide.grammar or f"start: {lark_for_schema(guide.schema)}"
                compiled = self._compile("grammar", text)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the {guide.kind} cannot be used: {_reason(error)}") from None
        with self._lock:
            return compiled.deep_copy()


def _reason(error: object) -> str:
    """llguidance quotes the whole line, which may be a whole schema."""
    text = str(error).partition("<backtrace>")[0]
    for sign, meaning in _MEANINGS.items():
        if sign in text:
            return meaning
    lines = (line[:300].strip() for line in text.splitlines()[:4] if " | " not in line[:9])
    return " ".join(line for line in lines if not re.fullmatch(r"\^*|<non-verbose/>", line))


class GrammarMask:
    """An adjustment of logits. `prepare` lets another thread do its work beforehand."""

    def __init__(self, matcher: Any, start: int) -> None:
        """The grammar begins after `start` tokens."""
        self._matcher = matcher.deep_copy()
        self._read = start
        self._bias: Floats | None = None
        self._lock = threading.Lock()

    def prepare(self, tokens: list[int]) -> Floats | None:
        with self._lock:
            if fresh := tokens[self._read :]:
                self._matcher.consume_tokens(fresh)
                self._read, self._bias = self._read + len(fresh), None
            if self._bias is None and len(tokens) >= self._read:
                mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
                self._bias = _BIASES.take(mask, axis=0).reshape(-1)
            return self._bias

    def __call__(self, logits: Floats, tokens: list[int]) -> None:
        bias = self.prepare(tokens)
        with self._lock:
            if self._matcher.is_error():
                raise RequestError(f"the grammar has failed: {_reason(self._matcher.get_error())}")
        if bias is not None:
            logits += bias[: len(logits)]

    def __deepcopy__(self, memo: object) -> Self:
        with self._lock:
            twin = copy.copy(self)
            twin._matcher, twin._lock = self._matcher.deep_copy(), threading.Lock()
            return twin
