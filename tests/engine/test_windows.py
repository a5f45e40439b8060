"""Windows and sinks that the user sets."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from echoic import LLM, ConfigError, SamplingParams
from echoic.measure.accuracy import mean_kl

from support.commands import echoic
from support.data import data_file, downloaded
from support.families import REACH, family_model
from support.models import tokens
from support.runs import assert_all_cold, context_logits, exact, per_step
from support.streaming_llm import streaming_logits


def window(size, sinks=0, **others):
    return {"max_attention_window": [size], "sink_token_length": sinks} | others


@pytest.fixture(scope="module")
def reference(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)


@pytest.mark.parametrize(("size", "sinks"), [(16, 0), (16, 4), (1, 0), (40, 33), (70, 32)])
def test_a_stream_matches_streaming_llm(make_llm, reference, size, sinks):
    """Known faults: sinks that are ignored, and a window that rolls one token late."""
    llm = make_llm(dtype="float32", max_num_tokens=11, kv_cache_config=window(size, sinks))
    expected = streaming_logits(reference, tokens(100), size, sinks)
    assert np.abs(context_logits(llm, tokens(100)) - expected).max() < 1e-4
    for length in (size - 1 or 1, size, size + 1, 100):
        output = llm.generate(tokens(length), exact(max_tokens=1))
        assert output.cached_tokens == length - 1
        assert np.abs(output.outputs[0].generation_logits - expected[length - 1]).max() < 1e-4
    if sinks:
        assert np.abs(streaming_logits(reference, tokens(100), size, 0) - expected).max() > 0.1


@pytest.mark.every_backend(long=True)
def test_two_sink_streams_decode_together(make_llm, reference):
    llm = make_llm(dtype="float32", kv_cache_config=window(16, 4))
    for output in llm.generate([tokens(5), tokens(9, 1)], exact(max_tokens=64)):
        choice = output.outputs[0]
        expected = streaming_logits(
            reference, output.prompt_token_ids + choice.token_ids[:-1], 16, 4
        )
        assert np.abs(choice.generation_logits - expected[-64:]).max() < 1e-4
    assert max(per_step(llm.get_stats(), "numGenRequests")) == 2


@pytest.mark.slow
def test_sinks_on_smollm(make_llm):
    text = data_file("text/wikitext-2-test.txt").read_text()[:2000]
    llms = [make_llm(downloaded(), dtype="float32", kv_cache_config=window(70, s)) for s in (3, 0)]
    prompt = llms[0].tokenizer.encode(text)[:170]
    model = AutoModelForCausalLM.from_pretrained(downloaded(), dtype=torch.float32)
    expected = streaming_logits(model, prompt, 70, 3)
    with_sinks, plain = (mean_kl(expected, context_logits(llm, prompt)) for llm in llms)
    assert with_sinks <= 1e-6
    assert plain > 0.1


@pytest.mark.parametrize(
    "cache", [window(40), window(40, 3), {"max_attention_window": [40, 999]}], ids=str
)
def test_editing_the_end_of_a_turn_loses_no_hit(make_llm, cache):  # Known fault: all recomputed.
    llm, cold = (
        make_llm(kv_cache_config=cache | {"enable_block_reuse": on}) for on in (True, False)
    )
    turn = tokens(120) + llm.generate(tokens(120), exact(max_tokens=80)).outputs[0].token_ids
    places = [*range(len(turn) - 64, len(turn)), 50, 2]
    outputs = [llm.generate([*turn[:place], (turn[place] + 1) % 300], exact()) for place in places]
    assert [output.cached_tokens for output in outputs] == places
    assert_all_cold(cold, outputs, exact())


@pytest.mark.parametrize("sinks", [0, 3])
def test_a_long_prompt_in_a_small_pool(make_llm, tmp_path, tiny, sinks):
    config = (tiny / "config.json").read_text().replace("1024", "2048")
    (tmp_path / "config.json").write_text(config)
    llm = make_llm(tmp_path, load_format="dummy", kv_cache_config=window(70, sinks, max_tokens=256))
    cold = make_llm(
        tmp_path, load_format="dummy", kv_cache_config=window(70, sinks, enable_block_reuse=False)
    )
    outputs = [llm.generate(tokens(length), exact()) for length in (1200, 1200, 600)]
    assert outputs[1].cached_tokens == 1199
    assert outputs[2].cached_tokens < 70  # Its keys were evicted.
    assert_all_cold(cold, outputs, exact())


def test_with_sinks_a_stream_outruns_the_context_in_constant_memory(make_llm):
    llm = make_llm(max_seq_len=3000, kv_cache_config=window(40, 3, max_tokens=128))
    choice = llm.generate([1], SamplingParams(max_tokens=None, ignore_eos=True)).outputs[0]
    assert (choice.length, choice.finish_reason) == (2999, "length")
    assert max(step["kvCacheStats"]["usedNumBlocks"] for step in llm.get_stats()) <= 4


def test_chat_with_sinks_has_no_end(tiny):
    talk, flags = ("x" * 300 + "\n") * 6, ("--max-tokens", 3)
    assert "1024" in echoic("chat", tiny, *flags, input=talk, status=1).stderr
    flags += ("--max-attention-window", 64, "--sink-token-length", 4, "--kv-cache-max-tokens", 256)
    assert echoic("chat", tiny, *flags, input=talk).stderr == ""


def test_a_window_narrows_a_layers_own_and_never_widens_it(make_llm, tmp_path):
    family_model("mistral").save_pretrained(tmp_path)

    def logits(cache):
        return context_logits(
            make_llm(tmp_path, skip_tokenizer_init=True, kv_cache_config=cache), tokens(60)
        )

    assert np.array_equal(logits(window(REACH + 9)), logits({}))
    assert not np.array_equal(logits(window(REACH - 1)), logits({}))
    with pytest.raises(ConfigError, match="narrows none"):
        logits(window(REACH + 9, 2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_config": {"sink_token_length": 4}}, "needs max_attention_window"),
        ({"kv_cache_config": window(16, 16)}, "fills"),
        ({"kv_cache_config": window(16, 15)}, "fills"),
        ({"kv_cache_config": window(16, -1)}, "sink_token_length"),
        ({"kv_cache_config": window(0)}, "max_attention_window"),
        ({"kv_cache_config": window(-3)}, "max_attention_window"),
        ({"kv_cache_config": {"max_attention_window": 16}}, "list"),
        ({"kv_cache_config": {"max_attention_window": [9] * 3}}, "3 entries"),
        ({"kv_cache_config": window(16), "max_seq_len": 2000}, "sink_token_length"),
        ({"kv_cache_config": window(1500, 4), "max_seq_len": 2000}, "within the context"),
    ],
)
def test_impossible_settings(tiny, settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny, **settings)
