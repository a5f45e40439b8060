"""Llama 3 8B and every kind of model on a GPU. The shrunk cases try this code without one."""

import json
import math
import os
import sys

import numpy as np
import pytest

from echoic.backends.choice import place
from echoic.measure.accuracy import mean_kl
from echoic.measure.tasks import Problem, final_number, gsm8k, prompt_losses
from echoic.measure.verify import verify
from echoic.sampling_params import SamplingParams

from support import flashinfer_double
from support.data import data_file, downloaded
from support.llama_8b import save_config
from support.models import tokens
from support.runs import assert_same, exact

pytestmark = pytest.mark.torch

SIZES = [
    pytest.param(False, id="8B", marks=pytest.mark.gpu),
    pytest.param(True, id="shrunk", marks=pytest.mark.slow),
]


@pytest.fixture
def backend():
    return "torch"


@pytest.fixture(params=["TRITON", "FLASHINFER"])
def attention(request, shrunk, monkeypatch):
    if request.param == "FLASHINFER" and shrunk:
        monkeypatch.setitem(sys.modules, "flashinfer", flashinfer_double)
    elif request.param == "FLASHINFER":
        pytest.importorskip("flashinfer")
    return request.param


@pytest.mark.parametrize("shrunk", SIZES)
def test_chunked_against_unchunked_context(make_llm, tmp_path, attention, shrunk, record_property):
    folder, scale = save_config(tmp_path, shrunk=shrunk), 32 if shrunk else 2048
    prompts = [tokens(2 * scale + extra, extra) for extra in (-1, 0, 1)]
    prompts.append(prompts[2][: scale + 5] + tokens(9))
    settings = {"load_format": "dummy", "attn_backend": attention}
    params = exact(max_tokens=2 if shrunk else 16)
    whole = {"enable_chunked_prefill": False, "kv_cache_config": {"enable_block_reuse": False}}
    with make_llm(folder, **settings, **whole) as llm:
        expected = [llm.generate(prompt, params) for prompt in prompts]
    with make_llm(folder, **settings, max_num_tokens=scale - 7) as llm:
        outputs = llm.generate(prompts, params)
        assert len(llm.get_stats()) > 6
    assert outputs[3].cached_tokens >= scale + 5
    pairs = list(zip(outputs, expected, strict=True))
    record_property("same bits", all(found.outputs == cold.outputs for found, cold in pairs))
    for found, cold in pairs:
        if attention == "TRITON":
            assert_same(found, cold)
        else:  # FlashInfer is outside the promise. Later rows may follow other tokens.
            first_rows = (output.outputs[0].generation_logits[:1] for output in (cold, found))
            assert mean_kl(*first_rows) < 2e-3


@pytest.mark.parametrize("shrunk", SIZES)
def test_perplexity_and_gsm8k_equal_transformers(make_llm, tiny, attention, shrunk):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tiny if shrunk else os.environ.get("ECHOIC_LLAMA_3_8B")
    if not folder:
        pytest.skip("needs the real weights, in the folder that ECHOIC_LLAMA_3_8B names")
    if shrunk and attention == "FLASHINFER":
        pytest.skip("the small model's heads do not suit FlashInfer")
    text = data_file("text/wikitext-2-test.txt").read_text()[:200_000]
    lines = data_file("prompts/gsm8k_test.jsonl").read_text().splitlines()
    count, shots, length, context = (1, 0, 2, 50) if shrunk else (200, 5, 256, 2048)
    problems = [Problem.from_fields(json.loads(line)) for line in lines[: count + shots]]
    examples, problems = problems[:shots], problems[shots:]
    with make_llm(folder, attn_backend=attention, max_num_tokens=509) as llm:
        ids = llm.tokenizer.encode(text)
        pieces = [ids[n * context : (n + 1) * context] for n in range(min(count, 16))]
        scored = llm.generate(pieces, SamplingParams(max_tokens=0, prompt_logprobs=0))
        loss = np.mean([prompt_losses(output) for output in scored])
        prompts, submit = [], llm._client.submit
        llm._client.submit = lambda sent: (
            prompts.extend(r.spec.prompt for r in sent),
            submit(sent),
        )
        accuracy = gsm8k(llm, problems, examples, length, False)["accuracy"]

    device = place(backend="torch").device
    model = AutoModelForCausalLM.from_pretrained(folder).to(device)
    tokenizer, correct = AutoTokenizer.from_pretrained(folder), 0
    with torch.no_grad():
        rows = torch.tensor(pieces, device=device)[:, None]
        expected_loss = np.mean([model(row, labels=row).loss.item() for row in rows])
    for prompt, problem in zip(prompts, problems, strict=True):
        row = torch.tensor([prompt], device=device)
        reply = model.generate(row, max_new_tokens=length, do_sample=False)[0, len(prompt) :]
        answer = tokenizer.decode(reply, skip_special_tokens=True).partition("Question:")[0]
        correct += final_number(answer) == problem.answer
    # The interpreter rounds bfloat16 towards zero.
    assert math.exp(loss - expected_loss) == pytest.approx(1, abs=0.1 if shrunk else 0.01)
    assert accuracy == pytest.approx(correct / count, abs=0.04)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("model", ["llama", "qwen3_moe", "qwen2_5_vl", "whisper", "flan-t5"])
def test_verify(tmp_path, tiny, model, dtype):
    from support import encoder_decoder, families, vision

    settings = {"device": "cuda", "dtype": dtype, "kv_cache_config": {"max_tokens": 16_384}}
    if model in vision.NAMES:
        vision.save_vision_model(model, tmp_path)
    elif model in encoder_decoder.MODELS:
        encoder_decoder.save_model(model, tmp_path)
    elif model in families.FAMILIES:
        families.family_model(model).save_pretrained(tmp_path)
        settings["skip_tokenizer_init"] = True
    checks = list(verify(tiny if model == "llama" else tmp_path, **settings))
    assert checks
    assert [check for check in checks if not check.passed] == []


@pytest.mark.gpu
def test_real_whisper_hears_what_it_hears_on_the_cpu(make_llm):
    model, clip = downloaded("openai/whisper-tiny"), data_file("speech/jfk.flac")
    texts = [make_llm(model, backend=name).transcribe(clip).text for name in ("cpu", "torch")]
    assert "country" in texts[0]
    assert texts[1] == texts[0]
