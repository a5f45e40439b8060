"""Whisper's special tokens, and the prompts that are made of them."""

import re
from collections.abc import Sequence

from echoic.errors import CheckpointError, ConfigError
from echoic.inputs.tokenizer import Tokenizer
from echoic.loading.raw_config import RawConfig

_LANGUAGE = re.compile(r"<\|([a-z]{2,3})\|>")
_SMALLEST_MULTILINGUAL = 51865


class Vocabulary:
    """Text comes first, then the end token, other special tokens, and timestamps."""

    def __init__(self, tokenizer: Tokenizer, generation: RawConfig, size: int) -> None:
        self.tokenizer = tokenizer
        self.end = self._special("endoftext")
        self.start = self._special("startoftranscript")
        self.no_speech = self._special("nospeech", "nocaptions")
        self.no_timestamps = self._special("notimestamps")
        self.first_timestamp = self.no_timestamps + 1
        if self.first_timestamp >= size:
            raise CheckpointError("the model's vocabulary has no timestamps")
        self.languages: dict[str, int] = {}
        """Empty for a model that knows only English."""
        if generation.flag("is_multilingual", size >= _SMALLEST_MULTILINGUAL):
            found = ((_LANGUAGE.fullmatch(n), token) for n, token in tokenizer.special_ids.items())
            self.languages = dict(sorted((name[1], token) for name, token in found if name))
        self.suppressed = self._listed(generation, "suppress_tokens", size)
        self.suppressed_first = self._listed(generation, "begin_suppress_tokens", size)
        self.latest_first_timestamp = generation.count("max_initial_timestamp_index", 50)

    def check_language(self, language: str | None, task: str) -> str | None:
        """The language's code, or None if it must be detected. A region is ignored."""
        code = language and re.split("[-_]", language.strip("<|> ").lower())[0]
        if not self.languages:
            if code not in (None, "en") or task != "transcribe":
                raise ConfigError("this model knows only English, and does not translate")
            return "en"
        if code is not None and code not in self.languages:
            raise ConfigError(
                f"language={language!r:.40} is none of the model's: {', '.join(self.languages)}"
            )
        return code

    def encode(self, prompt: str | None) -> list[int]:
        """What looks like a special token stays text."""
        if not prompt or prompt.isspace():
            return []
        parts = re.split(r"(?<=<)(?=\|)", f" {prompt.strip()}")
        return [token for part in parts for token in self.tokenizer.encode(part, False)]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token < self.end])

    def prefix(self, language: str, task: str, earlier: Sequence[int] = ()) -> list[int]:
        lead = [self._special("startofprev"), *earlier] if earlier else []
        asked = [self.languages[language], self._special(task)] if self.languages else []
        return [*lead, self.start, *asked]

    def _special(self, *names: str) -> int:
        for name in names:
            if (token := self.tokenizer.special_ids.get(f"<|{name}|>")) is not None:
                return token
        raise CheckpointError(f"the tokenizer lacks <|{names[0]}|>, which transcription needs")

    @staticmethod
    def _listed(generation: RawConfig, key: str, size: int) -> list[int]:
        tokens = generation.get(key) or []
        if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
            raise CheckpointError(f"{key} must be a list of token ids")
        return [token for token in tokens if 0 <= token < size]
