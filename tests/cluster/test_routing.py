"""The parts that need no Ray."""

import asyncio
import json
import socket
import subprocess
import sys
from collections import Counter

import httpx2
import pytest

from echoic import ConfigError, EngineError
from echoic.cluster.batch import group_by_prefix
from echoic.cluster.bodies import read_body
from echoic.cluster.connection import absolute, allot, connected, with_absolute_paths
from echoic.cluster.prefixes import blocks_of_body, blocks_of_fields
from echoic.cluster.relay import Relay
from echoic.cluster.routing import PrefixRouter
from echoic.cluster.settings import ClusterSettings
from echoic.serve.dialects.table import dialect_of
from echoic.serve.response_store import ResponseStore

from support.models import tokens
from support.runs import assert_same, exact
from support.server import about_picture, png

NAMES = list("abcd")


def turn(role, text):
    return {"role": role, "content": text}


def upload(data, **fields):
    request = httpx2.Request("POST", "http://test", files={"file": data}, data=fields)
    return blocks_of_body(request.headers["content-type"], request.read())


def test_blocks_follow_what_the_cache_would_share():
    first = blocks_of_fields({"messages": [turn("user", "Hi")], "seed": 1})
    parts = [turn("user", [{"type": "text", "text": "Hi"}]), turn("assistant", "Hello")]
    assert blocks_of_fields({"messages": parts})[:1] == first
    bodies = {
        "chat/completions": {"messages": parts},
        "messages": {"messages": parts, "system": "x-anthropic-billing-header: 1"},
        "responses": {"input": parts},
    }
    store = ResponseStore(None)
    for route, body in bodies.items():
        for salt in None, "a":
            data = json.dumps(body | {"cache_salt": salt}).encode()
            _, blocks = read_body(dialect_of(f"/v1/{route}"), "application/json", data, store)
            assert (blocks == blocks_of_fields({"messages": parts})) == (salt is None)
    red, blue = (
        blocks_of_fields({"messages": about_picture(png(9, 9, c))}) for c in ("red", "blue")
    )
    assert len(red) > 10
    assert not set(red) & set(blue)
    assert upload(b"a" * 999) == upload(b"a" * 999, language="en") != upload(b"b" * 999)
    for body in (b"", b"[1]", b"\xff", b"[" * 10**5, b'{"prompt": "\\ud800"}'):
        assert len(blocks_of_body("application/json", body)) <= 1


def test_a_conversation_returns_unless_its_replica_is_overloaded():
    router, homes = PrefixRouter(), []
    for number in range(8):
        homes.append(router.start([0, *range(100 * number + 1, 100 * number + 20)], NAMES))
        router.finish(NAMES[homes[-1]])
    assert Counter(homes) == dict.fromkeys(range(4), 2)
    burst = [router.start([0, *range(301, 340)], NAMES) for _ in range(40)]
    assert burst[:3] == [homes[3]] * 3
    assert max(Counter(burst).values()) <= 15


@pytest.mark.parametrize(
    ("replicas", "nodes", "settings", "expected"),
    [
        (2, [{"CPU": 9}], {}, (4, 0)),
        (3, [{"CPU": 8}, {"CPU": 3}], {}, (3, 0)),
        (2, [{"CPU": 9}], {"num_threads": 1}, (1, 0)),
        (5, [{"CPU": 2}], {}, (0.3333, 0)),
        (2, [{"CPU": 8, "GPU": 2}], {}, (0, 1)),
        (4, [{"CPU": 8, "GPU": 2}], {"device": "cpu"}, (2, 0)),
    ],
)
def test_replicas_split_the_cores_or_take_a_gpu_each(replicas, nodes, settings, expected):
    assert allot(replicas, nodes, [settings]) == expected


def test_a_replicas_ranks_are_on_one_machine():
    split = [{"tensor_parallel_size": 2}]
    assert allot(2, [{"GPU": 3}, {"GPU": 2}], split) == (0, 2)
    with pytest.raises(ConfigError, match="2 GPUs each, on one machine"):
        allot(2, [{"GPU": 3}, {"GPU": 1}], split)


