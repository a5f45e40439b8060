"""After an update, an engine equals a fresh one with those weights."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from echoic import ConfigError, EchoicError, EngineError

from support import towers, vision
from support.adapters import save_adapter
from support.families import family_model
from support.models import random_model, tokens
from support.runs import Gate, assert_same, exact
from support.speech import QUICK, babble, save_listener
from support.waiting import until

PROMPT, RAW = tokens(70), {"skip_tokenizer_init": True}
NORM = "model.norm.weight"


def trained(model, only=""):
    numbers = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if only in name:
            parameter.data += 0.02 * torch.randn(parameter.shape, generator=numbers)
    return model


def assert_equals_fresh(llm, make_llm, model, folder, **settings):
    model.save_pretrained(folder)
    output = llm.generate(PROMPT, exact(max_tokens=2))
    assert (output.cached_tokens, output.cache_miss.reason) == (0, "new")
    assert_same(output, make_llm(folder, **RAW | settings).generate(PROMPT, exact(max_tokens=2)))


@pytest.mark.every_backend(quick=["qwen2"])
@pytest.mark.parametrize("name", ["qwen2", "gemma2", "gpt_oss", "qwen3_5", "deepseek_v3"])
def test_from_a_folder(make_llm, tmp_path, name):
    (model := family_model(name)).save_pretrained(tmp_path / "old")
    llm = make_llm(tmp_path / "old", **RAW)
    llm.generate(PROMPT, exact(max_tokens=2))
    before = llm.fingerprint
    trained(model).save_pretrained(tmp_path / "old")
    llm.update_weights(tmp_path / "old")
    assert llm.fingerprint != before
    assert_equals_fresh(llm, make_llm, model, tmp_path / "new")


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("tied", [False, True])
def test_from_memory_in_whole_and_in_part(make_llm, tmp_path, quantization, tied):
    model = random_model("qwen2", tie_word_embeddings=tied).bfloat16()
    model.save_pretrained(tmp_path / "0")
    settings = {"quantization": quantization, "dtype": "bfloat16"}
    llm, model = make_llm(tmp_path / "0", **RAW | settings), model.float()
    fingerprints = {llm.fingerprint}
    for number, part in enumerate(["k_proj", "1.mlp.up_proj", "norm", "embed", ""], 1):
        tensors = {k: v for k, v in trained(model, part).state_dict().items() if part in k}
        llm.update_weights(((k, v.numpy()) for k, v in tensors.items()) if number % 2 else tensors)
        assert_equals_fresh(llm, make_llm, model, tmp_path / str(number), **settings)
        fingerprints.add(llm.fingerprint)
    assert len(fingerprints) == 6
    other = make_llm(tmp_path / "0", **RAW | settings)
    other.update_weights(model.named_parameters())
    assert other.fingerprint == llm.fingerprint
    llm.save(tmp_path / "saved")
    assert_same(*(own.generate(PROMPT, exact()) for own in (make_llm(tmp_path / "saved"), llm)))


@pytest.mark.parametrize("name", ["qwen2_vl", "gemma3, pictures"])
def test_a_state_dict_nests_a_tower_and_a_body_otherwise(make_llm, tmp_path, name):
    is_tower = name in towers.MODELS
    save = towers.save_tower_model if is_tower else vision.save_vision_model
    model, _ = (save(name, tmp_path / own) for own in ("old", "new"))
    llm, tensors = make_llm(tmp_path / "old"), trained(model).state_dict()
    llm.update_weights(tensors)
    model.save_pretrained(tmp_path / "new")
    prompt = vision.prompt(towers.placeholder(name) if is_tower else "<image>", vision.picture())
    assert_same(*(own.generate(prompt, exact()) for own in (llm, make_llm(tmp_path / "new"))))
    wrong = next(own for own in tensors if ".vis" in own)
    with pytest.raises(ValueError, match="has no tensor"):
        llm.update_weights(tensors | {f"{wrong}s": tensors[wrong]})


def test_the_disk_and_adapters_follow(make_llm, tmp_path):
    lora, _ = save_adapter(model := random_model(), tmp_path / "adapter")
    llm = make_llm(kv_cache_config={"disk_cache_path": tmp_path / "cache"})
    llm.generate([PROMPT] * 2, lora_request=[None, lora])
    llm.update_weights(trained(model).bfloat16().state_dict())
    assert_equals_fresh(
        llm, make_llm, model, tmp_path / "new", tokenizer=llm.tokenizer, skip_tokenizer_init=False
    )
    fresh = make_llm(tmp_path / "new", tokenizer=llm.tokenizer)
    assert_same(*(own.generate(PROMPT, exact(), lora_request=lora) for own in (llm, fresh)))
    llm.shutdown()
    llm = make_llm(kv_cache_config={"disk_cache_path": tmp_path / "cache"})
    llm.update_weights(model.state_dict())
    assert llm.generate(PROMPT).cached_tokens == 64


@pytest.mark.parametrize("ends", [False, True])
def test_no_request_spans_two_versions(llm, cold, ends):
    gate, change, old = Gate(), {NORM: np.full(72, 2, np.float32)}, cold.generate(PROMPT, exact())
    first = llm.generate_async(PROMPT, exact(logits_processor=gate))
    gate.wait()
    with ThreadPoolExecutor(2) as pool:
        update = pool.submit(llm.update_weights, change)
        until(lambda: llm._client._loop._inbox.qsize())
        later, aborted = (llm.generate_async(PROMPT, exact()) for _ in "ab")
        aborted.abort()
        if ends:
            pool.submit(llm.shutdown)
            until(lambda: llm._client._loop._closed)
        gate.allow()
        assert aborted.result().outputs[0].finish_reason == "cancelled"
        if ends:
            assert isinstance(update.exception(), EngineError)
            assert later.result().outputs[0].finish_reason == "cancelled"
            return
        update.result()
    cold.update_weights(change)
    assert_same(first.result(), old)
    assert_same(later.result(), cold.generate(PROMPT, exact()))
    assert later.outputs != first.outputs


def test_a_bad_update_changes_nothing(make_llm, tmp_path):
    random_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    random_model(rms_norm_eps=0.1, tie_word_embeddings=True).save_pretrained(tmp_path / "other")
    llm, table = make_llm(tmp_path, **RAW), np.ones((300, 72), np.float32)
    before, fingerprint = llm.generate(PROMPT, exact()), llm.fingerprint
    good = {"model.embed_tokens.weight": table}
    for bad, message in [
        (good | {"model.nrom.weight": table[0]}, "no tensor model.nrom.weight; did you mean"),
        (good | {NORM: table}, r"shape \[300, 72\], and the model's is \[72\]"),
        *((good | {NORM: table[0] * own}, "NaN or infinity") for own in (np.nan, -np.inf)),
        (good | {NORM: torch.full([72], torch.inf).bfloat16()}, "NaN or infinity"),
        (good | {NORM: np.ones(72, int)}, "floats, not int64"),
        (good | {"lm_head.weight": 2 * table}, "two values"),
        (tmp_path / "other", "another config"),
        (tmp_path / "none", "no folder"),
        ({}, "none of the tensors"),
        ([table], "pairs"),
        (None, "a folder"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            llm.update_weights(bad)
        assert isinstance(caught.value, EchoicError)
    after = llm.generate(PROMPT, exact())
    assert_same(after, before)
    assert (after.cached_tokens, llm.fingerprint) == (69, fingerprint)
    llm.save(tmp_path / "saved")
    with pytest.raises(ConfigError, match="is a saved model"):
        make_llm(tmp_path / "saved").update_weights(good)


def test_a_transcription_ends_first(make_llm, tmp_path):
    llm, gate = make_llm(save_listener(tmp_path)), Gate()
    job = llm.transcribe_async((babble(5), 16_000), on_progress=gate, **QUICK)
    gate.wait()
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(llm.update_weights, tmp_path)
        until(llm._client._gate._entry.locked)
        with pytest.raises(TimeoutError):
            update.result(0.3)
        gate.allow()
        update.result()
    assert job.result(5).duration == 5
