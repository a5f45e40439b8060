"""Reuse in the self- and the cross-attention cache, on default settings."""

import numpy as np
import pytest

from echoic import EchoicError, SamplingParams
from echoic.measure.verify import verify

from support.encoder_decoder import POSITIONS, audio_prompt, clip, request
from support.models import tokens
from support.runs import Gate, assert_same, exact
from support.vision import tiles_encoded


@pytest.fixture(params=["whisper", "t5", "bart"])
def name(request):
    return request.param


@pytest.fixture
def folder(saved_models, name):
    return saved_models[name][1]


@pytest.fixture
def cold(make_llm, folder):
    return make_llm(folder, kv_cache_config={"enable_block_reuse": False})


@pytest.fixture
def whisper(make_llm, saved_models):
    return make_llm(saved_models["whisper"][1])


@pytest.mark.parametrize("budget", [None, 3])
@pytest.mark.parametrize("batch", [1, 2, 8])
def test_x_then_y_then_x(make_llm, folder, cold, name, batch, budget):
    """Known faults: a decoder's KV matched across inputs, and chunks that cut the input."""
    llm = make_llm(folder, max_batch_size=batch, max_num_tokens=budget)
    requests = [request(name, seed) for seed in (0, 1, 0, *range(2, 7))]
    outputs = llm.generate(requests, exact())
    decoder_hit = 39 if name == "whisper" else 0
    assert [output.cached_tokens for output in outputs] == [0, 0, POSITIONS + decoder_hit, *[0] * 5]
    assert outputs[0].outputs != outputs[1].outputs
    for prompt, output in zip(requests, outputs, strict=True):
        assert_same(output, cold.generate(prompt, exact()))
    assert (tiles_encoded(llm), tiles_encoded(cold)) == (7, 8)


def test_short_texts_batched_with_one_joining_late(make_llm, saved_models):  # Known fault: junk.
    llm, gate = make_llm(saved_models["t5"][1]), Gate()
    futures = [llm.generate_async(tokens(n), exact(logits_processor=gate)) for n in (3, 32)]
    gate.wait()
    futures.append(llm.generate_async(tokens(33), exact()))
    gate.allow()
    cold = make_llm(saved_models["t5"][1], kv_cache_config={"enable_block_reuse": False})
    for future in futures:
        assert_same(future.result(), cold.generate(future.prompt_token_ids, exact()))


@pytest.mark.every_backend
def test_the_decoder_still_hits_when_its_cross_pages_are_gone(make_llm, saved_models):
    cache = {"max_tokens": 512, "cross_kv_cache_fraction": 0.2}  # Room for one clip.
    llm = make_llm(saved_models["whisper"][1], kv_cache_config=cache)
    first, _, again = (llm.generate(request("whisper", seed), exact()) for seed in (0, 1, 0))
    assert (again.cached_tokens, tiles_encoded(llm)) == (39, 3)
    assert_same(again, first)


def test_preemption_in_a_small_pool(make_llm, folder, cold, name):
    llm = make_llm(
        folder,
        kv_cache_config={"max_tokens": 256},
        scheduler_config={"capacity_scheduler_policy": "MAX_UTILIZATION"},
    )
    requests, params = [request(name, seed) for seed in range(3)], exact(max_tokens=130)
    outputs = llm.generate(requests, params)
    assert sum(step["numPausedRequests"] for step in llm.get_stats()) > 0
    for prompt, output in zip(requests, outputs, strict=True):
        assert_same(output, cold.generate(prompt, params))


def test_salts_keep_cross_pages_apart(make_llm, folder, name):
    llm = make_llm(folder)
    assert [llm.generate(request(name, 0), cache_salt=salt).cached_tokens for salt in "ab"] == [
        0,
        0,
    ]


def test_an_input_that_can_never_fit_is_refused(make_llm, folder, name):
    with pytest.raises(ValueError, match="150 positions"):
        make_llm(folder, kv_cache_config={"max_tokens": 64}).generate(request(name, 0))


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_verify(folder, quantization):
    checks = list(verify(folder, quantization=quantization))
    assert len(checks) > 4
    assert [check for check in checks if not check.passed] == []


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("text alone", "needs one clip"),
        (audio_prompt(b"no audio"), "not audio"),
        (audio_prompt(b""), "empty"),
        (audio_prompt((np.zeros(0, np.float32), 16_000)), "empty"),
        (audio_prompt((np.full(9, np.nan), 16_000)), "NaN"),
        (audio_prompt((clip(0, 3.1), 16_000)), "longer than the 3 s.*transcribe"),
        (audio_prompt(clip()), "rate"),
        (audio_prompt((clip(), 0)), "rate"),
        (audio_prompt((clip(), 16_000), tokens(449)), "449 tokens.*448"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_clips(whisper, prompt, message):
    with pytest.raises(ValueError, match=message) as caught:
        whisper.generate(prompt)
    assert isinstance(caught.value, EchoicError)


def test_bad_texts_and_settings(make_llm, saved_models):
    llm = make_llm(saved_models["bart"][1])
    with pytest.raises(ValueError, match=r"1025 tokens.*1024"):
        llm.generate(tokens(1025))
    with pytest.raises(ValueError, match="encoder"):
        llm.generate("x", SamplingParams(prompt_logprobs=0))
    with pytest.raises(ValueError, match="encoder-decoder"):
        make_llm(kv_cache_config={"cross_kv_cache_fraction": 0.5})
