"""Reuse with pictures, on default settings, and never the wrong picture."""

import numpy as np
import pytest
from PIL import Image

from echoic import ConfigError
from echoic.engine.multimodal import encoder_runner as encoding
from echoic.measure.verify import verify

from support.models import BOS
from support.runs import Gate, assert_same, exact, per_step
from support.vision import IMAGE, VIDEO, picture, prompt, saved, span, tiles_encoded

A, B = picture(0), picture(1)
LEAD = "The same text comes before every picture: "
PARAMS = exact(bad_token_ids=[IMAGE, VIDEO])
A_B_A = [prompt(f"{LEAD}<image>{q}", p) for p, q in ((A, " What?"), (B, " What?"), (A, " Why?"))]


def assert_cold(cold, requests, outputs, params=PARAMS):
    for request, output in zip(requests, outputs, strict=True):
        assert_same(output, cold.generate(request, params))


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.every_backend(long=["False"])
def test_a_then_b_then_a(llm, cold, together):  # Known fault: B is answered from A's KV.
    outputs = llm.generate(A_B_A, PARAMS) if together else [llm.generate(r, PARAMS) for r in A_B_A]
    start, end = span(outputs[0])
    assert outputs[0].prompt_token_ids == outputs[1].prompt_token_ids
    assert outputs[1].cached_tokens == start
    assert outputs[2].cached_tokens > end
    assert outputs[0].outputs != outputs[1].outputs
    assert_cold(cold, A_B_A, outputs)


def test_a_hit_skips_decoding_and_the_encoder(llm, decodes):
    llm.generate(prompt("x<image>", saved(A)))
    tiles = tiles_encoded(llm)
    assert llm.generate(prompt("x<image> again", saved(A))).cached_tokens > 0
    assert llm.generate(prompt("another prefix<image>", saved(A))).cached_tokens == 1
    assert tiles_encoded(llm) == tiles > 0
    assert [name.partition("_")[0] for name in decodes] == ["echoic-pixels"]


@pytest.mark.parametrize("keeps_embeddings", [True, False])
def test_hits_that_end_anywhere_in_a_picture(make_llm, folder, cold, monkeypatch, keeps_embeddings):
    monkeypatch.setattr(encoding, "CACHE_BYTES", encoding.CACHE_BYTES * keeps_embeddings)
    llm, expected = make_llm(folder), cold.generate(A_B_A[0], PARAMS)
    llm.generate(A_B_A[0], PARAMS)
    tiles, (start, end) = tiles_encoded(llm), span(expected)
    for length in range(start - 2, end + 2):
        output = llm.generate(
            A_B_A[0], PARAMS.replace(prompt_logprobs=0, prompt_logprobs_start=length + 1)
        )
        assert output.cached_tokens == length
        assert np.array_equal(
            output.outputs[0].generation_logits, expected.outputs[0].generation_logits
        )
    assert (tiles_encoded(llm) == tiles) == keeps_embeddings


@pytest.mark.parametrize("chunk", [1, 2, 5, 16, 31, 33, 47])
def test_chunks_that_cut_anywhere_in_a_picture(make_llm, folder, cold, chunk):
    llm = make_llm(folder, max_num_tokens=chunk, num_threads=3)
    outputs = llm.generate(A_B_A, PARAMS)
    assert max(per_step(llm.get_stats(), "numCtxTokens")) <= chunk
    assert_cold(cold, A_B_A, outputs)


@pytest.mark.every_backend(long=["idefics3", "qwen2_vl"])
def test_a_second_turn_hits_past_the_picture(llm, cold):  # Known fault: positions after a hit.
    first = llm.generate(A_B_A[0], PARAMS)
    said = first.prompt_token_ids + first.outputs[0].token_ids
    turn = {"prompt_token_ids": [*said, 5, 6], "multi_modal_data": {"image": [A]}}
    second = llm.generate(turn, PARAMS)
    assert second.cached_tokens == len(said) - 1
    assert_cold(cold, [turn], [second])


def test_preemption_and_eviction_bring_late_misses(make_llm, folder, cold, monkeypatch):
    monkeypatch.setattr(encoding, "CACHE_BYTES", 0)
    requests = [prompt(f"{seed}<image>", picture(seed)) for seed in range(4)]
    length = len(cold.generate(requests[0]).prompt_token_ids)
    llm = make_llm(
        folder,
        kv_cache_config={"max_tokens": 2 * length + 64},
        scheduler_config={"capacity_scheduler_policy": "MAX_UTILIZATION"},
    )
    params = PARAMS.replace(max_tokens=length + 50)
    outputs = llm.generate(requests, params)
    assert sum(step["numPausedRequests"] for step in llm.get_stats()) > 0
    assert_cold(cold, requests, outputs, params)


def palette(*colours):
    image = Image.frombytes("P", (8, 8), bytes([0, 1] * 32))
    image.putpalette(colours)
    return image


