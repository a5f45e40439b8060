"""Retention, events, 8-bit pages and the replay of traces."""

import gzip
import json
import random
from collections import OrderedDict
from datetime import timedelta

import pytest

from echoic import ConfigError, KvCacheRetentionConfig
from echoic.cache import pool
from echoic.graph.attention import Full, Window
from echoic.inputs.text_files import read_records
from echoic.measure.accuracy import mean_kl
from echoic.measure.trace import TracedRequest, hit_rate
from echoic.retention import Priority

from support.commands import echoic
from support.data import data_file, downloaded
from support.families import GEMMA_4
from support.models import SHAPE, tokens
from support.runs import assert_all_cold, context_logits, exact
from support.server import thread_server
from support.simulation import Simulation
from support.tiers import Mirror

Range = KvCacheRetentionConfig.TokenRangeRetentionConfig
SYSTEM = tokens(70)


@pytest.fixture
def small(make_llm):
    return make_llm(kv_cache_config={"max_tokens": 256})


def hit_after_a_flood(llm, prompt=SYSTEM):
    for seed in range(1, 6):
        llm.generate(tokens(100, seed), exact())
    return llm.generate([*prompt, 299], exact()).cached_tokens


def test_a_system_prompt_stays_put(small):
    small.generate(SYSTEM, exact())
    assert hit_after_a_flood(small) == 0
    small.generate(
        SYSTEM, exact(), kv_cache_retention_config=KvCacheRetentionConfig([Range(0, None, 99)])
    )
    assert [hit_after_a_flood(small) for _ in range(2)] == [70, 70]
    small.generate(
        SYSTEM, exact(), kv_cache_retention_config=KvCacheRetentionConfig([Range(1, 65, 35)])
    )
    assert hit_after_a_flood(small) == 32


def test_output_has_its_own_priority(small):
    keep = KvCacheRetentionConfig([], 80)
    small.generate(SYSTEM[:32], exact(max_tokens=40), kv_cache_retention_config=keep)
    tree = small._client._loop._engine.scheduler.cache.tree
    assert [node.entries[0].priority for node in tree if node.parent] == [35, 80, 80]


def test_a_priority_expires(small, monkeypatch):
    clock = [0]
    monkeypatch.setattr(pool, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    keep = KvCacheRetentionConfig([Range(0, 64, 100, timedelta(seconds=5))])
    small.generate(SYSTEM, exact(), kv_cache_retention_config=keep)
    clock[0] = 4
    assert hit_after_a_flood(small) == 64
    clock[0] = 6
    assert hit_after_a_flood(small) == 0


def test_no_priority_wedges_the_pool(small, cold):
    keep = KvCacheRetentionConfig([Range(0, None, 100)], 100)
    small.generate(
        [tokens(100, seed) for seed in range(6)], exact(), kv_cache_retention_config=keep
    )
    assert_all_cold(cold, [small.generate(tokens(250, 9), exact())], exact())


def test_a_priority_outlasts_a_window():
    simulation = Simulation([Window(4)], 4, 5, budget=4)
    simulation.run([1] * 4 + [2] * 30, keep=[(0, 4, Priority(90))])
    assert simulation.run([1] * 4 + [3]).cached == 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: Range(0, 5, 101),
        lambda: Range(5, 5, 1),
        lambda: Range(0, 5, 1, timedelta(seconds=-1)),
        lambda: KvCacheRetentionConfig([Range(0, None, 1), Range(9, 10, 1)]),
        lambda: KvCacheRetentionConfig([Range(0, 5, 1), Range(4, 6, 1)]),
        lambda: KvCacheRetentionConfig([{"priorty": 1}]),
    ],
)
def test_bad_retention(make):
    with pytest.raises(ConfigError):
        make()


def test_a_node_with_very_many_children():
    simulation, numbers = Simulation([Full()], 4, 1500), list(range(1700))
    simulation.check_accounts = lambda: None
    random.Random(0).shuffle(numbers)
    for number in numbers:
        simulation.run([7, number, 1, 1])
    kept = {node.tokens[1] for node in simulation.cache.tree if node.tokens}
    evicted = next(number for number in numbers if number not in kept)
    assert [simulation.run([7, n, 1, 2]).cached for n in (evicted, numbers[-1])] == [1, 3]
    Simulation.check_accounts(simulation)


