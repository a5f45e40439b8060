"""Bad input names its cause and harms no other request."""

import numpy as np
import pytest

from echoic import LLM, EchoicError, KvCacheConfig, RequestError, SamplingParams, SchedulerConfig

from support.models import tokens
from support.runs import assert_all_cold, exact

NAN = float("nan")


def refused(message, call, *arguments, **options):
    with pytest.raises(ValueError, match=message) as caught:
        call(*arguments, **options)
    assert isinstance(caught.value, EchoicError)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ([1, 300], "300, outside the vocabulary of 300"),
        ([-1], "-1, outside"),
        ([1, 2.5], "must be text, token ids"),
        ([True], "must be text, token ids"),
        (b"bytes", "must be text, token ids"),
        (None, "None"),
        ({"promt": "x"}, "did you mean 'prompt'"),
        ({}, "either"),
        ({"prompt": "x", "multi_modal_data": {"image": [1]}}, "multi_modal_data"),
        ("\ud800", "not valid Unicode"),
        ([1] * 1025, "1025 tokens.*1024"),
        pytest.param("x" * 10**8, "100000000 characters.*1024", id="huge"),
        (["fine", ""], "input 1: .*empty"),
    ],
)
def test_bad_prompts(llm, prompt, message):
    refused(message, llm.generate, prompt)
    assert llm.get_stats() == []
    assert llm.generate("x").finished


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": NAN},
        {"temperature": -1},
        {"temperature": float("inf")},
        {"top_p": 1.5},
        {"top_k": -1},
        {"min_p": NAN},
        {"max_tokens": -1},
        {"max_tokens": 2.5},
        {"min_tokens": 33},
        {"n": 0},
        {"n": 2},
        {"best_of": 1, "n": 2},
        {"seed": 2**64},
        {"logprobs": 101},
        {"logprobs_mode": "cooked"},
        {"repetition_penalty": 0},
        {"frequency_penalty": 10**400},
        {"logit_bias": {1: NAN}},
        {"logit_bias": {300: 1}},
        {"stop": [""]},
        {"stop": 3},
        {"stop_token_ids": [300]},
        {"bad_token_ids": [[1, 300]]},
        {"end_id": 300},
        {"ignore_eos": "no"},
        {"logits_processor": [1]},
        {"prompt_logprobs_start": 1},
        {"prompt_logprobs_start": 9, "prompt_logprobs": 0},
        {"length_penalty": 1},
        {"use_beam_search": 1},
        {"guided_decoding": {}},
        {"max_token": 3},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_bad_sampling_settings(llm, fields):
    refused(next(iter(fields)), lambda: llm.generate("x", SamplingParams(**fields)))


def test_settings_changed_after_construction_are_checked(llm):
    params = SamplingParams()
    params.temperature = NAN
    refused("temperature", llm.generate, "x", params)
    params = SamplingParams()
    params.max_token = 3
    refused("'max_tokens'", llm.generate, "x", params)


@pytest.mark.parametrize(
    "name", ["streaming", "add_generation_prompt", "tools", "chat_template", "chat_template_kwargs"]
)
def test_chat_options_of_the_wrong_type(llm, name):
    refused(name, llm.chat, [{"role": "user", "content": "x"}], **{name: 5})


def test_unknown_arguments_suggest_the_nearest(llm, tiny):
    refused("'max_num_tokens'", LLM, tiny, max_num_token=3)
    refused("'enable_block_reuse'", KvCacheConfig, enable_reuse=False)
    refused("'cache_salt'", llm.generate, "x", cachesalt="a")
    refused("MAX_UTILIZATION", SchedulerConfig, capacity_scheduler_policy="fast")
    refused("2 entries for 1", llm.generate, ["x"], [None, None])
    refused("cache_salt", llm.generate, "x", cache_salt="")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "int3"}, "dtype"),
        ({"device": "cuda"}, "cuda"),
        ({"num_threads": 0}, "num_threads"),
        ({"max_num_tokens": 0}, "max_num_tokens"),
        ({"max_seq_len": 1025}, "1025.*1024"),
        ({"revision": "main"}, "revision"),
        ({"kv_cache_config": {"tokens_per_block": 24}}, "tokens_per_block"),
        ({"kv_cache_config": {"free_memory_fraction": NAN}}, "free_memory_fraction"),
        ({"kv_cache_config": {"max_tokens": 10**13}}, "GB"),
        ({"kv_cache_config": {"disk_cache_size": 9}}, "disk_cache_path"),
    ],
)
def test_bad_engine_settings(tiny, settings, message):
    refused(message, LLM, tiny, **settings)


def test_a_setting_without_meaning_here_warns(make_llm):
    with pytest.warns(UserWarning, match="attn_backend"):
        make_llm(attn_backend="TRITON")


def test_a_prompt_past_the_pool_or_the_unchunked_budget(make_llm):
    llm = make_llm(kv_cache_config={"max_tokens": 128})
    refused("160 tokens.*pool holds 128", llm.generate, tokens(160))
    assert llm.generate(tokens(128)).finished
    llm = make_llm(enable_chunked_prefill=False, max_num_tokens=20)
    refused("21 tokens.*20", llm.generate, tokens(21))


def boom(*arguments):
    raise KeyError("boom")


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (boom, "KeyError: 'boom'"),
        (lambda _, logits, *rest: logits.fill(np.nan), "NaN"),
        (lambda _, logits, *rest: logits.fill(-np.inf), "banned"),
        (lambda _, logits, *rest: logits[:3], "ValueError"),
    ],
)
def test_a_failing_processor_fails_only_its_request(llm, cold, processor, message):
    failing = exact(logits_processor=processor, n=2, temperature=1)
    with pytest.raises(RequestError, match=f"input 1: .*{message}") as caught:
        llm.generate([tokens(9), tokens(9, 1), tokens(9, 2)], [exact(), failing, exact()])
    assert_all_cold(cold, caught.value.outputs[::2], exact())
    assert llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"] == 0
    with pytest.raises(RequestError, match=message):
        list(llm.generate_async("x", failing, streaming=True))


def test_token_ids_work_without_a_tokenizer(make_llm):
    llm = make_llm(skip_tokenizer_init=True)
    assert llm.generate(np.array([1, 2, 3]), exact()).outputs[0].length == 6
    refused("tokenizer", llm.generate, "x")
    refused("tokenizer", llm.generate, [1], SamplingParams(stop="x"))
