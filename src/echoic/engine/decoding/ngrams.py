"""Guessing that what followed the latest tokens before will follow again.

Tokens are a string's characters here, because `rfind` is the fastest search there is.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from echoic.engine.decoding.drafters import Drafter
from echoic.engine.request import Choice

_CODE_POINTS = 0x110000
_KEY_SIZE = 4
_GENERATION = 1 << 16
_MOST_OF_ONE = 4096  # Tokens that are kept of one request, which takes about a millisecond.

Place = tuple[str, int]
"""A text, and where a guess starts in it."""


@dataclass
class _Lookup:
    text: str
    read: int = 0
    found: Place = ("", 0)


class EarlierTexts:
    """The latest 65,000 tokens or more of requests that have ended, apart for each salt."""

    def __init__(self) -> None:
        self._recent: dict[tuple[Hashable, str], Place] = {}
        self._older = self._recent.copy()
        self._tokens = 0

    def add(self, salt: Hashable, text: str) -> None:
        if self._tokens >= _GENERATION:
            self._recent, self._older, self._tokens = {}, self._recent, 0
        self._tokens += len(text)
        ends = range(_KEY_SIZE, len(text))
        self._recent.update({(salt, text[end - _KEY_SIZE : end]): (text, end) for end in ends})

    def find(self, salt: Hashable, tail: str) -> tuple[int, Place | None]:
        """How many of the tail's last tokens match, and where."""
        key = salt, tail[-_KEY_SIZE:]
        if (place := self._recent.get(key) or self._older.get(key)) is None:
            return 0, None
        sizes = range(len(tail), _KEY_SIZE - 1, -1)
        return next(n for n in sizes if place[0].endswith(tail[-n:], 0, place[1])), place


class NGramDrafter(Drafter):
    seconds = 0.0

    def __init__(self, longest: int, *, remembers: bool = False) -> None:
        """If it `remembers`, it also looks in earlier requests."""
        self.priors = [0.1, 0.25, 0.45, 0.6, 0.75, 0.85]
        self._longest, self._earlier = longest, EarlierTexts() if remembers else None
        self._lookups: WeakKeyDictionary[Choice, _Lookup] = WeakKeyDictionary()

    def confidence(self, choice: Choice) -> int:
        if (lookup := self._lookups.get(choice)) is None:
            source = choice.sequence.source
            lookup = self._lookups[choice] = _Lookup(_as_text((source and source.tokens) or []))
        lookup.text += _as_text(choice.tokens[lookup.read :])
        lookup.read, text = len(choice.tokens), lookup.text
        size, end = 0, len(text) - 1
        while size < self._longest and (start := text.rfind(text[-size - 1 :], 0, end)) >= 0:
            size, end = size + 1, start + size + 1
        lookup.found = text, end
        if self._earlier and size < self._longest:
            other, place = self._earlier.find(choice.request.spec.root, text[-self._longest :])
            if place and other > size:
                size, lookup.found = other, place
        return size

    def propose(self, lengths: Mapping[Choice, int]) -> dict[Choice, list[int]]:
        drafts = {}
        for choice, length in lengths.items():
            lookup = self._lookups[choice]
            text, start = lookup.found
            # At the end of its own text, a short one is a loop.
            following = text[start : start + length] * (length if text is lookup.text else 1)
            drafts[choice] = list(map(ord, following[:length]))
        return drafts

    def finish(self, choice: Choice) -> None:
        if self._earlier:  # What was cached of its prompt came with an earlier one.
            hit = (choice.sequence.cached or 0) - choice.sequence.source_length
            first = max(0, hit - self._longest, len(choice.tokens) - _MOST_OF_ONE)
            self._earlier.add(choice.request.spec.root, _as_text(choice.tokens[first:]))

    def clear(self) -> None:
        self._earlier = self._earlier and EarlierTexts()


def _as_text(tokens: list[int]) -> str:
    return "".join([chr(token % _CODE_POINTS) for token in tokens])