def test_events_and_retention_over_http(tiny):
    with thread_server(tiny, {"kv_cache_config": {"event_buffer_max_size": 20}}) as server:
        keep = {
            "token_range_retention_configs": [{"token_start": 0, "token_end": 9, "priority": 70}]
        }
        server.post("completions", prompt=SYSTEM, max_tokens=1, kv_cache_retention_config=keep)
        events, mirror = server.post("/kv_cache_events"), Mirror()
        mirror.apply(events)
        assert events[0]["data"]["type"] == "created"
        assert [(list(t), priority) for _, t, priority in mirror.blocks.values()] == [
            (SYSTEM[:32], 70),
            (SYSTEM[32:64], 35),
            (SYSTEM[64:], 35),
        ]
        assert server.post("/kv_cache_events") == []
        server.post("completions", prompt=tokens(900, 1), max_tokens=1)
        assert server.post("/kv_cache_events")[0]["event_id"] > mirror.next_id
        server.post("completions", 400, prompt="a", kv_cache_retention_config={"priority": 1})


def test_events_are_off_by_default(llm):
    llm.generate(SYSTEM)
    assert llm.get_kv_cache_events(9) == []


def test_int8_pages_keep_the_promise(make_llm):
    llm = make_llm(max_num_tokens=7, kv_cache_config={"dtype": "int8"})
    cold = make_llm(kv_cache_config={"dtype": "int8", "enable_block_reuse": False})
    outputs = llm.generate([tokens(300), tokens(45) + tokens(9, 1)], exact())
    assert outputs[1].cached_tokens == 45
    assert_all_cold(cold, outputs, exact())
    assert llm.fingerprint != make_llm().fingerprint


@pytest.mark.slow
def test_int8_pages_cost_little_accuracy(make_llm):
    exact_llm = make_llm(downloaded(), dtype="float32")
    prompt = exact_llm.tokenizer.encode(data_file("text/wikitext-2-test.txt").read_text()[:9000])[
        :512
    ]
    expected = context_logits(exact_llm, prompt)
    plain, narrow = (
        mean_kl(
            expected, context_logits(make_llm(downloaded(), kv_cache_config={"dtype": d}), prompt)
        )
        for d in ("auto", "int8")
    )
    assert 0 < narrow - plain <= 0.001


def plain_lru(requests, blocks):
    cached, hit = OrderedDict(), 0
    for request in requests:
        found = next(
            (n for n, id in enumerate(request.blocks) if id not in cached), len(request.blocks)
        )
        hit += min(512 * found, request.length)
        for id in request.blocks:
            cached[id] = cached.pop(id, None)
            if len(cached) > blocks:
                cached.popitem(last=False)
    return hit / sum(request.length for request in requests)


@pytest.mark.parametrize("name", ["conversation", "synthetic"])
@pytest.mark.slow
def test_real_traces(name):
    requests = read_records(data_file(f"traces/{name}_trace.jsonl.gz"), TracedRequest.from_fields)
    assert hit_rate(requests, None) == plain_lru(requests, 10**9)
    for blocks in (1000, 20_000):
        assert hit_rate(requests, 512 * blocks) >= plain_lru(requests, blocks)


def test_the_trace_command(tiny, tmp_path):
    lines = [{"input_length": 1000, "hash_ids": ids} for ids in ([0, 1], [2, 3], [0, 1], [0, 4])]
    (path := tmp_path / "trace.gz").write_bytes(
        gzip.compress("\n".join(map(json.dumps, lines)).encode())
    )
    report = json.loads(echoic("bench", "--trace", path, "--pool-sizes", "1024", "--json").stdout)
    assert (report["ceiling"], report["pools"][0]["hit_rate"]) == (1512 / 4000, 512 / 4000)
    assert "37.8%" in echoic("bench", tiny, "--trace", path).stdout.splitlines()[-1]
    path.write_bytes(path.read_bytes()[:-9])
    assert "cannot read" in echoic("bench", "--trace", path, status=1).stderr


@pytest.mark.parametrize(("cache", "heads"), [("auto", 4 * (12 + 24)), ("int8", 16 + 28)])
def test_a_trace_counts_each_layers_own_heads(tmp_path, cache, heads):
    """Two layers of Gemma 4 keep KV: heads of 12 in its window layer, and of 24 in the other."""
    config = SHAPE | GEMMA_4 | {"model_type": "gemma4_text"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (path := tmp_path / "trace").write_text(json.dumps({"input_length": 9, "hash_ids": [0]}))
    flags = "--pool-sizes", 512, "--dtype", "float32", "--kv-cache-dtype", cache, "--json"
    (sized,) = json.loads(echoic("bench", tmp_path, "--trace", path, *flags).stdout)["pools"]
    assert sized["bytes"] == 512 * 2 * config["num_key_value_heads"] * heads


def test_a_trace_in_blocks_of_another_size_is_refused():
    def read(length, count):
        return TracedRequest.from_fields({"input_length": length, "hash_ids": list(range(count))})

    assert hit_rate([read(1000, 1), read(1000, 2), read(1024, 2)], None) == 1536 / 3024
    for length, count in ((1000, 63), (512, 2), (1024, 1)):
        with pytest.raises(ValueError, match=f"{count} hash_ids do not fit input_length={length}"):
            read(length, count)
