"""Batch jobs' files: journals, Parquet, and what an overwritten file keeps."""

import json
import shutil
import signal
import subprocess
import tracemalloc

import pytest

from echoic import ConfigError
from echoic.batch import parquet
from echoic.batch.disk_list import DiskList
from echoic.batch.files import write_records
from echoic.batch.journal import model_version
from echoic.batch.running import run_job

from support.commands import COMMAND, echoic
from support.server import until


@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_an_interrupted_job_resumes(tmp_path, name, grows):
    lines, asked, output = [(n + 1, {"prompt": str(n)}) for n in range(6)], [], tmp_path / name

    def attempt(stop, identity="same"):
        def run(jobs):
            jobs = list(jobs)
            asked.append([place for place, _ in jobs])
            for place, fields in reversed(jobs):
                if place == stop:
                    raise KeyboardInterrupt
                yield place, {"text": fields["prompt"] * 2}

        options = {"source": None, "output": output, "overwrite": False, "grows": grows}
        with DiskList(lines) as rows:
            return run_job(rows, run, identity, **options)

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

    options = {"source": None, "output": output, "overwrite": True, "grows": True}
    with DiskList([(1, {"prompt": "a"})]) as rows:
        run_job(rows, run, None, **options)
    assert b"new" in output.read_bytes()
    assert output.stat().st_mode & 0o777 == 0o600


def test_the_same_command_resumes_a_killed_job(tiny, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    rows = [{"prompt": str(n), "max_tokens": 1 if n % 3 == 0 else 900, "id": n} for n in range(12)]
    source.write_text("\n".join(json.dumps(row | {"n": 16}) for row in rows))
    arguments = ["generate", tiny, "--input", source, "--output", output]
    arguments += ["--ignore-eos", "--temperature", "1"]  # Without a seed, a repeat would differ.
    with subprocess.Popen([*COMMAND, *arguments]) as process:
        until(lambda: output.exists() and output.read_text().count("\n") >= 4)
        process.send_signal(signal.SIGSTOP)
        try:
            assert "another job is writing" in echoic(*arguments, status=1).stderr
        finally:
            process.kill()
    before = output.read_text().split("\n")[:4]
    assert "resuming: " in echoic(*arguments).stderr
    after = output.read_text().split("\n")[:-1]
    assert [json.loads(line)["id"] for line in after] == list(range(12))
    assert set(before) <= set(after)
    assert sorted(tmp_path.iterdir()) == [source, output]
    assert "exists" in echoic(*arguments, status=1).stderr


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet", "/dev/null"])
def test_rows_and_results_stay_out_of_memory(tmp_path, name):
    def peak(count):
        def run(jobs):
            return ((place, {"text": fields["prompt"]}) for place, fields in jobs)

        options = {"source": None, "output": tmp_path / name, "overwrite": True, "grows": True}
        tracemalloc.start()
        with DiskList((n, {"prompt": f"{n:2000}"}) for n in range(count)) as rows:
            run_job(rows, run, None, **options)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)  # Imports.
    assert peak(6000) - peak(2500) < 3500 * 200


def test_a_parquet_column_takes_the_type_of_all_its_groups(tmp_path, monkeypatch):
    import pyarrow.parquet

    monkeypatch.setattr(parquet, "_GROUP_ROWS", 1)
    rows = [
        {"a": 1, "b": 1, "c": None, "d": 2**60 + 1, "e": {"x": 1}},
        {"a": 0.5, "b": "x", "c": [1], "d": 0.5, "e": {"y": "z"}, "late": True},
    ]
    write_records(tmp_path / "out", rows, True)
    assert pyarrow.parquet.read_table(tmp_path / "out").to_pydict() == {
        "a": [1.0, 0.5],
        "b": ["1", '"x"'],
        "c": [None, [1]],
        "d": [str(2**60 + 1), "0.5"],
        "e": [{"x": 1, "y": None}, {"x": None, "y": "z"}],
        "late": [None, True],
    }
