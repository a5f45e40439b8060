"""`echoic bench` and `echoic eval`. What they count is tested; how fast they run is not."""

import json
import math
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from echoic.measure.tasks import Problem, final_number, gsm8k

from support.commands import echoic
from support.data import data_file, downloaded
from support.encoder_decoder import POSITIONS, save_model
from support.models import BOS
from support.runs import per_step


def write_lines(path, *records):
    path.write_text("\r\n\r\n".join(map(json.dumps, records)), encoding="utf-8-sig")
    return path


def test_bench_reports_each_case_beside_its_limit(tiny):
    flags = (
        "--prefill",
        "40,90",
        "--depth",
        100,
        "--batch",
        3,
        "--output-tokens",
        4,
        "--repeats",
        1,
    )
    report = json.loads(echoic("bench", tiny, *flags, "--json").stdout)
    names = ["prefill 40", "prefill 90", "decode at depth 100", "decode at depth 8, 3 streams"]
    assert [result["name"] for result in report["results"]] == names
    assert all(result["share_of_limit"] > 0 for result in report["results"])
    assert report["peak_memory_bytes"] > report["weight_bytes"]
    assert names[2] in echoic("bench", tiny, *flags, "--disable-kv-cache-reuse").stdout


@pytest.mark.parametrize(("name", "length"), [("t5", 512), ("whisper", POSITIONS)])
def test_bench_times_an_encoder_and_its_decoder_apart(tmp_path, name, length):
    save_model(name, tmp_path)
    flags = ("--output-tokens", 4, "--repeats", 1)
    results = json.loads(echoic("bench", tmp_path, *flags, "--json").stdout)["results"]
    decode = f"decode behind {length}"
    assert [r["name"] for r in results] == [f"encode {length}", decode, f"{decode}, 16 streams"]
    assert [bool(result["share_of_limit"]) for result in results] == [False, True, True]
    refusal = echoic("bench", tmp_path, *flags, "--disable-kv-cache-reuse", status=1)
    assert "must stay cached" in refusal.stderr


def test_bench_runs_a_workload(tiny, tmp_path):
    ids = {"task_id": 0, "input_ids": [7] * 50, "prompt": "unused", "output_tokens": 5}
    text = {"task_id": 1, "prompt": "abc", "output_tokens": 1}
    flags = ("--dataset", write_lines(tmp_path / "work", ids, ids, text), "--concurrency", 2)
    summary = json.loads(echoic("bench", tiny, *flags, "--json").stdout)["workload"]
    assert (summary["requests"], summary["output_tokens"], summary["hit_rate"]) == (3, 11, 49 / 104)
    assert "p99" in echoic("bench", tiny, *flags).stdout
    write_lines(tmp_path / "work", ids, {"prompt": "a"})
    assert "line 3: output_tokens" in echoic("bench", tiny, *flags, status=1).stderr


def test_perplexity_equals_transformers(tiny, tmp_path):
    text = "Some text.\nMore text, to fill a second piece."
    (tmp_path / "text").write_text(text, encoding="utf-16", newline="\r\n")
    flags = ("--data", tmp_path / "text", "--context", 31, "--dtype", "float32", "--json")
    result = json.loads(echoic("eval", tiny, "perplexity", *flags).stdout)
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    pieces = [torch.tensor([[BOS, *piece.encode()]]) for piece in (text[:30], text[30:])]
    loss = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in pieces)
    assert result["scored_tokens"] == len(text)
    assert result["perplexity"] == pytest.approx(math.exp(loss / len(text)), rel=1e-5)


@pytest.mark.parametrize(
    ("text", "number"),
    [("2 + 3 #### 1,250 or 7", "1250"), ("so -$4.50.", "-4.5"), ("10-3", "3"), ("1, 2,3", "3")],
)
def test_the_final_number(text, number):
    assert final_number(text) == Decimal(number)


def test_gsm8k_keeps_its_examples_out_of_the_score(tiny, tmp_path):
    problems = [{"question": f"What is {n}?", "answer": f"#### {n}"} for n in range(3)]
    flags = ("--data", write_lines(tmp_path / "data", *problems), "--max-tokens", 4)
    result = json.loads(echoic("eval", tiny, "gsm8k", *flags, "--shots", 1, "--json").stdout)
    assert (result["problems"], len(result["replies"])) == (2, 2)
    assert "--context" in echoic("eval", tiny, "gsm8k", *flags, "--context", 9, status=2).stderr


@pytest.mark.slow
def test_gsm8k_answers_are_equal_with_and_without_chunked_context(make_llm):
    lines = data_file("prompts/gsm8k_test.jsonl").read_text().splitlines()
    problems = [Problem.from_fields(json.loads(line)) for line in lines[:14]]
    chunked = make_llm(downloaded(), max_num_tokens=50)
    whole = make_llm(downloaded(), enable_chunked_prefill=False)
    results = [
        gsm8k(llm, problems[2:], problems[:2], 96, progress=False) for llm in (chunked, whole)
    ]
    assert results[0] == results[1]
    assert any(final_number(reply) is not None for reply in results[0]["replies"])
    largest = [max(per_step(llm.get_stats(), "numCtxTokens")) for llm in (chunked, whole)]
    assert largest[0] <= 50 < largest[1]


def test_bench_refuses_to_report_work_that_it_did_not_do(tiny, tmp_path):
    work = write_lines(tmp_path / "work", {"input_ids": [1], "output_tokens": 2000})
    assert "1023 of its 2000" in echoic("bench", tiny, "--dataset", work, status=1).stderr
    assert "2 of 16" in echoic("bench", tiny, "--batch", 16, "--max-batch-size", 2, status=1).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands the figure down")
def test_peak_memory_is_not_the_parents():
    ballast = np.ones(400_000_000, np.uint8)
    script = "from echoic.measure.limits import peak_memory; print(peak_memory())"
    assert 0 < int(subprocess.check_output([sys.executable, "-c", script])) < ballast.nbytes
