"""A generated model that needs neither PyTorch nor files, and is the same on every machine."""

import hashlib
import json

import numpy as np

from echoic import LLM, SamplingParams
from echoic.inputs.audio.clips import ClipReader

from support.models import SHAPE, tokens


def dummy_llm(folder, config=None, **settings):
    values = SHAPE | {"model_type": "llama", "tie_word_embeddings": True} | (config or {})
    (folder / "config.json").write_text(json.dumps(values))
    return LLM(folder, load_format="dummy", **settings)


def output_digest(llm):
    params = SamplingParams(max_tokens=8, temperature=0.8, top_p=0.9, seed=1, logprobs=3)
    params = params.replace(return_generation_logits=True, repetition_penalty=1.1)
    prompt = {"prompt_token_ids": tokens(270)}
    if processor := llm._info.inputs.processor:
        prompt["prompt_token_ids"][9] = processor.placeholders["image"]
        pixels = np.array(tokens(56 * 140 * 3), np.uint8).reshape(56, 140, 3)  # Needs no resizing.
        prompt["multi_modal_data"] = {"image": pixels}
    if isinstance(llm._info.inputs.source_reader, ClipReader):
        prompt["multi_modal_data"] = {"audio": [(np.array(tokens(5000), np.int16) * 50, 16_000)]}
    choice = llm.generate(prompt, params).outputs[0]
    scores = [[(token, s.logprob) for token, s in row.items()] for row in choice.logprobs]
    data = choice.generation_logits.tobytes() + repr((choice.token_ids, scores)).encode()
    return hashlib.sha256(data).hexdigest()[:16]
