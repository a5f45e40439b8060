"""Generated prompts and adapters, for any model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from echoic.inputs.audio.clips import ClipReader
from echoic.inputs.audio.samples import RATE
from echoic.llm import LLM, client_of
from echoic.lora import LoRARequest

_SHAPES = {"image": (150, 230, 3), "video": (4, 32, 48, 3)}
_RANK = 3


def text_tokens(llm: LLM) -> Sequence[int]:
    """The vocabulary without the placeholders of pictures."""
    processor = client_of(llm).info.inputs.processor
    if processor is None:
        return range(llm.vocab_size)
    placeholders = set(processor.placeholders.values())
    return [token for token in range(llm.vocab_size) if token not in placeholders]


def media_prompts(llm: LLM, kind: str) -> list[dict[str, Any]]:
    """Item A; B behind the same text; A with another question; both behind another text."""
    processor = client_of(llm).info.inputs.processor
    assert processor is not None
    numbers = np.random.default_rng(0)
    a, b = numbers.integers(0, 256, (2, *_SHAPES[kind]), np.uint8)
    if kind == "video":  # A key must hold every frame.
        b[:-1] = a[:-1]
    lead, question, other = numbers.choice(text_tokens(llm), (3, 37)).tolist()
    slot = [processor.placeholders[kind]]
    return [
        {
            "prompt_token_ids": tokens,
            "multi_modal_data": {kind: items},
            "mm_processor_kwargs": dict(processor.frugal_options),
        }
        for tokens, items in (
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


def random_adapter(llm: LLM, folder: Path, seed: int) -> LoRARequest:
    """For all linear layers that take one, in PEFT's files. Every one has the same labels."""
    from echoic.loading import peft
    from echoic.loading.safetensors import write_safetensors

    numbers, tensors = np.random.default_rng(seed), dict[str, Any]()
    for module, (outputs, inputs) in client_of(llm).adaptable_layers().items():
        a, b = (
            numbers.standard_normal(own, np.float32) for own in ((_RANK, inputs), (outputs, _RANK))
        )
        tensors |= {f"{module}.lora_A.weight": a / inputs**0.5, f"{module}.lora_B.weight": b / 64}
    folder.mkdir()
    write_safetensors(folder / peft.WEIGHTS, tensors, {})
    (folder / peft.CONFIG).write_text('{"peft_type": "LORA"}')
    return LoRARequest("random", 0, folder)
