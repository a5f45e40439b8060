"""`/v1/messages`, Anthropic's API: its body as a chat."""

import re
from collections.abc import Iterator
from typing import Any

from starlette.responses import Response

from echoic.chat.literals import to_json
from echoic.chat.messages import parts_of, text_part
from echoic.chat.templates import ChatOptions
from echoic.serve.conversation import (
    ChatInput,
    Json,
    media_part,
    read_effort,
    skip_tool,
    start_chat,
    tokenize,
)
from echoic.serve.dialects.message_events import MessageWriter
from echoic.serve.dialects.schema import MessagesRequest, sort_out
from echoic.serve.errors import ApiError, unsupported
from echoic.serve.events import unseal
from echoic.serve.generation import Service, read_format
from echoic.serve.streaming import EventStream, json_reply

# Claude Code starts its system text with this line, which differs between conversations.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_REMINDER = "<system-reminder>"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


async def create_message(service: Service, body: MessagesRequest) -> Response:
    run = await start_chat(service, body, read(body))
    writer = MessageWriter(run, body)
    if body.stream:
        return EventStream(writer.events(), writer.failure, writer.keep_alive)
    await run.finish()
    writer.update(0)
    return json_reply(writer.message)


async def count_tokens(service: Service, body: MessagesRequest) -> Response:
    tokens = await tokenize(service, await service.models.open(body.model), read(body), False)
    return json_reply({"input_tokens": len(tokens)})


def read(body: MessagesRequest) -> ChatInput:
    if body.n != 1:
        raise unsupported("n", "a message has one output")
    reader, output = _Reader(body.tools or []), dict(body.output_config or {})
    system = reader.read_parts("system", body.system or [])
    if not all("text" in own for own in system):
        raise ApiError("system must have only text", "system")
    system = [text_part(text) for own in system if (text := _BILLING_LINE.sub("", own["text"]))]
    messages = [{"role": "system", "content": _as_content(system)}] * bool(system)
    for number, message in enumerate(body.messages):
        messages += reader.read_turn(f"messages.{number}.content", message.role, message.content)
    format, effort = output.pop("format", None) or body.output_format, output.pop("effort", None)
    sort_out(output, {})
    if isinstance(format, dict):
        format = {"type": format.get("type"), "json_schema": format}
    last, choice = messages[-1], body.tool_choice or {"type": "auto"}
    options = ChatOptions(
        tools=reader.listed,
        chat_template_kwargs=body.chat_template_kwargs,
        continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
        thinking=body.thinking.get("type") != "disabled" if body.thinking else None,
        reasoning_effort=read_effort(effort),
        keeps_order=True,
    )
    if (kind := choice.get("type")) not in (*_CHOICES, "tool"):
        raise ApiError("tool_choice.type must be auto, any, tool or none", "tool_choice")
    stop = [body.stop] if isinstance(body.stop, str) else body.stop or []
    return ChatInput(
        messages=messages,
        options=options,
        unlisted_tools=list(reader.unlisted.values()),
        tool_choice=_CHOICES.get(kind) or {"name": choice.get("name")},
        parallel_tool_calls=not choice.get("disable_parallel_tool_use"),
        sampling={"stop": [*(body.stop_sequences or ()), *stop] or None}
        | read_format(body, format, "output_config.format"),
    )


