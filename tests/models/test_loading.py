"""Checkpoints that are missing, damaged, unsupported or only cached."""

import json
import shutil
import subprocess
import sys
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors import SafetensorError, deserialize
from safetensors.torch import load_file, save_file

from echoic import LLM, CheckpointError
from echoic.loading.safetensors import SafetensorsFile

from support.commands import echoic
from support.hub import mirror
from support.models import edit_json, tokens
from support.runs import context_logits


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def refused(model, message, **settings):
    with pytest.raises(CheckpointError, match=message):
        LLM(model, **settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),  # Known fault: poisoned hits.
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "novel"}}, "novel"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 9}, "sliding_window"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 1}, "no place for .*layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 96}, r"\[100, 72\].*\[96, 72\]"),
    ],
)
def test_unsupported_configs(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    refused(folder, message)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["model.gguf"], "GGUF"),
        (["adapter_config.json", "adapter_model.safetensors"], "adapter"),
        (["config.json", "pytorch_model.bin"], "pickled"),
        (["config.json"], "no model.safetensors"),
        ([], "no config.json"),
    ],
)
def test_other_formats(tiny, tmp_path, names, message):
    for name in names:
        shutil.copy(tiny / "config.json", tmp_path / name)
    refused(tmp_path, message, skip_tokenizer_init=True)


def test_paths_that_are_no_model(tiny, tmp_path):
    refused(str(tmp_path / "nowhere"), "no folder")
    refused("model.gguf", "no file model.gguf")
    refused(tiny / "config.json", "give the folder")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("keep", [0, 5, 100, -9])
def test_truncated_files(folder, name, keep):
    (folder / name).write_bytes((folder / name).read_bytes()[:keep])
    refused(folder, name)


@pytest.mark.parametrize(
    ("tensors", "size", "valid"),
    [
        ([([1], 4, 8), ([0], 4, 4), ([], 0, 4)], 8, True),
        ([([1], 0, 4), ([1], 0, 4)], 4, False),
        ([([1], 4, 8)], 8, False),
        ([([1], 0, 4)], 8, False),
        ([([-1, -1], 0, 4)], 4, False),
        ([([1.5], 0, 4)], 4, False),
        ([([1e999], 0, 4)], 4, False),
    ],
)
def test_the_reader_accepts_what_safetensors_does(tmp_path, tensors, size, valid):
    entries = [{"dtype": "F32", "shape": shape, "data_offsets": ends} for shape, *ends in tensors]
    header, path = json.dumps(dict(enumerate(entries))).encode(), tmp_path / "file"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(size))
    if valid:
        assert SafetensorsFile(path).tensors.keys() == dict(deserialize(path.read_bytes())).keys()
        return
    with pytest.raises(SafetensorError):
        deserialize(path.read_bytes())
    with pytest.raises(CheckpointError, match="damaged"):
        SafetensorsFile(path)


