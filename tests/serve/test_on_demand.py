"""`echoic serve --on-demand`."""

import asyncio
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from echoic.serve.app import make_app
from echoic.serve.catalogue import Catalogue
from echoic.serve.models import ModelPlan
from echoic.serve.on_demand import offer_models
from echoic.serve.settings import ServerSettings

from support.commands import echoic
from support.hub import mirror
from support.models import tokens
from support.server import HELLO, about_picture, command_server, png
from support.speech import save_listener

TWO_FIT = "--model-memory", 4_400_000, "--kv-cache-max-tokens", 4096  # Each takes 1.54 MB.


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mirror(monkeypatch, tmp_path / "hub") as server:
        yield server


def download(name, folder, tmp_path):
    repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    return shutil.copytree(folder, repository / "snapshots" / ("a" * 40))


def changes(server):
    return re.findall(r"(?m)^((?:un)?loaded \S+)", server.log())


def test_the_offer_is_what_is_downloaded(tiny, seer, hub, tmp_path):
    hub.add("o/remote", tiny)
    download("o/seer", seer, tmp_path)
    (download("o/half", tiny, tmp_path) / "model.safetensors").unlink()
    download("o/listener", save_listener(tmp_path / "listener"), tmp_path)
    with command_server("--on-demand", tiny, "--served-model-name", "own") as server:
        offered = server.http.get("/v1/models").json()["data"]
        assert [own["id"] for own in offered] == ["own", "o/listener", "o/seer"]
        assert changes(server) == []
        server.post("completions", 404, model="o/remote", prompt="a")
        assert (
            "cannot run" in server.post("completions", 400, model="o/half", prompt="a")["message"]
        )
        assert (
            "only audio"
            in server.post("completions", 400, model="o/listener", prompt="a")["message"]
        )
        server.post(
            "chat/completions", model="o/seer", messages=about_picture(png(9, 9)), max_tokens=1
        )
        assert server.post("completions", prompt="a", max_tokens=1)["model"] == "own"
        download("o/late", tiny, tmp_path)
        server.post("chat/completions", model="o/late", messages=HELLO, max_tokens=1)
        assert changes(server) == ["loaded o/seer", "loaded own", "loaded o/late"]
    assert hub.requests == []
    with command_server(
        tiny, "o/listener", "o/seer", "--served-model-name", f"own={tiny}"
    ) as eager:
        loaded = eager.http.get("/v1/models").json()["data"]
    assert [own | {"created": 0} for own in offered] == [own | {"created": 0} for own in loaded]


def test_without_a_name_tokens_are_those_of_the_chats_model(tiny, hub, tmp_path):
    download("o/a", save_listener(tmp_path / "listener"), tmp_path)
    download("o/b", tiny, tmp_path)
    with command_server("--on-demand") as server:
        assert server.http.post("/tokenize", json={"prompt": "a"}).status_code == 200
        assert changes(server) == ["loaded o/b"]


def test_the_least_recently_used_goes_and_comes_back_to_its_cache(tiny, hub, tmp_path):
    for name in "abc":
        download(f"o/{name}", tiny, tmp_path)
    with command_server("--on-demand", *TWO_FIT, "--disk-cache", tmp_path / "cache") as server:

        def ask(name, count=1):
            asked = {"prompt": tokens(99, ord(name)), "max_tokens": count, "ignore_eos": True}
            return server.post("completions", model=f"o/{name}", temperature=0, **asked)

        first = [ask(name) for name in "abac"]
        again = ask("b")
        assert changes(server) == [
            *(
                "loaded o/a",
                "loaded o/b",
                "unloaded o/b",
                "loaded o/c",
                "unloaded o/a",
                "loaded o/b",
            )
        ]
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
        assert again["choices"] == first[1]["choices"]
        with ThreadPoolExecutor(12) as clients:  # No model goes while a request is open.
            replies = list(clients.map(lambda name: ask(name, 300)["choices"], "abc" * 8))
        assert replies == replies[:3] * 8


def test_what_cannot_go_with_it(tiny, hub):
    assert "--on-demand" in echoic("serve", status=2).stderr
    assert "neither" in echoic("serve", "--on-demand", "--replicas", 2, status=2).stderr
    too_small = echoic("serve", "--on-demand", tiny, "--port", 0, "--model-memory", 9, status=1)
    assert "--model-memory" in too_small.stderr


def test_asking_for_events_loads_no_model(tiny, hub):
    plans = [
        ModelPlan(str(tiny), ["on"], {"kv_cache_config": {"event_buffer_max_size": 9}}),
        ModelPlan(f"{tiny}/", ["off"], {}),
    ]

    async def ask(models):
        transport = httpx2.ASGITransport(make_app(models, ServerSettings()))
        async with httpx2.AsyncClient(transport=transport, base_url="http://test") as client:
            assert (await client.post("/kv_cache_events?model=on")).json() == []
            assert "events are off" in (await client.post("/kv_cache_events?model=off")).text
            assert (await client.post("/kv_cache_events?model=none")).status_code == 404
            assert models == []
            await client.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
            assert (await client.post("/kv_cache_events")).json()[0]["data"]["type"] == "created"

    with offer_models(Catalogue(plans, None, 1 << 26), 1 << 26, None) as models:
        asyncio.run(ask(models))
