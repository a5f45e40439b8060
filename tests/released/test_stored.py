"""What releases gave and stored still holds. Each check is also shown to notice a fault."""

import json
import shutil

import pytest

from echoic.inputs.vision import images as pictures

from support import pinned, pinned_features, pinned_files
from support.commands import echoic
from support.models import edit_json
from support.native import SETS
from support.pinned import RESULTS

FILES = json.loads((pinned.DATA / "files.json").read_text())
DISK = json.loads((pinned.DATA / "disk.json").read_text())


@pytest.mark.parametrize(  # Before a merge, the kernels' own tests compare the other sets.
    "kernels", [SETS[0], *(pytest.param(own, marks=pytest.mark.slow) for own in SETS[1:])]
)
@pytest.mark.parametrize("name", pinned.MODELS)
def test_bits_and_fingerprints(tmp_path, monkeypatch, name, kernels):
    monkeypatch.setenv("ECHOIC_KERNELS", kernels)
    expected = {m: RESULTS[key] for m in pinned.MODES if (key := f"{name}: {m}") in RESULTS}
    assert expected.keys() >= pinned.MODES.keys() - {"window", "sinks"}
    folder = pinned.save(name, tmp_path)
    assert {mode: pinned.results(name, folder, mode) for mode in expected} == expected


@pytest.mark.parametrize("kernels", SETS)
@pytest.mark.parametrize("name", pinned_files.FILES)
def test_quantized_files(tmp_path, monkeypatch, name, kernels):
    monkeypatch.setenv("ECHOIC_KERNELS", kernels)
    assert pinned_files.results(name, tmp_path) == FILES[name]


def test_a_saved_model_opens():
    assert pinned.results("llama", pinned.DATA / "saved-1", "bfloat16") == RESULTS["llama: int4"]


@pytest.mark.parametrize("kernels", SETS)
def test_embedders_rerankers_and_an_adapter(tmp_path, monkeypatch, kernels):
    monkeypatch.setenv("ECHOIC_KERNELS", kernels)
    found = {n: pinned_features.encoder_results(n, tmp_path / n) for n in pinned_features.ENCODERS}
    found["adapter"] = pinned_features.adapter_results(tmp_path / "adapter")
    assert found == json.loads((pinned.DATA / "features.json").read_text())


def test_every_family_is_pinned():
    from echoic.models.registry import _FAMILIES

    types = {
        model["files"]["config.json"]["model_type"]
        for model in (pinned.MODELS | pinned_features.ENCODERS).values()
    }
    assert types == {model_type for _, model_type, *_ in _FAMILIES}


@pytest.mark.parametrize("name", ["llama-biases-and-yarn", "gemma3", "qwen2_5_vl", "bart"])
def test_the_digest_notices_any_lost_norm_or_bias(tmp_path, name):
    vectors = [key for key, shape in pinned.MODELS[name]["tensors"].items() if len(shape) == 1]
    for lost in vectors:

        def tensor(key, shape, lost=lost):
            return pinned.random_tensor(key, shape) * (key != lost)

        found = pinned.results(name, pinned.save(name, tmp_path, tensor), "float32")
        assert set(found).isdisjoint(RESULTS[f"{name}: float32"]), lost


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "DECODERS", DISK["decoders"])  # They are in a picture's key.
    return shutil.copytree(pinned.DATA / "disk-cache", tmp_path / "cache")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", pinned.DISK_CASES)
def test_a_disk_cache_hits(tmp_path, disk, name):
    _, cached, encoded = DISK[name]
    assert (cached >= 64, encoded) == (True, 0)
    assert pinned.through_disk(name, pinned.save(name, tmp_path / "model"), disk) == DISK[name]


def test_the_disk_cache_misses_under_another_identity(tmp_path, disk, monkeypatch):
    folder = pinned.save("llama", tmp_path / "llama")
    edit_json(folder / "config.json", max_position_embeddings=1025)
    assert pinned.through_disk("llama", folder, disk) == [DISK["llama"][0], 0, 0]
    monkeypatch.setattr(pictures, "DECODERS", "others")
    found = pinned.through_disk("idefics3", pinned.save("idefics3", tmp_path / "idefics3"), disk)
    assert found == [DISK["idefics3"][0], 0, 1]


@pytest.mark.parametrize("job", pinned.JOBS)
def test_a_journal_resumes_its_own_job_alone(tmp_path, monkeypatch, job):
    parquet = pytest.importorskip("pyarrow.parquet")
    monkeypatch.chdir(tmp_path)
    arguments = pinned.job_arguments(job, tmp_path)
    journal = shutil.copy(pinned.DATA / f"journal-{job}.jsonl", tmp_path / "out.parquet.partial")
    stored = dict(map(json.loads, journal.read_text().splitlines()[1:-1]))
    assert "other input, settings" in echoic(*arguments, "--top-k", 5, status=1).stderr
    assert "resuming: 2 of 3" in echoic(*arguments).stderr
    rows = parquet.read_table("out.parquet").to_pylist()
    assert len(rows) == 3
    for place, result in stored.items():
        assert {key: rows[place][key] for key in result} == result
