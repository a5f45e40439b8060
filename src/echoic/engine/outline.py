"""What a model can do and what it takes, from its engine or from its files' headers alone."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from echoic.backends.cpu.packing import Packing
from echoic.engine.client import ModelInfo
from echoic.engine.pooling.setup import may_judge, trained_length
from echoic.inputs.audio.clips import ClipReader
from echoic.inputs.encoder_prompt import EncoderPromptReader
from echoic.inputs.media import Processor
from echoic.loading.recipe import Task
from echoic.models.loader import Model


class Outline(NamedTuple):
    tasks: list[Task]
    inputs: list[str]
    max_seq_len: int
    is_encoder_decoder: bool


class Footprint(NamedTuple):
    """On a CPU."""

    weight_bytes: int
    has_pool: bool


def outline_of(info: ModelInfo) -> Outline:
    own = info.inputs
    return _outline(info.tasks, own.processor, own.source_reader, own.max_seq_len)


def read_outline(
    source: str | os.PathLike[str], settings: Mapping[str, Any]
) -> tuple[Outline, Footprint]:
    """Under these arguments of `LLM`. It raises what the headers can tell is wrong."""
    wanted, dummy = settings.get("max_seq_len"), settings.get("load_format") == "dummy"
    model = Model(source, settings.get("revision"), dummy, wanted)
    graphs, saved = list(model.graphs().values()), model.source.saved
    quantization = settings.get("quantization") or (saved and saved.quantization)
    dtype = model.choose_dtype(settings.get("dtype", "auto"), settings.get("quantization"))
    weights = Packing(dtype, quantization or None, model.checkpoint.scheme).weight_bytes(graphs)
    wanted, most = wanted or (saved and saved.max_seq_len) or None, model.config.max_positions
    tasks: list[Task] = ["generate"] if model.generates() else []
    length = wanted or most if tasks else trained_length(model, wanted, most)
    if model.recipe or may_judge(model):
        tasks.append(model.recipe.task if model.recipe else "rerank")
    outline = _outline(tasks, model.load_processor(), model.load_source_reader(), length)
    return outline, Footprint(weights, not model.config.is_bidirectional)


def _outline(
    tasks: list[Task], processor: Processor | None, reader: EncoderPromptReader | None, length: int
) -> Outline:
    if isinstance(reader, ClipReader):
        return Outline(["transcribe"], ["audio"], length, True)
    inputs = ["text", *(processor.placeholders if processor else ())]
    return Outline(tasks, inputs, length, reader is not None)
