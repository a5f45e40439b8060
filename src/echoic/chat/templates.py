"""From a conversation to its prompt.

One that its template shows in full gets the prompt that `transformers` gives it. Any other is
repaired until all its texts are there, or refused.
"""

import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import jinja2.meta

from echoic.chat import repairs
from echoic.chat.formats import find_format
from echoic.chat.messages import Message, Tool, media_of, read_messages, text_part
from echoic.chat.probes import AS_PLAIN_TEXT, REPLY, SYSTEM, USER, find_repairs
from echoic.chat.repairs import Conversation, Repair, repaired
from echoic.chat.sandbox import environment, inert
from echoic.chat.tools import ToolUse
from echoic.chat.tracing import Trace
from echoic.errors import ArgumentError, RequestError
from echoic.inputs.tokenizer import Tokenizer
from echoic.settings.validation import check_choice, check_flag, check_type

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_LOOPS_OVER_PARTS = re.compile(r"""for\s+\w+\s+in\s+[\w.\['"\]]*content\b""")
_CUT_HERE = "\ue000cut\ue000 "
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_THINKING_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """What a prompt depends on beside its messages. The names are those of `LLM.chat`."""

    tools: Sequence[Tool] | None = None
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    thinking: bool | None = None
    reasoning_effort: str | None = None
    keeps_order: bool = False
    """A late system message stays in its place, even if the template would move it to the top."""

    def __post_init__(self) -> None:
        check_flag("add_generation_prompt", self.add_generation_prompt)
        check_flag("continue_final_message", self.continue_final_message)
        if self.thinking is not None:
            check_flag("thinking", self.thinking)
        check_choice("reasoning_effort", self.reasoning_effort, [None, *EFFORTS])
        check_type("chat_template", self.chat_template or "", str, "a string")
        if not isinstance(self.tools, tuple):
            check_type("tools", self.tools or [], list, "a list")
        if not isinstance(variables := self.chat_template_kwargs or {}, Mapping):
            raise ArgumentError(f"chat_template_kwargs must be a dict, not {variables!r}")


def find_template(tokenizer: Tokenizer | None, options: ChatOptions, format: str) -> "ChatTemplate":
    if tokenizer is None:
        raise RequestError("chat needs a tokenizer, and none was loaded")
    source = _choose_source(tokenizer, options.chat_template, bool(options.tools))
    return ChatTemplate(
        tokenizer, _open_renderer(source, tuple(tokenizer.special_tokens.items()), format)
    )


@dataclass(frozen=True)
class ChatTemplate:
    """One of a model's templates."""

    tokenizer: Tokenizer
    renderer: "_Renderer"

    def prompt(self, messages: Any, options: ChatOptions, processing: Any) -> dict[str, Any]:
        try:
            text, media = self.renderer.render(messages, options)
        except RecursionError:
            raise RequestError("a message, a tool or a variable nests too deeply") from None
        return {"prompt": text, "multi_modal_data": media, "mm_processor_kwargs": processing}

    def tool_use(self, tools: Any, choice: Any, parallel: bool) -> ToolUse:
        return ToolUse(self.tokenizer, self.renderer.format, tools, choice, parallel)


