"""Takes a chat reply apart as it comes: its reasoning, its content and its tool calls."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from echoic.outputs import FunctionCall, Parts, ToolCall

THINK, END_THINK = "<think>", "</think>"

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)


@dataclass(frozen=True)
class CallSyntax:
    """A call is a JSON object between two marks. Without marks, calls must open the reply."""

    opening: str
    closing: str
    arguments_key: str
    prefix: str = ""
    """What may come before calls that have no marks."""


class ReplyParser:
    """The parts add up to the same, however the text is cut. What is no valid call is content."""

    def __init__(
        self, syntax: CallSyntax | None, names: Collection[str], *, thinking: bool | None
    ) -> None:
        """`thinking`: whether the reply starts inside its reasoning; None if it may open one."""
        self._syntax, self._names, self._thinking = syntax, names, thinking
        self._held = ""
        self._trims = bool(thinking)  # White space after a mark is not content.
        self._has_content = False

    def feed(self, text: str, final: bool) -> Parts:
        self._held += text
        parts = Parts()
        if self._thinking is None:
            start = self._held.lstrip()
            if THINK.startswith(start) and start != THINK and not final:
                return parts
            self._thinking = start.startswith(THINK)
            if self._thinking:
                self._held, self._trims = start.removeprefix(THINK), True
        if self._thinking:
            parts.reasoning, found = self._take_until(END_THINK, final)
            if not found:
                return parts
            self._held = self._held.lstrip().removeprefix(END_THINK)
            self._thinking, self._trims = False, True
        while self._take_content_and_call(parts, final):
            pass
        return parts

    def _take_until(self, mark: str, final: bool) -> tuple[str, bool]:
        """What surely comes before the mark, without the space next to it, and if it has come."""
        if self._trims:
            self._held = self._held.lstrip()
        end = self._held.find(mark) if mark else -1
        found = end >= 0
        if not found and (final or not mark):
            end = len(self._held)
        else:
            if not found:
                begun = next(
                    (n for n in range(len(mark), 0, -1) if self._held.endswith(mark[:n])), 0
                )
                end = len(self._held) - begun
            end = len(self._held[:end].rstrip())
        taken, self._held = self._held[:end], self._held[end:]
        self._trims = self._trims and not taken
        return taken, found

    def _take_content_and_call(self, parts: Parts, final: bool) -> bool:
        """Whether there may be more to take."""
        syntax = self._syntax
        if syntax is None or syntax.opening or self._has_content:
            content, found = self._take_until(syntax.opening if syntax else "", final)
            parts.content += content
            if not found:
                return False
        assert syntax is not None
        text = self._held.lstrip().removeprefix(syntax.opening).removeprefix(syntax.prefix)
        text = text.lstrip(" \n\t;")
        may_be_call = text.startswith("{") or syntax.prefix.startswith(text)
        call, rest = self._read_call(text, syntax) if may_be_call else (None, "")
        if call:
            rest = rest.lstrip()
            if not final and syntax.closing.startswith(rest) and rest != syntax.closing:
                return False
            parts.tool_calls.append(call)
            self._held = (
                "" if syntax.closing.startswith(rest) else rest.removeprefix(syntax.closing)
            )
            self._trims = True
            return True
        if may_be_call and not final:
            return False
        end = self._held.find(syntax.opening) + len(syntax.opening)
        parts.content += self._held[:end]
        self._held, self._has_content = self._held[end:], True
        self._trims = self._trims and not end
        return True

    def _read_call(self, text: str, syntax: CallSyntax) -> tuple[ToolCall | None, str]:
        """The call that the text starts with, and what follows it."""
        try:
            fields, end = _DECODER.raw_decode(text)
        except (ValueError, RecursionError):
            return None, ""
        name = fields.get("name") if isinstance(fields, dict) else None
        if not isinstance(name, str) or not (syntax.opening or name in self._names):
            return None, ""
        key = "parameters" if "parameters" in fields else "arguments"
        arguments = fields.get(key) or "{}"
        if not isinstance(arguments, str):
            arguments = _spelled_value(text, key)
        return ToolCall(FunctionCall(name, arguments)), text[end:]


def _spelled_value(text: str, wanted: str) -> str:
    """The value of one of an object's keys. Parsing and writing it again could change a number."""
    end, key = 0, None
    while key != wanted:
        key, end = _DECODER.raw_decode(text, _skip(text, end, ",{"))
        start = _skip(text, end, ":")
        end = _DECODER.raw_decode(text, start)[1]
    return text[start:end]


def _skip(text: str, start: int, marks: str) -> int:
    return len(text) - len(text[start:].lstrip().lstrip(marks).lstrip())