def oriented(value):
    image = picture(0, 40, 40)
    exif = image.getexif()
    exif[0x0112] = value
    return saved(image, exif=exif)


FLAT = picture(0, 30, 150).tobytes()
CLEAR = Image.new("RGBA", (9, 9), (9, 9, 9, 0))
LOOKALIKES = {
    "shape": [(Image.frombytes("RGB", size, FLAT), {}) for size in ((30, 150), (150, 30))],
    "palette": [(palette(255, 0, 0, 0, 0, 0), {}), (palette(0, 0, 255, 0, 0, 0), {})],
    "background": [(CLEAR, {}), (CLEAR, {"rgba_background_color": (0, 0, 0)})],
    "orientation": [(oriented(1), {}), (oriented(6), {})],
    "options": [(A, {}), (A, {"image_mean": 0.2})],
}


@pytest.mark.parametrize("difference", LOOKALIKES)
def test_lookalikes_miss(llm, cold, difference):  # Known faults: digests that leave something out.
    requests = [prompt("<image>?", source, **options) for source, options in LOOKALIKES[difference]]
    outputs = [llm.generate(request, PARAMS) for request in requests]
    assert outputs[1].cached_tokens <= span(outputs[1])[0]
    assert outputs[0].outputs != outputs[1].outputs
    assert_cold(cold, requests, outputs)


def test_a_picture_changed_after_submission_does_not_poison_the_cache(llm, cold):
    gate, image = Gate(), A.copy()
    llm.generate_async("x", exact(max_tokens=1, logits_processor=gate))
    gate.wait()
    future = llm.generate_async(prompt("<image>", image), PARAMS)
    image.paste(B)
    gate.allow()
    assert_cold(cold, [prompt("<image>", A)], [future.result()])


def test_salts_resets_and_the_switch_cover_embeddings_too(llm, cold):
    llm.generate(A_B_A[0], cache_salt="a")
    tiles = tiles_encoded(llm)
    assert llm.generate(A_B_A[0], cache_salt="b").cached_tokens == 0
    llm.reset_prefix_cache()
    llm.generate(A_B_A[0], cache_salt="a")
    cold.generate([A_B_A[0]] * 3)
    assert tiles_encoded(llm) == tiles_encoded(cold) == 3 * tiles


def test_the_embedding_cache_is_bounded():
    cache, rows = encoding.EmbeddingCache(10_000), np.zeros(1000, np.float32)
    a, b, c, huge = ((None, name) for name in (b"a", b"b", b"c", b"huge"))
    for key in a, b, a, c:
        cache.get(key)
        cache.add(key, rows)
    cache.add(huge, np.zeros(9900, np.float32))
    assert [cache.get(key) is not None for key in (a, b, c, huge)] == [True, False, True, False]


def test_streams_go_on_while_a_picture_is_encoded_and_an_abort_stops_it(
    make_llm, qwen, monkeypatch
):
    large = prompt("<image>", picture(0, 300, 200), max_pixels=10**5)
    expected = make_llm(qwen).generate(large, PARAMS)
    monkeypatch.setattr(encoding, "SECONDS_PER_STEP", 0)  # One slice of one op in each step.
    llm, gate = make_llm(qwen), Gate()
    llm.generate_async("x", exact(max_tokens=1000, logits_processor=gate))
    gate.wait()
    future, engine = llm.generate_async(large, PARAMS), llm._client._loop._engine
    steps_while_encoding = 0
    while steps_while_encoding < 20:
        gate.allow(1)
        gate.wait()
        if engine.encoder_runner._job:
            engine.encoder_runner._job.pixels.result()
            steps_while_encoding += engine.encoder_runner._job.started
    future.abort()
    gate.allow()
    assert future.result().outputs[0].finish_reason == "cancelled"
    assert tiles_encoded(llm) == 0
    assert_same(llm.generate(large, PARAMS), expected)


def test_there_is_one_bos_with_a_picture(llm):  # Known fault: back on the multimodal path.
    message = {"role": "user", "content": [{"type": "image", "image": A}]}
    for output in (llm.chat([message]), llm.generate(prompt("<image>", A))):
        assert output.prompt_token_ids.count(BOS) == 1


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_verify(folder, settings):
    checks = list(verify(folder, **settings))
    assert sum("picture" in check.name for check in checks) == 6
    assert [check for check in checks if not check.passed] == []


def test_verify_fails_when_the_key_leaves_out_the_picture(qwen, monkeypatch):
    monkeypatch.setattr("echoic.inputs.vision.qwen_vl.digest", lambda *_, prefix: b"")
    assert any(check.differing for check in verify(qwen))


def test_sinks_are_refused_with_m_rope(make_llm, qwen):
    with pytest.raises(ConfigError, match="plain RoPE"):
        make_llm(qwen, kv_cache_config={"max_attention_window": [40], "sink_token_length": 2})
