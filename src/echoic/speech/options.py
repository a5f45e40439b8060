"""The options of `transcribe`."""

from collections.abc import Sequence
from dataclasses import dataclass

from echoic.errors import ConfigError
from echoic.settings.validation import (
    Settings,
    check_choice,
    check_flag,
    check_integer,
    check_number,
    check_type,
)

MAX_BEAMS = 32
MAX_PROMPT_CHARACTERS = 100_000


@dataclass(frozen=True, kw_only=True)
class TranscribeOptions(Settings):
    """`docs/transcription.md` describes each field."""

    language: str | None = None
    task: str = "transcribe"
    prompt: str | None = None
    word_timestamps: bool = False
    condition_on_previous_text: bool = False
    temperature: float | Sequence[float] = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
    beam_size: int = 1
    seed: int = 0
    compression_ratio_threshold: float | None = 2.4
    logprob_threshold: float | None = -1.0
    no_speech_threshold: float | None = 0.6
    max_duration: float | None = None
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        for name in ("language", "prompt", "cache_salt"):
            if getattr(self, name) is not None:
                check_type(name, getattr(self, name), str, "a string")
        if self.cache_salt == "":
            raise ConfigError("cache_salt must be a non-empty string")
        if len(self.prompt or "") > MAX_PROMPT_CHARACTERS:
            raise ConfigError(f"the prompt is past {MAX_PROMPT_CHARACTERS:,} characters")
        check_choice("task", self.task, ["transcribe", "translate"])
        check_flag("word_timestamps", self.word_timestamps)
        check_flag("condition_on_previous_text", self.condition_on_previous_text)
        check_integer("beam_size", self.beam_size, 1, MAX_BEAMS)
        check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if not self.temperatures:
            raise ConfigError("temperature is an empty list")
        if self.beam_size > 1 and 0 not in self.temperatures:
            raise ConfigError("beam_size applies only at temperature 0")
        for name, limits in (
            ("compression_ratio_threshold", (0,)),
            ("logprob_threshold", ()),
            ("no_speech_threshold", (0, 1)),
            ("max_duration", (0,)),
        ):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), *limits)

    @property
    def temperatures(self) -> list[float]:
        given = self.temperature
        values = given if isinstance(given, list | tuple) else [given]
        return [check_number("temperature", value, 0) for value in values]
