"""Collects the parts of a chat's reply as it comes: its reasoning, content and tool calls."""

from collections.abc import Callable, Mapping

from echoic.chat.literals import JsonText
from echoic.chat.scanner import Reading, Scanner
from echoic.chat.schemas import Schema
from echoic.outputs import FunctionCall, Parts, ToolCall, ToolCallDelta, new_call_id

_LONG_ARGUMENTS = 64


class Call(JsonText):
    """A call that is being read. Its text is that of its arguments."""

    def __init__(self, functions: Mapping[str, Schema]) -> None:
        super().__init__()
        self.functions = functions
        self.id, self.name = new_call_id(), ""
        self.sent = 0

    @property
    def is_worth_streaming(self) -> bool:
        """A stream cannot take a call back, so a short one waits until it is known to be valid."""
        return self.name in self.functions and (self.has_string or len(self.text) > _LONG_ARGUMENTS)


class _Trimmed:
    """A part of the reply, without the space next to the marks around it."""

    def __init__(self, holds: bool) -> None:
        self.is_fresh = True
        """Nothing has come since the last mark."""
        self._holds, self._follows_mark = holds, False
        self._ready = self._space = ""

    def write(self, text: str) -> None:
        if self._follows_mark and self.is_fresh:
            text = text.lstrip()
        self.is_fresh = self.is_fresh and not text
        if solid := text.rstrip() if self._holds else text:
            self._ready, self._space = self._ready + self._space + solid, ""
        self._space += text[len(solid) :]

    def mark(self) -> None:
        self.is_fresh, self._follows_mark, self._space = True, True, ""

    def take(self, final: bool) -> str:
        text, self._ready = self._ready + self._space * final, ""
        return text


class Reply:
    """What a format's reader writes to. The parts add up to the same, however the text is cut."""

    def __init__(self, functions: Mapping[str, Schema], thinking: bool | None) -> None:
        """`thinking`: whether the reply starts inside its reasoning; None if it may open one."""
        self.functions, self.thinking = functions, thinking
        """With their parameters. Without any, nothing is taken for a call."""
        self.reasoning, self.content = _Trimmed(True), _Trimmed(bool(functions))
        self._open: Call | None = None
        self._calls: list[ToolCall] = []
        self._deltas: list[ToolCallDelta] = []

    def begin_call(self) -> Call:
        self._open = Call(self.functions)
        return self._open

    def end_call(self) -> None:
        call = self._open
        assert call is not None
        self._send(call)
        self._calls.append(ToolCall(FunctionCall(call.name, call.text), call.id))
        self._open = None
        self.content.mark()

    def drop_call(self, text: str) -> None:
        self._open = None
        self.content.write(text)

    def take(self, final: bool) -> Parts:
        if self._open and self._open.is_worth_streaming:
            self._send(self._open)
        texts = self.reasoning.take(final), self.content.take(final)
        parts = Parts(*texts, self._calls, self._deltas)
        self._calls, self._deltas = [], []
        return parts

    def _send(self, call: Call) -> None:
        if call.sent < len(call.text):
            self._deltas.append(ToolCallDelta(call.id, call.name, call.text[call.sent :]))
            call.sent = len(call.text)


def reply_parser(
    read: Callable[[Scanner, Reply], Reading[None]], reply: Reply
) -> Callable[[str, bool], Parts]:
    """A function from a reply's next text, and whether that is its last, to the new parts."""
    scanner = Scanner()
    reading = read(scanner, reply)

    def feed(text: str, final: bool) -> Parts:
        scanner.text, scanner.ended = scanner.text + text, final
        next(reading, None)
        return reply.take(final)

    return feed