class _Renderer:
    """A template's source, and what has been learned about it. Any thread may use it."""

    def __init__(self, source: str, tokens: tuple[tuple[str, str], ...], format: str) -> None:
        self.format = find_format(source, format)
        self._source, self._tokens = source, {"documents": None, **dict(tokens)}
        try:
            self._template = environment().from_string(source)
        except Exception as error:
            raise RequestError(f"the chat template failed: {error}") from error

    def render(self, messages: Any, options: ChatOptions) -> tuple[str, dict[str, list[Any]]]:
        """The prompt, and its pictures and videos in order."""
        cleaned = read_messages(messages, bool(_LOOPS_OVER_PARTS.search(self._source)))
        given = Conversation(cleaned, inert(options.tools) or None, self.format)
        variables, continues = self._variables(options), options.continue_final_message
        variables["add_generation_prompt"] = options.add_generation_prompt and not continues
        errors = []
        for chosen in self._attempts(given, options):
            conversation = repaired(given, chosen)
            try:
                text = self._run(_mark_end(conversation) if continues else conversation, variables)
                self._check(conversation, variables)
            except RequestError as error:
                errors.append(error)
                continue
            media: dict[str, list[Any]] = {}
            for part in (part for own in conversation.messages for part in media_of(own)):
                media.setdefault(part["type"], []).append(part["source"])
            return _cut_at_mark(text) if continues else text, media
        raise errors[1]  # The first one may be about something that can be repaired.

    def _attempts(self, given: Conversation, options: ChatOptions) -> Iterator[Collection[Repair]]:
        """Sets of repairs, from the fewest on. The last are for what no probe has foreseen."""
        knows_tools = "tools" in self._source or "tool_calls" in self._source
        least: set[Repair] = set() if knows_tools else {*AS_PLAIN_TEXT}
        if options.keeps_order and self._moves_system_messages:
            least.add(repairs.late_system_in_place)
        if (
            any(own.get("reasoning_content") for own in given.messages)
            and self._has_reasoning_parts
        ):
            least.add(repairs.reasoning_as_part)
        yield least
        for more in (), (repairs.tools_as_text,), (repairs.arguments_as_object, *AS_PLAIN_TEXT):
            yield least.union(self._repairs, more)

    def _run(self, conversation: Conversation, variables: Mapping[str, Any] | None = None) -> str:
        messages = inert([_without_sources(message) for message in conversation.messages])
        given = {**self._tokens, "add_generation_prompt": True, **(variables or {})}
        try:
            return self._template.render(given, messages=messages, tools=conversation.tools)
        except Exception as error:
            raise RequestError(f"the chat template failed: {error}") from error

    def _check(self, conversation: Conversation, variables: Mapping[str, Any]) -> None:
        try:
            trace = Trace(conversation, partial(self._run, variables=variables))
            fault = trace.find_fault()
        except RequestError:  # It reads the texts, so markers cannot stand in for them.
            return
        if fault and (trace.shown or self._shows_content):
            raise RequestError(f"the chat template {fault}")

    def _shows_all(self, conversation: Conversation) -> bool:
        with suppress(RequestError):
            return Trace(conversation, self._run).find_fault() is None
        return False

    def _probe(self, *messages: Message, more: Collection[Repair] = ()) -> Conversation:
        return repaired(Conversation([*messages], None, self.format), more)

    @cached_property
    def _repairs(self) -> frozenset[Repair]:
        return find_repairs(self.format, self._shows_all)

    @cached_property
    def _shows_content(self) -> bool:
        """A template that never does takes its text from elsewhere, such as its variables."""
        with suppress(RequestError):
            return bool(Trace(self._probe(SYSTEM, USER, more=self._repairs), self._run).shown)
        return False

    @cached_property
    def _moves_system_messages(self) -> bool:
        with suppress(RequestError):
            shown = Trace(self._probe(USER, SYSTEM), self._run).shown
            return shown != sorted(shown)
        return False

    @cached_property
    def _has_reasoning_parts(self) -> bool:
        """Whether it shows reasoning as a part of the content, and in no other form."""
        marker = "zqthoughtqz"
        turns = USER, REPLY | {"reasoning_content": marker, "thinking": marker}
        with suppress(RequestError):
            usual, as_part = (
                self._probe(*turns, more=m) for m in ((), [repairs.reasoning_as_part])
            )
            shown = marker not in self._run(usual) and marker in self._run(as_part)
            return shown and self._shows_all(as_part)
        return False

    def _variables(self, options: ChatOptions) -> dict[str, Any]:
        given = options.chat_template_kwargs or {}
        for name in given:
            if name in _OWN_VARIABLES:
                raise RequestError(f"{name} is an argument of chat(), not of chat_template_kwargs")
            if str(name) not in self._source:
                warnings.warn(f"the chat template does not use {name!r}", stacklevel=3)
        return {**self._switches(options.thinking, options.reasoning_effort), **inert(given)}

    def _switches(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        """The template's own variables for the two, with its nearest effort."""
        if thinking is None and effort is None:
            return {}
        thinking = effort != "none" if thinking is None else thinking
        names = [name for name in _THINKING_SWITCHES if name in self._free_variables]
        found: dict[str, Any] = dict.fromkeys(names[:1], thinking)
        effort = effort if thinking else None if names else "none"
        if effort and self._efforts:
            wanted = EFFORTS.index(effort)
            found["reasoning_effort"] = min(
                reversed(self._efforts), key=lambda own: abs(EFFORTS.index(own) - wanted)
            )
        if not found and (effort or not thinking):
            warnings.warn(
                "the chat template has no switch for thinking or its effort", stacklevel=3
            )
        return found

    @cached_property
    def _free_variables(self) -> set[str]:
        return jinja2.meta.find_undeclared_variables(environment().parse(self._source))

    @cached_property
    def _efforts(self) -> list[str]:
        """Those that the template takes without an error."""
        taken = []
        for effort in self.format.efforts or EFFORTS[1:]:
            with suppress(RequestError):
                self._run(self._probe(USER, more=self._repairs), {"reasoning_effort": effort})
                taken.append(effort)
        return taken if "reasoning_effort" in self._free_variables else []


_open_renderer = lru_cache(16)(_Renderer)


def _choose_source(tokenizer: Tokenizer, template: str | None, has_tools: bool) -> str:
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


def _without_sources(message: Message) -> Message:
    if not media_of(message):
        return message
    parts = [{"type": own["type"]} if "source" in own else own for own in message["content"]]
    return message | {"content": parts}


def _mark_end(conversation: Conversation) -> Conversation:
    *before, last = conversation.messages
    content = last["content"] or ""
    if isinstance(content, str):
        content += _CUT_HERE
    elif content[-1]["type"] == "thinking":
        content = [*content, text_part(_CUT_HERE)]
    elif "text" in content[-1]:
        content = [*content[:-1], text_part(content[-1]["text"] + _CUT_HERE)]
    else:
        raise RequestError("the final message must end in text, to be continued")
    return replace(conversation, messages=[*before, last | {"content": content}])


def _cut_at_mark(text: str) -> str:
    place = text.rfind(_CUT_HERE.strip())
    if place < 0:
        raise RequestError("the chat template drops the final message, so it cannot be continued")
    # A template that trimmed the mark's space would have trimmed the message's too.
    return text[:place] if text.startswith(_CUT_HERE, place) else text[:place].rstrip()
