"""The forms that a prompt may take."""

import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from echoic.errors import ArgumentError, RequestError
from echoic.inputs.long_texts import encode_end, encode_within
from echoic.inputs.tokenizer import Tokenizer
from echoic.sampling_params import SamplingParams
from echoic.settings.compatibility import translate
from echoic.settings.validation import check_names, check_type

Prompt = str | Sequence[int] | Mapping[str, Any]

_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs")


def is_single(inputs: Any) -> bool:
    """Whether this is one prompt, and not a list of them."""
    if isinstance(inputs, np.ndarray):
        return inputs.ndim < 2
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Sequence):
        return True
    return not inputs or isinstance(inputs[0], numbers.Number)


def read_prompt(
    prompt: Prompt, params: SamplingParams, tokenizer: Tokenizer | None, vocab_size: int, limit: int
) -> tuple[str | None, list[int]]:
    """The prompt's text, if it has any, and its tokens. `limit` only spares hopeless work."""
    text, given = split_prompt(prompt)
    if given is not None:
        tokens = token_list(given)
    elif tokenizer is None:
        raise RequestError("a text prompt needs a tokenizer, and none was loaded")
    elif not text:
        tokens = []
    elif 0 < (kept := params.truncate_prompt_tokens or 0) <= limit:
        tokens = encode_end(tokenizer, text, kept, params.add_special_tokens)
    else:
        tokens = encode_within(tokenizer, text, limit, params.add_special_tokens)
    if not tokens:
        raise RequestError("the prompt is empty")
    if params.truncate_prompt_tokens:
        tokens = tokens[-params.truncate_prompt_tokens :]
    check_vocabulary("the prompt", tokens, vocab_size)
    return text, tokens


def check_vocabulary(name: str, tokens: Sequence[int], vocab_size: int) -> None:
    if tokens and (min(tokens) < 0 or max(tokens) >= vocab_size):
        token = next(token for token in tokens if not 0 <= token < vocab_size)
        raise RequestError(f"{name} has token id {token}, outside the vocabulary of {vocab_size}")


def split_prompt(prompt: Prompt) -> tuple[str | None, Any]:
    if isinstance(prompt, str):
        return prompt, None
    if prompt is None:
        raise ArgumentError("the prompt is None")
    if not isinstance(prompt, Mapping):
        return None, prompt
    check_names("a prompt", translate("a prompt", prompt), _KEYS)
    text, tokens = prompt.get("prompt"), prompt.get("prompt_token_ids")
    if (text is None) == (tokens is None):
        raise ArgumentError("a prompt dict needs either 'prompt' or 'prompt_token_ids'")
    return text if text is None else check_type("prompt", text, str, "a string"), tokens


def token_list(given: Any) -> list[int]:
    tokens = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(tokens, list | tuple | range):
        kinds = set(map(type, tokens))
        if kinds <= {int}:
            return list(tokens)
        if bool not in kinds and all(issubclass(kind, numbers.Integral) for kind in kinds):
            return list(map(int, tokens))
    raise ArgumentError(f"a prompt must be text, token ids or a dict, not {reprlib.repr(given)}")
