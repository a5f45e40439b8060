"""Beam search."""

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
)

from echoic import SamplingParams

from support import encoder_decoder, vision
from support.data import SMOL, downloaded
from support.models import EOS, tokens
from support.runs import Gate, assert_same, context_logits, exact
from support.speech import QUICK, RATE, babble, real_speech, save_listener

BEAMS = {"use_beam_search": True, "best_of": 4}


def held(llm):
    return llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"]


@pytest.mark.parametrize("early", [False, True, "never"])
@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_all_beams_equal_transformers(make_llm, tiny, early, penalty):
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype="float32")
    llm = make_llm(dtype="float32")
    same = {"length_penalty": penalty, "early_stopping": early, "no_repeat_ngram_size": 2}
    same["repetition_penalty"] = 1.1
    for seed in range(3):
        prompt = tokens(30, seed)
        expected = model.generate(
            torch.tensor([prompt]),
            num_beams=4,
            num_return_sequences=3,
            max_new_tokens=12,
            sequence_bias=[[[EOS], 2.5]],
            pad_token_id=299,
            **same,
        )
        params = SamplingParams(**BEAMS, n=3, max_tokens=12, logit_bias={EOS: 2.5}, **same)
        for found, wanted in zip(llm.generate(prompt, params).outputs, expected, strict=True):
            assert found.token_ids == wanted[30 : 30 + found.length].tolist()
            assert found.length == 12 or found.token_ids[-1] == EOS


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_tokens": 3},
        {"max_batch_size": 2},
        {"kv_cache_config": {"max_tokens": 96}},
        {"kv_cache_config": {"max_tokens": 128, "enable_block_reuse": False}},
        {"scheduler_config": {"capacity_scheduler_policy": "STATIC_BATCH"}, "max_batch_size": 3},
        {"speculative_config": {"decoding_type": "NGram"}},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "window", [{}, {"max_attention_window": [19], "sink_token_length": 2}], ids=bool
)
def test_a_search_is_the_same_however_it_runs(make_llm, settings, window):
    cold = make_llm(kv_cache_config=window | {"enable_block_reuse": False})
    llm = make_llm(**settings | {"kv_cache_config": settings.get("kv_cache_config", {}) | window})
    prompts = [tokens(20), tokens(31, 1), tokens(20)]
    params = [
        exact(**BEAMS, n=4, max_tokens=40),
        exact(max_tokens=40),
        exact(**BEAMS | {"best_of": 7}),
    ]
    outputs = llm.generate(prompts, params)
    for output, prompt, own in zip(outputs, prompts, params, strict=True):
        assert_same(output, cold.generate(prompt, own))
    for beam in outputs[0].outputs:
        rows = context_logits(cold, prompts[0] + beam.token_ids[:-1])[19:]
        assert np.array_equal(beam.generation_logits, rows)
    assert held(llm) == 0


def test_beams_share_pages_and_an_abort_frees_them(llm):
    gate = Gate()
    output = llm.generate_async(tokens(330), exact(**BEAMS, max_tokens=99, logits_processor=gate))
    gate.allow(9)
    for _ in range(10):
        gate.wait()
    assert held(llm) == 10 + 4
    output.abort()
    gate.allow()
    assert output.result().outputs[0].finish_reason == "cancelled"
    assert held(llm) == 0


def test_stops_grammars_and_failures(llm):
    few = SamplingParams(**BEAMS, n=4, guided_decoding={"regex": "x|y"})
    assert sorted(output.text for output in llm.generate("Hi", few).outputs) == ["x", "y"]
    stopped = SamplingParams(**BEAMS, n=2, stop="b", guided_decoding={"regex": "[xy]{3}bz"})
    assert [len(output.text) for output in llm.generate("Hi", stopped).outputs] == [3, 3]
    for fields, message in (
        ({"bad_token_ids": list(range(300))}, "no beam"),
        ({"logits_processor": lambda *given: 1 / (len(given[2][0]) - 6)}, "logits processor"),
        ({"temperature": 1}, "does not sample"),
    ):
        with pytest.raises(ValueError, match=message):
            llm.generate("Hi", SamplingParams(**BEAMS, **fields))
    assert held(llm) == 0


@pytest.mark.parametrize("name", ["qwen2_vl", "bart", "whisper"])
@pytest.mark.every_backend(long=True)
def test_other_kinds_of_model(make_llm, tmp_path, name):
    if name == "qwen2_vl":
        vision.save_vision_model(name, tmp_path)
        prompt = vision.prompt("Look: [<image>] and say", vision.picture())
    else:
        encoder_decoder.save_model(name, tmp_path)
        prompt = encoder_decoder.request(name, 0)
    llm, params = make_llm(tmp_path), exact(**BEAMS, n=2, max_tokens=35)
    serial = make_llm(tmp_path, max_batch_size=1, kv_cache_config={"enable_block_reuse": False})
    assert_same(llm.generate(prompt, params), serial.generate(prompt, params))
    assert held(llm) == 0


def test_transcribing_with_beams(make_llm, tmp_path):
    llm, sound = make_llm(save_listener(tmp_path), max_seq_len=40), (babble(0.5), RATE)
    greedy, searched = (llm.transcribe(sound, beam_size=n, **QUICK).segments[0] for n in (1, 5))
    assert searched.avg_logprob > greedy.avg_logprob


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (SMOL, AutoModelForCausalLM),
        ("google/flan-t5-small", AutoModelForSeq2SeqLM),
        ("openai/whisper-tiny", AutoModelForSpeechSeq2Seq),
    ],
)
@pytest.mark.slow
def test_real_models_equal_transformers(make_llm, name, kind):
    llm, model = (
        make_llm(downloaded(name), dtype="float32"),
        kind.from_pretrained(name, dtype="float32"),
    )
    search = {"num_beams": 4, "max_new_tokens": 24, "length_penalty": 1.0}
    params = SamplingParams(**BEAMS, max_tokens=24, length_penalty=1.0)
    if "whisper" in name:
        sound = real_speech("1688-142285-0002.flac")
        prompt = encoder_decoder.audio_prompt((sound, RATE))
        features = AutoProcessor.from_pretrained(name)(sound, return_tensors="pt").input_features
        expected = model.generate(features, language="en", **search)[0].tolist()
        params = params.replace(bad_token_ids=model.generation_config.suppress_tokens)
    else:
        prompt = llm.tokenizer.encode("Write a short story about a lighthouse and its keeper.")
        expected = model.generate(torch.tensor([prompt]), **search)[0].tolist()
        expected = expected[1 if llm.is_encoder_decoder else len(prompt) :]
    found = llm.generate(prompt, params).outputs[0].token_ids
    assert len(found) > 5
    assert expected in (found, found[:-1] if "whisper" in name else None)
