"""What a chat's reply may be, and how it is read: the choice of tools, and its grammar."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, Self

from echoic.chat.formats.base import ReplyFormat
from echoic.chat.grammar import Grammar
from echoic.chat.messages import Tool, function_of, read_functions
from echoic.chat.replies import Reply, reply_parser
from echoic.chat.schemas import Schema
from echoic.errors import ConfigError, RequestError
from echoic.guided import GuidedDecodingParams, lark_for_schema
from echoic.inputs.tokenizer import Tokenizer
from echoic.outputs import Parts
from echoic.sampling_params import SamplingParams
from echoic.settings.validation import check_flag

MAX_FORCED_CALLS = 16

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_FREE_SPACE = {"whitespace_flexible": True, "item_separator": ",", "key_separator": ":"}


class ToolUse:
    """A chat without tools has one too, for its reasoning."""

    def __init__(
        self, tokenizer: Tokenizer, format: ReplyFormat, tools: Any, choice: Any, parallel: bool
    ) -> None:
        self._tokenizer, self._format = tokenizer, format
        offered = read_functions(tools)
        mode, self._functions = _read_choice(choice, offered)
        self._forced = mode not in ("auto", "none")
        self._parallel = check_flag("parallel_tool_calls", parallel) and mode != "named"
        self._is_narrowed = len(self._functions) < len(offered)
        if self._forced and not self._functions:
            raise RequestError("tool_choice='required' needs tools")
        marks = (*format.framing, *(mark for pair in format.thoughts for mark in pair))
        self._marks = frozenset((*marks, *format.marks) if self._functions else marks)
        """They must reach the parser, even where they are special tokens."""
        self._said = ""

    def continuing(self, message: Mapping[str, Any]) -> Self:
        """For a reply that goes on from this message."""
        twin, content = copy(self), message.get("content") or ""
        text = content if isinstance(content, str) else content[-1].get("text", "")
        twin._said = text.strip()
        return twin

    @property
    def has_grammar(self) -> bool:
        strict = any(function.get("strict") for function in self._functions.values())
        is_limited = self._forced or strict or self._is_narrowed or not self._parallel
        return bool(self._functions) and is_limited

    @property
    def end_ids(self) -> frozenset[int]:
        known = self._tokenizer.added_ids
        return frozenset(known[end] for end in self._format.ends if end in known)

    def constrain(
        self, params: SamplingParams, check: Callable[[GuidedDecodingParams], object]
    ) -> SamplingParams:
        """With the grammar that the choice of tools needs. `check` raises for a useless one."""
        if not (self.has_grammar or (self._functions and params.guided_decoding)):
            return params
        # A model that is not free to answer as it likes needs the schemas' guidance.
        if guides_all := self._forced or params.guided_decoding:
            with suppress(RequestError, ConfigError):
                check(guide := self._grammar(params.guided_decoding, follows_all_schemas=True))
                return params.replace(guided_decoding=guide)
        guide = self._grammar(params.guided_decoding, follows_all_schemas=False)
        if guides_all:
            check(guide)
            warnings.warn(
                "a tool's schema cannot be enforced, so only strict ones are", stacklevel=2
            )
        return params.replace(guided_decoding=guide)

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode_keeping(tokens, self._marks)

    def parser(self, prompt: str, params: SamplingParams) -> Callable[[str, bool], Parts]:
        schemas = {name: own.get("parameters") or {} for name, own in self._functions.items()}
        return reply_parser(self._format.read, Reply(schemas, self._thinking(prompt, params)))

    def answer_start(
        self, prompt: str, params: SamplingParams
    ) -> Callable[[str], int | None] | None:
        """Keeps stop strings out of the reasoning, unless one is meant for its marks."""
        marks = [mark for pair in self._format.thoughts for mark in pair]
        if any(
            own in stop or own.startswith(stop) for stop in params.stop_strings for own in marks
        ):
            return None
        return partial(self._format.answer_start, thinking=self._thinking(prompt, params))

    def _thinking(self, prompt: str, params: SamplingParams) -> bool | None:
        """A forced call, or a grammar of the user's own, leaves no room for reasoning."""
        if self._forced or params.guided_decoding:
            return False
        return self._format.starts_thinking(prompt.rstrip(), self._said)

    def _grammar(
        self, answer: GuidedDecodingParams | None, *, follows_all_schemas: bool
    ) -> GuidedDecodingParams:
        format, known = self._format, self._tokenizer.added_ids
        grammar = Grammar({mark: known[mark] for mark in sorted(self._marks) if mark in known})
        arguments = dict(self._arguments_rules(grammar, follows_all_schemas))
        limits = grammar, arguments, MAX_FORCED_CALLS if self._parallel else 1
        if self._forced:
            start = format.calls_rule(*limits)
        elif answer is None:
            start = format.reply_rule(*limits)
        elif answer.kind == "JSON schema":
            start = f"{format.calls_rule(*limits)} | {grammar.rule(lark_for_schema(answer.schema))}"
        else:
            raise RequestError(f"a {answer.kind} cannot go with tool_choice='auto'")
        return GuidedDecodingParams(grammar=grammar.text(start))

    def _arguments_rules(self, grammar: Grammar, follows_all: bool) -> Iterator[tuple[str, str]]:
        anything: Schema = {"type": "object", "x-guidance": {} if self._forced else _FREE_SPACE}
        free = ""
        for name, function in self._functions.items():
            strict = bool(function.get("strict"))
            if not (strict or follows_all):
                free = free or self._format.arguments_rule(grammar, anything, False)
                yield name, free
                continue
            try:
                yield name, self._format.arguments_rule(grammar, _closed(function), strict)
            except (ConfigError, RequestError):
                raise
            except (TypeError, ValueError, AttributeError, RecursionError) as error:
                raise RequestError(f"the schema of the tool {name} is not valid: {error}") from None


def _read_choice(choice: Any, offered: dict[str, Tool]) -> tuple[str, dict[str, Tool]]:
    """The mode, and the functions that may be called."""
    if choice in (None, "auto", "none", "required"):
        return choice or "auto", {} if choice == "none" else offered
    kind = choice.get("type", "function") if isinstance(choice, Mapping) else "function"
    if kind == "allowed_tools":
        allowed = choice.get(kind, choice)
        if not isinstance(allowed, Mapping) or allowed.get("mode") not in ("auto", "required"):
            raise RequestError("the mode of allowed_tools must be auto or required")
        if isinstance(listed := allowed.get("tools"), list):  # Other kinds are never offered.
            listed = [own for own in listed if not _is_of_other_kind(own)]
        names = read_functions(listed)
        if strays := [name for name in names if name not in offered]:
            raise RequestError(f"allowed_tools has {strays[0]}, which is not in tools")
        return allowed["mode"], {name: offered[name] for name in names}
    name = function_of(choice).get("name") if isinstance(choice, Mapping) else choice
    if kind != "function" or not isinstance(name, str) or name not in offered:
        raise RequestError(
            f"tool_choice must be auto, none, required or a tool, not {choice!r:.200}"
        )
    return "named", {name: offered[name]}


def _is_of_other_kind(tool: Any) -> bool:
    return isinstance(tool, Mapping) and tool.get("type", "function") != "function"


def _closed(function: Tool) -> Schema:
    """Its parameters. Where they list its arguments, a function would reject others."""
    schema = {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}
    listed, required = schema.get("properties"), schema.get("required", ())
    if not isinstance(listed, Mapping) or not isinstance(required, list | tuple):
        return schema
    has_others = schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "minProperties"}
    if not has_others and all(str(name) in listed for name in required):
        schema.setdefault("additionalProperties", False)
    return schema
