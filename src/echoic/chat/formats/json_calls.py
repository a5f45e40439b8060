"""Formats in which a call is a JSON object with its name and its arguments."""

import json
import re
from collections.abc import Mapping

from echoic.chat.formats.base import ReplyFormat
from echoic.chat.grammar import Grammar
from echoic.chat.literals import LITERALS, as_json
from echoic.chat.replies import Call, Reply
from echoic.chat.scanner import NoCallError, Reading, Scanner

_LEAD = re.compile(r"[\s;]*")
LEAD = r"\s\x1c-\x1f;"
"""The same characters, for a grammar."""
AFTER_THOUGHT = rf".*<\/think>[{LEAD}]*\{{.*"
"""A text in which the reader would find a call behind the reasoning."""


class JsonCalls(ReplyFormat):
    before_name, after_name, after_arguments = '{"name": "', '", "arguments": ', "}"

    def read_call(self, text: Scanner, call: Call) -> Reading[None]:
        """Its keys may come in any order, and with others."""
        yield from text.expect(self.before_name.partition("{")[0] + " {")
        while True:
            yield from text.space()
            key = yield from LITERALS.read_key(text)
            yield from text.expect(":")
            yield from text.space()
            if key in ('"arguments"', '"parameters"') and not call.text:
                yield from self.read_arguments(text, call)
            elif key == '"name"' and not call.name:
                name = yield from LITERALS.read_whole(text)
                if not isinstance(name, str) or not self.may_call(name, call):
                    raise NoCallError
                call.name = name
            else:
                yield from LITERALS.read_whole(text)
            yield from text.space()
            has_comma = yield from text.accept(",")
            yield from text.space()
            if not has_comma or (yield from text.sees("}")):
                break
        if not call.name or not (call.text or (yield from text.sees("}"))):
            raise NoCallError
        call.write("" if call.text else "{}")

    def read_arguments(self, text: Scanner, call: Call) -> Reading[None]:
        if (yield from text.sees("{")):
            return (yield from super().read_arguments(text, call))
        quoted = (yield from LITERALS.read_whole(text)) or "{}"
        arguments = as_json(quoted) if isinstance(quoted, str) else None
        if not arguments or not arguments.startswith("{"):
            raise NoCallError
        call.write(arguments)

    def may_call(self, name: str, call: Call) -> bool:
        return True

    def name_rule(self, grammar: Grammar, name: str) -> str:
        return super().name_rule(grammar, json.dumps(name)[1:-1])


class BareCalls(JsonCalls):
    """No mark need come before a call, so only a known name tells it from an answer in JSON."""

    separator = "\n"
    later: tuple[str, ...] = ()
    """What starts a call after some content."""

    def find_calls(self, text: Scanner, reply: Reply) -> Reading[bool]:
        if reply.content.is_fresh:
            start = text.at
            yield from text.span(_LEAD)
            found = yield from text.sees("{", *(mark.strip() for mark in self.later))
            text.at = start
            if found:
                return True
        return bool((yield from text.until(reply.content.write, *self.later)))

    def read_opening(self, text: Scanner) -> Reading[None]:
        yield from text.span(_LEAD)
        yield from text.accept(self.marks[0])

    def may_call(self, name: str, call: Call) -> bool:
        return name in call.functions

    def calls_rule(self, grammar: Grammar, arguments: Mapping[str, str], most: int) -> str:
        return self.rest_of_calls(grammar, arguments, most)
