"""Logprobs in the two shapes that OpenAI has for them, and in vLLM's for a prompt."""

import codecs
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from echoic.inputs.tokenizer import Tokenizer
from echoic.outputs import Logprobs

_IMPOSSIBLE = -9999.0  # JSON has no infinity.


def _spelling(tokenizer: Tokenizer | None, token: int) -> tuple[str, bytes]:
    if tokenizer is None:
        return f"token_id:{token}", b""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode(), data
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


def _logprob(scores: Logprobs, token: int) -> float:
    return max(_IMPOSSIBLE, scores[token].logprob)


def chat_logprobs(
    tokenizer: Tokenizer | None, tokens: Sequence[int], scored: Sequence[Logprobs], top: int
) -> dict[str, Any]:
    def entry(scores: Logprobs, token: int) -> dict[str, Any]:
        text, data = _spelling(tokenizer, token)
        return {"token": text, "logprob": _logprob(scores, token), "bytes": list(data)}

    def described(token: int, scores: Logprobs) -> dict[str, Any]:
        return entry(scores, token) | {
            "top_logprobs": [entry(scores, t) for t in list(scores)[:top]]
        }

    content = [partial(described, *pair) for pair in zip(tokens, scored, strict=True)]
    return {"content": content, "refusal": None}


def prompt_logprobs(
    tokenizer: Tokenizer | None, scored: Sequence[Logprobs | None]
) -> list[Callable[[], Any] | None]:
    """In vLLM's shape."""

    def described(scores: Logprobs) -> dict[int, Any]:
        return {
            token: {
                "logprob": _logprob(scores, token),
                "rank": score.rank,
                "decoded_token": _spelling(tokenizer, token)[0],
            }
            for token, score in scores.items()
        }

    return [None if scores is None else partial(described, scores) for scores in scored]


def narrowed(
    tokens: Sequence[int], scored: Sequence[Logprobs | None], top: int
) -> list[Logprobs | None]:
    """Each with only its `top` likeliest tokens, and its own."""
    return [
        own and {t: own[t] for place, t in enumerate(own) if place < top or t == token}
        for token, own in zip(tokens, scored, strict=True)
    ]


class CompletionLogprobs:
    """Those of one choice. It remembers how far into the text its tokens have got."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.offset = 0

    def describe(
        self, tokens: Sequence[int], scored: Sequence[Logprobs | None], text: str
    ) -> dict[str, list[Any]]:
        """`text` is all of the choice's so far."""
        found: dict[str, list[Any]] = {
            key: [] for key in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        for token, scores in zip(tokens, scored, strict=True):
            spelled, data = _spelling(self._tokenizer, token)
            found["tokens"].append(spelled)
            found["token_logprobs"].append(_logprob(scores, token) if scores else None)
            found["top_logprobs"].append(partial(self._top, scores) if scores else None)
            found["text_offset"].append(min(self.offset, len(text)))
            self._pass(token, self._decoder.decode(data), text)
        return found

    def _top(self, scores: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token in scores:
            top.setdefault(_spelling(self._tokenizer, token)[0], _logprob(scores, token))
        return top

    def _pass(self, token: int, piece: str, text: str) -> None:
        if not text.startswith(piece, self.offset):
            if self._tokenizer and self._tokenizer.special_ids.get(piece) == token:
                return
            if text.startswith(piece.removeprefix(" "), self.offset):  # At the start of a text.
                piece = piece.removeprefix(" ")
        self.offset += len(piece)
