"""Mistral: `[TOOL_CALLS]f[ARGS]{...}`, and in models up to Nemo `[TOOL_CALLS]` and a JSON list."""

from echoic.chat.formats.base import NAME, THINK, ReplyFormat
from echoic.chat.formats.json_calls import JsonCalls
from echoic.chat.grammar import Grammar
from echoic.chat.replies import Call
from echoic.chat.scanner import Reading, Scanner


class Mistral(ReplyFormat):
    name = "mistral"
    signs = ("[TOOL_CALLS]", "[ARGS]")
    thoughts = (("[THINK]", "[/THINK]"), THINK)
    marks = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")
    before_name, after_name = "[TOOL_CALLS]", "[ARGS]"

    def read_after_name(self, text: Scanner, call: Call) -> Reading[None]:
        if (yield from text.accept("[CALL_ID]")):
            yield from text.span(NAME)
        yield from super().read_after_name(text, call)

    def name_rule(self, grammar: Grammar, name: str) -> str:
        own_id = f"({grammar.spell('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)?"
        return f"{grammar.spell(name)} {own_id} {grammar.spell(self.after_name)}"


class MistralList(JsonCalls):
    name = "mistral_list"
    signs = marks = ("[TOOL_CALLS]",)
    opening, separator, closing = "[TOOL_CALLS][", ", ", "]"
