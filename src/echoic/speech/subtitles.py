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
        width, seconds = self.max_line_width or inf, self.max_cue_seconds or inf
        start, end, lines = words[0].start, words[0].end, [words[0].word]

        def cue() -> Cue:
            return Cue(start, min(end, start + seconds), list(map(one_line, lines)))

        for word in words[1:]:
            fits = len(one_line(lines[-1] + word.word)) <= width
            if word.end - start > seconds or (not fits and len(lines) == self.max_line_count):
                yield cue()
                start, lines = word.start, [word.word]
            elif fits:
                lines[-1] += word.word
            else:
                lines.append(word.word)
            end = word.end
        yield cue()


def one_line(text: str) -> str:
    return " ".join(text.split())