class _Reader:
    """Reads blocks. A deferred tool is described where a block names it, as Anthropic does it."""

    def __init__(self, tools: list[Json]) -> None:
        self.listed: list[Json] = []
        self.unlisted: dict[str, Json] = {}
        # The server runs no search, so tools that wait for one would never be found.
        defers = not any(str(tool.get("type")).startswith("tool_search") for tool in tools)
        for tool in tools:
            if (tool.get("type") or "custom") != "custom":
                skip_tool(tool["type"])
            elif defers and tool.get("defer_loading"):
                self.unlisted[str(tool.get("name"))] = _as_function(tool)
            else:
                self.listed.append(_as_function(tool))

    def read_turn(self, name: str, role: str, content: str | list[Json]) -> Iterator[Json]:
        """Each result is a message of its own."""
        message: Json = {"role": role}
        parts: list[Json] = []
        result = None
        for own, block in _blocks(name, content):
            kind = block.get("type")
            if kind == "tool_result":
                result = self._read_result(own, block)
                yield result
            elif kind == "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                call = {"id": block.get("id"), "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            elif kind in ("thinking", "redacted_thinking"):
                thought = block.get("thinking") or unseal(block.get("signature"))
                message["reasoning_content"] = message.get("reasoning_content", "") + str(thought)
            elif result and not parts and str(block.get("text")).startswith(_REMINDER):
                # As a user's turn, it would make templates drop the reasoning before it.
                result["content"] = [*parts_of(result), text_part(block["text"])]
            else:
                parts += self._read_block(own, block)
        if parts or not result:
            yield message | {"content": _as_content(parts)}

    def read_parts(self, name: str, content: Any) -> list[Json]:
        return [
            part for own, block in _blocks(name, content) for part in self._read_block(own, block)
        ]

    def _read_result(self, name: str, block: Json) -> Json:
        parts = self.read_parts(f"{name}.content", block.get("content") or [])
        if block.get("is_error") or block.get("status") == "failed":
            parts.insert(0, text_part("Error: "))
        return {
            "role": "tool",
            "content": _as_content(parts),
            "tool_call_id": block.get("tool_use_id"),
        }

    def _read_block(self, name: str, block: Json) -> list[Json]:
        kind, source = block.get("type"), block.get("source")
        source = source if isinstance(source, dict) else {}
        if kind == "text":
            if not isinstance(block.get("text"), str):
                raise ApiError(f"{name}.text must be a string", name)
            return [text_part(block["text"])]
        if kind == "image" and source.get("type") in ("base64", "url"):
            url = (
                source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
            )
            return [media_part("image", url, name)]
        if kind == "search_result" or (
            kind == "document" and source.get("type") in ("text", "content")
        ):
            labels = [
                block[key]
                for key in ("title", "source", "context")
                if isinstance(block.get(key), str)
            ]
            content = source.get("data") or (source or block).get("content") or []
            return [text_part(f"{label}\n") for label in labels] + self.read_parts(name, content)
        if kind in ("tool_reference", "tool_addition", "tool_removal"):
            return [text_part(self._describe_tool(kind, block.get("tool", block)))]
        of_source = f" with a source of type {source.get('type')!r}" * bool(source)
        raise unsupported(name, f"it is of type {kind!r}{of_source}")

    def _describe_tool(self, kind: str, tool: Any) -> str:
        tool = tool if isinstance(tool, dict) else {}
        definition = tool.get("definition")
        name = str(
            (definition if isinstance(definition, dict) else tool).get("name")
            or tool.get("tool_name")
        )
        if kind == "tool_removal":
            return f"You can no longer call {name}.\n"
        if isinstance(definition, dict) and all(name != t["function"]["name"] for t in self.listed):
            self.unlisted[name] = _as_function(definition)
        known = self.unlisted.get(name)
        return f"You can now call {to_json(known['function']) if known else name}.\n"


def _blocks(name: str, content: Any) -> Iterator[tuple[str, Json]]:
    blocks = [text_part(content)] if isinstance(content, str) else content
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise ApiError(f"{name} must be a string or a list of blocks", name)
    return ((f"{name}.{number}", block) for number, block in enumerate(blocks))


def _as_content(parts: list[Json]) -> str | list[Json]:
    return parts[0].get("text", parts) if len(parts) == 1 else parts or ""


def _as_function(tool: Json) -> Json:
    """Only what the model should see: a `cache_control` moves from one request to the next."""
    keys = {
        "description": "description",
        "input_schema": "parameters",
        "strict": "strict",
        "input_examples": "examples",
    }
    function = {new: tool[old] for old, new in keys.items() if tool.get(old) is not None}
    return {"type": "function", "function": {"name": tool.get("name")} | function}
