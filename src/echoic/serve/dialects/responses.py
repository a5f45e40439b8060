"""`/v1/responses`: its body as a chat."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from starlette.responses import Response

from echoic.chat.literals import to_json
from echoic.chat.messages import text_part
from echoic.chat.templates import ChatOptions
from echoic.serve.conversation import (
    ChatInput,
    Json,
    media_part,
    read_effort,
    skip_tool,
    start_chat,
)
from echoic.serve.dialects.response_events import ResponseWriter, ToolName
from echoic.serve.dialects.schema import ResponsesRequest, sort_out
from echoic.serve.errors import ApiError, unsupported
from echoic.serve.events import unseal
from echoic.serve.generation import Service, read_format
from echoic.serve.replay import REPLAY_STATE
from echoic.serve.response_store import StoredResponse, as_items
from echoic.serve.streaming import EventStream, json_reply

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "text", "refusal")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


async def respond(service: Service, body: ResponsesRequest) -> Response:
    relayed = REPLAY_STATE.get()  # Then a cluster's ingress has the store, and has looked in it.
    if not relayed:
        names = body.input, body.previous_response_id, body.cache_salt
        body.input = await asyncio.to_thread(service.responses.resolve, *names)
    run = await start_chat(service, body, read(body))

    def keep(response: Json) -> None:
        add = relayed.stored.append if relayed else service.responses.keep
        add(StoredResponse.of(body.cache_salt, as_items(body.input), response))

    stores = body.store and service.settings.response_store_size > 0
    names_in_chat = {flat: name for flat, (name, _) in _offered_tools(body).items()}
    writer = ResponseWriter(run, body, names_in_chat, keep if stores else None)
    if body.stream:
        return EventStream(writer.events(), writer.failure)
    await run.finish()
    writer.update(0)
    return json_reply(writer.response)


def read(body: ResponsesRequest) -> ChatInput:
    if body.n != 1:
        raise unsupported("n", "a response has one output")
    if "message.output_text.logprobs" in (body.include or ()):
        raise unsupported("include", "message.output_text.logprobs")
    for name in "text", "tools", "tool_choice", "metadata":  # The response repeats them.
        try:
            json.dumps(getattr(body, name), allow_nan=False)
        except ValueError:
            raise ApiError(f"{name} has a number that is not finite", name) from None
    text = dict(body.text or {})
    format = text.pop("format", None)
    sort_out(text, {})
    if isinstance(format, dict) and format.get("type") == "json_schema":
        format = {"type": "json_schema", "json_schema": format}
    offered = _offered_tools(body)
    names = {name: flat for flat, (name, _) in offered.items()}
    options = ChatOptions(
        tools=[{"type": "function", "function": function} for _, function in offered.values()],
        chat_template_kwargs=body.chat_template_kwargs,
        reasoning_effort=read_effort((body.reasoning or {}).get("effort")),
    )
    limit = body.max_tokens if body.max_output_tokens is None else body.max_output_tokens
    return ChatInput(
        messages=_read_items(body, names),
        options=options,
        tool_choice=_read_choice(body.tool_choice, names),
        parallel_tool_calls=body.parallel_tool_calls,
        sampling={"max_tokens": limit} | read_format(body, format, "text.format"),
    )


def _offered_tools(body: ResponsesRequest) -> dict[str, tuple[ToolName, Json]]:
    """As functions, under the names that the model knows: with a namespace only where it must."""
    added = [own for own in as_items(body.input) if own.get("type") == "additional_tools"]
    listed = [body.tools, *(item.get("tools") for item in added)]
    found = [entry for tools in listed for entry in _read_tools(tools or [], None)]
    uses, offered = Counter(name.name for name, _ in found), {}
    for name, function in found:
        flat = (
            f"{name.namespace}__{name.name}"
            if name.namespace and uses[name.name] > 1
            else name.name
        )
        if flat in offered:
            raise ApiError(f"two tools are named {flat}", "tools")
        offered[flat] = name, function | {"name": flat}
    return offered


def _read_tools(tools: Any, namespace: str | None) -> Iterator[tuple[ToolName, Json]]:
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ApiError("tools must be a list of objects", "tools")
    for tool in tools:
        kind, name = tool.get("type"), tool.get("name")
        if kind not in ("function", "custom", "namespace"):
            skip_tool(kind)
        elif not isinstance(name, str):
            raise ApiError(f"a tool of type {kind} needs a name", "tools")
        elif kind == "namespace":
            yield from _read_tools(tool.get("tools"), name)
        elif kind == "function":
            yield ToolName(namespace, name, False), {k: v for k, v in tool.items() if k != "type"}
        else:
            yield ToolName(namespace, name, True), _as_function(tool)


def _as_function(custom: Json) -> Json:
    """Its free text is the one argument. Its grammar is shown to the model, and not enforced."""
    description, format = str(custom.get("description") or ""), custom.get("format")
    if isinstance(format, dict) and format.get("definition"):
        description += (
            f"\nThe input follows this {format.get('syntax')} grammar:\n{format['definition']}"
        )
    return {"name": custom["name"], "description": description, "parameters": _FREE_TEXT}


def _name_in_chat(described: Json, is_custom: bool, names: dict[ToolName, str]) -> str | None:
    namespace, name = described.get("namespace"), described.get("name")
    return names.get(ToolName(str(namespace) if namespace else None, str(name), is_custom))


def _read_choice(choice: Any, names: dict[ToolName, str]) -> Any:
    if not isinstance(choice, dict):
        return choice
    if (kind := choice.get("type", "function")) == "allowed_tools":
        listed = choice.get("tools") if isinstance(choice.get("tools"), list) else []
        kept = [
            t
            for t in listed or ()
            if isinstance(t, dict) and t.get("type") in ("function", "custom")
        ]
        allowed = [_name_in_chat(t, t["type"] == "custom", names) or t.get("name") for t in kept]
        return choice | {"tools": [{"name": name} for name in allowed]}
    described = choice["function"] if isinstance(choice.get("function"), dict) else choice
    if kind in ("function", "custom") and (
        name := _name_in_chat(described, kind == "custom", names)
    ):
        return {"name": name}
    raise unsupported(
        "tool_choice", f"no tool of type {kind!r} that the server can offer has that name"
    )


def _read_items(body: ResponsesRequest, names: dict[ToolName, str]) -> list[Json]:
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})

    def assistant(*unless: str) -> Json:
        """A turn's reasoning, text and calls are separate items, and one message."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last.get(key) for key in unless):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for number, item in enumerate(as_items(body.input)):
        name, kind = f"input.{number}", item.get("type") or "message"
        if kind == "message":
            content = _read_content(name, item.get("content"))
            if not (role := _ROLES.get(str(item.get("role")))):
                raise ApiError(f"{name}.role must be one of {', '.join(_ROLES)}", f"{name}.role")
            last = messages[-1] if messages else {}
            if role != "assistant":
                messages.append({"role": role, "content": content})
            elif "tool_calls" in last and type(content) is type(last["content"]) is str:
                last["content"] += content  # The results must follow their calls.
            else:
                assistant("content", "tool_calls")["content"] = content
        elif kind in ("function_call", "custom_tool_call"):
            assistant().setdefault("tool_calls", []).append(_read_call(item, names))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            content = _read_content(name, item.get("output"))
            messages.append(
                {"role": "tool", "content": content, "tool_call_id": item.get("call_id")}
            )
        elif kind == "reasoning":
            thought = _read_content(name, item.get("content") or "")
            if thought := thought or unseal(item.get("encrypted_content")):
                turn = assistant("content", "tool_calls")
                before = turn.get("reasoning_content")
                turn["reasoning_content"] = f"{before}\n{thought}" if before else thought
        elif kind != "additional_tools":
            raise unsupported(name, f"its type is {kind!r}")
    if not messages:
        raise ApiError("input: it must have at least one message", "input")
    return messages


def _read_call(item: Json, names: dict[ToolName, str]) -> Json:
    is_custom = item["type"] == "custom_tool_call"
    function = {
        "name": _name_in_chat(item, is_custom, names) or item.get("name"),
        "arguments": to_json({"input": item.get("input")}) if is_custom else item.get("arguments"),
    }
    return {"id": item.get("call_id"), "type": "function", "function": function}


def _read_content(name: str, content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ApiError(f"the content of {name} must be a string or a list of parts", name)
    parts = []
    for number, part in enumerate(content):
        kind, own = part.get("type"), f"{name}.content.{number}"
        if kind in _TEXT_PARTS:
            if not isinstance(text := part.get("text", part.get("refusal")), str):
                raise ApiError(f"{own}.text must be a string", own)
            parts.append(text_part(text))
        elif kind == "input_image" and not part.get("file_id"):
            url = part.get("image_url")
            parts.append(media_part("image", url.get("url") if isinstance(url, dict) else url, own))
        else:
            raise unsupported(name, f"it has a stored file, or a part of type {kind!r}")
    return "\n".join(p["text"] for p in parts) if all("text" in p for p in parts) else parts
