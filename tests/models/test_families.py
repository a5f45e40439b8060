"""Each family against `transformers`, and against itself."""

import json
import re

import numpy as np
import pytest
from transformers import AutoConfig

from echoic import LLM, CheckpointError, ConfigError
from echoic.graph.storage import PageLayout
from echoic.measure.accuracy import mean_kl
from echoic.measure.verify import verify
from echoic.models.loader import Model

from support.data import data_file
from support.families import (
    ATTENDING,
    FAMILIES,
    HYBRIDS,
    REACH,
    SWITCH,
    family_model,
    longrope_model,
)
from support.models import float64_logits, reference_logits, tokens
from support.runs import assert_all_cold, context_logits, exact

NO_TOKENIZER = {"skip_tokenizer_init": True}
REAL_CONFIGS = [
    "configs/Llama-3.1-8B",
    "configs/Llama-3.2-1B-Instruct",
    "configs/Llama-4-Scout-17B-16E-Instruct",
    "configs/Mistral-7B-v0.1",
    "configs/Qwen2.5-0.5B-Instruct",
    "configs/Qwen2.5-7B-Instruct",
    "configs/Qwen3-0.6B",
    "configs/Qwen3-30B-A3B",
    "configs/gemma-2-2b",
    "configs/gemma-3-1b-it",
    "configs-2026/Phi-3-mini-128k-instruct",
    "configs-2026/Phi-4-mini-instruct",
    "configs-2026/SmolLM3-3B-Base",
    "configs-2026/granite-3.3-8b-instruct",
    "configs-2026/DeepSeek-V3",
    "configs-2026/Gemma-4-31B-IT-NVFP4",
    "configs-2026/Ministral-3-3B-2512",
    "configs-2026/Qwen3-VL-30B-A3B-Instruct",
    "configs-2026/Qwen3-VL-4B-Instruct",
    "configs-2026/gemma-3-4b-it",
    "configs-2026/gemma-4-26B-A4B",
    "configs-2026/gemma-4-E2B-it",
    "configs-2026/gemma-4-E4B-it",
    "configs-2026/gpt-oss-20b",
    "configs-2026/LFM2.5-350M",
    "configs-2026/LFM2.5-8B-A1B",
    "configs-2026/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "configs-2026/Qwen3-Next-80B-A3B-Instruct",
    "configs-2026/Qwen3.5-0.8B",
    "configs-2026/Qwen3.5-27B",
    "configs-2026/Qwen3.5-35B-A3B",
    "configs-2026/Qwen3.6-35B-A3B-NVFP4",
    "configs-2026/Qwen3.8-27B",
    "configs-2026/granite-4.0-h-tiny",
]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    model, folder = family_model(request.param), tmp_path_factory.mktemp("family")
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("length", [REACH - 1, REACH, REACH + 1, 2 * REACH, 6 * REACH + 5])
@pytest.mark.every_backend(
    quick=[
        "[gemma2-torch-42",
        "[gemma3-torch-42",
        "qwen3_moe-torch-42",
        "[llama4-torch-42",
        "granite-torch-42",
        "phi4-torch-42",
        "qwen3_5_moe-torch-20",
        "lfm2_moe-torch-20",
        "latent-torch-20",
        "[gemma4-torch-22",
        "gpt_oss-torch-22",
        "[deepseek_v3-torch-20",
    ]
)
def test_logits_match_transformers(make_llm, family, length):
    model, folder = family
    found = context_logits(make_llm(folder, **NO_TOKENIZER), tokens(length))
    assert np.abs(found - float64_logits(model, tokens(length))).max() < 2e-4


@pytest.mark.parametrize("rotated", [1.0, 0.67])
@pytest.mark.parametrize(
    ("max_seq_len", "length"), [(SWITCH, SWITCH), (SWITCH + 1, SWITCH + 1), (None, 90)]
)
@pytest.mark.every_backend(quick=["None-90-0.67"])
def test_longrope_has_the_table_that_transformers_has_at_max_seq_len(
    make_llm, tmp_path, max_seq_len, length, rotated
):
    model = longrope_model(rotated)
    model.save_pretrained(tmp_path)
    found = context_logits(
        make_llm(tmp_path, **NO_TOKENIZER, max_seq_len=max_seq_len), tokens(length)
    )
    assert np.abs(found - float64_logits(model, tokens(length))).max() < 2e-4


