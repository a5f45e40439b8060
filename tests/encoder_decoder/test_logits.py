"""Encoder-decoder models against `transformers`."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
    WhisperFeatureExtractor,
)

from echoic import SamplingParams
from echoic.inputs.audio.samples import read_audio
from echoic.measure.accuracy import mean_kl
from echoic.models.loader import Model

from support.data import data_file, downloaded
from support.encoder_decoder import MODELS, START, audio_prompt, clip, request
from support.models import edit_json, tokens
from support.runs import exact


@torch.no_grad()
def reference(model, output, prefix, **inputs):
    ids = torch.tensor([prefix + output.outputs[0].token_ids[:-1]])
    return (
        model(**inputs, decoder_input_ids=ids, use_cache=False).logits[0, len(prefix) - 1 :].numpy()
    )


@pytest.mark.parametrize("name", ["t5", "flan-t5", "bart"])
@pytest.mark.parametrize("length", [1, 33, 300])
@pytest.mark.every_backend(quick=["33-flan"])
def test_text_models(make_llm, saved_models, name, length, interpreted):
    model, folder = saved_models[name]
    params = exact(max_tokens=4 if interpreted else 140, temperature=1, seed=0)
    output = make_llm(folder).generate(tokens(length), params)
    assert output.prompt_token_ids == tokens(length)
    expected = reference(model, output, [START], input_ids=torch.tensor([tokens(length)]))
    assert np.abs(output.outputs[0].generation_logits - expected).max() < 1e-3


@pytest.mark.parametrize("name", ["whisper", "whisper, 128 mels"])
@pytest.mark.parametrize("seconds", [0.01, 1.3, 3.0])
@pytest.mark.every_backend
def test_whisper(make_llm, saved_models, name, seconds):
    model, folder = saved_models[name]
    samples = clip(0, seconds)
    output = make_llm(folder).generate(audio_prompt((samples, 16_000), tokens(35)), exact())
    extractor = WhisperFeatureExtractor(feature_size=model.config.num_mel_bins, chunk_length=3)
    features = extractor(samples, sampling_rate=16_000, return_tensors="pt").input_features
    expected = reference(model, output, tokens(35), input_features=features)
    assert np.abs(output.outputs[0].generation_logits - expected).max() < 1e-3


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.every_backend
def test_activations_past_fp16(make_llm, saved_models, tmp_path, name):
    model = AutoModelForSeq2SeqLM.from_pretrained(saved_models[name][1])
    for label, weight in model.named_parameters():
        if any(part in label for part in ("wi.weight", "wo.weight", "fc1.weight", "fc2.weight")):
            weight.data *= 1000
    model.half().float().save_pretrained(tmp_path)
    llm = make_llm(tmp_path, dtype="float16", skip_tokenizer_init=True)
    output = llm.generate(tokens(20), exact())
    expected = reference(model, output, [START], input_ids=torch.tensor([tokens(20)]))
    assert mean_kl(expected, output.outputs[0].generation_logits) < 1e-3


def test_bart_starts_with_its_forced_token(make_llm, saved_models, tmp_path):
    folder = shutil.copytree(saved_models["bart"][1], tmp_path / "model")
    edit_json(folder / "generation_config.json", forced_bos_token_id=7)
    assert make_llm(folder).generate("text").outputs[0].token_ids[0] == 7


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_real_t5(make_llm, name):
    text = "translate English to German: The house is wonderful, and the garden is large."
    output = make_llm(downloaded(name)).generate(text, exact(max_tokens=30, ignore_eos=False))
    assert output.prompt_token_ids == AutoTokenizer.from_pretrained(name)(text).input_ids
    assert output.outputs[0].text.startswith("Das Haus")
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    expected = reference(model, output, [0], input_ids=torch.tensor([output.prompt_token_ids]))
    assert mean_kl(expected, output.outputs[0].generation_logits) <= 1e-6


def test_real_whisper(make_llm):
    path, name = data_file("speech/1089-134686-0000.flac"), downloaded("openai/whisper-tiny")
    params = exact(max_tokens=100, ignore_eos=False)
    output = make_llm(name).generate(audio_prompt(path), params)
    assert output.prompt_token_ids == [50258, 50259, 50359, 50363]
    assert "dinner" in output.outputs[0].text
    samples = np.concatenate(list(read_audio(path, "it")))
    features = WhisperFeatureExtractor()(samples, sampling_rate=16_000, return_tensors="pt")
    model = AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    expected = reference(model, output, output.prompt_token_ids, **features)
    assert mean_kl(expected, output.outputs[0].generation_logits) <= 1e-6
    assert (
        "dinner"
        in make_llm(name, quantization="int8").generate(audio_prompt(path), params).outputs[0].text
    )


def test_whisper_declares_an_encoder_and_needs_no_weights_to_say_so(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "whisper"}))
    model = Model(tmp_path, None, dummy=True)
    assert (model.encoder.positions, model.config.max_positions, model.vision_encoder) == (
        1500,
        448,
        None,
    )
    assert [kind.reach for kind in model.config.rules] == [None] * 4


def test_the_turbo_config_runs_cut_down(make_llm, tmp_path):
    folder = shutil.copytree(
        data_file("configs/whisper-large-v3-turbo-ivrit"),
        tmp_path / "model",
        copy_function=shutil.copyfile,
    )
    edit_json(folder / "config.json", encoder_layers=1, decoder_layers=1)
    output = make_llm(folder, load_format="dummy").generate(
        audio_prompt((clip(), 16_000)), SamplingParams(max_tokens=2)
    )
    assert output.prompt_token_ids == [50258, 50259, 50360, 50364]


@pytest.mark.parametrize("name", MODELS)
def test_int8_stays_close(make_llm, saved_models, name):
    prompt, params = request(name, 0), exact(max_tokens=1)
    full, small = (
        make_llm(saved_models[name][1], quantization=q).generate(prompt, params)
        for q in (None, "int8")
    )
    assert 0 < mean_kl(full.outputs[0].generation_logits, small.outputs[0].generation_logits) < 0.03
