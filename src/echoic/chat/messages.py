"""Checks a chat's messages and tools, and brings their spellings to one."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from echoic.chat.literals import as_json, to_json
from echoic.errors import RequestError

MAX_TOOLS = 1024
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

Message = dict[str, Any]
"""Its content is a string or parts. A medium's part has its `source`. Arguments are parsed."""
Tool = Mapping[str, Any]

_MEDIA_PARTS = ("image", "image_url", "image_pil", "video", "video_url")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_messages(messages: Any, keep_parts: bool) -> list[Message]:
    """Without `keep_parts`, every content becomes a string."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a list of at least one message")
    return [_read_message(number, message, keep_parts) for number, message in enumerate(messages)]


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return content if isinstance(content, list) else [text_part(content)] * bool(content)


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def text_of(message: Message) -> str:
    return "\n".join(part["text"] for part in parts_of(message) if part["type"] == "text")


def media_of(message: Message) -> list[dict[str, Any]]:
    return [part for part in parts_of(message) if "source" in part]


def _read_message(number: int, message: Any, keep_parts: bool) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"message {number} must be a dict with a role")
    cleaned = {
        key: value
        for key, value in message.items()
        if value is not None and (key != "tool_calls" or value)
    }
    if "content" not in cleaned and cleaned["role"] not in ("assistant", "tool"):
        raise RequestError(f"message {number} has no content")
    if thoughts := [cleaned[key] for key in REASONING_KEYS if key in cleaned]:
        # An empty one stays: some templates demand it, and others show an empty block for it.
        thought = next(filter(None, thoughts), thoughts[0])
        cleaned = {"thinking": thought, **cleaned, "reasoning_content": thought}
    if "tool_calls" in cleaned:
        cleaned["tool_calls"] = _read_calls(number, cleaned["tool_calls"])
    content = cleaned.setdefault("content", "")
    if isinstance(content, str):
        return cleaned
    if not isinstance(content, Sequence):
        raise RequestError(f"the content of message {number} must be a string or a list of parts")
    cleaned["content"] = [_read_part(number, part) for part in content] or ""
    if keep_parts:
        return cleaned
    if media := media_of(cleaned):
        raise RequestError(
            f"message {number} has {media[0]['type']} input, but the chat template takes only text"
        )
    return cleaned | {"content": text_of(cleaned)}


def _read_part(number: int, part: Any) -> dict[str, Any]:
    """From OpenAI's spelling or that of `transformers`."""
    named = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if named == "text" and isinstance(part.get("text"), str):
        return text_part(part["text"])
    if not isinstance(named, str) or named not in _MEDIA_PARTS:
        raise RequestError(
            f"message {number} has a part of type {named!r}, which is not text, an image or a video"
        )
    source = next((part[key] for key in (named, "url", "path") if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        if source.get("detail") not in (None, "auto"):
            warnings.warn("an image's detail has no effect; use mm_processor_kwargs", stacklevel=2)
        source = source.get("url")
    if source is None:
        raise RequestError(f"message {number} has an empty part of type {named!r}")
    return {"type": named.partition("_")[0], "source": source}


def _read_calls(number: int, calls: Any) -> list[dict[str, Any]]:
    found = []
    listed: Any = calls if isinstance(calls, list | tuple) else [None]
    for call in listed:
        function = dict(function_of(call)) if isinstance(call, Mapping) else {}
        if not isinstance(function.get("name"), str):
            raise RequestError(f"message {number} must have a list of tool calls with names")
        if isinstance(arguments := function.get("arguments") or {}, str):
            arguments = _read_arguments(arguments)
        function = {"name": function["name"], "arguments": arguments}  # In the model's own order.
        found.append({"type": "function", **call, "function": _in_unicode(function)})
    return found


def _read_arguments(written: str) -> Any:
    """What cannot be mended stays a string: a model's bad call must not end the conversation."""
    with suppress(ValueError, RecursionError):
        return json.loads(written)
    return json.loads(mended) if (mended := as_json(written)) else written


def _in_unicode(function: dict[str, Any]) -> Any:
    """A model can escape half of a surrogate pair, which no tokenizer takes back."""
    with suppress(TypeError, ValueError, RecursionError):
        mended, count = _SURROGATE.subn("\ufffd", to_json(function))
        return json.loads(mended) if count else function
    return function


def read_functions(tools: Any) -> dict[str, Tool]:
    if not isinstance(tools or (), list | tuple) or len(tools or ()) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS}")
    functions: dict[str, Tool] = {}
    for number, tool in enumerate(tools or ()):
        kind = tool.get("type", "function") if isinstance(tool, Mapping) else type(tool).__name__
        if kind != "function" or not isinstance(tool, Mapping):
            raise RequestError(
                f"tool {number} is of type {kind!r:.50}; only functions are supported"
            )
        function = function_of(tool)
        name = function.get("name")
        if not isinstance(name, str) or not name or name in functions:
            raise RequestError(f"tool {number} needs a name of its own")
        if not isinstance(function.get("parameters") or {}, Mapping):
            raise RequestError(f"the parameters of the tool {name} must be a JSON schema")
        functions[name] = function
    return functions


def function_of(described: Mapping[str, Any]) -> Tool:
    inner = described.get("function")
    return inner if isinstance(inner, Mapping) else described
