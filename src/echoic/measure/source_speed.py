"""An encoder-decoder model's speed, on random tokens or noise."""

from typing import Any

import numpy as np

from echoic.errors import ConfigError
from echoic.inputs.audio.clips import ClipReader
from echoic.inputs.encoder_prompt import TextReader
from echoic.llm import LLM, client_of
from echoic.measure.limits import Work
from echoic.measure.prompts import noise_clip
from echoic.measure.speed import Timing, random_prompt, time_first_tokens, time_streams
from echoic.sampling_params import SamplingParams

_USUAL_TOKENS = 512


def usual_length(llm: LLM) -> int:
    """Of an encoder's input."""
    reader = client_of(llm).info.inputs.source_reader
    if isinstance(reader, ClipReader):
        return reader.positions
    assert isinstance(reader, TextReader)
    return min(_USUAL_TOKENS, reader.limit)


def time_encode(llm: LLM, length: int, repeats: int) -> Timing:
    """From an input of this length to the first token."""
    seconds = time_first_tokens(llm, [_random_input(llm, length) for _ in range(repeats)])
    return Timing(f"encode {length}", length, 1, seconds, None)


def time_decode(llm: LLM, depth: int, streams: int, tokens: int, repeats: int) -> Timing:
    """Each stream has its own input `depth` long, which is encoded first."""
    inputs = [_random_input(llm, depth) for _ in range(streams)]
    llm.generate(inputs, SamplingParams(max_tokens=1), use_tqdm=False)
    encoded, seconds = llm.get_stats()[-1]["numEncodedTiles"], []
    for _ in range(repeats):
        elapsed, steps = time_streams(llm, inputs, tokens, f"behind an input of {depth}")
        if steps[-1]["numEncodedTiles"] > encoded:
            raise ConfigError(
                "to time decoding alone, the inputs must stay cached: leave reuse on, and give "
                f"the pool room for {streams} of {depth} positions"
            )
        seconds.append(elapsed)
    name = f"decode behind {depth}" + f", {streams} streams" * (streams > 1)
    work = Work.of(llm, 0, tokens, streams, tokens, source=depth)
    return Timing(name, streams * tokens, tokens, seconds, work)


def _random_input(llm: LLM, length: int) -> Any:
    reader = client_of(llm).info.inputs.source_reader
    if not isinstance(reader, ClipReader):
        return random_prompt(llm, length)
    if length != reader.positions:
        raise ConfigError(f"this model's input has {reader.positions} positions, not {length}")
    noise = noise_clip(reader, np.random.default_rng())
    return {"prompt": "", "multi_modal_data": {"audio": [noise]}}
