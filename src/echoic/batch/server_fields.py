"""The fields of a plain row that only the server's requests have, read by the server's code."""

from dataclasses import replace
from typing import Any

from echoic.batch.rows import CHAT_KEYS, server_keys
from echoic.errors import RequestError
from echoic.serve.bodies import validate
from echoic.serve.conversation import ChatInput
from echoic.serve.dialects import chat
from echoic.serve.dialects.schema import ChatRequest, CompletionRequest, sort_out
from echoic.serve.errors import ApiError
from echoic.serve.generation import read_format

_STAND_IN = [{"role": "user", "content": ""}]  # A row's own messages may name local files.
_REFUSED = {
    name: neutral
    for name, neutral in {**ChatRequest.refused, **CompletionRequest.refused}.items()
    if name not in ChatRequest.model_fields | CompletionRequest.model_fields
}


def read_chat_fields(fields: dict[str, Any], messages: Any) -> ChatInput:
    try:
        given = _given(fields) | {key: fields[key] for key in CHAT_KEYS if fields.get(key)}
        if "top_logprobs" in given:
            given["logprobs"] = fields.get("logprobs", False) is not False
        found = chat.read(validate(ChatRequest, given | {"messages": _STAND_IN}))
    except ApiError as error:
        raise RequestError(error.detail) from None
    sampling = {name: value for name, value in found.sampling.items() if value is not None}
    return replace(found, messages=messages, sampling=sampling)


def read_completion_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """As sampling fields."""
    try:
        body = validate(CompletionRequest, _given(fields) | {"prompt": ""})
        return read_format(body, body.response_format, "response_format")
    except ApiError as error:
        raise RequestError(error.detail) from None


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    given = {name: fields[name] for name in fields.keys() & {*server_keys(), "guided_decoding"}}
    for name in ("stream", "echo"):
        if given.get(name):
            raise RequestError(f"{name} is not supported in a plain row")
    sort_out({k: v for k, v in given.items() if k in _REFUSED}, _REFUSED)
    return given
