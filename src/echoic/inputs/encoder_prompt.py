"""The input of an encoder-decoder model's encoder."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from echoic.errors import PromptTooLongError, RequestError
from echoic.graph.attention import KeyRange
from echoic.graph.batch import EncoderInput
from echoic.graph.weights import Floats
from echoic.inputs.prompts import Prompt, read_prompt
from echoic.inputs.tokenizer import Tokenizer
from echoic.sampling_params import SamplingParams


@dataclass(frozen=True, eq=False)
class EncoderPrompt:
    digest: bytes
    """It roots the prefix tree, because the decoder's own keys depend on the source too."""
    length: int
    load: Callable[[], EncoderInput]
    tokens: list[int] | None = None
    """If it is a text."""
    first_token: int | None = None
    """What the output must begin with."""

    def root(self, salt: str | None) -> Hashable:
        return salt, self.digest


class EncoderPromptReader(Protocol):
    def read(
        self, prompt: Prompt, params: SamplingParams, tokenizer: Tokenizer | None
    ) -> tuple[str | None, list[int], EncoderPrompt]:
        """The prompt's text if it has any, the decoder's first tokens, and the source."""


def whole_input(tokens: list[int], features: Floats | None = None) -> EncoderInput:
    """Every position sees all others."""
    count = len(tokens)
    keys = [KeyRange(0, 0, count, 0)] * count
    return EncoderInput(features, tokens, list(range(count)), [keys], np.arange(count))


@dataclass(frozen=True)
class TextReader:
    """The prompt is the encoder's input."""

    vocab_size: int
    limit: int
    start_token: int
    first_token: int | None

    def read(
        self, prompt: Prompt, params: SamplingParams, tokenizer: Tokenizer | None
    ) -> tuple[str | None, list[int], EncoderPrompt]:
        if isinstance(prompt, Mapping) and (
            prompt.get("multi_modal_data") or prompt.get("mm_processor_kwargs")
        ):
            raise RequestError(
                "this model takes only text, and no multi_modal_data or options for it"
            )
        if params.prompt_logprobs is not None or params.return_context_logits:
            raise RequestError(
                "prompt_logprobs and return_context_logits do not apply: "
                "this model's prompt goes to its encoder, which has no logits"
            )
        text, tokens = read_prompt(prompt, params, tokenizer, self.vocab_size, self.limit)
        if len(tokens) > self.limit:
            raise PromptTooLongError.past(
                self.limit,
                len(tokens),
                f"the prompt has {len(tokens)} tokens, and the encoder takes {self.limit}",
            )
        digest = hashlib.sha256(np.array(tokens, "<u4").tobytes()).digest()
        source = EncoderPrompt(
            digest, len(tokens), lambda: whole_input(tokens), tokens, self.first_token
        )
        return text, [self.start_token], source
