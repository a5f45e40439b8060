"""The server under load, with careless clients, and at its end."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis.checks import not_a_server_error

from echoic import SamplingParams
from echoic.engine import time_slicing as turns
from echoic.serve import media, streaming

from support.commands import echoic
from support.models import tokens
from support.runs import Gate
from support.server import (
    HELLO,
    about_picture,
    command_server,
    mock_site,
    png,
    thread_server,
    until,
)

ENDLESS = {"prompt": "Go", "ignore_eos": True}


def hold_steps(server):
    """Each of the engine's forward passes then waits for the gate."""
    gate, program = Gate(), server.llm._client._loop._engine.runner.program
    run = program.run
    program.run = lambda batch: gate() or run(batch)
    return gate


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [None, 2, 15], ids=["queued", "in prefill", "in decode"])
def test_a_hang_up_frees_its_blocks(tiny, stream, steps):  # Known fault: only streams were ended.
    with thread_server(tiny, {"max_num_tokens": 4, "max_batch_size": 1}) as server:
        gate, inbox = hold_steps(server), server.llm._client._loop._inbox
        if steps is None:
            ahead = server.llm.generate_async([1], SamplingParams(max_tokens=3, ignore_eos=True))
            gate.wait()
        with server.open_socket("completions", prompt=tokens(40), ignore_eos=True, stream=stream):
            if steps is None:
                until(inbox.qsize)
            else:
                gate.allow(steps)
                for _ in range(steps + 1):
                    gate.wait()
                assert server.metric("kv_blocks", state="held")
        until(lambda: server.metric("requests_total", finish_reason="cancelled"))
        gate.allow(3 if steps is None else 1)
        if steps is None:
            ahead.result()
        until(lambda: server.metric("kv_blocks", state="held") == server.metric("sequences") == 0)


