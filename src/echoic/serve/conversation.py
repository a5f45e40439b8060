"""From a body's messages to a prompt."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from echoic.errors import PromptTooLongError
from echoic.llm import client_of
from echoic.sampling_params import SamplingParams
from echoic.serve.dialects.schema import Message, Templating, TokenizeRequest
from echoic.serve.errors import ApiError, unsupported
from echoic.serve.generation import Service
from echoic.serve.media import fetch_media
from echoic.serve.models import ServedModel

_MEDIA_PARTS = {"image_url": "image", "video_url": "video"}


async def read_conversation(
    service: Service, model: ServedModel, messages: Sequence[Message], body: Templating
) -> Callable[[], dict[str, Any]]:
    """Fetches the pictures. What it returns renders the prompt, and is for a worker thread."""
    if model.llm.is_encoder_decoder:
        raise ApiError(f"{model.names[0]} has no chat template; use /v1/completions", "model")
    conversation = [_read_message(f"messages.{n}", message) for n, message in enumerate(messages)]
    lists = [m["content"] for m in conversation if isinstance(m.get("content"), list)]
    media = [part for parts in lists for part in parts if part["type"] != "text"]
    if len(media) > (limit := service.settings.max_images):
        raise ApiError(f"{len(media)} images are past the limit of {limit}", "messages")
    for part in media:
        if part["type"] not in model.inputs:
            raise ApiError(f"{model.names[0]} takes no {part['type']} input", part["name"])
        allowed = service.settings.allowed_media_domains
        part[part["type"]] = await fetch_media(part.pop("url"), part["name"], allowed)
    options = {name: getattr(body, name) for name in Templating.model_fields}
    return lambda: model.llm.chat_prompt(conversation, chat_template=model.chat_template, **options)


def _read_message(name: str, message: Message) -> dict[str, Any]:
    fields = message.model_dump(exclude_none=True)
    if "refusal" in fields:
        fields.setdefault("content", fields.pop("refusal"))
    if message.role == "developer":
        fields["role"] = "system"
    if isinstance(message.content, list):
        parts = enumerate(message.content)
        fields["content"] = [_read_part(f"{name}.content.{n}", part) for n, part in parts]
    return fields


def _read_part(name: str, part: dict[str, Any]) -> dict[str, Any]:
    """It is built anew, so that no other key, such as `path`, reaches the engine."""
    kind = str(part.get("type"))
    value = part.get(kind)
    if kind in ("text", "refusal"):
        if not isinstance(value, str):
            raise ApiError(f"{name}.{kind} must be a string", name)
        return {"type": "text", "text": value}
    if kind not in _MEDIA_PARTS:
        raise unsupported(name, f"its type is {kind!r}, and not text, image_url or video_url")
    url = value.get("url") if isinstance(value, dict) else value
    if not isinstance(url, str):
        raise ApiError(f"{name}.{kind}.url must be a string", name)
    return {"type": _MEDIA_PARTS[kind], "url": url, "name": name}


async def tokenize(service: Service, body: TokenizeRequest) -> dict[str, Any]:
    """A text that is too long for the model still gets its count."""
    model = service.models.find(body.model, audio=None)
    llm, tokenizer = model.llm, model.llm.tokenizer
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("give either prompt or messages", "prompt")
    if tokenizer is None:
        raise ApiError(f"{model.names[0]} has no tokenizer", "model")
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    render = None
    if body.messages is not None:
        render = await read_conversation(service, model, body.messages, body)

    def encode() -> list[int]:
        prompt: dict[str, Any] = render() if render else {"prompt": body.prompt}
        if prompt.get("multi_modal_data"):
            params = SamplingParams(add_special_tokens=special)
            return client_of(llm).info.inputs.accept(prompt, params, None, False)[1].prompt
        if len(prompt["prompt"]) > (most := max(1 << 20, 16 * llm.max_seq_len)):
            raise PromptTooLongError(f"the text is past the limit of {most:,} characters")
        return tokenizer.encode(prompt["prompt"], special)

    tokens = await asyncio.to_thread(encode)
    return {"count": len(tokens), "max_model_len": llm.max_seq_len, "tokens": tokens}
