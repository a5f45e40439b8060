"""Llama 3: `{"name": "f", "parameters": {...}}`, at the reply's start or behind its Python tag."""

from collections.abc import Mapping

from echoic.chat.formats.json_calls import AFTER_THOUGHT, LEAD, BareCalls
from echoic.chat.grammar import Grammar


class Llama3(BareCalls):
    name = "llama3"
    signs = ('"parameters": ', "ipython")
    marks = later = ("<|python_tag|>",)
    after_name = '", "parameters": '

    def reply_rule(self, grammar: Grammar, arguments: Mapping[str, str], most: int) -> str:
        """The text leaves out whatever the reader would take for a call."""
        text = grammar.terminal(f"/[^{{{LEAD}](?s:.*)/ & ~/(?s:{AFTER_THOUGHT})/")
        calls = self.calls_rule(grammar, arguments, most)
        tagged = f"{text}? {grammar.spell(self.marks[0])}"
        if self.marks[0] not in grammar.tokens:
            tagged = grammar.rule(tagged, lazy=True)
        return f"/[{LEAD}]+/? ({text} | ({text} | {tagged})? {calls})"