def test_longrope_keeps_its_table_and_names_it_in_the_fingerprint(make_llm, tmp_path):
    longrope_model(1.0).save_pretrained(tmp_path)
    lengths = SWITCH - 9, SWITCH, SWITCH + 1, None
    shorter, short, long, usual = (
        make_llm(tmp_path, **NO_TOKENIZER, max_seq_len=n) for n in lengths
    )
    assert shorter.fingerprint == short.fingerprint != long.fingerprint == usual.fingerprint
    outputs = [usual.generate(tokens(length), exact()) for length in (SWITCH - 3, 2 * SWITCH)]
    assert outputs[1].cached_tokens >= SWITCH - 3
    cold = make_llm(tmp_path, **NO_TOKENIZER, kv_cache_config={"enable_block_reuse": False})
    assert_all_cold(cold, outputs, exact())


@pytest.mark.parametrize("table", [None, [1.0] * 5, [0.0] * 6, ["2"] * 6, [None] * 6])
def test_a_bad_longrope_table_is_named(tmp_path, table):
    scaling = {"type": "su", "long_factor": table, "short_factor": [1.0] * 6}
    config = {"model_type": "phi3", "head_dim": 12, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_scaling": scaling}))
    with pytest.raises(CheckpointError, match="long_factor"):
        LLM(tmp_path)


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_state_stays_right_over_a_long_text(make_llm, tmp_path, name):
    (model := family_model(name, max_position_embeddings=4096)).save_pretrained(tmp_path)
    found = context_logits(make_llm(tmp_path, **NO_TOKENIZER), tokens(2100))
    assert np.abs(found - reference_logits(model, tokens(2100))).max() < 2e-4


@pytest.mark.parametrize("family", ATTENDING, indirect=True)
def test_hits_end_where_prompts_diverge(make_llm, family):
    llm = make_llm(family[1], **NO_TOKENIZER)
    stem = tokens(6 * REACH)
    outputs = [llm.generate(stem, exact())]
    for place in (len(stem) - 1, len(stem) - 9, 64, 2 * REACH, REACH - 1, 2):
        outputs.append(llm.generate([*stem[:place], 299, 298], exact()))
        assert outputs[-1].cached_tokens == place
    outputs.append(llm.generate(stem, exact()))
    assert outputs[-1].cached_tokens == len(stem) - 1
    cold = make_llm(family[1], **NO_TOKENIZER, kv_cache_config={"enable_block_reuse": False})
    assert_all_cold(cold, outputs, exact())


@pytest.mark.parametrize("family", HYBRIDS, indirect=True)
def test_hits_end_at_snapshots(make_llm, family):
    llm = make_llm(family[1], **NO_TOKENIZER)
    outputs = [llm.generate(own, exact()) for own in (tokens(70), tokens(70), [*tokens(70), 299])]
    assert [output.cached_tokens for output in outputs] == [0, 64, 64]
    cold = make_llm(family[1], **NO_TOKENIZER, kv_cache_config={"enable_block_reuse": False})
    assert_all_cold(cold, outputs, exact())


@pytest.mark.parametrize("quantization", [pytest.param(None, marks=pytest.mark.slow), "int4"])
def test_verify(family, quantization):
    checks = list(verify(family[1], **NO_TOKENIZER, dtype="bfloat16", quantization=quantization))
    assert sum("adapters" in check.name for check in checks) == 2
    assert [check for check in checks if not check.passed] == []


def test_int8_stays_close(make_llm, family):
    model, folder = family
    found = context_logits(make_llm(folder, **NO_TOKENIZER, quantization="int8"), tokens(60))
    assert 0 < mean_kl(reference_logits(model, tokens(60)), found) < 0.03


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_moe",
        "gemma3, multimodal",
        "qwen3_5_moe",
        "lfm2_moe",
        "nemotron_h, experts",
        "granite4",
    ],
)
def test_the_tensor_names_that_transformers_has_in_memory(make_llm, tmp_path, name):
    model = family_model(name)
    model.save_pretrained(tmp_path, save_original_format=False)
    found = context_logits(make_llm(tmp_path, **NO_TOKENIZER), tokens(30))
    assert np.abs(found - reference_logits(model, tokens(30))).max() < 2e-4


def test_a_step_reads_only_the_chosen_experts(make_llm, tmp_path):
    family_model("qwen3_moe").save_pretrained(tmp_path)
    cost = make_llm(tmp_path, **NO_TOKENIZER)._info.cost
    assert cost.step_bytes < 0.8 * cost.weight_bytes


