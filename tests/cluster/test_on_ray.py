import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support.cluster import ENV, family, two_nodes
from support.commands import COMMAND
from support.embedders import save_encoder
from support.models import random_model, save_tokenizer, tokens
from support.server import HELLO, command_server, until
from support.speech import RATE, babble, encoded, save_listener

pytestmark = pytest.mark.ray

REPLICA, WORKER = "ServeReplica:", "MapWorker"
LONG = {"max_tokens": 900, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def ray():
    with two_nodes() as started:
        yield started


@pytest.fixture(scope="module")
def single(tiny):
    with command_server(tiny, "--served-model-name", "tiny") as server:
        yield server


@contextmanager
def replicated(ray, model, *flags, replicas=2, key="none"):
    cluster = "--replicas", replicas, "--ray-address", ray.address, "--served-model-name", "tiny"
    with command_server(model, *cluster, *flags, env=ENV, key=key) as server:
        try:
            yield server
        finally:
            server.process.send_signal(signal.SIGTERM)
            status = server.process.wait(120)
        assert status == 0
        until(lambda: not ray.processes(REPLICA))


@pytest.fixture(scope="class")
def server(ray, tiny):
    with replicated(ray, tiny, "--set", "kv_cache_config.event_buffer_max_size=999") as started:
        yield started


def events(server, route, body, started=lambda: None):
    found = []
    with server.http.stream("POST", f"/v1/{route}", json=body) as reply:
        assert reply.status_code == 200
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                found.append(json.loads(line[6:]))
                if len(found) == 20:
                    started()
    return found


def said(found):
    """Each choice's events, without what is new in each reply."""
    if "choices" not in found[0]:
        counts = r'"(created_at|cached_tokens|(cache_read_)?input_tokens)": \d+'
        misses = r'"cache_miss": (null|{.*?})'
        return re.sub(rf'_[0-9a-f]{{24}}"|{counts}|{misses}', "", json.dumps(found))
    assert len({(event["id"], event["created"]) for event in found}) == 1
    return sorted((c for event in found for c in event["choices"]), key=lambda c: c["index"])


def both_are_up(server):
    return until(lambda: server.metric("replicas") == 2, 120)


class TestTwoReplicas:
    def test_routes_and_errors_are_those_of_one_server(self, server, single):
        for method, path, body in [
            ("GET", "/", None),
            ("GET", "/health", None),
            ("GET", "/version", None),
            ("GET", "/v1/models/none", None),
            ("POST", "/v1/embeddings", {"input": "a"}),
            ("POST", "/v1/images/generations", {}),
            ("POST", "/tokenize", {"prompt": "abc"}),
            ("POST", "/v1/completions", {"prompt": tokens(2000)}),
            ("POST", "/v1/chat/completions", {"messages": 1, "stream": True}),
            ("POST", "/v1/messages", {"messages": 1, "stream": True}),
            ("POST", "/v1/messages/count_tokens", {"messages": HELLO}),
            ("POST", "/v1/responses", {"input": "Hi", "previous_response_id": "resp_1"}),
            ("GET", "/v1/responses/resp_1", None),
        ]:
            found, expected = (s.http.request(method, path, json=body) for s in (server, single))
            assert (found.status_code, found.text) == (expected.status_code, expected.text)
            assert found.headers["content-type"] == expected.headers["content-type"]
        body = {"messages": HELLO, "max_tokens": 9, "seed": 1, "logprobs": True}
        found, expected = (s.post("chat/completions", **body) for s in (server, single))
        assert found["choices"] == expected["choices"]
        assert found["system_fingerprint"] == expected["system_fingerprint"]
        own, alone = (
            set(re.findall("TYPE (.*)", s.http.get("/metrics").text)) for s in (server, single)
        )
        assert own == alone | {"echoic_replicas gauge"}

    def test_a_prompt_returns_to_its_replica(self, server, single):
        before = server.metric("requests_total") or 0
        server.post("/kv_cache_events")
        for seeds, hit in (([1, 2, 3, 4], 0), ([2, 4, 4, 1, 3], 999)):
            for seed in seeds:
                body = {"prompt": tokens(1000, seed), "max_tokens": 4, "seed": 1, "logprobs": 2}
                reply = server.post("completions", **body)
                assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == hit
                cold = single.post("completions", cache_salt=os.urandom(8).hex(), **body)
                assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
                assert reply["choices"] == cold["choices"]
        assert len({event["replica"] for event in server.post("/kv_cache_events")}) == 2
        assert server.metric("requests_total") == before + 9

    def test_a_stored_response_serves_any_replica(self, server, single):
        def second(own):
            asked = {"max_output_tokens": 5, "temperature": 0}
            first = own.post("responses", input="Hi" * 99, **asked)
            assert own.http.get(f"/v1/responses/{first['id']}").json() == first
            then = own.post("responses", input="So?", previous_response_id=first["id"], **asked)
            return then["usage"], then["output"][0]["content"]

        assert second(server) == second(single)

    def test_a_disconnect_aborts(self, server):
        with server.open_socket("completions", prompt="a", n=64, **LONG):
            until(lambda: server.metric("sequences", state="running"))
        until(lambda: server.metric("requests_total", finish_reason="cancelled"))
        until(lambda: server.metric("kv_blocks", state="held") == 0)

    def test_killing_a_replica_under_16_streams(self, ray, server, single):
        ways = [
            ("completions", {"temperature": 0, "logprobs": 1, "echo": True}),
            ("completions", {"n": 2, "stop": ["never"], "frequency_penalty": 0.5}),
            ("chat/completions", {"top_p": 0.9, "stream_options": {"include_usage": True}}),
            ("responses", {"max_output_tokens": 900}),
            ("messages", {}),
        ]
        requests, started = [], []
        for number in range(16):
            (route, fields), text = ways[number % 5], f"Question {number}"
            prompt = {"completions": {"prompt": text}, "responses": {"input": text}}
            asked = prompt.get(route, {"messages": [{"role": "user", "content": text}]})
            requests.append((route, LONG | fields | asked | {"seed": number}))
        unseeded = "completions", LONG | {"prompt": ["a", "a"]}
        whole = {"prompt": "b", "seed": 1, "n": 8} | LONG | {"stream": False}
        before = server.metric("requests_total") or 0
        with ThreadPoolExecutor(20) as pool:
            waiting = pool.submit(server.post, "completions", **whole)
            futures = [
                pool.submit(events, server, *request, lambda: started.append(1))
                for request in (*requests, unseeded, unseeded)
            ]
            until(lambda: len(started) == len(futures))
            ray.kill(ray.processes(REPLICA)[0])
            found = [future.result() for future in futures]
        assert server.log().count("moving a request") >= 4
        for request, own in zip(requests, found, strict=False):
            assert said(own) == said(events(single, *request))
        assert waiting.result()["choices"] == single.post("completions", **whole)["choices"]
        ends = [[c["finish_reason"] for c in said(own) if c["finish_reason"]] for own in found[16:]]
        assert ends == [["length"] * 2] * 2
        assert said(found[16]) != said(found[17])
        both_are_up(server)
        assert server.metric("requests_total") >= before + 17

    def test_a_request_takes_down_two_replicas_at_most(self, ray, server):
        both_are_up(server)
        killed = []

        def busiest():
            def ticks(process):
                with open(f"/proc/{process}/stat") as file:
                    return sum(map(int, file.read().rpartition(")")[2].split()[11:13]))

            before = {process: ticks(process) for process in ray.processes(REPLICA)}
            return until(lambda: [p for p, old in before.items() if ticks(p) > old + 40])[0]

        with ThreadPoolExecutor(1) as pool:
            survivor = set(ray.processes(REPLICA))
            future = pool.submit(events, server, "completions", LONG | {"prompt": "a", "n": 64})
            killed.append(busiest())
            ray.kill(*killed)
            until(lambda: server.metric("sequences", state="running") == 64)
            ray.kill(*survivor)
            assert "2 replicas have died" in future.result()[-1]["error"]["message"]
        both_are_up(server)


def test_no_stream_goes_on_with_other_weights(ray, tmp_path):
    model = random_model()
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    with replicated(ray, tmp_path, "--api-key", "key", replicas=1, key="key") as server:
        server.post("completions", 401, prompt="a")
        server.http.headers["Authorization"] = "Bearer key"
        model.lm_head.weight.data *= 2
        model.save_pretrained(tmp_path)
        kill = lambda: ray.kill(*ray.processes(REPLICA))  # noqa: E731
        found = events(server, "completions", LONG | {"prompt": "a", "n": 16}, kill)
        assert "none with the same fingerprint" in found[-1]["error"]["message"]
        assert server.post("completions", prompt="a", max_tokens=1)["choices"]


@pytest.fixture
def job(tiny, tmp_path):
    """The command, and the results of one process."""
    rows = [
        {
            "id": n,
            "prompt": f"{n % 5}" * 300 + str(n),
            "seed": n,
            "temperature": n % 2,
            "n": 1 + n % 2,
        }
        for n in range(160)
    ]
    source = tmp_path / "in.jsonl"
    source.write_text("".join(json.dumps(row) + "\n" for row in rows) + "not JSON\n")
    command = [*COMMAND, "generate", tiny, "--input", source, "--max-tokens", "600", "--ignore-eos"]
    return command, rows_of(subprocess.run(command, capture_output=True, text=True).stdout)


def rows_of(text):
    return [json.loads(line) | {"cached_tokens": None} for line in text.split("\n")[:-1]]


def test_a_job_survives_a_killed_worker_and_resumes_after_an_interruption(ray, job, tmp_path):
    (command, expected), output = job, tmp_path / "out.jsonl"
    command += ["--output", output, "--replicas", "2", "--ray-address", ray.address]
    journal = tmp_path / "out.jsonl.partial"

    def finished():
        return journal.read_text().count("\n") if journal.exists() else 0

    with subprocess.Popen(command, env=os.environ | ENV) as process:
        try:
            until(lambda: finished() >= 10, 120)
            ray.kill(ray.processes(WORKER)[0])
            until(lambda: finished() >= 90, 120)
        finally:
            process.kill()
    done = finished()
    resumed = subprocess.run(command, env=os.environ | ENV, capture_output=True, text=True)
    assert f"resuming: {done} of 161" in resumed.stderr
    assert resumed.returncode == 1
    assert len(expected) == 161
    assert rows_of(output.read_text()) == expected
    until(lambda: not ray.processes(WORKER))


def test_the_other_routes_outlast_a_killed_replica(ray, tiny, tmp_path):
    models = tiny, save_encoder(tmp_path / "embedder"), save_encoder(tmp_path / "rerank", labels=1)
    models += (save_listener(tmp_path / "listener"),)
    recording, shaped = {"file": encoded(babble(1), RATE)}, {"max_line_width": 9}

    def replies(own):
        heard = [
            own.http.post(f"/v1/audio/{route}", files=recording, data=form)
            for route, form in (
                ("transcriptions", {"response_format": "srt"} | shaped),
                ("translations", {}),
            )
        ]
        return [
            [(reply.status_code, reply.text) for reply in heard],
            own.post("embeddings", input=["a", "b c"])["data"],
            own.post("rerank", query="a", documents=["b", "c d"])["results"],
            own.post("completions", prompt="ab", prompt_logprobs=1, regex="x+", seed=1)["choices"],
            own.post("/page/markdown", text="*a*"),
            own.http.head("/health").status_code,
        ]

    with command_server(*models) as single:
        expected = replies(single)
    assert expected[0][0][0] == 200
    with command_server(*models, "--replicas", 2, "--ray-address", ray.address, env=ENV) as server:
        try:
            assert replies(server) == expected
            ray.kill(ray.processes(REPLICA)[0])
            assert replies(server) == expected
        finally:
            server.process.send_signal(signal.SIGTERM)
            server.process.wait(120)
    until(lambda: not ray.processes(REPLICA))


def test_embedding_on_replicas(ray, tmp_path):
    command = [*COMMAND, "embed", save_encoder(tmp_path), "--lines"]
    cluster, texts = (
        ["--replicas", "2", "--ray-address", ray.address],
        "\n".join(map(str, range(99))),
    )
    found, expected = (
        subprocess.check_output(command + flags, input=texts, text=True, env=os.environ | ENV)
        for flags in (cluster, [])
    )
    assert (found, found.count("embedding")) == (expected, 99)


def test_the_class_for_map_batches(ray, tiny, llm):
    code = """if True:
        import json, sys, ray
        from echoic.cluster import Generator
        ray.init(address=sys.argv[2])
        rows = [{"prompt": "a", "max_tokens": 2}, {"prompt": "b", "max_tokens": None}]
        rows.append({"prompt": "c", "max_tokens": -2})
        results = ray.data.from_items(rows, override_num_blocks=1).map_batches(
            Generator,
            fn_constructor_args=[sys.argv[1], {"max_tokens": 3}],
            fn_constructor_kwargs={"raw": True},
            compute=ray.data.ActorPoolStrategy(size=1),
            num_cpus=1,
        )
        found = [[list(map(int, row["token_ids"])), row["error"]] for row in results.take_all()]
        print("rows", json.dumps(found))
    """
    printed = subprocess.check_output(
        [sys.executable, "-c", code, tiny, ray.address], env=os.environ | ENV
    )
    *found, (_, error) = json.loads(re.search(rb"^rows (.*)", printed, re.M)[1])
    outputs = llm.generate(["a", "b"], [{"max_tokens": 2}, {"max_tokens": 3}])
    assert found == [[output.outputs[0].token_ids, ""] for output in outputs]
    assert "max_tokens" in error


@pytest.mark.parametrize("command", [["serve", "--port", "0"], ["generate", "--input", "-"]])
def test_a_model_that_cannot_load_is_one_line(ray, tiny, command):
    flags = ["--max-seq-len", "9999", "--replicas", "1", "--ray-address", ray.address]
    arguments, env = [*COMMAND, *command, tiny, *flags], os.environ | ENV
    done = subprocess.run(arguments, input='"a"', capture_output=True, text=True, env=env)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: max_seq_len=9999 exceeds")


def test_a_local_ray_keeps_to_loopback_and_ends_with_the_server(tiny):
    with family() as own, command_server(tiny, "--replicas", 2, env=own.env) as server:
        assert server.post("completions", prompt="a", max_tokens=1)["choices"]
        sockets = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
        ours = [s for s in sockets if any(f"pid={process}," in s for process in own.processes())]
        assert len(ours) > 3
        assert not any(":8265" in s for s in ours)
        wide = [s for s in ours if "127.0.0.1" not in s.split()[3]]
        assert len(wide) <= 2  # Ray Serve has no setting for a replica's own port.
        assert all("ray::Serve" in s for s in wide)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(120) == 0
        until(lambda: not own.processes())
