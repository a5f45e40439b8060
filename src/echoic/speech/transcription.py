"""What was said and when, and the file formats for it."""

import html
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from echoic.errors import RequestError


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
        return "".join(f"{_one_line(segment)}\n" for segment in self.segments)

    def to_srt(self) -> str:
        """SubRip subtitles."""
        # The format has no escapes, so look-alikes stand in for what players would obey.
        return "".join(
            f"{number}\n{_times(segment, ',')}\n{_one_line(segment).translate(_SRT_MARKUP)}\n\n"
            for number, segment in enumerate(self.segments, 1)
        )

    def to_vtt(self) -> str:
        """WebVTT subtitles."""
        return "WEBVTT\n\n" + "".join(
            f"{_times(segment, '.')}\n{html.escape(_one_line(segment), quote=False)}\n\n"
            for segment in self.segments
        )


_SRT_MARKUP = str.maketrans("<>{}", "\uff1c\uff1e\uff5b\uff5d")
FORMATS = {
    "txt": Transcription.to_txt,
    "json": Transcription.to_json,
    "srt": Transcription.to_srt,
    "vtt": Transcription.to_vtt,
}


def _one_line(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _times(segment: Segment, mark: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
