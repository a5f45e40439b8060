"""`/v1/chat/completions`."""

from dataclasses import asdict
from typing import Any

from starlette.responses import Response

from echoic.chat.tools import read_functions
from echoic.outputs import CompletionOutput, RequestOutput
from echoic.serve.conversation import read_conversation
from echoic.serve.dialects.schema import ChatRequest
from echoic.serve.errors import ApiError, unsupported
from echoic.serve.generation import Envelope, Generation, Service
from echoic.serve.logprobs import chat_logprobs

_ENVELOPE = Envelope("chatcmpl", "chat.completion", "chat.completion.chunk")


async def start_chat(service: Service, body: ChatRequest) -> Generation:
    model = service.models.find(body.model)
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs", "top_logprobs")
    render = await read_conversation(service, model, body.messages, body)
    limits = [n for n in (body.max_completion_tokens, body.max_tokens) if n is not None]
    return await Generation.prepare(
        service,
        model,
        body,
        lambda: [render()],
        model.llm._tool_use(model.chat_template, *_callable_tools(body), body.parallel_tool_calls),
        max_tokens=limits[0] if limits else None,
        logprobs=body.top_logprobs or 0 if body.logprobs else None,
        add_special_tokens=bool(body.add_special_tokens),  # The template has put them in.
    )


def _callable_tools(body: ChatRequest) -> tuple[Any, Any]:
    """Also the choice among them. The prompt always has all tools, so it stays cached."""
    choice = body.tool_choice
    if not isinstance(choice, dict) or (kind := choice.get("type", "function")) == "function":
        return body.tools, choice
    if kind != "allowed_tools":
        raise unsupported("tool_choice", f"its type is {kind!r}")
    allowed = choice.get(kind, choice)  # A response's is flat.
    if not isinstance(allowed, dict) or allowed.get("mode") not in ("auto", "required"):
        raise ApiError("the mode of allowed_tools must be auto or required", "tool_choice")
    functions, names = read_functions(body.tools), read_functions(allowed.get("tools"))
    if strays := [name for name in names if name not in functions]:
        raise ApiError(f"allowed_tools has {strays[0]}, which is not in tools", "tool_choice")
    # Only a strict function brings a grammar, and only that keeps the others out.
    return [{"function": {**functions[name], "strict": True}} for name in names], allowed["mode"]


async def chat(service: Service, body: ChatRequest) -> Response:
    run = await start_chat(service, body)
    begun: set[int] = set()

    def render(index: int, output: RequestOutput, choice: CompletionOutput) -> list[dict[str, Any]]:
        rendered: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": None}
        choices = []
        if not body.stream:
            rendered["message"] = {
                "role": "assistant",
                "content": None if choice.tool_calls else "",
                "refusal": None,
            } | _new_parts(choice, False)
        else:
            if index not in begun:
                begun.add(index)
                choices.append(rendered | {"delta": {"role": "assistant", "content": ""}})
                if body.return_token_ids:
                    choices[0]["prompt_token_ids"] = output.prompt_token_ids
            rendered["delta"] = _new_parts(choice, True)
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


def _new_parts(choice: CompletionOutput, numbered: bool) -> dict[str, Any]:
    parts = choice.parts_diff
    first = len(choice.tool_calls) - len(parts.tool_calls)
    calls = [
        asdict(call) | ({"index": index} if numbered else {})
        for index, call in enumerate(parts.tool_calls, first)
    ]
    fields = {"reasoning_content": parts.reasoning, "content": parts.content, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}
