"""Gemma 4: `<|tool_call>call:f{k:<|"|>v<|"|>}<tool_call|>`, and a channel for its thoughts."""

from typing import Any

from echoic.chat.formats.base import ReplyFormat
from echoic.chat.grammar import Grammar, NestedArguments
from echoic.chat.literals import Literals, to_json
from echoic.chat.replies import Call
from echoic.chat.scanner import Reading, Scanner
from echoic.chat.schemas import Schema

_QUOTE = '<|"|>'
_LITERALS = Literals(raw_quote=_QUOTE)


class Gemma4(ReplyFormat):
    name = "gemma4"
    signs = ("<|tool_call>call:",)
    thoughts = (("<|channel>thought", "<channel|>"),)
    marks = ("<|tool_call>", "<tool_call|>", _QUOTE)
    framing = ("<|channel>",)
    ends = ("<|tool_response>",)
    before_name, after_arguments = "<|tool_call>call:", "<tool_call|>"

    def read_arguments(self, text: Scanner, call: Call) -> Reading[None]:
        yield from _LITERALS.read_object(text, call)

    def write_arguments(self, arguments: Any) -> str:
        return _write(arguments)

    def arguments_rule(self, grammar: Grammar, schema: Schema, strict: bool) -> str:
        return _Arguments(grammar, schema, strict).value(schema)


class _Arguments(NestedArguments):
    comma = ","

    def in_order(self, names: list[str]) -> list[str]:
        return sorted(names, key=str.lower)  # As the template shows them.

    def spellings(self, constant: Any) -> list[str]:
        return [_write(constant), *["None"] * (constant is None)]

    def string(self, characters: str) -> str:
        return f"{self.grammar.spell(_QUOTE)} {self.grammar.text_until(_QUOTE, characters)}"

    def key(self, name: str | None) -> str:
        return r'/[\w$.-]+/ ":"' if name is None else self.grammar.spell(f"{name}:")


def _write(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_write, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else to_json(value)
