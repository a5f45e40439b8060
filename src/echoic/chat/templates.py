"""Chat templates, rendered as `transformers` renders them, in a sandbox."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import numpy as np

from echoic.chat.tools import as_plain_chat, read_calls
from echoic.errors import ArgumentError, RequestError
from echoic.inputs.tokenizer import Tokenizer
from echoic.settings.validation import check_flag, check_type

Message = Mapping[str, Any]

_LOOPS_OVER_PARTS = re.compile(r"""for\s+\w+\s+in\s+[\w.\['"\]]*content\b""")
_CUT_HERE = "\ue000cut\ue000 "
_MEDIA_PARTS = ("image", "image_url", "image_pil", "video", "video_url")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    template: str | None = None,
    variables: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
) -> str:
    check_flag("add_generation_prompt", add_generation_prompt)
    check_flag("continue_final_message", continue_final_message)
    check_type("chat_template", template or "", str, "a string")
    check_type("tools", list(tools) if isinstance(tools, tuple) else tools or [], list, "a list")
    if not isinstance(variables or {}, Mapping):
        raise ArgumentError(f"chat_template_kwargs must be a dict, not {variables!r}")
    source = choose_template(tokenizer, template, bool(tools))
    for name in variables or {}:
        if name in _OWN_VARIABLES:
            raise RequestError(f"{name} is an argument of chat(), not of chat_template_kwargs")
        if str(name) not in source:
            warnings.warn(f"the chat template does not use {name!r}", stacklevel=3)
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a list of at least one message")
    keep_parts = bool(_LOOPS_OVER_PARTS.search(source))
    cleaned = [_clean(number, message, keep_parts) for number, message in enumerate(messages)]
    if "tools" not in source and "tool_calls" not in source:
        cleaned = as_plain_chat(cleaned, tools)
    elif tools and "tools" not in source:
        raise RequestError("tools were given, but the chat template has no place for them")
    if continue_final_message:
        _mark_end(cleaned[-1])
    try:
        text = _compile(source).render(
            {"documents": None, **tokenizer.special_tokens, **_inert(variables or {})},
            messages=_inert(cleaned),
            tools=_inert(tools),
            add_generation_prompt=add_generation_prompt and not continue_final_message,
        )
    except Exception as error:
        raise RequestError(f"the chat template failed: {error}") from error
    return _cut_at_mark(text) if continue_final_message else text


def choose_template(tokenizer: Tokenizer, template: str | None, has_tools: bool) -> str:
    known = tokenizer.chat_templates
    if template is not None:
        if template not in known and "{" not in str(template):
            raise RequestError(
                f"chat_template={template!r} is neither a template nor the name of one"
            )
        return known.get(template, template)
    if has_tools and "tool_use" in known:
        return known["tool_use"]
    if not known.get("default", "").strip():
        raise RequestError("the model has no chat template; give one, or send a raw prompt")
    return known["default"]


def _clean(number: int, message: Message, keep_parts: bool) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"message {number} must be a dict with a role")
    cleaned = {key: value for key, value in message.items() if value is not None}
    if "content" not in cleaned and not cleaned.get("tool_calls"):
        raise RequestError(f"message {number} has no content")
    if thoughts := [cleaned[key] for key in _REASONING_KEYS if key in cleaned]:
        cleaned = {"thinking": thoughts[0], **cleaned, "reasoning_content": thoughts[0]}
    if calls := cleaned.pop("tool_calls", None):
        cleaned["tool_calls"] = read_calls(number, calls)
    content = cleaned.setdefault("content", "")
    if isinstance(content, str):
        return cleaned
    if not isinstance(content, Sequence):
        raise RequestError(f"the content of message {number} must be a string or a list of parts")
    parts = [_read_part(number, part) for part in content]
    if keep_parts:
        cleaned["content"] = [
            {"type": k, "text": v} if k == "text" else {"type": k} for k, v in parts
        ]
    elif media := [kind for kind, _ in parts if kind != "text"]:
        raise RequestError(
            f"message {number} has {media[0]} input, but the chat template takes only text"
        )
    else:
        cleaned["content"] = "\n".join(text for _, text in parts)
    return cleaned


def _inert(value: Any) -> Any:
    """As plain data. The sandbox would let a template call any method, such as a path's."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, np.generic):
        return _inert(value.item())
    if isinstance(value, str):  # Of an enum, its value.
        return str.__str__(value)
    if isinstance(value, Mapping):
        return {_inert(key): _inert(item) for key, item in value.items()}
    if isinstance(value, list | set | frozenset | range):
        return [_inert(item) for item in value]
    if isinstance(value, tuple):
        return tuple(map(_inert, value))
    if hasattr(value, "model_dump"):
        return _inert(value.model_dump())
    return _inert(vars(value)) if is_dataclass(value) else str(value)


def collect_media(messages: Sequence[Message]) -> dict[str, list[Any]]:
    """The pictures and videos of a conversation that `render_chat` has accepted, in order."""
    media: dict[str, list[Any]] = {}
    for number, message in enumerate(messages):
        if not isinstance(content := message.get("content") or "", str):
            for kind, source in (_read_part(number, part) for part in content):
                if kind != "text":
                    media.setdefault(kind, []).append(source)
    return media


def _read_part(number: int, part: Any) -> tuple[str, Any]:
    """Its kind and its content, in OpenAI's spelling or that of `transformers`."""
    named = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if named == "text" and isinstance(part.get("text"), str):
        return "text", part["text"]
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
    return named.partition("_")[0], source


def _mark_end(message: dict[str, Any]) -> None:
    if isinstance(message["content"], str):
        message["content"] += _CUT_HERE
    elif message["content"] and "text" in message["content"][-1]:
        message["content"][-1]["text"] += _CUT_HERE
    else:
        raise RequestError("the final message must end in text, to be continued")


def _cut_at_mark(text: str) -> str:
    place = text.rfind(_CUT_HERE.strip())
    if place < 0:
        raise RequestError("the chat template drops the final message, so it cannot be continued")
    # A template that trimmed the mark's space would have trimmed the message's too.
    return text[:place] if text.startswith(_CUT_HERE, place) else text[:place].rstrip()


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it does nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter escapes HTML.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(source)
