"""`/v1/responses`, without state: its body as that of a chat."""

import re
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.responses import Response

from echoic.serve.dialects.chat import start_chat
from echoic.serve.dialects.response_events import ResponseWriter
from echoic.serve.dialects.schema import ChatRequest, ResponsesRequest, TextRequest, sort_out
from echoic.serve.errors import ApiError, as_api_error, unsupported
from echoic.serve.generation import Service
from echoic.serve.streaming import EventStream, json_reply

_SAME_IN_A_CHAT = {*TextRequest.model_fields, "chat_template_kwargs", "parallel_tool_calls"}


async def respond(service: Service, body: ResponsesRequest) -> Response:
    messages = _as_messages(body)
    fields = _as_chat(body) | {"messages": list(messages.values())}
    try:
        run = await start_chat(service, ChatRequest.model_validate(fields))
    except ValidationError as error:
        problems = [problem | {"loc": ("body", *problem["loc"])} for problem in error.errors()]
        raise _renamed(as_api_error(RequestValidationError(problems)), list(messages)) from None
    except ApiError as error:
        raise _renamed(error, list(messages)) from None
    writer = ResponseWriter(run, body)
    if body.stream:
        return EventStream(writer.events(), writer.failure)
    await run.finish()
    writer.update(0)
    return json_reply(writer.response)


def _renamed(error: ApiError, origins: list[str]) -> ApiError:
    """So that it names the field that the client sent, and not the chat's."""
    if found := re.match(r"messages(?:\.(\d+))?|response_format", error.param or ""):
        whole = "input" if found[0] == "messages" else "text.format"
        name = origins[int(found[1])] if found[1] else whole
        error.param = found.string.replace(found[0], name, 1)
        error.detail = error.detail.replace(found[0], name, 1)
    return error


def _as_chat(body: ResponsesRequest) -> dict[str, Any]:
    """All but its messages."""
    if body.n != 1:
        raise unsupported("n", "a response has one output")
    if others := set(body.include or ()) - {"reasoning.encrypted_content"}:
        raise unsupported("include", min(others))
    fields = body.model_dump(include=_SAME_IN_A_CHAT, exclude_unset=True)
    text = dict(body.text or {})
    format = text.pop("format", None)
    sort_out(text, {})
    if isinstance(format, dict) and format.get("type") == "json_schema":
        format = {"type": "json_schema", "json_schema": format}
    tools = [
        {"type": tool.get("type"), "function": {k: v for k, v in tool.items() if k != "type"}}
        for tool in body.tools or ()
    ]
    return fields | {
        "max_completion_tokens": body.max_output_tokens,
        "response_format": format,
        "tools": tools,
        "tool_choice": body.tool_choice,
    }


def _as_messages(body: ResponsesRequest) -> dict[str, dict[str, Any]]:
    """Each under the name of the field that it starts at."""
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    messages: dict[str, dict[str, Any]] = {}
    if body.instructions:
        messages["instructions"] = {"role": "system", "content": body.instructions}

    def assistant(name: str, *unless: str) -> dict[str, Any]:
        """A turn's reasoning, text and calls are separate items, and one message."""
        last: dict[str, Any] = next(reversed(messages.values()), {})
        if last.get("role") != "assistant" or any(last.get(key) for key in unless):
            last = messages[name] = {"role": "assistant", "content": ""}
        return last

    for number, item in enumerate(items):
        name, kind = f"input.{number}", item.get("type") or "message"
        if kind == "message":
            content = _content(name, item.get("content"))
            if item.get("role") == "assistant":
                assistant(name, "content", "tool_calls")["content"] = content
            else:
                messages[name] = {"role": item.get("role"), "content": content}
        elif kind == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            assistant(name).setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            content = _content(name, item.get("output"))
            messages[name] = {
                "role": "tool",
                "tool_call_id": item.get("call_id"),
                "content": content,
            }
        elif kind == "reasoning":
            if thought := _content(name, item.get("content") or ""):
                assistant(name, "content", "tool_calls")["reasoning_content"] = thought
        else:
            raise unsupported(name, f"its type is {kind!r}")
    return messages


def _content(name: str, content: Any) -> Any:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ApiError(f"the content of {name} must be a string or a list of parts", name)
    parts = []
    for part in content:
        kind = part.get("type")
        if kind in ("input_text", "output_text", "reasoning_text", "text", "refusal"):
            parts.append({"type": "text", "text": part.get("text", part.get("refusal"))})
        elif kind == "input_image" and not part.get("file_id"):
            parts.append({"type": "image_url", "image_url": part.get("image_url")})
        else:
            raise unsupported(name, f"it has a stored file, or a part of type {kind!r}")
    if all(isinstance(part.get("text"), str) for part in parts):
        return "\n".join(str(part["text"]) for part in parts)
    return parts
