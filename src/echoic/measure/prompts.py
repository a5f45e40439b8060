"""Generated prompts, for any model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from echoic.inputs.audio.clips import ClipReader
from echoic.inputs.audio.samples import RATE
from echoic.llm import LLM, client_of

_PICTURE_SHAPE = (150, 230, 3)


def text_tokens(llm: LLM) -> Sequence[int]:
    """The vocabulary without the placeholders of pictures."""
    processor = client_of(llm).info.inputs.processor
    if processor is None:
        return range(llm.vocab_size)
    placeholders = set(processor.placeholders.values())
    return [token for token in range(llm.vocab_size) if token not in placeholders]


def image_prompts(llm: LLM) -> list[dict[str, Any]]:
    """Picture A; B behind the same text; A with another question; both behind another text."""
    processor = client_of(llm).info.inputs.processor
    if processor is None:
        return []
    numbers = np.random.default_rng(0)
    a, b = numbers.integers(0, 256, (2, *_PICTURE_SHAPE), np.uint8)
    lead, question, other = numbers.choice(text_tokens(llm), (3, 37)).tolist()
    slot = [processor.placeholders["image"]]
    return [
        {
            "prompt_token_ids": tokens,
            "multi_modal_data": {"image": pictures},
            "mm_processor_kwargs": dict(processor.frugal_options),
        }
        for tokens, pictures in (
            (lead + slot + question, [a]),
            (lead + slot + question, [b]),
            (lead + slot + other, [a]),
            (other + slot + question[:2] + slot + question, [b, a]),
        )
    ]


def source_prompts(llm: LLM) -> tuple[list[Any], int, int]:
    """Encoder inputs X, Y, X and Z; their length; and that of the decoder's prompt."""
    numbers, reader = np.random.default_rng(0), client_of(llm).info.inputs.source_reader
    lead = numbers.integers(0, llm.vocab_size, 40).tolist()
    if not isinstance(reader, ClipReader):
        x, y, z = (lead + numbers.integers(0, llm.vocab_size, 30).tolist() for _ in range(3))
        return [x, y, x, z], len(x), 1
    clips = [noise_clip(reader, numbers) for _ in range(3)]
    prompts = [
        {"prompt_token_ids": lead, "multi_modal_data": {"audio": [clips[n]]}} for n in (0, 1, 0, 2)
    ]
    return prompts, reader.positions, len(lead)


def noise_clip(reader: ClipReader, numbers: np.random.Generator) -> tuple[Any, int]:
    """Samples of up to a second, and their rate."""
    return numbers.uniform(-0.3, 0.3, min(reader.most_samples, RATE)), RATE
