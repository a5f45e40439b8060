"""`/v1/chat/completions`."""

from functools import partial
from typing import Any

from starlette.responses import Response

from echoic.chat.messages import text_part
from echoic.chat.templates import ChatOptions
from echoic.outputs import CompletionOutput, RequestOutput
from echoic.serve.conversation import (
    ChatInput,
    Json,
    media_part,
    read_effort,
    skip_tool,
    start_chat,
    tokenize,
)
from echoic.serve.dialects.choices import Envelope
from echoic.serve.dialects.schema import ChatRequest, Message, Templating, TokenizeRequest
from echoic.serve.errors import ApiError, unsupported
from echoic.serve.events import Timeline
from echoic.serve.generation import Service, read_format
from echoic.serve.logprobs import chat_logprobs

_ENVELOPE = Envelope("chatcmpl", "chat.completion", "chat.completion.chunk")
_MEDIA_PARTS = {"image_url": "image", "video_url": "video"}
_FIELDS = {"reasoning": "reasoning_content", "text": "content"}


def read(body: ChatRequest) -> ChatInput:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs", "top_logprobs")
    limits = [n for n in (body.max_completion_tokens, body.max_tokens) if n is not None]
    sampling = {
        "max_tokens": limits[0] if limits else None,
        "logprobs": body.top_logprobs or 0 if body.logprobs else None,
    }
    return _read_conversation(
        body.messages,
        body,
        tool_choice="required" if body.tool_choice == "any" else body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        sampling=sampling | read_format(body, body.response_format, "response_format"),
    )


def _read_conversation(messages: list[Message], body: Templating, **more: Any) -> ChatInput:
    tools = []
    for tool in body.tools or ():
        if tool.get("type", "function") == "function":
            tools.append(tool)
        else:
            skip_tool(tool["type"])
    reasoning = body.reasoning if isinstance(body.reasoning, dict) else {}
    thinking = body.thinking.get("type") != "disabled" if isinstance(body.thinking, dict) else None
    options = ChatOptions(
        tools=tools,
        chat_template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        thinking=body.thinking if isinstance(body.thinking, bool) else thinking,
        reasoning_effort=read_effort(body.reasoning_effort or reasoning.get("effort")),
    )
    read = [_read_message(f"messages.{n}", message) for n, message in enumerate(messages)]
    processing = body.mm_processor_kwargs
    return ChatInput(messages=read, options=options, mm_processor_kwargs=processing, **more)


def _read_message(name: str, message: Message) -> Json:
    fields = {key: value for key, value in message if value is not None}
    for key in ("reasoning", "thinking"):  # Some clients put an object there.
        if not isinstance(fields.get(key, ""), str):
            del fields[key]
    if "refusal" in fields:
        fields.setdefault("content", fields.pop("refusal"))
    if message.role == "developer":
        fields["role"] = "system"
    if isinstance(message.content, list):
        parts = enumerate(message.content)
        fields["content"] = [_read_part(f"{name}.content.{n}", part) for n, part in parts]
    return fields


def _read_part(name: str, part: Json) -> Json:
    kind = str(part.get("type"))
    value = part.get(kind)
    if kind in ("text", "refusal"):
        if not isinstance(value, str):
            raise ApiError(f"{name}.{kind} must be a string", name)
        return text_part(value)
    if kind not in _MEDIA_PARTS:
        raise unsupported(name, f"its type is {kind!r}, and not text, image_url or video_url")
    return media_part(
        _MEDIA_PARTS[kind], value.get("url") if isinstance(value, dict) else value, name
    )


async def count_tokens(service: Service, body: TokenizeRequest) -> Json:
    model = await service.models.open(body.model, None)
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("give either prompt or messages", "prompt")
    given = (
        body.prompt if body.prompt is not None else _read_conversation(body.messages or [], body)
    )
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    tokens = await tokenize(service, model, given, special)
    return {"count": len(tokens), "max_model_len": model.llm.max_seq_len, "tokens": tokens}


async def chat(service: Service, body: ChatRequest) -> Response:
    run = await start_chat(service, body, read(body))
    timelines: dict[int, Timeline] = {}

    def render(index: int, output: RequestOutput, choice: CompletionOutput) -> list[Json]:
        rendered: Json = {"index": index, "logprobs": None, "finish_reason": None}
        choices = []
        if index not in timelines:
            timelines[index] = Timeline(partial(run.replay.id_of, index))
            if body.stream:
                choices.append(rendered | {"delta": {"role": "assistant", "content": ""}})
                if body.return_token_ids:
                    choices[0]["prompt_token_ids"] = output.prompt_token_ids
        parts = _new_parts(timelines[index], choice, body.stream)
        if body.stream:
            rendered["delta"] = parts
        else:
            content = None if choice.tool_calls else ""
            rendered["message"] = {"role": "assistant", "content": content, "refusal": None} | parts
        if body.logprobs:
            rendered["logprobs"] = chat_logprobs(
                run.model.llm.tokenizer,
                choice.token_ids_diff,
                choice.logprobs_diff,
                body.top_logprobs or 0,
            )
        if choice.finish_reason:
            called = choice.tool_calls and choice.finish_reason == "stop"
            reason = "tool_calls" if called else choice.finish_reason
            rendered |= {"finish_reason": reason, "stop_reason": choice.stop_reason}
        if body.return_token_ids:
            rendered["token_ids"] = choice.token_ids_diff
        return [*choices, rendered]

    return await _ENVELOPE.reply(run, body, render)


def _new_parts(timeline: Timeline, choice: CompletionOutput, numbered: bool) -> Json:
    fields: Json = {}
    for phase, block, delta in timeline.update(choice):
        if phase != "grow":
            continue
        if block.kind != "call":
            fields[_FIELDS[block.kind]] = delta
            continue
        call: Json = {"function": {"arguments": delta}}
        if delta == block.text:
            function = {"name": block.name, "arguments": delta}
            call = {"function": function, "id": f"call_{block.id}", "type": "function"}
        if numbered:
            call["index"] = sum(own.kind == "call" for own in timeline.blocks) - 1
        fields.setdefault("tool_calls", []).append(call)
    return fields
