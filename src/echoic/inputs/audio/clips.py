"""A clip of audio as an encoder's input."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from echoic.errors import PromptTooLongError, RequestError
from echoic.graph.batch import EncoderInput
from echoic.graph.weights import Floats
from echoic.inputs.audio.samples import RATE, read_audio
from echoic.inputs.encoder_prompt import EncoderPrompt, whole_input
from echoic.inputs.prompts import Prompt, read_prompt, split_prompt
from echoic.inputs.tokenizer import Tokenizer
from echoic.sampling_params import SamplingParams
from echoic.settings.validation import check_type

SAMPLES_PER_POSITION = 320


@dataclass(frozen=True)
class ClipReader:
    """The encoder's input is one clip, and the prompt is the decoder's prefix."""

    vocab_size: int
    max_positions: int
    positions: int
    default_prefix: tuple[int, ...]

    def read(
        self, prompt: Prompt, params: SamplingParams, tokenizer: Tokenizer | None
    ) -> tuple[str | None, list[int], EncoderPrompt]:
        text, tokens = split_prompt(prompt)[0], list(self.default_prefix)
        if text != "":  # The prefix spells out its own special tokens.
            plain = params.replace(add_special_tokens=False)
            text, tokens = read_prompt(
                prompt, plain, tokenizer, self.vocab_size, self.max_positions
            )
        return text, tokens, self._read_clip(prompt if isinstance(prompt, Mapping) else {})

    @property
    def most_samples(self) -> int:
        return self.positions * SAMPLES_PER_POSITION

    def source(self, samples: Floats) -> EncoderPrompt:
        def load() -> EncoderInput:
            rows = np.zeros((self.positions, SAMPLES_PER_POSITION), np.float32)
            rows.reshape(-1)[: len(samples)] = samples  # Silence follows.
            return whole_input([0] * len(rows), rows)

        return EncoderPrompt(hashlib.sha256(samples.data).digest(), self.positions, load)

    def _read_clip(self, prompt: Mapping[str, Any]) -> EncoderPrompt:
        data = check_type("multi_modal_data", prompt.get("multi_modal_data") or {}, dict, "a dict")
        clips = data.get("audio", [])
        clips = clips if isinstance(clips, list) else [clips]
        if len(clips) != 1 or len(data) != 1:
            raise RequestError('this model needs one clip, as multi_modal_data={"audio": [clip]}')
        if prompt.get("mm_processor_kwargs"):
            raise RequestError("this model takes no mm_processor_kwargs")
        if isinstance(clips[0], EncoderPrompt):
            return clips[0]
        pieces, length = [], 0
        for piece in read_audio(clips[0], "the clip"):
            if (length := length + len(piece)) > self.most_samples:
                raise PromptTooLongError(
                    f"the clip is longer than the {self.most_samples / RATE:g} s that a request "
                    "takes; use transcribe, which takes any length"
                )
            pieces.append(piece)
        return self.source(np.concatenate(pieces))