def test_a_waiting_stream_gets_headers_and_comments_and_a_full_queue_429(tiny, monkeypatch):
    monkeypatch.setattr(streaming, "HEARTBEAT_SECONDS", 0.01)
    with thread_server(tiny, max_queue_size=1) as server:
        gate, body = hold_steps(server), {"prompt": "Hi", "max_tokens": 2, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            lines = reply.iter_lines()
            assert [next(lines) for _ in range(3)] == [": waiting", "", ": waiting"]
            refused = server.http.post("/v1/completions", json=body)
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert server.http.get("/health").status_code == 200
            gate.allow()
            assert "data: [DONE]" in list(lines)
        until(lambda: server.http.post("/v1/completions", json=body).status_code == 200)


def test_a_reader_that_reads_nothing_stalls_no_one(tiny):
    with thread_server(tiny, max_request_logprobs=10**7) as server:
        asked = ENDLESS | {"stream": True, "n": 8, "logprobs": 100}  # Over 10 MB.
        with server.open_socket("completions", **asked):
            until(lambda: server.metric("kv_blocks", state="cached"))
            assert server.post("completions", prompt="Hi", max_tokens=3, stream=True)
            assert server.metric("requests_total") == 1


def test_a_small_pool_tells_never_from_not_now(tiny):  # Known fault: a blocked queue.
    with thread_server(tiny, {"kv_cache_config": {"max_tokens": 4 * 32}}) as server:
        assert "KV pool holds 128" in server.post("completions", 400, prompt=tokens(160))["message"]
        reply = server.post("completions", prompt=tokens(96), max_tokens=64, ignore_eos=True)
        assert reply["choices"][0]["finish_reason"] == "length"
        assert server.post("completions", prompt="Hi", max_tokens=1)["choices"]


def test_mixed_load_in_a_small_pool(tiny, cold):
    def client(number):
        numbers = random.Random(number)
        prompt = tokens(numbers.choice([0, 50, 90]), number % 3) + tokens(9, number)
        sampling = {"seed": number, "temperature": number % 3 / 2, "ignore_eos": True}
        asked = {"prompt": prompt, "stream": number % 2 == 0, "return_token_ids": True} | sampling
        if number % 5 == 0:
            with server.open_socket("completions", **asked) as connection:
                return connection.recv(999) if asked["stream"] else None
        reply = server.post("completions", max_tokens=40, **asked)
        chunks = reply if asked["stream"] else [reply]
        expected = cold.generate(prompt, SamplingParams(max_tokens=40, **sampling)).outputs[0]
        assert [t for c in chunks for t in c["choices"][0]["token_ids"]] == expected.token_ids
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected.text
        return None

    flags = ("--kv-cache-max-tokens", 320, "--scheduler_policy", "max_utilization")
    with command_server(tiny, *flags) as server, ThreadPoolExecutor(32) as clients:
        list(clients.map(client, range(200)))
        until(lambda: server.metric("kv_blocks", state="held") == server.metric("sequences") == 0)
        assert server.metric("kv_blocks") == 10
        assert server.metric("requests_total", finish_reason="cancelled") > 0
        for name in ("preemptions_total", "cached_tokens_total", "queue_seconds_sum"):
            assert server.metric(name) > 0
        for name in ("time_to_first_token", "time_per_output_token"):
            assert server.metric(f"{name}_seconds_count") >= 160


def test_health_fails_with_the_engine(tiny):
    with thread_server(tiny) as server:
        server.llm._client._loop._engine.runner.program.run = lambda batch: 1 / 0
        assert (
            "ZeroDivision"
            in server.post("completions", prompt="a", stream=True)[0]["error"]["message"]
        )
        assert server.http.get("/health").status_code == 503
        server.post("completions", 503, prompt="a")


def test_sigterm_drains(tiny):
    with command_server(tiny) as server:
        asked = ENDLESS | {"stream": True, "n": 16, "logprobs": 20}
        with server.http.stream("POST", "/v1/completions", json=asked) as reply:
            server.process.terminate()
            text = reply.read().decode()
        assert text.count('"finish_reason":"length"') == 16
        assert text.endswith("data: [DONE]\n\n")
        assert server.process.wait(60) == 0


def test_the_key_and_cors(tiny, server):
    origin = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in server.http.get("/health", headers=origin).headers
    flags = ("--allowed-origins", "https://app.example")
    with command_server(tiny, *flags, key="sesame", env={"ECHOIC_API_KEY": "sesame"}) as own:
        assert own.openai.models.list().data
        assert own.post("completions", 401, prompt="a")["code"] == "invalid_api_key"
        own.post("/health", 401)
        for path in ("/metrics", "/v1/models", "/openapi.json"):
            assert own.http.get(path, headers={"Authorization": b"Bearer s\xe9"}).status_code == 401
        assert [own.http.get(path).status_code for path in ("/", "/health")] == [200, 200]
        allowed = own.http.options("/v1/completions", headers=origin).headers
        assert allowed["access-control-allow-origin"] == "https://app.example"
        assert "sesame" not in own.log()


def test_other_sites_cannot_send_forms(tiny):  # A browser does not ask first for those.
    settings = {"kv_cache_config": {"event_buffer_max_size": 8}}
    with thread_server(tiny, settings, allowed_origins=["https://app.example"]) as server:
        for origin, site, status in (
            ("https://other.example", "cross-site", 403),
            ("http://127.0.0.1:1", "same-site", 403),
            ("http://other.example", "", 403),
            ("https://app.example", "cross-site", 200),
            ("https://proxy.example", "same-origin", 200),
            (server.url, "", 200),
        ):
            headers = {"Origin": origin, "Sec-Fetch-Site": site}
            reply = server.http.post("/kv_cache_events", headers=headers)
            assert reply.status_code == status
            assert ("access-control-allow-origin" in reply.headers) == ("app" in origin)


def test_bodies(tiny):
    with thread_server(tiny, max_body_size=100_000) as server:

        def post(content, kind="application/json"):
            reply = server.http.post(
                "/v1/completions", content=content, headers={"Content-Type": kind}
            )
            return reply.status_code, reply.json().get("error", {}).get("message", "")

        good = '{"prompt": "é", "max_tokens": 1}'
        assert post(good.encode("utf-8-sig"))[0] == post(good.encode("utf-16"))[0] == 200
        assert post(good, "text/plain") == (
            415,
            "send the body with Content-Type: application/json",
        )
        assert post(b" " * 100_001)[0] == post(iter([b" " * 60_000] * 2))[0] == 413
        for depth in (70, 40_000):
            assert "64 levels" in post('{"a":' + "[" * depth + "]" * depth + "}")[1]
        assert {post(body)[0] for body in (b"", b"{", b"[]", b"null", b"\xff")} == {400}


def test_media_come_only_from_where_they_may(server, seer, tmp_path, monkeypatch):  # Known fault.
    def answer(handler):
        target = {"/near": "/a.png", "/far": f"http://{other}/a.png", "/loop": "/loop"}.get(
            handler.path
        )
        handler.send_response(302 if target else 200)
        if target:
            handler.send_header("Location", target)
        handler.end_headers()
        while handler.path == "/endless":
            handler.wfile.write(bytes(1 << 20))
        if handler.path == "/slow":
            handler.rfile.read(1)
        handler.wfile.write(png(9, 9))

    def ask(server, url, status=400):
        name = server.openai.models.list().data[-2:][0].id
        body = {"model": name, "messages": about_picture(url), "max_tokens": 1}
        return server.post("chat/completions", status, **body).get("message")

    (local := tmp_path / "a.png").write_bytes(png(9, 9))
    with mock_site(answer) as (site, asked), mock_site(answer) as (other, strays):
        for url in (f"http://{site}/a.png", str(local), local.as_uri()):
            assert "must be a data: URL" in ask(server, url)
        part = {"type": "image", "path": str(local)}
        server.post(
            "chat/completions", 400, model="seer", messages=[{"role": "user", "content": [part]}]
        )
        assert not asked
        for allowed in (site, "127.0.0.1"):
            with thread_server(seer, allowed_media_domains=[allowed]) as own:
                ask(own, f"http://{site}/near", 200)
                assert "not in --allowed" in ask(own, f"http://{site}/far")
        with thread_server(seer, allowed_media_domains=[site]) as own:
            assert "not in --allowed" in ask(own, f"http://{site}@{other}/a.png")
            assert "https: URL" in ask(own, local.as_uri())
            assert "redirects more" in ask(own, f"http://{site}/loop")
            assert "past the limit" in ask(own, f"http://{site}/endless")
            monkeypatch.setattr(media, "MEDIA_SECONDS", 0.2)
            assert "took over" in ask(own, f"http://{site}/slow")
        assert not strays


def test_settings_for_each_model_and_one_budget(tiny, seer, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        f"max_seq_len: 500\nmodels:\n  {seer}:\n    max_seq_len: 300\n    served_model_name: [a, b]"
    )
    budget = ("--free-memory-fraction", 0.01)
    with command_server(tiny, *budget) as alone:
        whole = alone.metric("kv_blocks")
    with command_server(
        tiny, seer, "--config", config, f"--served-model-name=t={tiny}", *budget
    ) as both:
        found = [(model.id, model.max_model_len) for model in both.openai.models.list()]
        assert found == [("t", 500), ("a", 300), ("b", 300)]
        assert both.metric("model_kv_blocks", model="t") == whole // 2
        assert (
            both.post("chat/completions", model="b", messages=HELLO, max_tokens=1)["model"] == "b"
        )
    assert "not served" in echoic("serve", tiny, "--config", config, "--port", 0, status=1).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in echoic("serve", tiny, "--port", taken.getsockname()[1], status=1).stderr


def test_engines_get_equal_time_whatever_their_steps(monkeypatch):
    used, shared = {0.25: 0.0, 0.005: 0.0}, turns.TimeSlicer()
    monkeypatch.setattr(turns, "perf_counter", lambda: sum(used.values()))

    def engine(step):
        shared.take(step)
        while sum(used.values()) < 20:
            used[step] += step
            shared.take(step)
        shared.leave(step)

    shared.take("both must be waiting")
    threads = [threading.Thread(target=engine, args=(step,)) for step in used]
    for thread in threads:
        thread.start()
    until(lambda: len(shared._used) == 3)
    shared.leave("both must be waiting")
    for thread in threads:
        thread.join()
    assert list(used.values()) == pytest.approx([10, 10], abs=0.3)


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("examples", [10, pytest.param(40, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_500(server, mode, examples):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) >= 10
    for operation in operations:
        if mode.is_negative and operation.method.upper() != "POST":
            continue

        @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def check(case):
            if isinstance(case.body, dict):
                case.body.pop("model", None)  # A random name would end it at the first check.
            case.call_and_validate(checks=[not_a_server_error], timeout=120)

        check()
