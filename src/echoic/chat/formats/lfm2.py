"""LFM2: a Python list of calls, `[f(k='v')]`, between two tokens."""

import re
from typing import Any

from echoic.chat.formats.base import NAME, ReplyFormat
from echoic.chat.grammar import ANY_TEXT, Grammar, NestedArguments
from echoic.chat.literals import LITERALS, to_json
from echoic.chat.replies import Call
from echoic.chat.scanner import NoCallError, Reading, Scanner
from echoic.chat.schemas import Schema

_KEYWORD = re.compile(r"""[^\s=,()'"]*""")


class Lfm2(ReplyFormat):
    name = "lfm2"
    signs = ("List of tools: ", "<|im_start|>")
    marks = ("<|tool_call_start|>", "<|tool_call_end|>")
    opening, separator, closing = "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"
    after_name, after_arguments = "(", ")"

    def read_arguments(self, text: Scanner, call: Call) -> Reading[None]:
        call.write("{")
        comma = ""
        while key := (yield from _read_keyword(text)):
            call.write(f"{comma}{to_json(key)}: ")
            if not (yield from LITERALS.read_string(text, call, _ends_argument)):
                yield from LITERALS.read(text, call)
            yield from text.skip(",")
            comma = ", "
        if not (yield from text.sees(")")):
            raise NoCallError
        call.write("}")

    def write_arguments(self, arguments: Any) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in arguments.items())

    def arguments_rule(self, grammar: Grammar, schema: Schema, strict: bool) -> str:
        rules = _Arguments(grammar, schema, strict)

        def keyword(name: str | None, own: Any) -> str:
            head = r'/\w+/ "="' if name is None else grammar.spell(f"{name}=")
            return f"{head} {rules.value(own)}"

        def keywords(own: Schema) -> str:
            return rules.members(own, keyword, ", ")

        return rules.any_of(schema, keywords)


def _read_keyword(text: Scanner) -> Reading[str]:
    """With its `=`. Empty if none comes."""
    yield from text.space()
    start = text.at
    key = yield from text.span(_KEYWORD)
    yield from text.space()
    if key and (yield from text.accept("=")):
        yield from text.space()
        return key
    text.at = start
    return ""


def _ends_argument(text: Scanner) -> Reading[bool]:
    """The template escapes no quote, so the model may not either."""
    yield from text.space()
    if (yield from text.accept(",")) and (yield from _read_keyword(text)):
        return True
    yield from text.space()
    if not (yield from text.accept(")")):
        return False
    yield from text.space()
    if (yield from text.accept(",")):
        yield from text.space()
        return bool((yield from text.span(NAME)) and (yield from text.sees("(")))
    yield from text.skip("]")
    return not (yield from text.peek()) or bool((yield from text.sees("<|")))


class _Arguments(NestedArguments):
    def spellings(self, constant: Any) -> list[str]:
        return [repr(constant), to_json(constant)]

    def string(self, characters: str) -> str:
        """Escapes would count as characters, so a string with limits has none."""
        escape = r"|\\[\\nrt\x22\x27]" if characters == ANY_TEXT else ""
        quoted = [
            rf"/{q}/ ({characters} & /([^{q}\\]{escape})*/) /{q}/" for q in (r"\x22", r"\x27")
        ]
        return self.grammar.terminal(" | ".join(quoted))

    def key(self, name: str | None) -> str:
        return f'{self.string(ANY_TEXT) if name is None else self.constant(name)} ": "'
