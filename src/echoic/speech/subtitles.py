"""Cuts what was said into cues that can be read in time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from echoic.errors import ConfigError
from echoic.settings.validation import Settings, check_integer, check_number

if TYPE_CHECKING:
    from echoic.speech.transcription import Segment, Word

SUBTITLES = ("srt", "vtt")
_PAUSES = tuple(".,;:?!\u3001\u3002\uff01\uff0c\uff1f")
_MID_CLAUSE = 0.5  # How much more a cue costs for each edge that is elsewhere.


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


@dataclass(frozen=True, kw_only=True)
class CueLimits(Settings):
    """Without any, a segment is a cue of one line. No word is ever cut."""

    max_line_width: int | None = None
    max_line_count: int | None = None
    max_cue_seconds: float | None = None

    def __post_init__(self) -> None:
        for name in ("max_line_width", "max_line_count"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)
        if self.max_cue_seconds is not None:
            check_number("max_cue_seconds", self.max_cue_seconds, 0, above=True)
        if self.max_line_count and not self.max_line_width:
            raise ConfigError("max_line_count needs max_line_width")

    @property
    def needs_words(self) -> bool:
        return self != CueLimits()

    def cues(self, segments: "Sequence[Segment]") -> Iterator[Cue]:
        for segment in segments:
            if self.needs_words and segment.words is None:
                raise ConfigError("shaping subtitles needs word times; set word_timestamps=True")
            if self.needs_words and segment.words:
                yield from self._cut(segment.words)
            else:
                yield Cue(segment.start, segment.end, [one_line(segment.text)])

    def _cut(self, words: "Sequence[Word]") -> Iterator[Cue]:
        """The fewest cues, of even lengths: filling each would leave a last word to flash by."""
        edges = [0, *(_MID_CLAUSE * (not own.word.endswith(_PAUSES)) for own in words[:-1]), 0]
        # From each word on: how many cues, their cost, and where the first ends.
        best, width = {len(words): (0, 0.0, 0)}, self.max_line_width or inf
        for first in reversed(range(len(words))):
            options = []
            for end, lines in enumerate(self._growing(words[first:], width), first + 1):
                weight = 1 + edges[first] + edges[end]
                count, cost, _ = best[end]
                options.append((count + 1, cost + weight * sum(map(len, lines)) ** 2, end))
            best[first] = min(options)
        first = 0
        while first < len(words):
            end = best[first][2]
            own, first = words[first:end], end
            end_time = min(own[-1].end, own[0].start + (self.max_cue_seconds or inf))
            yield Cue(own[0].start, end_time, list(map(one_line, self._even_lines(own, width))))

    def _even_lines(self, words: "Sequence[Word]", width: float) -> list[str]:
        """At the least width that takes no further line."""
        lines = list(self._growing(words, width))[-1]
        while len(lines) > 1 and (width := width - 1) > 0:
            narrower = list(self._growing(words, width))
            if len(narrower) < len(words) or len(narrower[-1]) > len(lines):
                break
            lines = narrower[-1]
        return lines

    def _growing(self, words: "Sequence[Word]", width: float) -> Iterator[list[str]]:
        """A cue's lines after each word, for as long as it keeps the limits."""
        seconds = self.max_cue_seconds or inf
        yield (lines := [words[0].word])
        for word in words[1:]:
            fits = len(one_line(lines[-1] + word.word)) <= width
            is_full = not fits and len(lines) == self.max_line_count
            if is_full or word.end - words[0].start > seconds:
                return
            yield (lines := [*lines[:-1], lines[-1] + word.word] if fits else [*lines, word.word])


def one_line(text: str) -> str:
    return " ".join(text.split())
