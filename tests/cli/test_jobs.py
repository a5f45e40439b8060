"""Batch jobs' files: journals, Parquet, and what an overwritten file keeps."""

import json
import shutil
import subprocess

import pytest

from echoic import ConfigError
from echoic.batch.journal import model_version, run_job

from support.commands import COMMAND


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_an_interrupted_job_resumes(tmp_path, name):
    lines, asked, output = [(n + 1, {"prompt": str(n)}) for n in range(6)], [], tmp_path / name

    def attempt(stop, identity="same"):
        def run(jobs):
            asked.append([place for place, _ in jobs])
            for place, fields in reversed(jobs):
                if place == stop:
                    raise KeyboardInterrupt
                yield place, {"text": fields["prompt"] * 2}

        options = {"source": None, "output": output, "overwrite": False, "resumes": True}
        return run_job(lines, run, identity, **options)

    with pytest.raises(KeyboardInterrupt):
        attempt(2)
    journal = tmp_path / f"{name}.partial"
    journal.write_bytes(journal.read_bytes()[:-3])
    with pytest.raises(ConfigError, match="other input, settings or weights"):
        attempt(None, "other")
    with pytest.raises(KeyboardInterrupt):
        attempt(1)
    assert attempt(None) == 0
    assert asked == [[0, 1, 2, 3, 4, 5], [0, 1, 2, 3], [0, 1]]
    assert list(tmp_path.iterdir()) == [output]
    if name.endswith("parquet"):
        rows = pytest.importorskip("pyarrow.parquet").read_table(output).to_pylist()
    else:
        rows = list(map(json.loads, output.read_text().splitlines()))
    assert rows == [{"prompt": str(n), "line": n + 1, "text": str(n) * 2} for n in range(6)]


def test_parquet_in_one_process_equals_jsonl(tiny, tmp_path):
    import pyarrow.parquet

    rows = [
        {"prompt": "a", "max_tokens": 2, "logprobs": 1, "messages": None, "id": b"\xff"},
        {"prompt": None, "max_tokens": None, "messages": [{"role": "user", "content": "b"}]},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.data")
    command = [*COMMAND, "generate", tiny, "--max-tokens", "3", "--input", tmp_path / "in.data"]
    expected = list(map(json.loads, subprocess.check_output(command).splitlines()))
    subprocess.run([*command, "--output", tmp_path / "out.parquet"], check=True)
    found = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert [row["token_ids"] for row in found] == [row["token_ids"] for row in expected]
    assert [len(row["token_ids"]) for row in found] == [2, 3]
    assert json.loads(found[0]["logprobs"]) == expected[0]["logprobs"]
    assert found[0]["id"] == b"\xff"


def test_a_models_version_follows_its_files_and_no_others(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    first = model_version(str(folder), {})
    (folder / "out.parquet.partial").write_text("a journal")
    assert model_version(str(folder), {}) == first
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\1\1")
    assert model_version(str(folder), {}) != first


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_an_overwritten_file_stays_private(tmp_path, name):
    output = tmp_path / name
    output.write_text("old")
    output.chmod(0o600)

    def run(jobs):
        yield 0, {"text": "new"}

    options = {"source": None, "output": output, "overwrite": True, "resumes": False}
    run_job([(1, {"prompt": "a"})], run, None, **options)
    assert b"new" in output.read_bytes()
    assert output.stat().st_mode & 0o777 == 0o600
