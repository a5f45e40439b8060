"""What was said and when, and the file formats for it."""

import html
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from echoic.errors import RequestError
from echoic.speech.subtitles import SUBTITLES, Cue, CueLimits, one_line


@dataclass(frozen=True)
class Word:
    """A word, with its times in seconds."""

    word: str
    """With its punctuation, and the space before it."""
    start: float
    end: float
    probability: float


@dataclass(frozen=True)
class Segment:
    """Times are in seconds. The last four fields describe the window that it is from."""

    start: float
    end: float
    text: str
    tokens: list[int]
    words: list[Word] | None
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True)
class Transcription:
    """What was heard in one recording."""

    text: str = ""
    language: str | None = None
    """A code, such as `fr`. None if it was to be detected and no one spoke."""
    duration: float = 0.0
    segments: list[Segment] = field(default_factory=list)
    error: RequestError | None = None
    encoder_tokens: int = field(default=0, compare=False)
    """The positions of all its windows."""
    cached_tokens: int = field(default=0, compare=False)
    """Those among them that an earlier call had encoded."""

    @property
    def words(self) -> list[Word]:
        """Those of all segments, if word times were asked for."""
        return [word for segment in self.segments for word in segment.words or ()]

    def to_dict(self) -> dict[str, Any]:
        """The fields of `to_json`."""
        segments = [
            {"id": number} | {key: v for key, v in asdict(segment).items() if v is not None}
            for number, segment in enumerate(self.segments)
        ]
        whole = {"text": self.text, "language": self.language, "duration": self.duration}
        return whole | {"segments": segments}

    def to_json(self) -> str:
        """The text, the language and the segments."""
        return json.dumps(self.to_dict(), ensure_ascii=False) + "\n"

    def to_txt(self) -> str:
        """Plain text."""
        return "".join(f"{one_line(segment.text)}\n" for segment in self.segments)

    def to_srt(
        self,
        *,
        max_line_width: int | None = None,
        max_line_count: int | None = None,
        max_cue_seconds: float | None = None,
    ) -> str:
        """SubRip subtitles. Any limit needs word times."""
        cues = self._cues(max_line_width, max_line_count, max_cue_seconds)
        # The format has no escapes, so look-alikes stand in for what players would obey.
        return "".join(
            f"{number}\n{_times(cue, ',')}\n{_text(cue).translate(_SRT_MARKUP)}\n\n"
            for number, cue in enumerate(cues, 1)
        )

    def to_vtt(
        self,
        *,
        max_line_width: int | None = None,
        max_line_count: int | None = None,
        max_cue_seconds: float | None = None,
    ) -> str:
        """WebVTT subtitles. Any limit needs word times."""
        return "WEBVTT\n\n" + "".join(
            f"{_times(cue, '.')}\n{html.escape(_text(cue), quote=False)}\n\n"
            for cue in self._cues(max_line_width, max_line_count, max_cue_seconds)
        )

    def _cues(self, width: int | None, count: int | None, seconds: float | None) -> Iterator[Cue]:
        limits = CueLimits(max_line_width=width, max_line_count=count, max_cue_seconds=seconds)
        return limits.cues(self.segments)


_SRT_MARKUP = str.maketrans("<>{}", "\uff1c\uff1e\uff5b\uff5d")


def written(result: Transcription, format: str, limits: CueLimits) -> str:
    """In one of txt, json, srt and vtt."""
    return str(getattr(result, f"to_{format}")(**vars(limits) if format in SUBTITLES else {}))


def _text(cue: Cue) -> str:
    return "\n".join(cue.lines)


def _times(cue: Cue, mark: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"

    return f"{clock(cue.start)} --> {clock(cue.end)}"
