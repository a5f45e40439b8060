"""Reads a value as models write it, and writes it as JSON while it comes.

Valid JSON stays as it is, to the character, since parsing and writing could change a number. Raw
line ends, stray backslashes, trailing commas, bare keys and Python's spellings are mended.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from echoic.chat.scanner import NoCallError, Reading, Scanner, finish

_MOST_DEPTH, _LONGEST_NUMBER = 64, 1000
_GAP, _WORD = re.compile(r"[ \t\r\n]*"), re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:,{}\[\]\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CODE_POINT = re.compile("u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(0[0-9a-fA-F]|10)[0-9a-fA-F]{4}")
_WORDS = {"True": "true", "False": "false", "None": "null"}
_BRACKETS = {"{": "}", "[": "]"}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


class JsonText:
    """JSON that is being written."""

    def __init__(self) -> None:
        self.text = ""
        self.has_string = False
        """Whether a string value has begun."""

    def write(self, text: str) -> None:
        self.text += text

    def write_characters(self, text: str) -> None:
        """Of a string value."""
        self.text += to_json(text)[1:-1]
        self.has_string = True


@dataclass(frozen=True)
class Literals:
    raw_quote: str = ""
    """A further kind of quote, within which a backslash is only a backslash."""

    def read(self, text: Scanner, out: JsonText, depth: int = 0) -> Reading[None]:
        if opening := (yield from text.accept(*_BRACKETS)):
            yield from self._read_items(text, out, opening, depth + 1)
        elif not (yield from self.read_string(text, out)):
            word = yield from text.span(_WORD)
            word = _WORDS.get(word, word)
            if len(word) > _LONGEST_NUMBER or not (
                word in _WORDS.values() or _NUMBER.fullmatch(word)
            ):
                raise NoCallError
            out.write(word)

    def read_object(self, text: Scanner, out: JsonText) -> Reading[None]:
        yield from text.expect("{")
        yield from self._read_items(text, out, "{", 1)

    def read_whole(self, text: Scanner) -> Reading[Any]:
        yield from self.read(text, out := JsonText())
        return json.loads(out.text)

    def read_string(
        self, text: Scanner, out: JsonText, ends: Callable[[Scanner], Reading[bool]] | None = None
    ) -> Reading[bool]:
        """False if none begins here. `ends` tells by what follows a quote if it is the last."""
        quote = yield from text.accept(*filter(None, (self.raw_quote, '"', "'")))
        if not quote:
            return False
        out.write('"')
        marks = (quote,) if quote == self.raw_quote else (quote, "\\")
        while mark := (yield from text.until(out.write_characters, *marks)):
            text.at = after = text.at + len(mark)
            if mark != quote:
                out.write((yield from _read_escape(text)))
                continue
            is_last = ends is None or (yield from ends(text))
            text.at = after
            if is_last:
                out.write('"')
                return True
            out.write_characters(quote)
        raise NoCallError

    def read_key(self, text: Scanner) -> Reading[str]:
        """As JSON."""
        if (yield from self.read_string(text, key := JsonText())):
            return key.text
        if bare := (yield from text.span(_BARE_KEY)).strip():
            return to_json(bare)
        raise NoCallError

    def _read_items(self, text: Scanner, out: JsonText, opening: str, depth: int) -> Reading[None]:
        if depth > _MOST_DEPTH:
            raise NoCallError
        out.write(opening)
        comma, has_comma = "", True
        gap = yield from text.span(_GAP)
        while not (yield from text.accept(_BRACKETS[opening])):
            if not has_comma:
                raise NoCallError
            out.write(comma + gap)
            if opening == "{":
                out.write((yield from self.read_key(text)))
                out.write((yield from text.span(_GAP)))
                yield from text.expect(":")
                out.write(":" + (yield from text.span(_GAP)))
            yield from self.read(text, out, depth)
            out.write((yield from text.span(_GAP)))
            comma, has_comma = ",", bool((yield from text.accept(",")))
            gap = yield from text.span(_GAP)
        out.write(gap + _BRACKETS[opening])


LITERALS = Literals()


def _read_escape(text: Scanner) -> Reading[str]:
    """What follows a backslash, as JSON."""
    letter = yield from text.peek()
    if letter and letter in "\"\\/bfnrt'":
        text.at += 1
        return letter if letter == "'" else f"\\{letter}"
    code = yield from text.peek({"x": 3, "u": 5, "U": 9}.get(letter, 0))
    if not _CODE_POINT.fullmatch(code):
        return "\\\\"
    text.at += len(code)
    return f"\\{code}" if letter == "u" else json.dumps(chr(int(code[1:], 16)))[1:-1]


def as_json(written: str) -> str | None:
    """A whole text that is one value, or None."""
    text, out = Scanner(written.strip(), ended=True), JsonText()
    try:
        finish(LITERALS.read(text, out))
    except NoCallError:
        return None
    return out.text if text.at == len(text.text) else None
