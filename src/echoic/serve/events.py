"""A chat's reply as blocks that open, grow and close, which every dialect writes in its own way.

A whole reply is the same events, folded.
"""

import base64
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from echoic.outputs import CompletionOutput, ToolCallDelta

_SEAL = "echoic:"


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    id: str
    """Without a prefix."""
    name: str = ""
    text: str = ""
    """Of a call, its arguments."""
    is_whole: bool = True
    """Not so if it was cut short, or is a call that has proved invalid."""


class Event(NamedTuple):
    phase: Literal["open", "grow", "close"]
    block: Block
    delta: str = ""


class Timeline:
    """One choice's blocks. Only the last can be open."""

    def __init__(self, id_of: Callable[[int], str]) -> None:
        self.blocks: list[Block] = []
        self._id_of = id_of
        self._open: Block | None = None
        self._open_call: str | None = None

    def update(self, choice: CompletionOutput) -> Iterator[Event]:
        """For what is new in the choice. Each event sees its block as it is at that moment."""
        parts, begun = choice.parts_diff, self._open_call
        whole = {call.id for call in parts.tool_calls}
        yield from self._grow("reasoning", parts.reasoning)
        for delta in parts.tool_call_deltas:
            yield from self._grow_call(delta) if delta.id == begun else ()
        yield from self._close(True) if begun in whole else ()
        yield from self._grow("text", parts.content)
        for delta in parts.tool_call_deltas:
            if delta.id != begun:
                yield from self._grow_call(delta)
                yield from self._close(True) if delta.id in whole else ()
        if choice.finish_reason:
            yield from self._begin("text") if not self.blocks else ()
            yield from self._close(choice.finish_reason != "length" and not self._open_call)

    def _grow(self, kind: Literal["reasoning", "text"], text: str) -> Iterator[Event]:
        if text:
            yield from () if self._open and self._open.kind == kind else self._begin(kind)
            yield self._add(text)

    def _grow_call(self, delta: ToolCallDelta) -> Iterator[Event]:
        if delta.id != self._open_call:
            yield from self._begin("call", delta.name)
            self._open_call = delta.id
        yield self._add(delta.arguments)

    def _add(self, text: str) -> Event:
        self.blocks[-1].text += text
        return Event("grow", self.blocks[-1], text)

    def _begin(self, kind: Literal["reasoning", "text", "call"], name: str = "") -> Iterator[Event]:
        yield from self._close(not self._open_call)
        self._open = Block(kind, len(self.blocks), self._id_of(len(self.blocks)), name)
        self.blocks.append(self._open)
        yield Event("open", self._open)

    def _close(self, is_whole: bool) -> Iterator[Event]:
        if block := self._open:
            block.is_whole, self._open, self._open_call = is_whole, None, None
            yield Event("close", block)


def seal(reasoning: str) -> str:
    """For the opaque fields in which clients carry reasoning to the next step. It is no secret."""
    return _SEAL + base64.b64encode(reasoning.encode(errors="replace")).decode()


def unseal(sealed: object) -> str:
    """Empty for another server's."""
    if isinstance(sealed, str) and sealed.startswith(_SEAL):
        with suppress(ValueError):
            return base64.b64decode(sealed.removeprefix(_SEAL)).decode()
    return ""
