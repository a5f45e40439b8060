"""gpt-oss: a reply is a run of messages, each with a header that names its channel or its tool."""

import re
from collections.abc import Mapping

from echoic.chat.formats.base import ReplyFormat
from echoic.chat.grammar import ANY_TEXT, Grammar
from echoic.chat.replies import Reply
from echoic.chat.scanner import NoCallError, Reading, Scanner, Write

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_ANALYSIS = f"{_CHANNEL}analysis"
_LAST_MARKS = ("<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_ANSWER = re.compile(r"<\|channel\|>(?:final|commentary).*?<\|message\|>")


class Harmony(ReplyFormat):
    name = "harmony"
    signs = (_CHANNEL, _MESSAGE, "analysis")
    thoughts = ((_ANALYSIS + _MESSAGE, _END),)
    framing = (_START, _CHANNEL, _MESSAGE, "<|constrain|>")
    ends = _LAST_MARKS
    efforts = ("low", "medium", "high")
    before_name, after_name = " to=functions.", f"{_CHANNEL}commentary json{_MESSAGE}"

    def read(self, text: Scanner, reply: Reply) -> Reading[None]:
        header = _ANALYSIS if reply.thinking else ""
        while (yield from text.peek()):
            start = text.at
            if (yield from _sees_header(text)):
                pieces: list[str] = []
                if not (yield from text.until(pieces.append, _MESSAGE)):
                    written = "".join(pieces)  # One that was cut short has nothing to show.
                    return reply.content.write("" if _CHANNEL in written else written)
                header, text.at = "".join(pieces), text.at + len(_MESSAGE)
            part = reply.reasoning if _ANALYSIS in header else reply.content
            if recipient := _RECIPIENT.search(header):
                part = reply.content
                yield from self._read_call(text, reply, recipient[1], start)
            yield from _read_body(text, part.write)

    def answer_start(self, text: str, thinking: bool | None) -> int | None:
        if found := _ANSWER.search(text):
            return found.end()
        has_header = any(mark.startswith(text.lstrip()[: len(mark)]) for mark in (_CHANNEL, "to="))
        return None if thinking or (text and has_header) else 0

    def calls_rule(self, grammar: Grammar, arguments: Mapping[str, str], most: int) -> str:
        """The model stops after one. It names the tool before the channel, or after it."""
        kind = f'{grammar.spell(" <|constrain|>json")} | " json"'
        after = f"({kind})? {grammar.spell(_MESSAGE)}"
        calls = [
            f"({grammar.spell(f' to=functions.{name}{_CHANNEL}commentary')} | "
            f"{grammar.spell(f'{_CHANNEL}commentary to=functions.{name}')}) {after} {rule}"
            for name, rule in arguments.items()
        ]
        return grammar.rule(" | ".join(calls))

    def reply_rule(self, grammar: Grammar, arguments: Mapping[str, str], most: int) -> str:
        channels = [
            grammar.spell(f"{_CHANNEL}{own}{_MESSAGE}") for own in ("analysis", "commentary")
        ]
        body, following = grammar.text_until(_END), grammar.spell(f"{_START}assistant")
        final = f"{grammar.spell(f'{_CHANNEL}final{_MESSAGE}')} {grammar.terminal(ANY_TEXT)}"
        calls = self.calls_rule(grammar, arguments, most)
        return f"(({' | '.join(channels)}) {body} {following})* ({final} | {calls})"

    def _read_call(self, text: Scanner, reply: Reply, name: str, start: int) -> Reading[None]:
        try:
            if not reply.functions:
                raise NoCallError
            call = reply.begin_call()
            call.name = name
            yield from self.read_arguments(text, call)
            reply.end_call()
        except NoCallError:
            reply.drop_call(text.text[start : text.at])


def _sees_header(text: Scanner) -> Reading[bool]:
    return bool((yield from text.sees(_START, _CHANNEL, " to=", "to=")))


def _read_body(text: Scanner, write: Write) -> Reading[None]:
    """A mark ends it only before a header or the end, so that a text can speak of one."""
    while mark := (yield from text.until(write, _END, *_LAST_MARKS)):
        text.at += len(mark)
        if not (yield from text.peek()) or (yield from text.sees(_START, _CHANNEL)):
            return
        write(mark)
