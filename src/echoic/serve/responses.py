"""`/v1/responses`, without state: its body as that of a chat."""

from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.responses import Response

from echoic.serve.chat import start_chat
from echoic.serve.errors import ApiError, unsupported
from echoic.serve.generation import Service
from echoic.serve.response_events import ResponseWriter
from echoic.serve.schema import ChatRequest, ResponsesRequest, Sampling, sort_out
from echoic.serve.streaming import EventStream, json_reply

_SAME_IN_A_CHAT = {
    *Sampling.model_fields,
    "model",
    "stream",
    "cache_salt",
    "chat_template_kwargs",
    "kv_cache_retention_config",
}


async def respond(service: Service, body: ResponsesRequest) -> Response:
    model = service.models.find(body.model)
    try:
        chat = ChatRequest.model_validate(_as_chat(body))
    except ValidationError as error:
        problems = [problem | {"loc": ("body", *problem["loc"])} for problem in error.errors()]
        raise RequestValidationError(problems) from None
    run = await start_chat(service, model, chat)
    writer = ResponseWriter(run, body, model)
    if body.stream:
        return EventStream(writer.events(), writer.failure)
    await run.finish()
    writer.update(0)
    return json_reply(writer.response)


def _as_chat(body: ResponsesRequest) -> dict[str, Any]:
    if body.n != 1:
        raise unsupported("n", "a response has one output")
    if others := set(body.include or ()) - {"reasoning.encrypted_content"}:
        raise unsupported("include", min(others))
    fields = body.model_dump(include=_SAME_IN_A_CHAT | {"parallel_tool_calls"}, exclude_unset=True)
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if body.instructions:
        items = [{"role": "system", "content": body.instructions}, *items]
    text = dict(body.text or {})
    format = text.pop("format", None)
    sort_out(text, {}, ("verbosity",))
    if isinstance(format, dict) and format.get("type") == "json_schema":
        format = {"type": "json_schema", "json_schema": format}
    tools = [
        {"type": tool.get("type"), "function": {k: v for k, v in tool.items() if k != "type"}}
        for tool in body.tools or ()
    ]
    return fields | {
        "messages": _as_messages(items),
        "max_completion_tokens": body.max_output_tokens,
        "response_format": format,
        "tools": tools,
        "tool_choice": body.tool_choice,
    }


def _as_messages(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []

    def assistant(*unless: str) -> dict[str, Any]:
        """A turn's reasoning, text and calls are separate items, and one message."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last.get(key) for key in unless):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for number, item in enumerate(items):
        name, kind = f"input.{number}", item.get("type") or "message"
        if kind == "message" and item.get("role") == "assistant":
            assistant("content", "tool_calls")["content"] = _content(name, item.get("content"))
        elif kind == "message":
            messages.append(
                {"role": item.get("role"), "content": _content(name, item.get("content"))}
            )
        elif kind == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            assistant().setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            content = _content(name, item.get("output"))
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
            )
        elif kind == "reasoning":
            if thought := _content(name, item.get("content") or ""):
                assistant("content", "tool_calls")["reasoning_content"] = thought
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
