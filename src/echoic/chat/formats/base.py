"""What all reply formats have in common. A format states its marks, and overrides what differs."""

import re
from collections.abc import Mapping
from typing import Any

from echoic.chat.grammar import ANY_TEXT, Arguments, Grammar
from echoic.chat.literals import LITERALS, to_json
from echoic.chat.replies import Call, Reply
from echoic.chat.scanner import NoCallError, Reading, Scanner, finish
from echoic.chat.schemas import Schema

THINK = "<think>", "</think>"
NAME = re.compile(r"""[^\s<>\[\](){}"',]*""")
_MOST_DRAFTS = 32


class ReplyFormat:
    """How a family writes its reasoning and its calls. It keeps no state.

    A turn's calls are `opening`, the calls with `separator` between them, and `closing`. A call is
    `before_name`, the name, `after_name`, the arguments and `after_arguments`.
    """

    name: str
    signs: tuple[str, ...] = ()
    """A chat template that has all of these asks for this format."""
    thoughts: tuple[tuple[str, str], ...] = (THINK,)
    """The marks that open and close reasoning."""
    marks: tuple[str, ...] = ()
    """Those in calls that may be tokens. The first one starts a turn's calls."""
    framing: tuple[str, ...] = ()
    """Further marks that the reader needs, even without tools."""
    ends: tuple[str, ...] = ()
    """Tokens at which the model hands over to a tool."""
    efforts: tuple[str, ...] | None = None
    """The values of `reasoning_effort` that the model knows, if its template takes any."""
    opening = separator = closing = ""
    before_name = after_name = after_arguments = ""

    def suits(self, template: str) -> bool:
        return bool(self.signs) and all(sign in template for sign in self.signs)

    # Reading

    def read(self, text: Scanner, reply: Reply) -> Reading[None]:
        if reply.thinking or (reply.thinking is None and (yield from self._opens(text, reply))):
            yield from self._read_reasoning(text, reply)
        yield from self._read_answer(text, reply)

    def find_calls(self, text: Scanner, reply: Reply) -> Reading[bool]:
        """Reads content, up to where calls may start."""
        return bool((yield from text.until(reply.content.write, self.marks[0])))

    def read_opening(self, text: Scanner) -> Reading[None]:
        yield from text.expect(self._spaced(self.opening))

    def read_call(self, text: Scanner, call: Call) -> Reading[None]:
        yield from text.expect(self._spaced(self.before_name))
        call.name = yield from read_name(text)
        yield from self.read_after_name(text, call)
        yield from self.read_arguments(text, call)

    def read_after_name(self, text: Scanner, call: Call) -> Reading[None]:
        yield from text.expect(self.after_name)

    def read_arguments(self, text: Scanner, call: Call) -> Reading[None]:
        yield from LITERALS.read_object(text, call)

    def answer_start(self, text: str, thinking: bool | None) -> int | None:
        """Where the answer begins in a reply so far. None while that is not known."""
        begun, (openings, closings) = text.lstrip(), zip(*self.thoughts, strict=True)
        if thinking or (thinking is None and begun.startswith(openings)):
            answer = max((text.partition(closing)[2].lstrip() for closing in closings), key=len)
            return len(text) - len(answer) if answer else None
        may_open = thinking is None and begun and any(own.startswith(begun) for own in openings)
        return None if may_open else 0

    def starts_thinking(self, prompt: str, said: str) -> bool | None:
        """For `Reply`. The prompt ends in `said`, the start of a message to be continued."""
        before = prompt[: len(prompt) - len(said)][-100:].rstrip()
        for opening, closing in self.thoughts:
            if before.endswith(opening) or said.lstrip().startswith(opening):
                return closing not in said
        return None

    # Writing

    @property
    def example(self) -> str:
        """Shows a call to a model whose template has no place for tools."""
        return self.write_calls([("NAME", {"ARGUMENT": "VALUE"})])

    def write_calls(self, calls: list[tuple[str, Any]]) -> str:
        """For a template that has no place for them."""
        written = [
            f"{self.before_name}{name}{self.after_name}"
            + self.write_arguments(own if isinstance(own, dict) else {"arguments": own})
            + self.after_arguments
            for name, own in calls
        ]
        return self.opening + self.separator.join(written) + self.closing

    def write_arguments(self, arguments: Any) -> str:
        return to_json(arguments)

    # Constraining

    def arguments_rule(self, grammar: Grammar, schema: Schema, strict: bool) -> str:
        return Arguments(grammar, schema, strict).json(schema)

    def name_rule(self, grammar: Grammar, name: str) -> str:
        return grammar.spell(name + self.after_name)

    def calls_rule(self, grammar: Grammar, arguments: Mapping[str, str], most: int) -> str:
        """From one to `most` calls of these functions."""
        return f"{grammar.spell(self.marks[0])} {self.rest_of_calls(grammar, arguments, most)}"

    def reply_rule(self, grammar: Grammar, arguments: Mapping[str, str], most: int) -> str:
        """Any text, which may end in such calls."""
        text, first = grammar.terminal("/(?s:.+)/"), self.marks[0]
        if first in grammar.tokens:
            calls = self.calls_rule(grammar, arguments, most)
            return f"({' | '.join([text, *self.thought_tokens(grammar)])})* ({calls})?"
        lead = grammar.rule(f"{ANY_TEXT} {grammar.spell(first)}", lazy=True)
        return f"{text}? | {lead} {self.rest_of_calls(grammar, arguments, most)}"

    def thought_tokens(self, grammar: Grammar) -> list[str]:
        marks = "".join(mark for pair in self.thoughts for mark in pair)
        return [grammar.spell(token) for token in grammar.tokens if token in marks]

    def rest_of_calls(self, grammar: Grammar, arguments: Mapping[str, str], most: int) -> str:
        """All but the first mark."""
        named = " | ".join(f"{self.name_rule(grammar, k)} {v}" for k, v in arguments.items())
        call = grammar.rule(f"({named}) {grammar.spell(self.after_arguments)}")
        lead = grammar.spell((self.opening + self.before_name).removeprefix(self.marks[0]))
        more = f"({grammar.spell(self.separator + self.before_name)} {call}){{0,{most - 1}}}"
        return grammar.rule(f"{lead} {call} {more * (most > 1)} {grammar.spell(self.closing)}")

    def _opens(self, text: Scanner, reply: Reply) -> Reading[bool]:
        yield from text.space()
        if (yield from text.accept(*dict(self.thoughts))):
            reply.reasoning.mark()
            return True
        text.at = 0
        return False

    def _read_reasoning(self, text: Scanner, reply: Reply) -> Reading[None]:
        """Calls within it are drafts, unless the reply ends with them and never closes it."""
        write, closings = reply.reasoning.write, dict(self.thoughts).values()
        calls = self.marks[:1] if reply.functions else ()
        if (yield from text.until(write, *closings, *calls)) in calls:
            start = text.at
            if not (yield from text.until(len, *closings)):
                text.at = self._start_of_last_calls(text.text, start, reply)
            write(text.text[start : text.at])
        if (yield from text.peek()):
            yield from text.accept(*closings)
            reply.reasoning.mark()
            reply.content.mark()

    def _start_of_last_calls(self, text: str, first: int, reply: Reply) -> int:
        starts = re.compile(re.escape(self.marks[0])).finditer(text, first)
        for found in list(starts)[-_MOST_DRAFTS:]:
            trial = Reply(reply.functions, False)
            finish(self._read_answer(Scanner(text[found.start() :], ended=True), trial))
            if not trial.take(True).content:
                return found.start()
        return len(text)

    def _read_answer(self, text: Scanner, reply: Reply) -> Reading[None]:
        while reply.functions and (yield from self.find_calls(text, reply)):
            start = text.at
            try:
                yield from self.read_opening(text)
                while True:
                    yield from self.read_call(text, reply.begin_call())
                    reply.end_call()
                    yield from text.skip(self._spaced(self.after_arguments))
                    start = text.at
                    if not (yield from self._has_more(text)):
                        break
                yield from text.skip(self._spaced(self.closing))
            except NoCallError:
                reply.drop_call(text.text[start : text.at])
        yield from text.until(reply.content.write)

    def _has_more(self, text: Scanner) -> Reading[bool]:
        """Calls without an `opening` are found one by one."""
        yield from text.space()
        if self.separator.strip():
            return bool((yield from text.accept(self.separator.strip())))
        return bool(self.opening and (yield from text.sees(self.before_name.split()[0])))

    def _spaced(self, written: str) -> str:
        """A model may put space around any mark."""
        for mark in self.marks:
            written = written.replace(mark, f" {mark} ")
        return written


def read_name(text: Scanner) -> Reading[str]:
    yield from text.space()
    if name := (yield from text.span(NAME)):
        return name
    raise NoCallError
