"""Which files a name stands for, on the disk and on the Hub, and `echoic models`."""

import json
import shutil

import numpy as np
import pytest

from echoic import LLM, CheckpointError, ConfigError
from echoic.backends.cpu import packing
from echoic.loading import repository
from echoic.loading.gguf.locate import find_gguf, list_models, matches, tag_of
from echoic.settings.machine import memory_with_swap

from support.commands import echoic
from support.gguf_files import WIDE, convert, family_model, mixed, write
from support.hub import mirror
from support.models import edit_json, tokens
from support.runs import context_logits

REPOSITORY = "owner/tiny-GGUF"
PARTS = [f"Q8_0/tiny-Q8_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("files"), family_model("llama", **WIDE)
    write(folder / "tiny-Q4_K_M.gguf", *convert("llama", model, mixed("Q4_K")))
    converted = convert("llama", model, mixed("Q8_0"))
    write(folder / "whole.bin", converted[0] | {"general.alignment": 256}, converted[1])
    (folder / "Q8_0").mkdir()
    write(folder / "Q8_0" / "tiny-Q8_0.gguf", *converted, split_max_tensors=8)
    return folder


@pytest.fixture
def folder(files, tmp_path):
    return shutil.copytree(files, tmp_path / "é [1]")


@pytest.fixture
def hub(files, tiny, tmp_path, monkeypatch):
    with mirror(monkeypatch, tmp_path / "hub") as server:
        server.add(REPOSITORY, files)
        server.add("owner/tiny", tiny)
        yield server


def listed():
    return {own["model"]: own for own in json.loads(echoic("models", "list", "--json").stdout)}


def test_a_file_a_folder_a_tag_and_parts(make_llm, folder):
    def logits(name):
        return context_logits(make_llm(name), tokens(9))

    for name in ("._tiny-Q4_K_M.gguf", "Q8_0/._other.gguf"):
        (folder / name).write_bytes(b"what macOS leaves")
    for name in (folder / PARTS[0], folder / PARTS[2], folder / "Q8_0", f"{folder}/Q8_0:q8_0"):
        assert np.array_equal(logits(name), logits(folder / "whole.bin"))
    assert np.array_equal(logits(folder), logits(folder / "tiny-Q4_K_M.gguf"))
    with pytest.raises(CheckpointError, match=r"no file in Q2_K.* it has Q4_K_M"):
        LLM(f"{folder}:Q2_K")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda parts: parts[1].unlink(), "00002-of-00003.gguf is missing"),
        (lambda parts: shutil.copy(parts[2], parts[1]), "00002-of-00003.gguf is part 3 of 3"),
        (lambda parts: parts[2].write_bytes(parts[2].read_bytes()[:-99]), "00003.gguf is trunc"),
    ],
)
def test_a_bad_part(folder, change, message):
    change([folder / name for name in PARTS])
    with pytest.raises(CheckpointError, match=message):
        LLM(folder / PARTS[0])


def test_tags():
    names = ["m-Q4_K.gguf", "m.q4_k_m.gguf", "m-IQ4_XS.gguf", "m-UD-Q4_K_M.gguf", "m-BF16.gguf"]
    others = ["m-F16-LoRA.gguf", "m-Q4_K-vocab.gguf"]
    models = list_models([*names, *PARTS, "mmproj-F16.gguf", "README.md", *others])
    tags = ["Q4_K", "q4_k_m", "IQ4_XS", "UD-Q4_K_M", "BF16", "Q8_0"]
    assert [matches(models, tag) for tag in tags] == [[name] for name in (*names, PARTS[0])]
    assert [tag_of(name, models) for name in (*names, PARTS[0])] == tags
    assert matches(models, "F16") == matches(models, "Q4") == []


def test_a_tag_downloads_only_its_files_and_only_once(hub, files):
    request = "x", "--max-tokens", 5
    expected = echoic("generate", files / "whole.bin", *request).stdout
    assert echoic("generate", f"{REPOSITORY}:q8_0", *request).stdout == expected
    assert hub.downloads == PARTS
    hub.requests.clear()
    assert echoic("generate", f"{REPOSITORY}:Q8_0", *request).stdout == expected
    assert hub.requests == []
    assert "it has Q8_0, Q4_K_M" in echoic("models", "pull", f"{REPOSITORY}:F16", status=1).stderr


@pytest.fixture
def on_the_hub(tmp_path, monkeypatch):
    """The names of a repository's files. Once it has none, the Hub cannot be reached."""
    names, snapshot = [], tmp_path / "snapshots" / "commit"

    def list_files(*_):
        assert names, "the Hub was asked"
        return dict.fromkeys(names, 0)

    def download(_, name, revision):
        assert name in names
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).touch()
        return snapshot / name

    monkeypatch.setattr(repository, "cached_snapshot", lambda *_: snapshot)
    monkeypatch.setattr(repository, "list_files", list_files)
    monkeypatch.setattr(repository, "download", download)
    return names


def first_tower(tag):
    return [path.name for path in find_gguf(f"{REPOSITORY}:{tag}", None).towers()[:1]]


@pytest.mark.parametrize("towers", [[], ["mmproj.gguf"], ["vision/mmproj.gguf"]])
def test_the_hub_is_asked_for_a_tower_only_once(on_the_hub, towers):
    on_the_hub += ["a-Q8_0.gguf", *towers]
    assert first_tower("Q8_0") == ["mmproj.gguf"] * len(towers)
    on_the_hub.clear()
    assert first_tower("Q8_0") == ["mmproj.gguf"] * len(towers)


