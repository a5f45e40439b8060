"""Turns output tokens into text as they come, and finds stop strings in it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from copy import copy

_CONTEXT = 4  # Some decoders drop the space at the start of a text.
_LONGEST_CHARACTER = 4  # In tokens of one byte each.
_BROKEN = "\ufffd"


class Detokenizer:
    """The text is the same whether tokens are fed one by one or all at once."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self.text = ""
        self._decode = decode
        self._window = list(prompt[-_CONTEXT:])
        # The prompt's last tokens may start or end inside a character.
        while self._window and _BROKEN in decode(self._window):
            del self._window[0]
        self._settled = len(self._window)  # Tokens of the window whose text is known.
        self._known = decode(self._window)

    def feed(self, tokens: list[int]) -> None:
        if len(tokens) > 1 and _BROKEN in self._decode(self._window + tokens):
            for token in tokens:
                self.feed([token])
            return
        self._window += tokens
        text = self._decode(self._window)
        if not text.endswith(_BROKEN):
            self._settle(text)
        elif len(self._window) - self._settled > 16 * _LONGEST_CHARACTER:
            self._settle(text)  # No text at all, such as an endless run of stray bytes.

    def twin(self) -> "Detokenizer":
        twin = copy(self)
        twin._window = self._window.copy()
        return twin

    def flush(self) -> None:
        if len(self._window) > self._settled:
            self._settle(self._decode(self._window))

    def _settle(self, text: str) -> None:
        fresh = self._window[self._settled :]
        alone = self._decode(fresh)
        # A stray byte can spoil the characters before it, which have been sent already.
        added = text[len(self._known) :] if text.startswith(self._known) else alone
        self.text += added
        if added or self._decode(fresh * 2):  # A first space shows only when another follows.
            self._window, self._known = fresh, alone
        else:
            del self._window[self._settled :]
        self._settled = len(self._window)


class StopStrings:
    def __init__(
        self,
        strings: Sequence[str],
        include: bool,
        find_start: Callable[[str], int | None] | None = None,
    ) -> None:
        """`find_start` says where in the text they begin to count, or None for not yet."""
        self._find_start, self._first = find_start, 0
        self._strings = strings
        self._include = include
        self._starts: list[int] = []  # Where each token's text begins.
        self._searched = 0

    def twin(self) -> "StopStrings":
        twin = copy(self)
        twin._starts = self._starts.copy()
        return twin

    def mark_token(self, text: str) -> None:
        self._starts.append(len(text))

    def skip(self, text: str) -> None:
        self._searched = len(text)

    def find(self, text: str) -> tuple[str, int] | None:
        """The first stop string to end in the new text, and where the output is to be cut."""
        if self._find_start:
            if (first := self._find_start(text)) is None:
                self._searched = len(text)
                return None
            self._first = first
            if text[first:].strip():  # Until then, reasoning may still open.
                self._find_start = None
        matches = [
            (start + len(string), start, string)
            for string in self._strings
            if (start := text.find(string, max(self._first, self._searched - len(string) + 1))) >= 0
        ]
        self._searched = len(text)
        if not matches:
            return None
        end, start, string = min(matches)
        return string, end if self._include else start

    def safe_length(self, text: str) -> int:
        """How much of the text no stop string can take back."""
        safe = len(text)
        if self._include:
            return safe
        for string in self._strings:
            start = text.find(string[0], max(0, len(text) - len(string) + 1))
            while 0 <= start < safe and not string.startswith(text[start:]):
                start = text.find(string[0], start + 1)
            if start >= 0:
                safe = min(safe, start)
        return safe

    def tokens_before(self, length: int) -> int:
        """How many tokens begin within the first `length` characters."""
        return bisect_left(self._starts, length)