@pytest.mark.parametrize(
    ("chunk", "sinks", "message"), [(REACH, 0, "chunked attention"), (None, 2, "plain RoPE")]
)
def test_llama_4_refuses_windows_and_sinks(tmp_path, chunk, sinks, message):
    config = {"model_type": "llama4_text", "attention_chunk_size": chunk}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=message):
        LLM(tmp_path, kv_cache_config={"max_attention_window": [9], "sink_token_length": sinks})


@pytest.mark.parametrize(
    "model_type", sorted({kind for kind, _ in FAMILIES.values()} - {"mistral3"} | {"llama"})
)
def test_defaults_are_those_of_transformers(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    bare = Model(tmp_path, None, dummy=True).config
    AutoConfig.for_model(model_type).to_json_file(tmp_path / "config.json", use_diff=False)
    assert Model(tmp_path, None, dummy=True).config == bare


@pytest.mark.parametrize("name", REAL_CONFIGS)
def test_real_configs_in_both_spellings_and_cut_down(make_llm, tmp_path, name):
    folder = data_file(name)
    AutoConfig.from_pretrained(folder).save_pretrained(tmp_path)
    assert "Nemotron" in name or "rope_parameters" in (tmp_path / "config.json").read_text()
    assert Model(tmp_path, None, dummy=True).config == Model(folder, None, dummy=True).config

    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {"vocab_size": 1000, "intermediate_size": 256, "moe_intermediate_size": 64}
    text["num_hidden_layers"] = layers = 6 if re.search("(?i)gemma|-h-|Nano", name) else 4
    for key in {"layer_types", "hybrid_override_pattern"} & text.keys():
        text[key] = text[key][:layers]
    text |= {key: 16 for key in ("num_experts", "n_routed_experts") if text.get(key)}
    text |= {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 1000}
    config.pop("vision_config", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    llm = make_llm(tmp_path, load_format="dummy")
    assert np.isfinite(
        llm.generate(tokens(5), exact(max_tokens=2)).outputs[0].generation_logits
    ).all()


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("DeepseekV32ForCausalLM", "DeepseekV3ForCausalLM"),
        ("Gemma3nForCausalLM", "Gemma3ForCausalLM"),
    ],
)
def test_another_family_is_refused_with_the_nearest(tmp_path, name, nearest):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [name]}))
    with pytest.raises(CheckpointError, match=f"{name} .* the nearest one that runs is {nearest}$"):
        LLM(tmp_path, load_format="dummy")


@pytest.mark.parametrize(
    ("name", "kilobytes", "allowed"),
    [
        ("gemma-4-E2B-it", (6, 12), 1.15),
        ("gemma-4-E4B-it", (16, 40), 1.15),
        ("gemma-4-26B-A4B", (20, 200), 1.2),  # Five layers of full attention, two to a page.
        ("Gemma-4-31B-IT-NVFP4", (80, 800), 1.15),
        ("gemma-3-4b-it", (20, 116), 1.15),
        ("gpt-oss-20b", (24, 24), 1.15),
        ("Qwen3-VL-4B-Instruct", (144, 0), 1.15),
        ("Ministral-3-3B-2512", (104, 0), 1.15),
        ("DeepSeek-V3", (68.625, 0), 2),
    ],
)
def test_pages_waste_little(name, kilobytes, allowed):
    """For each position, in the layers of full attention and in those with a window."""
    storage = Model(data_file(f"configs-2026/{name}"), None, dummy=True).config.storage
    layout = PageLayout(storage, 1, lambda own: 4 * own.kv_heads * own.head_size)
    for slides, least in enumerate(kilobytes):
        pages = sum(kind.pages for kind in layout.kinds if bool(kind.rule.reach) == slides)
        assert least <= pages * layout.page_bytes / 1024 <= allowed * least


@pytest.mark.parametrize(
    "name", ["gemma4, experts", "gpt_oss", "deepseek_v3", "nemotron_h, latent"]
)
def test_a_saved_model_has_the_same_bits(make_llm, tmp_path, name):
    family_model(name).save_pretrained(tmp_path)
    (llm := make_llm(tmp_path, **NO_TOKENIZER, quantization="int8")).save(tmp_path / "saved")
    assert_all_cold(make_llm(tmp_path / "saved"), [llm.generate(tokens(30), exact())], exact())
