"""The Llama family against `transformers`."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from echoic.measure.accuracy import mean_kl

from support.data import data_file, downloaded
from support.models import random_model, reference_logits, tokens
from support.runs import context_logits

ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 5000.0}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    "yarn": {"rope_type": "yarn"} | ORIGINAL,
    "tuned yarn": {"rope_type": "yarn", "beta_fast": 8.0, "truncate": False} | ORIGINAL,
    "scaled yarn": {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5} | ORIGINAL,
}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "no grouping": {"num_key_value_heads": 6},
    "one KV head, wide": {"num_key_value_heads": 1, "head_dim": 130},
    "long sums": {"intermediate_size": 1500},
} | {name: {"rope_parameters": dict(rope)} for name, rope in ROPES.items()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(make_llm, tmp_path, variant):
    model = random_model(**VARIANTS[variant])
    model.save_pretrained(tmp_path)
    found = context_logits(make_llm(tmp_path, skip_tokenizer_init=True), tokens(300))
    assert mean_kl(reference_logits(model, tokens(300)), found) < 1e-8


@pytest.mark.parametrize("rope", ROPES)
def test_the_older_spelling_means_the_same(make_llm, tmp_path, rope):
    random_model(rope_parameters=dict(ROPES[rope])).save_pretrained(tmp_path)
    newer = make_llm(tmp_path, skip_tokenizer_init=True).fingerprint
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    config["rope_scaling"] = {"type": scaling.pop("rope_type")} | scaling
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert make_llm(tmp_path, skip_tokenizer_init=True).fingerprint == newer


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_sharded_checkpoints_in_each_dtype(make_llm, tmp_path, stored):
    random_model().to(stored).save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = reference_logits(model, tokens(70))
    for dtype, limit in (("float32", 1e-9), ("auto", 3e-4), ("float16", 3e-4), ("bfloat16", 2e-3)):
        llm = make_llm(tmp_path, skip_tokenizer_init=True, dtype=dtype)
        assert mean_kl(expected, context_logits(llm, tokens(70))) < limit


def test_a_head_that_differs_from_the_embedding_is_not_tied(make_llm, tmp_path):
    model = random_model()
    model.save_pretrained(tmp_path)
    untied = context_logits(make_llm(tmp_path, skip_tokenizer_init=True), tokens(9))
    model.config.tie_word_embeddings = True
    model.config.save_pretrained(tmp_path)
    assert np.array_equal(
        context_logits(make_llm(tmp_path, skip_tokenizer_init=True), tokens(9)), untied
    )


@pytest.fixture(scope="module")
def wikitext():
    """SmolLM2's first 512 tokens of WikiText-2, and `transformers`' logits for them in fp32."""
    from transformers import AutoTokenizer

    text = data_file("text/wikitext-2-test.txt").read_text()[:5000]
    prompt = AutoTokenizer.from_pretrained(downloaded())(text).input_ids[:512]
    model = AutoModelForCausalLM.from_pretrained(downloaded(), dtype=torch.float32)
    return prompt, reference_logits(model, prompt)


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({}, 3e-4),
        ({"dtype": "float32"}, 1e-7),
        ({"quantization": "int8"}, 0.004),
        ({"quantization": "int4"}, 0.19),
    ],
    ids=str,
)
def test_smollm_on_wikitext(make_llm, wikitext, settings, limit):
    prompt, expected = wikitext
    assert mean_kl(expected, context_logits(make_llm(downloaded(), **settings), prompt)) <= limit