def test_too_few_gpus():
    with pytest.raises(ConfigError, match=r"3 replicas.*has 2"):
        allot(3, [{"CPU": 8, "GPU": 2}], [{}])


@pytest.mark.parametrize(
    ("address", "message"), [("127.0.0.1:{}", "refused"), ("ray://127.0.0.1:{}", "HOST:PORT")]
)
def test_an_address_without_a_cluster_is_refused_at_once(address, message):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        cluster = ClusterSettings(1, address.format(deaf.getsockname()[1]))
        with pytest.raises(ConfigError, match=message), connected(cluster, [{}]):
            pass


def test_no_path_depends_on_a_workers_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    (tmp_path / "blob").touch()
    (tmp_path / "a.gguf").symlink_to("blob")
    for name in "folder", "folder:Q8_0", "a.gguf":
        assert absolute(name) == f"{tmp_path}/{name}"
    assert absolute("owner/repo:Q8_0") == "owner/repo:Q8_0"

    def settings(root):
        return {
            "dtype": "folder",
            "tokenizer": f"{root}folder",
            "kv_cache_config": {"disk_cache_path": f"{root}new"},
            "speculative_config": {"speculative_model": f"{root}a.gguf"},
        }

    assert with_absolute_paths(settings("")) == settings(f"{tmp_path}/")


def relayed(*attempts):
    """Each attempt is its events, as a choice's index and a letter."""
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    async def run():
        relay = Relay(send, dialect_of("/v1/completions"))
        for attempt in attempts:
            relay.restart()
            headers = [(b"content-type", b"text/event-stream")]
            await relay.pass_on([{"type": "http.response.start", "headers": headers}])
            for index, text in attempt.split():
                body = f'data: {{"choices":[{{"index":{index},"text":"{text}"}}]}}\n\n'.encode()
                await relay.pass_on([{"type": "body", "body": body, "more_body": True}])

    asyncio.run(run())
    choices = [json.loads(body[6:])["choices"][0] for body in sent if body]
    return " ".join(f"{choice['index']}{choice['text']}" for choice in choices)


def test_each_event_goes_out_once_however_the_choices_interleave():
    assert relayed("0a 0b 1x", "1x 1y 0a 1z 0b 0c") == "0a 0b 1x 1y 1z 0c"
    with pytest.raises(EngineError, match="did not reproduce"):
        relayed("0a 0b", "0z 0b 0c")


def test_known_tokens_are_checked_in_bulk_and_change_no_update(llm):
    params = exact(max_tokens=100, temperature=1, seed=1, stop=["never"], repetition_penalty=1.2)

    def updates(known):
        request = llm._client.prepare([tokens(9)], params, None, None, streaming=True)[0]
        request.choices[0].known = known
        llm._client.submit([request])
        found = [(o.outputs[0].text_diff, o.outputs[0].token_ids_diff) for o in request.output]
        return found, request.output, len(llm.get_stats())

    expected, output, steps = updates([])
    assert steps == 100
    said = output.outputs[0].token_ids
    for known, most in ((said[:90], 13), ([*said[:50], 299, *said[51:]], 4)):
        found, again, steps = updates(known)
        assert found == expected
        assert_same(again, output)
        assert steps <= most


def test_groups_keep_a_prefix_together():
    jobs = [(n, {"prompt": str(n % 7) * 600 + str(n)}) for n in range(70)] + [(70, "not JSON")]
    groups = group_by_prefix(jobs, 8)
    assert sorted(job for group in groups for job in group) == jobs
    assert sum(len({place % 7 for place, _ in group if place < 70}) for group in groups) == 7


@pytest.mark.parametrize("command", [["serve", "model"], ["generate", "model", "--input", "a"]])
def test_without_ray_only_replicas_are_refused(command):
    code = "import sys; sys.modules['ray'] = None; from echoic import cli, cluster; cli.main()"
    arguments = [sys.executable, "-c", code, *command, "--replicas", "2"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 2
    assert '".[ray]"' in done.stderr
