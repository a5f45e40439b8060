"""`LLM.save` and `echoic save`."""

import os
import shutil
import subprocess
import sys

import pytest

from echoic import LLM, CheckpointError, ConfigError, DraftTargetDecodingConfig
from echoic.measure.verify import verify

from support import gguf_files, pinned
from support.commands import echoic
from support.models import edit_json, random_model, tokens
from support.native import SETS
from support.quantized import SCHEMES, save_quantized
from support.runs import assert_all_cold, assert_same, exact

MESSAGES = [{"role": "user", "content": "é"}]
KILLED = """
import os, sys
from echoic import LLM

left = int(sys.argv[3])

def kill(event, arguments):
    global left
    if event in ("open", "os.rename") and str(arguments[0]).startswith(sys.argv[2]):
        if (left := left - 1) < 0:
            os._exit(9)

llm = LLM(sys.argv[1])
sys.addaudithook(kill)
llm.save(sys.argv[2])
"""


@pytest.fixture
def saved(make_llm, tmp_path):
    make_llm(quantization="int4").save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("name", pinned.MODELS)
def test_every_family_keeps_its_bits_and_fingerprint(tmp_path, name):
    source = pinned.save(name, tmp_path / "source")
    for mode in ("bfloat16", "float32", "int4", "int8 KV", "sinks", "dummy"):
        if f"{name}: {mode}" in pinned.RESULTS:
            with LLM(source, device="cpu", **pinned.MODES[mode]) as llm:
                llm.save(tmp_path / mode)
            found = pinned.results(name, tmp_path / mode, "bfloat16")
            assert found == pinned.RESULTS[f"{name}: {mode}"], mode


@pytest.mark.parametrize("kind", ["gguf", "gptq, act-order", "fp8 by block", "int8"])
def test_every_set_saves_the_same_bytes_and_needs_no_source(make_llm, tmp_path, monkeypatch, kind):
    (source := tmp_path / "source").mkdir()
    model, settings = random_model(**gguf_files.WIDE), {}
    if kind == "gguf":
        types = gguf_files.mixed("Q4_K", "Q6_K", "Q5_0", "Q8_0", "IQ4_XS")
        gguf_files.write(source / "model.gguf", *gguf_files.convert("llama", model, types))
    elif kind == "int8":
        pinned.save("qwen3_moe", source)
        settings["quantization"] = kind
    else:
        save_quantized(model, source, *SCHEMES[kind])
    for kernels in SETS:
        monkeypatch.setenv("ECHOIC_KERNELS", kernels)
        (llm := make_llm(source, **settings)).save(tmp_path / kernels)
    expected = llm.chat(MESSAGES, exact())
    shutil.rmtree(source)
    assert len({(tmp_path / own / "packed.safetensors").read_bytes() for own in SETS}) == 1
    for kernels in SETS:
        monkeypatch.setenv("ECHOIC_KERNELS", kernels)
        again = make_llm(tmp_path / "portable")
        assert_same(again.chat(MESSAGES, exact()), expected)
        assert again.fingerprint == llm.fingerprint


def test_it_shares_the_disk_cache_of_its_source(make_llm, saved, tmp_path):
    cache = {"kv_cache_config": {"disk_cache_path": tmp_path / "cache"}}
    (first := make_llm(quantization="int4", **cache)).generate(tokens(70))
    first.shutdown()
    assert make_llm(saved, **cache).generate(tokens(70)).cached_tokens >= 64


def test_a_saved_model_saves_again_verifies_and_drafts(make_llm, cold, saved, tmp_path):
    make_llm(saved).save(again := tmp_path / "again")
    assert all((again / own.name).read_bytes() == own.read_bytes() for own in saved.iterdir())
    assert all(check.passed for check in list(verify(again)))
    drafts = DraftTargetDecodingConfig(max_draft_len=3, speculative_model=again)
    output = make_llm(speculative_config=drafts).generate(tokens(9), exact())
    assert_all_cold(cold, [output], exact())


def test_the_command(tiny, tmp_path):
    folder, request = tmp_path / "a b" / "é", ("x", "--max-tokens", 9)
    assert "saved" in echoic("save", tiny, folder, "--quantization", "int8").stdout
    expected = echoic("generate", tiny, *request, "--quantization", "int8").stdout
    assert echoic("generate", folder, *request).stdout == expected
    assert "not empty" in echoic("save", tiny, folder, status=1).stderr


def test_nothing_is_overwritten(llm, tiny):
    before = {path: path.read_bytes() for path in tiny.iterdir()}
    for target, message in (tiny, "not empty"), (tiny / "config.json", "no folder"):
        with pytest.raises(ConfigError, match=message):
            llm.save(target)
    assert {path: path.read_bytes() for path in tiny.iterdir()} == before


@pytest.mark.parametrize("steps", [1, 3, 7, 12])
def test_a_killed_save_leaves_nothing_that_loads(make_llm, llm, tiny, tmp_path, steps):
    """The process ends before it opens or renames one more file. The last step is the rename."""
    command = sys.executable, "-c", KILLED, tiny, tmp_path, str(steps)
    assert subprocess.run(command).returncode == 9
    with pytest.raises(CheckpointError, match="never ended"):
        LLM(tmp_path)
    llm.save(tmp_path)
    assert make_llm(tmp_path).fingerprint == llm.fingerprint


def test_a_failed_save_leaves_nothing(llm, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ConfigError, match="No space left"):
        llm.save(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("settings", [{"quantization": "int8"}, {"dtype": "float32"}])
def test_settings_that_would_repack_are_refused(saved, settings):
    with pytest.raises(ConfigError, match="was saved with"):
        LLM(saved, **settings)


@pytest.mark.torch
def test_the_torch_back_end_neither_saves_nor_loads(make_llm, saved, tmp_path):
    with pytest.raises(ConfigError, match="cannot save"):
        make_llm(backend="torch").save(tmp_path / "other")
    with pytest.raises(ConfigError, match="torch back end"):
        LLM(saved, backend="torch")


@pytest.mark.parametrize("name", ["packed.safetensors", "tokenizer.json", "generation_config.json"])
def test_a_cut_or_missing_file(saved, name):
    os.truncate(saved / name, (saved / name).stat().st_size - 9)
    for _ in ("cut", "missing"):
        with pytest.raises(CheckpointError, match=name):
            LLM(saved)
        (saved / name).unlink(missing_ok=True)


def test_changed_weights_never_get_the_fingerprint_of_their_source(make_llm, saved):
    data = bytearray((path := saved / "packed.safetensors").read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match=r"packed\.safetensors is damaged"):
        _ = make_llm(saved).fingerprint


def test_a_later_format(saved):
    edit_json(saved / "config.json", echoic={"version": 2})
    with pytest.raises(CheckpointError, match="format 2, and this echoic reads up to 1"):
        LLM(saved)