def test_each_model_of_a_repository_gets_its_own_tower(on_the_hub):
    on_the_hub += ["a-Q8_0.gguf", "b-Q8_0.gguf", "mmproj-a-F16.gguf", "mmproj-b-F16.gguf"]
    for name in "abab":
        assert first_tower(f"{name}-Q8_0.gguf") == [f"mmproj-{name}-F16.gguf"]


def test_a_tower_that_is_named_after_another_model_is_left_to_it(tmp_path):
    models = {"seer-4b-Q8_0.gguf": 1, "seer-4b.f16.gguf": 1, "poet-4b-Q8_0.gguf": 0}
    for name in (*models, "mmproj-seer-4b-F16.gguf"):
        (tmp_path / name).touch()
    assert {name: len(find_gguf(tmp_path / name, None).towers()) for name in models} == models


def test_what_macos_leaves_is_no_tower(tmp_path):
    for name in ("a.gguf", "._mmproj-a.gguf"):
        (tmp_path / name).touch()
    assert find_gguf(tmp_path, None).towers() == []


def test_a_mirror_that_cannot_list(hub):
    hub.lists = False
    assert "NAME.gguf" in echoic("models", "pull", f"{REPOSITORY}:Q8_0", status=1).stderr
    echoic("models", "pull", f"{REPOSITORY}:{PARTS[0]}")
    assert hub.downloads == PARTS


def test_pull_list_and_rm(hub):
    hub.models["owner/mamba"] = {"config.json": b'{"architectures": ["MambaForCausalLM"]}'}
    assert "holds no model" in echoic("models", "list").stdout
    for name in (REPOSITORY, f"{REPOSITORY}:Q8_0", "owner/tiny"):
        echoic("models", "pull", name)
    assert "MambaForCausalLM" in echoic("models", "pull", "owner/mamba", status=1).stderr
    hub.requests.clear()
    found, small, large = listed(), f"{REPOSITORY}:Q4_K_M", f"{REPOSITORY}:Q8_0"
    assert {name: (own["weights"], own["runs"], own["fits"]) for name, own in found.items()} == {
        "owner/mamba": (None, False, None),
        "owner/tiny": ("bfloat16", True, True),
        small: ("Q4_K_M", True, True),
        large: ("Q8_0", True, True),
    }
    assert found[large]["bytes"] == sum(len(hub.models[REPOSITORY][name]) for name in PARTS)
    for answer in ("", "n\n"):
        assert "nothing was removed" in echoic("models", "rm", large, input=answer, status=1).stderr
    echoic("models", "rm", large, input="y\n")
    assert "not in the cache" in echoic("models", "rm", large, "--yes", status=1).stderr
    # All have one commit here, as a model and its fork may.
    for name in ("owner/mamba", "owner/tiny"):
        echoic("models", "rm", name, "--yes")
    assert listed() == {small: found[small]}
    assert hub.requests == []


def test_what_cannot_fit_is_not_downloaded(hub, tiny, tmp_path):
    hub.claimed_sizes = {PARTS[1]: 10**15}
    message = echoic("generate", f"{REPOSITORY}:Q8_0", "x", status=1).stderr
    assert "needs 1,000,000.0 GB, and this process may use" in message
    assert f"would fit is {REPOSITORY}:Q4_K_M" in message
    assert hub.downloads == []
    huge = shutil.copytree(tiny, tmp_path / "huge")
    edit_json(huge / "config.json", hidden_size=2**20, intermediate_size=2**22)
    hub.add("owner/huge", huge)
    for command in (("models", "pull", "owner/huge"), ("generate", "owner/huge", "x")):
        assert "this process may use" in echoic(*command, status=1).stderr
    assert "model.safetensors" not in hub.downloads


def test_a_type_without_kernels_counts_at_its_widened_size(hub):
    hub.models[REPOSITORY]["tiny-IQ3_XXS.gguf"] = b""
    hub.claimed_sizes = {"tiny-IQ3_XXS.gguf": memory_with_swap() // 2}
    assert "would fit is" in echoic("models", "pull", f"{REPOSITORY}:IQ3_XXS", status=1).stderr
    assert hub.downloads == []


def test_files_that_share_a_tag_or_cannot_start(hub, tmp_path):
    keys, tensors = convert("llama", family_model("llama"))
    data = write(tmp_path / "a.gguf", keys | {"tokenizer.ggml.pre": "novel"}, tensors).read_bytes()
    hub.models["owner/two-GGUF"] = {"a-F32.gguf": data, "b-F32.gguf": data, "imatrix.gguf": b""}
    assert list_models(hub.models["owner/two-GGUF"]) == ["a-F32.gguf", "b-F32.gguf"]
    for name in "ab":
        pulled = echoic("models", "pull", f"owner/two-GGUF:{name}-F32.gguf", status=1)
        assert "tokenizer=" in pulled.stderr
    assert [own["runs"] for own in listed().values()] == [False, False]
    assert "several files" in echoic("models", "rm", "owner/two-GGUF:F32", "-y", status=1).stderr


def test_a_gguf_file_is_no_tokenizer(tiny, files):
    with pytest.raises(CheckpointError, match=r"the folder that holds tokenizer\.json"):
        LLM(tiny, tokenizer=files / "tiny-Q4_K_M.gguf")


def test_what_cannot_fit_is_not_loaded(make_llm, tiny, files, monkeypatch):
    monkeypatch.setattr(packing, "memory_with_swap", lambda: 400_000)
    with pytest.raises(ConfigError, match=r'need 0.5 MB.* use 0.4 MB; with quantization="int8"'):
        LLM(tiny)
    assert make_llm(tiny, quantization="int8").generate("x").finished
    monkeypatch.setattr(packing, "memory_with_swap", lambda: 1_000_000)
    with pytest.raises(ConfigError, match='with dtype="auto" they would take'):
        LLM(files, dtype="float32")
