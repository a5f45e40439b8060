"""A chat's reply as a message of `/v1/messages`, and as the events that build it."""

import json
import math
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from echoic.errors import PromptTooLongError
from echoic.outputs import CompletionOutput
from echoic.serve.conversation import Json
from echoic.serve.dialects.schema import MessagesRequest
from echoic.serve.errors import ApiError
from echoic.serve.events import Block, Timeline, seal
from echoic.serve.generation import Generation
from echoic.serve.streaming import named_event

PING = named_event("ping")

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: ApiError) -> Json:
    status, message, cause = error.status_code, error.detail, error.__cause__
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    if isinstance(cause, PromptTooLongError):  # Claude Code compacts when it reads these words.
        counts = f"{cause.length} tokens > {cause.limit} maximum; " * bool(cause.length)
        message = f"prompt is too long: {counts}{message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_event(error: ApiError) -> str:
    return named_event("error", **error_body(error))


class MessageWriter:
    failure = staticmethod(error_event)

    def __init__(self, run: Generation, body: MessagesRequest) -> None:
        self._run, self._max_tokens = run, body.max_tokens
        self._hides_thinking = (body.thinking or {}).get("display") == "omitted"
        self._timeline = Timeline(partial(run.replay.id_of, 0))
        self._has_started = False
        self.message: Json = {
            "id": f"msg_{run.replay.id_of()}",
            "type": "message",
            "role": "assistant",
            "model": body.model or run.model.names[0],
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def events(self) -> AsyncGenerator[str, None]:
        return self._run.follow(self.update)

    def keep_alive(self) -> str:
        return self._start() + PING

    def update(self, number: int) -> str:
        """Takes in what is new in the reply. Returns the events."""
        _, _, choice = next(self._run.choices(number))
        events = [self._start()]
        for phase, block, delta in self._timeline.update(choice):
            if phase == "open":
                events.append(_event("start", block, content_block=self._describe(block)))
            elif phase == "grow" and not (block.kind == "reasoning" and self._hides_thinking):
                kind, key = _DELTAS[block.kind]
                events.append(_event("delta", block, delta={"type": kind, key: delta}))
            elif phase == "close":
                self.message["content"].append(whole := self._describe(block))
                if block.kind == "reasoning":
                    signed = {"type": "signature_delta", "signature": whole["signature"]}
                    events.append(_event("delta", block, delta=signed))
                events.append(_event("stop", block))
        if choice.finish_reason:
            stop, counts = (
                _describe_stop(choice, self._max_tokens),
                {"usage": self._usage(), "cache_miss": self._run.cache_miss},
            )
            self.message |= stop | counts
            events += (
                named_event("message_delta", delta=stop, **counts),
                named_event("message_stop"),
            )
        return "".join(events)

    def _start(self) -> str:
        """It waits for the first token, by when the hit is known, unless a ping is due before."""
        if self._has_started:
            return ""
        self._has_started = True
        return named_event("message_start", message=self.message | {"usage": self._usage()})

    def _describe(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            input = (
                json.loads(block.text, parse_float=_finite) if block.text and block.is_whole else {}
            )
            return {
                "type": "tool_use",
                "id": f"toolu_{block.id}",
                "name": block.name,
                "input": input,
            }
        shown, hidden = ("", block.text) if self._hides_thinking else (block.text, "")
        return {
            "type": "thinking",
            "thinking": shown,
            "signature": seal(hidden) if block.text else "",
        }

    def _usage(self) -> Json:
        usage = self._run.usage
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": usage["completion_tokens"],
        }


def _event(phase: str, block: Block, **fields: Any) -> str:
    return named_event(f"content_block_{phase}", index=block.index, **fields)


def _describe_stop(choice: CompletionOutput, max_tokens: int | None) -> Json:
    sequence = choice.stop_reason if isinstance(choice.stop_reason, str) else None
    reason = "stop_sequence" if sequence else "tool_use" if choice.tool_calls else "end_turn"
    if choice.finish_reason == "length":
        reason = "max_tokens" if choice.length == max_tokens else "model_context_window_exceeded"
    return {"stop_reason": reason, "stop_sequence": sequence}


def _finite(number: str) -> float | str:
    """JSON has no way to write what 1e999 parses to."""
    return float(number) if math.isfinite(float(number)) else number
