"""Models with a state, in the files that llama.cpp's converter writes, beside llama.cpp itself."""

import json
import re

import numpy as np
import pytest

from echoic import MTPDecodingConfig
from echoic.engine.decoding import speculation
from echoic.measure.accuracy import mean_kl

from support import llama_cpp
from support.adapters import save_adapter
from support.families import HYBRIDS, family_model
from support.llama_cpp import SOURCE, peer_file
from support.models import SHAPE, reference_logits, save_tokenizer, tokens
from support.prediction_head import Head, head_errors
from support.runs import assert_same, context_logits, exact

PROMPT = tokens(70)
NAMES = [name for name in HYBRIDS if name != "lfm2, biases"]
# As in the published models of Granite 4: only those without Mamba rotate.
NO_MAMBA = {"layer_types": ["attention"] * 3, "num_experts_per_tok": 0, "intermediate_size": 28}
CHANGES = {"granite4, dense with rope": NO_MAMBA}
HEADED = ["qwen3_5", "qwen3_5_moe", "qwen3_next"]
# llama.cpp takes only square states and no dense layers among Qwen's experts, and
# its integer products need rows of 32.
SIZES = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "hidden_size": 96, "head_dim": 16}
SIZES |= {"mamba_head_dim": 32, "ssm_state_size": 16, "mamba_d_state": 16, "mlp_only_layers": []}


def as_published(folder):
    """The converter reads published configs, which `transformers` spells otherwise."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":
        kinds = config["layer_types"]
        config["layer_types"] = ["attention" if "full" in own else "mamba" for own in kinds]
    if config["model_type"] == "nemotron_h" and "moe" not in config["layers_block_type"]:
        absent = re.compile("expert|group$|block_type|model_type")
        config = {key: value for key, value in config.items() if not absent.search(key)}
        config |= {"hybrid_override_pattern": "M-*M", "num_hidden_layers": 4}
    if "qwen3_5" in config.get("model_type", ""):
        config.get("text_config", config)["rope_parameters"]["mrope_section"] = [2, 1, 1]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each family its file, its model and any prediction head."""
    peer_file(SOURCE)
    root, found, jobs = tmp_path_factory.mktemp("hybrids"), {}, []
    for name in NAMES:
        sizes = {key: own for key, own in SIZES.items() if key in SHAPE | HYBRIDS[name][1]}
        sizes |= CHANGES.get(name, {})
        model, head = family_model(name, **sizes), Head(name, **sizes) if name in HEADED else None
        model.save_pretrained(folder := root / name)
        if head:
            head.add_to(folder)
        save_tokenizer(folder)
        as_published(folder)
        found[name] = root / f"{name}.gguf", model, head
        jobs.append((folder, found[name][0]))
    llama_cpp.convert(jobs)
    return found


@pytest.mark.parametrize("name", NAMES)
def test_it_matches_transformers(make_llm, converted, name):
    path, model, _ = converted[name]
    found = context_logits(make_llm(path), PROMPT)
    assert np.abs(found - reference_logits(model, PROMPT)).max() < 2e-4


def test_an_adapter_follows_the_converters_order_of_heads(make_llm, converted, tmp_path):
    path, model, _ = converted["qwen3_5"]
    request, adapted = save_adapter(model, tmp_path)
    params = {"max_tokens": 0, "return_context_logits": True}
    found = make_llm(path).generate(PROMPT, params, lora_request=request).context_logits
    assert np.abs(found - reference_logits(adapted, PROMPT)).max() < 5e-4


@pytest.mark.parametrize("name", [name for name in NAMES if "no attention" not in name])
def test_it_matches_llama_cpp(make_llm, converted, tmp_path, name):
    path = converted[name][0]
    assert llama_cpp.divergence(make_llm(path), path, tmp_path) < 1e-5


@pytest.mark.parametrize("name", NAMES)
def test_quantized(make_llm, converted, tmp_path, name):
    path = llama_cpp.quantize(converted[name][0], tmp_path / "model.gguf", "Q8_0")
    llm, expected = make_llm(path), reference_logits(converted[name][1], PROMPT)
    assert 0 < mean_kl(expected, context_logits(llm, PROMPT)) < 0.05
    first, again = (llm.generate(PROMPT, exact()) for _ in range(2))
    assert again.cached_tokens >= 64
    assert_same(again, first)


@pytest.mark.parametrize("name", HEADED)
def test_the_prediction_head(make_llm, converted, monkeypatch, name):
    monkeypatch.setattr(speculation.Speculator, "_least_chance", lambda self, streams: 0)
    path, model, head = converted[name]
    llm = make_llm(path, speculative_config=MTPDecodingConfig())
    assert max(head_errors(llm, model, head, monkeypatch, PROMPT, exact())[0]) < 2e-4
