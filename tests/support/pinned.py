"""Checkpoints and requests that are the same on every machine, and need only the public API.

`tests/released/data` has what releases made of them. Never change what exists here; only add.
"""

import hashlib
import json
import math
import os
import zlib
from pathlib import Path

import numpy as np

from echoic import LLM, SamplingParams

from support.models import tokens

DATA = Path(__file__).parents[1] / "released" / "data"
MODELS = {path.stem: json.loads(path.read_text()) for path in sorted(DATA.glob("models/*.json"))}
"""Each has its JSON `files`, and the shapes of the `tensors` that `transformers` saves."""
RESULTS = json.loads((DATA / "results.json").read_text())
MODES = {
    "bfloat16": {},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "int8 KV": {"kv_cache_config": {"dtype": "int8"}},
    "window": {"kv_cache_config": {"max_attention_window": [19, 50]}},
    "sinks": {"kv_cache_config": {"max_attention_window": [19], "sink_token_length": 3}},
    "dummy": {"load_format": "dummy"},
}
DISK_CASES = {
    "llama": {"cache_salt": "sél'\""},
    "gemma2": {},
    "idefics3": {},
    "qwen2_5_vl": {},
    "whisper": {"cache_salt": "a"},
    "t5": {},
}
JOBS = {
    "plain": "",
    "options": "--max-tokens 6 --temperature 0.5 --seed 3 --stop é --regex [a-z]+ --raw "
    "--cache-salt s --quantization int8 --max-attention-window 9,40 --set max_seq_len=200",
}
_IMAGE, _VIDEO = 259, 260
_SPECIAL = "<s> </s> <end> <image> <video> <fake_token_around_image> <global-img>"
PARAMS = SamplingParams(
    max_tokens=6,
    temperature=0.8,
    top_p=0.9,
    seed=1,
    ignore_eos=True,
    logprobs=3,
    return_generation_logits=True,
)


def random_tensor(name, shape):
    """In bfloat16. Norms' weights lie between 0.5 and 2, and all else has either sign."""
    bits = np.random.SFC64(zlib.crc32(name.encode())).random_raw(math.prod(shape)).astype("<u2")
    if len(shape) == 1 and not name.endswith("bias"):
        return bits & 0x00FF | 126 << 7
    return bits & 0x80FF | 122 << 7


def save(name, folder, tensor=random_tensor):
    return save_files(MODELS[name], folder, tensor)


def save_files(model, folder, tensor=random_tensor):
    folder.mkdir(exist_ok=True)
    header, data = {}, b""
    for key, shape in model["tensors"].items():
        start, data = len(data), data + tensor(key, shape).tobytes()
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    for file, values in (model["files"] | _tokenizer_files()).items():
        (folder / file).write_text(json.dumps(values))
    for path in folder.iterdir():  # A journal goes by the files' sizes and times.
        os.utime(path, ns=(10**18, 10**18))
    return folder


def _tokenizer_files():
    unprintable = [byte for byte in range(256) if byte < 33 or 126 < byte < 161 or byte == 173]
    names = [chr(256 + unprintable.index(n) if n in unprintable else n) for n in range(256)]
    names += _SPECIAL.split()
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": n, "content": names[n], "special": True} | flags for n in range(256, 263)]
    model = {"type": "BPE", "vocab": {name: n for n, name in enumerate(names)}, "merges": []}
    return {
        "tokenizer.json": {"added_tokens": added, "model": model}
        | {"pre_tokenizer": byte_level, "decoder": byte_level},
        "tokenizer_config.json": {"chat_template": "{{ messages[0].content }}:"},
    }


def prompt_for(name):
    """Pictures have sizes that need no resizing, which may differ between versions of Pillow."""
    config, text = MODELS[name]["files"]["config.json"], tokens(70)
    if config["model_type"] == "whisper":
        clip = np.array(tokens(5000), np.int16) * 50, 16_000
        return {"prompt_token_ids": text[:40], "multi_modal_data": {"audio": [clip]}}
    if "preprocessor_config.json" not in MODELS[name]["files"]:
        return text
    if config["model_type"].startswith("gemma"):
        side, text[9] = (
            48 if "boi_token_index" in config else 36,
            config.get("boi_token_index", _IMAGE),
        )
        pixels = np.array(tokens(side * side * 3), np.uint8).reshape(side, side, 3)
        return {"prompt_token_ids": text, "multi_modal_data": {"image": [pixels]}}
    frames = np.array(tokens(3 * 32 * 32 * 3), np.uint8).reshape(3, 32, 32, 3)
    text[9], media = _IMAGE, {"image": [frames[0]]}
    if "video_token_id" in config:
        text[20], media["video"] = _VIDEO, [list(frames)]
    options = {"size": {"longest_edge": 32}} if config["model_type"] == "idefics3" else {}
    return {"prompt_token_ids": text, "multi_modal_data": media, "mm_processor_kwargs": options}


def digest_of(output):
    choice = output.outputs[0]
    scores = [[(token, score.logprob) for token, score in row.items()] for row in choice.logprobs]
    data = choice.generation_logits.tobytes() + json.dumps([choice.token_ids, scores]).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def results(name, folder, mode):
    """The digest of an output, and the fingerprint."""
    with LLM(folder, device="cpu", num_threads=1, **MODES[mode]) as llm:
        return [digest_of(llm.generate(prompt_for(name), PARAMS)), llm.fingerprint]


def through_disk(name, folder, cache):
    """The digest of an output, its cached tokens, and the encoder's runs."""
    with LLM(folder, device="cpu", kv_cache_config={"disk_cache_path": cache}) as llm:
        output = llm.generate(prompt_for(name), PARAMS, **DISK_CASES[name])
        return [digest_of(output), output.cached_tokens, llm.get_stats()[-1]["numEncodedTiles"]]


def job_arguments(job, folder):
    """For `echoic`, run in `folder`."""
    save("llama", folder / "model")
    rows = [{"prompt": text, "max_tokens": 4, "id": 1.5} for text in ("one", "zwö", "three")]
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"generate model --device cpu --input in.jsonl --output out.parquet {JOBS[job]}".split()
