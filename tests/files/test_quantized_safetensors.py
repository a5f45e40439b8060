"""AWQ, GPTQ, compressed-tensors, FP8, MXFP4 and NVFP4 against `transformers`, and themselves."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from echoic import LLM, CheckpointError
from echoic.loading.quantized import read_method
from echoic.loading.raw_config import RawConfig
from echoic.measure.accuracy import mean_kl
from echoic.measure.verify import verify

from support.data import data_file
from support.families import DEEPSEEK, EXPERTS, FAMILIES, MINISTRAL, family_model
from support.models import edit_json, random_model, reference_logits, save_tokenizer, tokens
from support.native import SETS
from support.quantized import SCHEMES, fp8, mxfp4, save_quantized
from support.runs import context_logits

# The MLP's width leaves a partial group, and partial blocks of scales.
SHAPE = {"hidden_size": 128, "intermediate_size": 320, "num_attention_heads": 8, "head_dim": 16}
PROMPT = tokens(50)


def save(folder, scheme, model_type="llama", skips=lambda name: False, **config):
    model = random_model(model_type, **SHAPE | config)
    return reference_logits(save_quantized(model, folder, *SCHEMES[scheme], skips), PROMPT)


def assert_close(make_llm, folder, expected):
    assert np.abs(context_logits(make_llm(folder, dtype="float32"), PROMPT) - expected).max() < 2e-4
    found = context_logits(make_llm(folder), PROMPT)
    assert 0 < mean_kl(expected, found) < 0.005
    return found


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.filterwarnings("error:.*run as float32")
def test_each_scheme_matches_transformers_with_the_same_bits_on_every_set(
    make_llm, tmp_path, monkeypatch, scheme
):
    found = assert_close(make_llm, tmp_path, save(tmp_path, scheme))
    for kernels in SETS:
        monkeypatch.setenv("ECHOIC_KERNELS", kernels)
        assert np.array_equal(context_logits(make_llm(tmp_path), PROMPT), found)


@pytest.mark.parametrize(
    ("scheme", "model_type", "config"),
    [
        ("awq", "qwen2", {}),
        ("gptq, act-order", "phi3", {"partial_rotary_factor": 0.5}),
        ("gptq", "qwen3_moe", EXPERTS | {"moe_intermediate_size": 64}),
        ("fp8 by block", "qwen3_moe", EXPERTS | {"moe_intermediate_size": 128}),
        ("packed", "gemma3_text", {}),
        ("fp8 by block", "deepseek_v3", DEEPSEEK | {"kv_lora_rank": 128, "head_dim": 12}),
        ("fp8 by tensor", "ministral3", MINISTRAL),
    ],
)
def test_other_families(make_llm, tmp_path, scheme, model_type, config):
    assert_close(make_llm, tmp_path, save(tmp_path, scheme, model_type, **config))


@pytest.mark.filterwarnings("error:.*run as float32")
def test_gpt_oss_as_published(make_llm, tmp_path):
    model = random_model("gpt_oss", **SHAPE | FAMILIES["gpt_oss"][1])
    model.save_pretrained(tmp_path)
    stored = {name: own.clone() for name, own in load_file(tmp_path / "model.safetensors").items()}
    for seed, (name, own) in enumerate(model.named_parameters()):
        if own.ndim == 3:
            (count, inputs, outputs), names = stored.pop(name).shape, ("_blocks", "_scales")
            numbers = np.random.default_rng(seed)
            values, tensors = mxfp4(numbers, count * outputs, inputs, names, (-1, 16))
            own.data = torch.tensor(values).float().view(count, outputs, inputs).mT
            for ending, part in tensors.items():
                stored[name + ending] = torch.tensor(part).unflatten(0, (count, outputs))
    save_file(stored, tmp_path / "model.safetensors")
    save_tokenizer(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_close(make_llm, tmp_path, reference_logits(model, PROMPT))


def test_ministral_3_as_published(make_llm, tmp_path):
    def scheme(*arguments):
        weights, tensors = fp8(*arguments, name="weight_scale_inv")
        return weights, tensors | {"activation_scale": tensors.pop("input_scale")}

    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    model = family_model("ministral3, multimodal", **SHAPE)
    model = save_quantized(model, tmp_path, config, scheme, lambda name: "vision" in name)
    assert_close(make_llm, tmp_path, reference_logits(model, PROMPT))


def test_layers_that_were_left_as_floats(make_llm, tmp_path):
    expected = save(tmp_path, "packed", skips=lambda name: "k_proj" in name or "up_proj" in name)
    assert_close(make_llm, tmp_path, expected)


@pytest.mark.parametrize("scheme", ["gptq, act-order", "fp8 by block", "nvfp4"])
def test_verify(tmp_path, scheme):
    save(tmp_path, scheme)
    checks = list(verify(tmp_path))
    assert checks
    assert [check for check in checks if not check.passed] == []


def test_the_older_layout_of_gptq(make_llm, tmp_path):
    expected, path = save(tmp_path, "gptq"), tmp_path / "model.safetensors"
    edit_json(tmp_path / "config.json", quantization_config=None)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 128}))
    bias = "model.layers.0.mlp.down_proj.bias"
    save_file(load_file(path) | {bias: torch.zeros(128)}, path)
    assert_close(make_llm, tmp_path, expected)
    save_file(load_file(path) | {bias: torch.ones(128)}, path)
    with pytest.raises(CheckpointError, match=f"no place .*{bias}"):
        LLM(tmp_path)


def test_what_changes_the_decoding_changes_the_fingerprint(make_llm, tmp_path):
    save(tmp_path, "gptq")
    first = make_llm(tmp_path).fingerprint
    edit_json(tmp_path / "config.json", quantization_config=SCHEMES["gptq, version 2"][0])
    assert make_llm(tmp_path).fingerprint != first


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("awq", {"version": "gemv"}, "version='gemv'"),
        ("awq", {"group_size": 64}, r"scales has the shape \[1, 128\]"),
        ("gptq", {"bits": 8}, "qweight has the shape"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("packed", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("packed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("fp8 by block", {"weight_block_size": [64, 64]}, "scale_inv has the shape"),
        ("awq", None, "quantized tensors"),
    ],
)
def test_settings_that_do_not_fit(tmp_path, scheme, changes, message):
    save(tmp_path, scheme)
    config = changes and SCHEMES[scheme][0] | changes
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("Qwen2-VL-2B-Instruct-AWQ", ("awq", 4)),
        ("Wizard-Vicuna-30B-Uncensored-GPTQ", ("gptq", 4)),
        ("Qwen3-8B-FP8", ("fp8", 8)),
        ("granite-3.3-8b-instruct-FP8", ("compressed-tensors", 8)),
        ("Gemma-4-31B-IT-NVFP4", ("modelopt", 4)),
        ("Qwen3.6-35B-A3B-NVFP4", ("modelopt", 4)),
        ("gpt-oss-20b", ("mxfp4", 4)),
    ],
)
def test_published_settings(name, method):
    config = json.loads(data_file(f"configs-2026/{name}/config.json").read_text())
    assert read_method(RawConfig(config["quantization_config"])) == method
