"""The commands, run as users run them."""

import json
import signal
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

from echoic import SamplingParams
from echoic.backends.cpu import CpuBackend
from echoic.cli.app import app
from echoic.measure.verify import verify

from support.commands import COMMAND, echoic

SHORT = ("--max-tokens", "6")
LINES = ['{"prompt": "héllo\u2028"}', '{"prompt_token_ids": [1, 2], "id": "b", "max_tokens": 2}']


def answer(llm, *contents):
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return llm.chat(messages, SamplingParams(max_tokens=6)).outputs[0].text


def records(text):
    return [json.loads(line) for line in text.split("\n") if line]


def test_generate_applies_the_template_unless_raw(tiny, llm):
    assert echoic("generate", tiny, "hi", *SHORT).stdout == answer(llm, "hi") + "\n"
    assert echoic("generate", tiny, *SHORT, input="hi\n").stdout == answer(llm, "hi") + "\n"
    raw = llm.generate("hi", SamplingParams(max_tokens=6)).outputs[0].text
    assert echoic("generate", tiny, "hi", "--raw", "--max_tokens=6").stdout == raw + "\n"


@pytest.mark.parametrize(
    ("encoding", "end"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n \r\n"), ("utf-16-be", "\r")],
)
def test_input_files_as_people_save_them(tiny, llm, tmp_path, encoding, end):
    (tmp_path / "in").write_bytes(end.join(LINES).encode(encoding))
    echoic("generate", tiny, "--input", tmp_path / "in", "--output", tmp_path / "out", *SHORT)
    first, second = records((tmp_path / "out").read_text())
    assert first["text"] == answer(llm, "héllo\u2028")
    assert (second["id"], len(second["token_ids"])) == ("b", 2)


def test_bad_lines_are_named_and_the_rest_run(tiny, tmp_path):
    lines = [
        b"{oops",
        b"",
        b'{"prompt": "a", "top_p": 2}',
        b'{"prompt": "\xe9"}',
        b'{"prompt": "a"}',
    ]
    (tmp_path / "in").write_bytes(b"\n".join(lines))
    run = echoic("generate", tiny, "--input", tmp_path / "in", *SHORT, status=1)
    found = [(record["line"], "error" in record) for record in records(run.stdout)]
    assert found == [(1, True), (3, True), (4, True), (5, False)]
    assert "line 3: top_p" in run.stderr


def test_existing_results_are_kept(tiny, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    source.write_text(LINES[0])
    output.write_text("earlier")
    arguments = ("--input", source, "--output", output)
    assert "--overwrite" in echoic("generate", tiny, *arguments, status=1).stderr
    echoic("generate", tmp_path / "no model", *arguments, "--overwrite", status=1)
    assert output.read_text() == "earlier"
    echoic("generate", tiny, *arguments, "--overwrite")
    assert len(records(output.read_text())) == 1


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interruption_loses_no_finished_result(tiny, tmp_path, sent, status):
    source, output = tmp_path / "in", tmp_path / "out"
    slow = {"prompt": "a", "max_tokens": 900, "ignore_eos": True, "n": 200, "temperature": 1}
    source.write_text("\n".join([LINES[1], *[json.dumps(slow)] * 20]))
    process = subprocess.Popen(
        [*COMMAND, "generate", tiny, "--input", source, "--output", output],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not (output.exists() and output.stat().st_size):
        time.sleep(0.01)
    process.send_signal(sent)
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == status
    assert records(output.read_text())[0]["id"] == "b"


def test_flags_win_over_the_config_file(tiny, tmp_path):
    config = tmp_path / "engine.yaml"
    config.write_text("max_seq_len: 900\nkv_cache_config:\n  max_tokens: 32\n")
    arguments = ("generate", tiny, "x" * 40, "--raw", "--config", config, "--tokens-per-block", 16)
    assert "pool holds 32" in echoic(*arguments, status=1).stderr
    assert "holds 20" in echoic(*arguments, "--max-seq-len", 20, status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x", "--temperature", "nan"], "temperature"),
        (["x", "--max-token", "3"], "--max-tokens"),
        ([""], "empty"),
        (["x" * 2000], "1024"),
        (["--input", "no such file"], "no such file"),
        (["x", "--config", sys.executable], "UTF"),
    ],
)
def test_errors_are_one_line(tiny, arguments, message):
    (line,) = echoic("generate", tiny, *arguments, status=None).stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_chat_remembers_until_reset(tiny, llm):
    first = answer(llm, "a")
    replies = [first, answer(llm, "a", first, "b"), answer(llm, "b")]
    run = echoic("chat", tiny, *SHORT, input="a\n\nb\n/reset\nb\n/exit\nc\n")
    assert run.stdout == "".join(reply + "\n" for reply in replies)


@pytest.mark.parametrize(
    "flag", ["--dtype=auto", "--dtype=float32", "--quantization=int8", "--quantization=int4"]
)
def test_verify_passes(tiny, flag):
    assert "preempted" in echoic("verify", tiny, flag).stdout


def test_verify_fails_when_a_page_is_not_copied(tiny, monkeypatch):
    monkeypatch.setattr(CpuBackend, "copy_page", lambda *arguments: None)
    run = CliRunner().invoke(app, ["verify", str(tiny)], standalone_mode=False)
    assert run.return_value == 1
    assert "FAILED" in run.stdout


def test_a_null_salt_does_not_undo_the_flag(tiny):
    lines = [{"prompt": "a", "cache_salt": salt} for salt in ("mine", None)]
    run = echoic(
        "generate",
        tiny,
        "--input",
        "-",
        "--cache-salt",
        "mine",
        input="\n".join(map(json.dumps, lines)),
    )
    assert records(run.stdout)[1]["cached_tokens"] > 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dtype: auto\ndtype: auto", "2 times"),
        ("revision: 2024-13-45", "YAML"),
        ("self: 1", "self"),
        ("kv_cache_config: {free_memory_fraction: 20e-1}", "at most 1"),
    ],
)
def test_bad_config_files(tiny, tmp_path, text, message):
    (tmp_path / "config").write_text(text)
    assert (
        message in echoic("generate", tiny, "x", "--config", tmp_path / "config", status=1).stderr
    )


def test_chat_reads_a_pipe_in_utf_16(tiny, llm):
    run = subprocess.run(
        [*COMMAND, "chat", tiny, *SHORT], input="é\r\n".encode("utf-16"), capture_output=True
    )
    assert run.stdout.decode() == answer(llm, "é") + "\n"


def test_verify_goes_past_the_users_window(tiny):
    checks = verify(tiny, kv_cache_config={"max_attention_window": [512], "sink_token_length": 4})
    repeated = next(check for check in checks if check.name == "repeated")
    assert repeated.passed
    assert int(repeated.evidence.split()[0]) > 2 * 512
