"""No client can take time or memory out of proportion."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from echoic import SamplingParams
from echoic.chat.sandbox import environment
from echoic.serve import auth_and_limits, bodies, settings
from echoic.serve.errors import ApiError
from echoic.settings.patience import PATIENCE, Abandoned, Patience

from support.server import HELLO, command_server, thread_server, until

ENDLESS = "--max-attention-window", 64, "--sink-token-length", 4, "--max-seq-len", 10**7


def slow_schema(name):
    return {"type": "object", "properties": {f"{name}{n}": {} for n in range(16_000)}}


@pytest.mark.parametrize(
    ("route", "body", "limit"),
    [
        ("chat/completions", lambda: {"messages": HELLO * 20_000}, "16,384"),
        ("messages", lambda: {"messages": HELLO * 20_000}, "16,384"),
        ("responses", lambda: {"input": HELLO * 20_000}, "16,384"),
        ("chat/completions", lambda: {"messages": HELLO * 100_000}, "250,000"),
        ("completions", lambda: {"prompt": [1] * 3_000_000}, "2,100,000"),
        ("completions", lambda: {"prompt": "a", "stop": ["a"] * 65}, "64"),
        ("completions", lambda: {"prompt": ["a"] * 1025}, "1,024"),
        ("completions", lambda: {"prompt": [[1]] * 1025}, "1,024"),
        ("embeddings", lambda: {"input": ["a"] * 2049}, "2,048"),
        ("completions", lambda: {"prompt": "a", "n": 128, "logprobs": 100}, "500,000"),
        ("completions", lambda: {"prompt": ["a" * 999] * 9, "prompt_logprobs": 99}, "500,000"),
        (
            "chat/completions",
            lambda: (
                {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 100}
                | {"max_tokens": 64}
            ),
            "500,000",
        ),
    ],
)
def test_a_refusal_names_its_limit(server, route, body, limit):
    assert f"limit of {limit}" in server.post(route, 400, **body())["message"]


@pytest.mark.parametrize("shift", range(4))
def test_marks_in_strings_count_for_nothing(monkeypatch, shift):
    for name, value in (("MAX_JSON_PARTS", 3), ("MAX_JSON_VALUES", 2), ("_WINDOW_BYTES", 4)):
        monkeypatch.setattr(bodies, name, value)
    value = {"a" * shift: ['\\",{:[\\\\' * 5, '",\\', 1]}
    assert bodies.parse_json(json.dumps(value).encode()) == value
    with pytest.raises(ApiError, match="2 values"):
        bodies.parse_json(json.dumps([*value["a" * shift], 2]).encode())


def test_an_open_end_gets_its_share_of_the_logprobs(tiny):
    endless = {"max_attention_window": [64], "sink_token_length": 4}
    long = {"max_seq_len": 10**6, "kv_cache_config": endless}
    with thread_server(tiny, long, max_request_logprobs=2200) as server:
        reply = server.post("completions", prompt="a", logprobs=1, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 1100
        many = server.post("completions", 400, prompt=[1] * 40_000, n=128)
        assert "limit of 4,194,304" in many["message"]


def test_slow_grammars_have_a_limit_and_end_with_their_clients(tiny):
    with command_server(tiny, "--max-grammar-seconds", 999, "--drain-timeout", 0) as server:
        tasks = Path(f"/proc/{server.process.pid}/task")
        if not (tasks / f"{server.process.pid}/children").exists():
            pytest.skip("needs Linux's list of a process's children")

        def trials():
            with suppress(OSError):  # A thread has ended.
                return sum(len(own.read_text().split()) for own in tasks.glob("*/children"))

        sockets = [
            server.open_socket("completions", prompt="a", json_schema=slow_schema(name))
            for name in "abcde"
        ]
        until(trials)
        assert server.post("completions", prompt="a", regex="yes")["choices"][0]["text"] == "yes"
        for connection in sockets:
            connection.close()
        until(lambda: trials() == 0)
        with server.open_socket("completions", prompt="a", json_schema=slow_schema("f")) as last:
            until(trials)
            server.process.terminate()
            assert last.recv(99).startswith(b"HTTP/1.1 503")
        assert server.process.wait(60) == 0
    with thread_server(tiny, max_grammar_seconds=1) as server:
        refused = server.post("completions", 400, prompt="a", json_schema=slow_schema("g"))
        assert "limit of 1 s" in refused["message"]
        large = {"type": "boolean", "description": "a" * 50_000}
        reply = server.post("completions", prompt="a", json_schema=large)
        assert reply["choices"][0]["text"] in ("true", "false")


def test_a_template_ends_with_its_client():
    token = PATIENCE.set(Patience(1, is_over=True))
    with pytest.raises(Abandoned):
        environment().from_string("{{ messages[0].content }}").render(messages=HELLO)
    PATIENCE.reset(token)


def test_the_drain_ends_in_each_dialects_error(tiny):
    long = {"max_tokens": 10**6, "ignore_eos": True}
    with (
        command_server(tiny, *ENDLESS, "--drain-timeout", 0.1) as server,
        ThreadPoolExecutor() as pool,
    ):
        whole = pool.submit(server.post, "completions", 503, prompt="a", **long)
        streams = [
            pool.submit(server.post, route, stream=True, **fields, **long)
            for route, fields in (
                ("completions", {"prompt": "a"}),
                ("messages", {"messages": HELLO}),
                ("responses", {"input": "a"}),
            )
        ]
        until(lambda: server.metric("sequences", state="running") == 4)
        server.process.terminate()
        assert "shutting down" in whole.result()["message"]
        for stream in streams:
            assert "shutting down" in stream.result()[-1]["error"]["message"]
        events = streams[2].result()
        assert [own["sequence_number"] for own in events] == list(range(len(events)))
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"GET /health HTTP/1.1\r\nHo",
        b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
    ],
)
def test_a_silent_client_is_cut_off(tiny, monkeypatch, sent):
    for module in settings, auth_and_limits:
        monkeypatch.setattr(module, "STALL_SECONDS", 0.2)
    with (
        thread_server(tiny) as server,
        socket.create_connection(("127.0.0.1", server.port), 50) as own,
    ):
        own.sendall(sent)
        assert own.makefile("rb").read()[:12] == b"HTTP/1.1 408" * sent.endswith(b"{")


@pytest.mark.parametrize("path", ["/health", "/", "/v1/models"])
def test_head_is_get_without_a_body(server, path):
    head, got = server.http.head(path), server.http.get(path)
    assert (head.status_code, head.content) == (200, b"")
    assert head.headers["content-length"] == got.headers["content-length"]


def test_other_servers_constraints_are_honoured_or_refused(server):
    def text(**fields):
        asked = {"prompt": "a", "temperature": 0, "return_token_ids": True} | fields
        return server.post("completions", **asked)["choices"][0]

    assert text(grammar='root ::= "yes" | "no"')["text"] in ("yes", "no")
    assert text(json_schema={"type": "boolean"}, grammar="")["text"] in ("true", "false")
    assert len(text(n_predict=2, max_tokens=-1)["token_ids"]) == 2
    assert text(regex="[xy]", bad_words=["x"])["text"] == "y"
    assert text(regex="[xy]", bad_words=["y"])["text"] == "x"
    for fields in {"allowed_token_ids": [1]}, {"n_predict": 1, "max_tokens": 2}:
        assert (
            next(iter(fields)) in server.post("completions", 400, prompt="a", **fields)["message"]
        )


def test_prompt_logprobs_in_vllms_shape(server, cold):
    params = SamplingParams(max_tokens=1, prompt_logprobs=1)
    expected = cold.generate("abc", params).outputs[0].prompt_logprobs
    for more in {}, {"echo": True, "logprobs": 5}:
        reply = server.post("completions", prompt="abc", max_tokens=1, prompt_logprobs=1, **more)
        first, *rest = reply["choices"][0]["prompt_logprobs"]
        assert first is None
        assert rest[0]["97"]["decoded_token"] == "a"
        assert [{int(t): (s["logprob"], s["rank"]) for t, s in own.items()} for own in rest] == [
            {token: (s.logprob, s.rank) for token, s in own.items()} for own in expected[1:]
        ]