def test_a_missing_shard(folder):
    (folder / "model.safetensors").unlink()
    index = {"weight_map": {"a": "model-00002-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(folder, "no model-00002-of-00002")


def test_fp8_tensors(folder):
    edit_tensors(folder, **{"lm_head.weight": torch.zeros(300, 72, dtype=torch.float8_e4m3fn)})
    refused(folder, "FP8")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_editors_save_them(make_llm, llm, folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert make_llm(folder).generate("é").outputs == llm.generate("é").outputs


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    def gated(*arguments, **options):
        response = Mock(headers={}, status_code=401)
        raise huggingface_hub.errors.GatedRepoError("gated", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", gated)
    refused("owner/gated", "hf auth login")


def cache_model(folder, cache):
    repository = cache / "models--owner--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("a" * 40)
    return shutil.copytree(folder, repository / "snapshots" / ("a" * 40))


def test_offline_a_model_needs_no_optional_file(make_llm, llm, tiny, tmp_path, monkeypatch):
    (cache_model(tiny, tmp_path) / "generation_config.json").unlink()
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="no generation_config.json in the cache"):
        assert make_llm("owner/tiny").generate("x").outputs == llm.generate("x").outputs
    assert not list(tmp_path.glob("*/.no_exist"))


@pytest.mark.parametrize(
    ("variable", "value"),
    [("HF_HUB_CACHE", "$DISK/hub"), ("HUGGINGFACE_HUB_CACHE", "$DISK/hub"), ("HF_HOME", "${DISK}")],
)
def test_a_cached_model_needs_no_network_and_no_pytorch(
    tiny, tmp_path, monkeypatch, variable, value
):
    cache_model(tiny, tmp_path / "hub")
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DISK", str(tmp_path))
    monkeypatch.setenv(variable, value)
    script = (
        "import sys; sys.modules.update(huggingface_hub=None, torch=None, transformers=None)\n"
        "import echoic; echoic.LLM('owner/tiny').chat([{'role': 'user', 'content': 'x'}])"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("fails_first", [False, True])
def test_named_chat_templates_are_downloaded(make_llm, folder, tmp_path, monkeypatch, fails_first):
    name, snapshot = "additional_chat_templates/short.jinja", cache_model(folder, tmp_path)
    (snapshot / "tokenizer_config.json").unlink()
    (folder / name).parent.mkdir()
    (folder / name).write_text("brief")

    def download(model, file, **options):
        if not (folder / file).exists():
            response = Mock(headers={}, status_code=404)
            raise huggingface_hub.errors.HfHubHTTPError("missing", response=response)
        (snapshot / file).parent.mkdir(exist_ok=True)
        return shutil.copy(folder / file, snapshot / file)

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    entries = [Mock(path=own, size=1) for own in ("README.md", name)]
    listing = Mock(side_effect=[TimeoutError()] * fails_first + [entries])
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", listing)
    if fails_first:
        with pytest.warns(UserWarning, match="until it can be listed: TimeoutError"):
            make_llm("owner/tiny")
    messages = [{"role": "user", "content": "x"}]
    for _ in "12":
        llm = make_llm("owner/tiny")
        assert llm.apply_chat_template(messages, chat_template="short") == "brief"
    assert listing.call_count == 1 + fails_first


def test_dummy_weights_need_only_a_config(make_llm, tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    first, second = (
        context_logits(make_llm(tmp_path, load_format="dummy"), tokens(9)) for _ in "12"
    )
    assert np.array_equal(first, second)
    assert 0.1 < first.std() < 10


def test_the_fingerprint_follows_what_changes_bits(make_llm, llm, folder, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    same = make_llm(
        folder, num_threads=3, max_num_tokens=5, kv_cache_config={"tokens_per_block": 16}
    )
    assert same.fingerprint == llm.fingerprint
    others = [
        make_llm(quantization="int8"),
        make_llm(quantization="int4"),
        make_llm(dtype="float32"),
        make_llm(kv_cache_config={"max_attention_window": [9]}),
    ]
    edit_tensors(folder, **{"model.norm.weight": torch.ones(72, dtype=torch.bfloat16)})
    others.append(make_llm(folder))
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    others.append(make_llm(folder))
    assert len({other.fingerprint for other in (llm, *others)}) == 7


def test_a_first_download_from_a_mirror_with_plain_404s(tiny, tmp_path, monkeypatch):
    with mirror(monkeypatch, tmp_path) as hub:
        hub.add("owner/tiny", tiny)
        hub.lists, weights = False, hub.models["owner/tiny"].pop("model.safetensors")
        assert "no model.safetensors" in echoic("generate", "owner/tiny", "x", status=1).stderr
        hub.models["owner/tiny"]["model.safetensors"] = weights
        first = echoic("generate", "owner/tiny", "x", "--max-tokens", 5).stdout
        assert any(path.endswith("chat_template.jinja") for path in hub.requests)
        hub.requests.clear()
        assert echoic("generate", "owner/tiny", "x", "--max-tokens", 5).stdout == first
    assert hub.requests == []


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json"])
def test_a_cached_model_starts_while_the_hub_is_down(make_llm, tiny, tmp_path, monkeypatch, name):
    (cache_model(tiny, tmp_path) / name).unlink()
    download = Mock(side_effect=ConnectionError("no route"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", Mock(return_value=[]))
    for starts in (1, 2):
        with pytest.warns(UserWarning, match="no route") as warned:
            assert make_llm("owner/tiny").generate("x").finished
        assert any(f"no {name} in the cache" in str(warning.message) for warning in warned)
        assert download.call_count == starts
    assert not list(tmp_path.glob("*/.no_exist"))


def test_a_number_that_python_refuses_names_its_file(tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": %s}' % ("1" * 5000))
    refused(tmp_path, r"config\.json is not valid JSON")
