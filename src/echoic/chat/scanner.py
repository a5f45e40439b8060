"""Reading a text that is still being written.

A reader is a generator, which yields whenever it needs more text. It decides nothing on a part of
a mark, so its result is the same however the text is cut.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class NoCallError(Exception):
    """What began like a tool call is none."""


class Scanner:
    """The text so far, and a place in it. A reader may set `at` back, to look ahead."""

    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text, self.ended = text, ended
        self.at = 0

    def peek(self, count: int = 1) -> Reading[str]:
        """Fewer characters only at the end of the text."""
        while len(self.text) < self.at + count and not self.ended:
            yield
        return self.text[self.at : self.at + count]

    def sees(self, *marks: str) -> Reading[str]:
        """The first of the marks that comes next, or an empty string."""
        for mark in marks:
            while self._has_only_begun(mark) and not self.ended:
                yield
            if self.text.startswith(mark, self.at):
                return mark
        return ""

    def accept(self, *marks: str) -> Reading[str]:
        mark = yield from self.sees(*marks)
        self.at += len(mark)
        return mark

    def expect(self, text: str) -> Reading[None]:
        """Its words, with any space before each."""
        for word in text.split():
            yield from self.space()
            if not (yield from self.accept(word)):
                raise NoCallError

    def skip(self, text: str) -> Reading[None]:
        """Like `expect`, for words that may be missing or cut short."""
        for word in text.split():
            yield from self.space()
            if not (yield from self.accept(word)) and self._has_only_begun(word):
                self.at = len(self.text)

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run that a pattern such as `[a-z]*` matches."""
        start = self.at
        while True:
            found = characters.match(self.text, self.at)
            self.at = found.end() if found else self.at
            if self.at < len(self.text) or self.ended:
                return self.text[start : self.at]
            yield

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def until(self, write: Write, *marks: str) -> Reading[str]:
        """Passes the text on as it comes, and stops before a mark. Returns it, or "" at the end."""
        whole, begun = _patterns(marks)
        longest = max(map(len, marks), default=0)
        while True:
            found, end = whole.search(self.text, self.at), len(self.text)
            open_mark = None if self.ended else begun.search(self.text, max(self.at, end - longest))
            if open_mark and (not found or open_mark.start() <= found.start()):
                found, end = None, open_mark.start()
            elif found:
                end = found.start()
            if end > self.at:
                start, self.at = self.at, end
                write(self.text[start:end])
            if found or self.ended:
                return found[0] if found else ""
            yield

    def _has_only_begun(self, mark: str) -> bool:
        return len(self.text) - self.at < len(mark) and mark.startswith(self.text[self.at :])


def finish(reading: Reading[_T]) -> _T:
    """The result of a reader whose text has ended, which therefore never waits."""
    try:
        next(reading)
    except StopIteration as end:
        result: _T = end.value
        return result
    raise AssertionError("a reader waits past the end of its text")


@lru_cache(64)
def _patterns(marks: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One for a whole mark, the longest first, and one for a text that ends inside a mark."""
    whole = "|".join(map(re.escape, sorted(marks, key=len, reverse=True)))
    starts = "|".join(re.escape(mark[:end]) for mark in marks for end in range(1, len(mark)))
    return re.compile(whole or "(?!)"), re.compile(rf"(?:{starts or '(?!)'})\Z")
