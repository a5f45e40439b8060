"""Formats in which each argument lies between tags. Only the schema knows its type."""

import json
import re
from functools import partial
from typing import Any

from echoic.chat.formats.base import ReplyFormat
from echoic.chat.grammar import Arguments, Grammar
from echoic.chat.literals import JsonText, as_json, to_json
from echoic.chat.replies import Call
from echoic.chat.scanner import NoCallError, Reading, Scanner, Write
from echoic.chat.schemas import Schema, type_of, types_of_argument

_KEY = re.compile(r"[^<>\n]*")
_FIRST_CHARACTERS = {"null": "nN", "boolean": "tfTF", "array": "[", "object": "{"}


class TaggedCalls(ReplyFormat):
    """An argument is `before_key`, its name, `after_key`, its value and `after_value`."""

    before_key = after_key = after_value = ""

    def read_arguments(self, text: Scanner, call: Call) -> Reading[None]:
        call.write("{")
        comma = ""
        while (mark := (yield from self._next_mark(text))) == self.before_key.strip():
            text.at += len(mark)
            key = (yield from text.span(_KEY)).strip()
            yield from text.expect(self.after_key.replace("><", "> <"))
            if self.after_key.endswith("\n"):
                yield from text.accept("\n")
            call.write(f"{comma}{to_json(key)}: ")
            types = types_of_argument(call.functions.get(call.name, {}), key)
            yield from self._read_value(text, call, types)
            comma = ", "
        if not mark:
            raise NoCallError
        call.write("}")

    def write_arguments(self, arguments: Any) -> str:
        return "".join(
            f"{self.before_key}{key}{self.after_key}{_bare(value)}{self.after_value}"
            for key, value in arguments.items()
        )

    def arguments_rule(self, grammar: Grammar, schema: Schema, strict: bool) -> str:
        rules = Arguments(grammar, schema, strict)

        def value(own: Schema) -> str:
            if "const" in own:
                return grammar.spell(_bare(own["const"]) + self.after_value)
            if own.get("type") in ("string", None):
                return grammar.text_until(self.after_value, rules.characters(own))
            spelled = rules.json(own)
            if own["type"] in ("boolean", "null"):  # As Qwen3.5's template shows them.
                spelled += ' | "None"' if own["type"] == "null" else ' | "True" | "False"'
            return f"({spelled}) {grammar.spell(self.after_value)}"

        def member(name: str | None, own: Any) -> str:
            head = grammar.spell(f"{self.before_key}{name}{self.after_key}")
            if name is None:
                head = (
                    f"{grammar.spell(self.before_key)} /[^<>\\n]+/ {grammar.spell(self.after_key)}"
                )
            return f"{head} {rules.any_of(own, value)}"

        def members(own: Schema) -> str:
            return rules.members(own, member, "")

        return rules.any_of(schema, members)

    def _next_mark(self, text: Scanner) -> Reading[str]:
        """That of the next argument, or of the end of all."""
        yield from text.space()
        return (yield from text.sees(self.before_key.strip(), self.after_arguments.split()[0]))

    def _read_value(self, text: Scanner, out: JsonText, types: set[str | None]) -> Reading[None]:
        others = (_FIRST_CHARACTERS.get(str(kind), "-0123456789") for kind in types - {"string"})
        first = yield from text.peek()
        if None not in types and "string" in types and first not in "".join(others):
            out.write('"')
            yield from self._read_bare(text, out.write_characters)
            out.write('"')
            return
        pieces: list[str] = []
        yield from self._read_bare(text, pieces.append)
        written = "".join(pieces)
        value = as_json(written)
        kind = type_of(json.loads(value)) if value else "string"
        fits = kind in types or "string" not in types or (kind == "integer" and "number" in types)
        out.write(value if value and kind != "string" and fits else to_json(written))

    def _read_bare(self, text: Scanner, write: Write) -> Reading[None]:
        """A closing tag ends the value only if another tag follows, so a file can hold one."""
        closing = partial(text.until, write, self.after_value, self.after_value.strip())
        while mark := (yield from closing()):
            text.at = after = text.at + len(mark)
            if (yield from self._next_mark(text)):
                return
            text.at = after
            write(mark)
        raise NoCallError


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)
