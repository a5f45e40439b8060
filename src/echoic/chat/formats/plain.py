"""For a model with no format of its own: `{"name": "f", "arguments": {...}}` at a line's start."""

from collections.abc import Mapping

from echoic.chat.formats.json_calls import AFTER_THOUGHT, LEAD, BareCalls
from echoic.chat.grammar import Grammar
from echoic.chat.replies import Call
from echoic.chat.scanner import Reading, Scanner


class Plain(BareCalls):
    name = "plain"
    marks = ("```json",)  # Many models cannot write JSON without a fence.
    later = ("\n{", "\n```json")

    @property
    def example(self) -> str:
        return '{"name": ..., "arguments": {...}}'

    def read_call(self, text: Scanner, call: Call) -> Reading[None]:
        is_fenced = text.text.endswith(self.marks[0], 0, text.at)
        yield from super().read_call(text, call)
        if is_fenced:
            yield from text.skip("} ```")

    def reply_rule(self, grammar: Grammar, arguments: Mapping[str, str], most: int) -> str:
        """The text leaves out whatever the reader would take for a call."""
        start = rf"(?s:[{LEAD}]*\{{.*|.*\n\{{.*|.*```json.*|{AFTER_THOUGHT})"
        text = grammar.terminal(f"/(?s:.+)/ & ~/{start}/")
        pieces = " | ".join([text, *self.thought_tokens(grammar)])
        return f"({pieces})* {self.calls_rule(grammar, arguments, most)}?"
