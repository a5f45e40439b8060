"""A chat's request in the one form that all dialects share, and its way to a prompt."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from echoic.chat.templates import EFFORTS, ChatOptions, ChatTemplate, find_template
from echoic.chat.tools import ToolUse
from echoic.errors import PromptTooLongError
from echoic.inputs.media import MMPROJ_HINT
from echoic.llm import client_of
from echoic.sampling_params import SamplingParams
from echoic.serve.dialects.schema import TextRequest
from echoic.serve.errors import ApiError, log_once
from echoic.serve.generation import Generation, Service
from echoic.serve.media import fetch_media
from echoic.serve.models import ServedModel

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ChatInput:
    """Messages and tools are as `LLM.chat` takes them, but a medium is still a `media_part`."""

    messages: list[Json]
    options: ChatOptions
    unlisted_tools: list[Json] = field(default_factory=list)
    """They may be called too. A message describes them, so the prompt's start need not change."""
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    mm_processor_kwargs: Json | None = None
    sampling: Json = field(default_factory=dict)
    """Fields of `SamplingParams` that the dialect has other names for."""

    def tool_use(self, template: ChatTemplate) -> ToolUse:
        tools = [*(self.options.tools or ()), *self.unlisted_tools]
        use = template.tool_use(tools, self.tool_choice, self.parallel_tool_calls)
        return use.continuing(self.messages[-1]) if self.options.continue_final_message else use


def media_part(kind: str, url: Any, name: str) -> Json:
    """It is built anew, so that no other key, such as `path`, reaches the engine."""
    if not isinstance(url, str):
        raise ApiError(f"the URL in {name} must be a string", name)
    return {"type": kind, "url": url, "name": name}


def read_effort(effort: Any) -> str | None:
    """Clients pass on other vendors' words, which must not fail a request."""
    if effort is None or effort in EFFORTS:
        return effort and str(effort)
    log_once(f"ignoring the reasoning effort {effort!r}")
    return None


def skip_tool(kind: Any) -> None:
    """For an offer that the model need not take. A `tool_choice` that demands it is refused."""
    log_once(f"not offering a tool of type {kind!r}, which the server cannot run")


async def start_chat(service: Service, body: TextRequest, chat: ChatInput) -> Generation:
    model = await service.models.open(body.model)
    template, render = await _prepare(service, model, chat)
    return await Generation.prepare(
        service,
        model,
        body,
        lambda: [render()],
        chat.tool_use(template),
        add_special_tokens=bool(body.add_special_tokens),  # The template has put them in.
        **chat.sampling,
    )


async def tokenize(
    service: Service, model: ServedModel, given: ChatInput | str, special: bool
) -> list[int]:
    """A text that is too long for the model still gets its tokens."""
    llm, tokenizer = model.llm, model.llm.tokenizer
    if tokenizer is None:
        raise ApiError(f"{model.names[0]} has no tokenizer", "model")
    render = None if isinstance(given, str) else (await _prepare(service, model, given))[1]

    def encode() -> list[int]:
        prompt: Json = render() if render else {"prompt": given}
        if prompt.get("multi_modal_data"):
            params = SamplingParams(add_special_tokens=special)
            return client_of(llm).info.inputs.accept(prompt, params, None, False)[1].prompt
        if len(prompt["prompt"]) > (most := max(1 << 20, 16 * llm.max_seq_len)):
            cause = f"the text is past the limit of {most:,} characters"
            raise PromptTooLongError.past(llm.max_seq_len, None, cause)
        return tokenizer.encode(prompt["prompt"], special)

    return await asyncio.to_thread(encode)


async def _prepare(
    service: Service, model: ServedModel, chat: ChatInput
) -> tuple[ChatTemplate, Callable[[], Json]]:
    """Fetches the pictures. The function renders the prompt, and is for a worker thread."""
    if model.llm.is_encoder_decoder:
        raise ApiError(f"{model.names[0]} has no chat template; use /v1/completions", "model")
    lists = [m["content"] for m in chat.messages if isinstance(m.get("content"), list)]
    media = [part for parts in lists for part in parts if part["type"] != "text"]
    if len(media) > (limit := service.settings.max_images):
        raise ApiError(f"{len(media)} images are past the limit of {limit}", "messages")
    for part in media:
        if part["type"] not in model.outline.inputs:
            hint = f"; {MMPROJ_HINT}" * ("image" not in model.outline.inputs)
            raise ApiError(f"{model.names[0]} takes no {part['type']} input{hint}", part["name"])
        allowed = service.settings.allowed_media_domains
        part[part["type"]] = await fetch_media(part.pop("url"), part["name"], allowed)
    options = replace(chat.options, chat_template=model.chat_template)
    template = find_template(model.llm.tokenizer, options, model.llm.args.reply_format)
    return template, lambda: template.prompt(chat.messages, options, chat.mm_processor_kwargs)
