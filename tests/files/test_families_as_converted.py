"""Families whose GGUF files differ most from their folders, beside llama.cpp itself."""

import numpy as np
import pytest

from echoic.measure.accuracy import mean_kl

from support import llama_cpp
from support.families import FAMILIES, family_model
from support.llama_cpp import SOURCE, peer_file
from support.models import SHAPE, edit_json, reference_logits, save_tokenizer, tokens
from support.runs import context_logits

PROMPT = tokens(70)
NAMES = "gemma4", "gemma4, experts", "gpt_oss", "ministral3, multimodal", "deepseek_v3", "glm"
# llama.cpp always rounds the ends of YaRN's range.
_ROUNDED = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_ROUNDED |= {"truncate": True}
SIZES = {"hidden_size": 96, "head_dim": 16, "kv_lora_rank": 32, "qk_nope_head_dim": 32}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    peer_file(SOURCE)
    root, found = tmp_path_factory.mktemp("converted"), {}
    for name in NAMES:
        sizes = {key: own for key, own in SIZES.items() if key in SHAPE | FAMILIES[name][1]}
        sizes |= {"head_dim": 12} if "kv_lora_rank" in sizes else {}
        sizes |= {"rope_parameters": _ROUNDED} if name == "gpt_oss" else {}
        (model := family_model(name, **sizes)).save_pretrained(root / name)
        save_tokenizer(root / name)
        if name in ("deepseek_v3", "glm"):  # As the published configs have it.
            edit_json(root / name / "config.json", first_k_dense_replace=1, scoring_func="sigmoid")
        found[name] = root / f"{name}.gguf", reference_logits(model, PROMPT)
    llama_cpp.convert([(root / name, path) for name, (path, _) in found.items()])
    return found


@pytest.mark.parametrize("name", NAMES)
def test_it_matches_transformers(make_llm, converted, tmp_path, name):
    path, expected = converted[name]
    assert np.abs(context_logits(make_llm(path), PROMPT) - expected).max() < 2e-4
    path = llama_cpp.quantize(path, tmp_path / "model.gguf", "Q8_0")
    assert 0 < mean_kl(expected, context_logits(make_llm(path), PROMPT)) < 0.05


@pytest.mark.parametrize("name", NAMES)
def test_it_matches_llama_cpp(make_llm, converted, tmp_path, name):
    path = converted[name][0]
    assert llama_cpp.divergence(make_llm(path), path, tmp_path) < 1e-5
