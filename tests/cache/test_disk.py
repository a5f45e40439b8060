"""The disk tier: the same bits after a restart, and at worst a miss."""

import errno
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
import warnings
from contextlib import closing, contextmanager

import pytest
import xxhash

from echoic import LLM, KvCacheRetentionConfig
from echoic.cache.offload import disk_index
from echoic.cache.offload.disk import DiskTier
from echoic.cache.tree import chained_digest, root_digest

from support import encoder_decoder, vision
from support.commands import echoic
from support.models import random_model, tokens
from support.runs import assert_all_cold, assert_same, exact
from support.speech import QUICK, RATE, babble, save_listener

PROMPT = tokens(200)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "the cache?"


@pytest.fixture
def run(tiny, folder):
    """One request in an engine of its own."""

    def run(prompt=PROMPT, model=tiny, cache=(), settings=(), **options):
        cache = {"disk_cache_path": folder} | dict(cache)
        with LLM(model, kv_cache_config=cache, **dict(settings)) as llm:
            output = llm.generate(prompt, exact(), **options)
            output.encoded = llm.get_stats()[-1]["numEncodedTiles"]
            return output

    return run


def blocks(folder):
    return sorted(folder.glob("echoic-blocks/*"))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@contextmanager
def warned(*counts):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum("disk cache" in str(warning.message) for warning in caught) in counts


@pytest.mark.parametrize(
    "cache",
    [
        {},
        {"dtype": "int8", "tokens_per_block": 16},
        {"max_attention_window": [9]},
        {"max_attention_window": [40, 1000], "sink_token_length": 3},
    ],
    ids=str,
)
def test_a_restart_hits_with_the_same_bits(run, folder, cache):
    first, second = run(cache=cache), run(cache=cache)
    assert (first.cached_tokens, second.cached_tokens) == (0, 192)
    assert_same(second, first)
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.rglob("*")))


def test_pictures_and_clips(run, tmp_path):
    vision.save_vision_model("qwen2_vl", seer := tmp_path / "seer")
    encoder_decoder.save_model("whisper", listener := tmp_path / "listener")
    for model, prompts, hit in (
        (seer, [vision.prompt("Look: [<image>]?", vision.picture(n)) for n in (0, 1)], 32),
        (listener, [encoder_decoder.request("whisper", n) for n in (0, 1)], 150 + 32),
    ):
        first, other, again = (run(prompts[n], model) for n in (0, 1, 0))
        assert [(o.cached_tokens, o.encoded) for o in (other, again)] == [(0, 1), (hit, 0)]
        assert_same(again, first)


def test_whatever_else_the_bits_depend_on_is_a_miss(run, tiny, tmp_path, monkeypatch):
    model = shutil.copytree(tiny, tmp_path / "model")
    run(model=model)
    for change in (
        {"settings": {"quantization": "int8"}},
        {"cache": {"max_attention_window": [100]}},
        {"cache": {"dtype": "int8"}},
        {"cache": {"tokens_per_block": 64}},
        {"cache": {"enable_block_reuse": False}},
        {"cache_salt": "a"},
        {"cache_salt": "None"},
    ):
        assert run(model=model, **change).cached_tokens == 0
    monkeypatch.setenv("ECHOIC_KERNELS", "portable")
    warm = run(model=model)
    assert warm.cached_tokens == 192
    assert_same(warm, run(model=model, cache={"disk_cache_path": None}))
    other = random_model().bfloat16()
    other.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1
    other.save_pretrained(model)
    assert run(model=model).cached_tokens == 0


def test_low_priorities_stay_off_the_disk(run, folder, tmp_path):
    keep = KvCacheRetentionConfig([KvCacheRetentionConfig.TokenRangeRetentionConfig(64, None, 29)])
    run(kv_cache_retention_config=keep)
    assert len(blocks(folder)) == 2
    cache = {"disk_cache_path": folder}
    with LLM(save_listener(tmp_path), kv_cache_config=cache, max_seq_len=80) as llm:
        llm.transcribe((babble(9), RATE), **QUICK)
    assert len(blocks(folder)) == 2


def test_constant_eviction_mixes_nothing_up(make_llm, cold, folder):  # Known fault: leaks.
    llm = make_llm(kv_cache_config={"max_tokens": 256, "disk_cache_path": folder})
    prompts = [tokens(40) + [number] * 3 + tokens(60, number) for number in range(50)]
    llm.generate(prompts, exact())
    outputs = llm.generate(prompts, exact())
    assert_all_cold(cold, outputs, exact())
    assert min(output.cached_tokens for output in outputs) >= 96
    assert llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"] == 0


def test_a_slow_read_stalls_no_one_and_can_be_aborted(run, make_llm, folder, monkeypatch):
    expected, go, read = run(), threading.Event(), DiskTier.read
    monkeypatch.setattr(DiskTier, "read", lambda *given: go.wait(60) and read(*given))
    llm = make_llm(kv_cache_config={"disk_cache_path": folder})
    aborted, waiting = (llm.generate_async(PROMPT, exact()) for _ in range(2))
    llm.generate_async(tokens(99, 1)).result(30)
    aborted.abort()
    assert aborted.result(30).outputs[0].finish_reason == "cancelled"
    assert not waiting.finished
    go.set()
    assert waiting.result(30).cached_tokens == 192
    assert_same(waiting, expected)


def test_the_size_limit_holds_and_a_shared_prefix_stays(make_llm, folder, run):
    cache = {"disk_cache_path": folder, "disk_cache_size": 600_000}
    llm = make_llm(kv_cache_config=cache)
    for number in range(1, 60):
        llm.generate(PROMPT[:64] + tokens(130, number), exact())
    llm.shutdown()
    assert 200_000 < size_of(folder) <= 600_000
    assert run(cache=cache).cached_tokens == 64
    run(cache=cache | {"disk_cache_size": 100_000})
    assert size_of(folder) <= 100_000


@pytest.mark.parametrize(
    "harm", ["flip", "truncate", "swap", "remove", "junk index", "no index", "flip index"]
)
def test_damage_is_a_miss_that_heals(run, folder, harm):
    expected, numbers = run(), random.Random(0)
    index = folder / "echoic-index.sqlite"
    for _ in range(12 if "flip" in harm else 1):
        first, second = numbers.sample(blocks(folder), 2)
        path = index if "index" in harm else first
        data = bytearray(path.read_bytes())
        if "flip" in harm:
            for _ in range(300 if "index" in harm else 1):
                data[numbers.randrange(100, len(data))] ^= 1 << numbers.randrange(8)
        others = {"truncate": data[:999], "swap": second.read_bytes(), "junk index": b"junk" * 999}
        path.unlink() if harm in ("remove", "no index") else path.write_bytes(
            others.get(harm, data)
        )
        with warned(0, 1):
            output = run()
        assert_same(output, expected)
        assert harm == "flip index" or output.cached_tokens < 192
        with warned(0, 1):
            run()
        assert harm == "flip index" or run().cached_tokens == 192
        if harm == "flip index":
            shutil.rmtree(folder)
            run()


def test_a_disk_that_takes_nothing(run, folder, monkeypatch, tmp_path):
    expected, real_open = run(), os.open

    def full(path, *rest, **options):
        if "echoic-blocks" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, *rest, **options)

    def read_only(self):
        raise PermissionError(errno.EROFS, "Read-only file system")

    for patches in (
        [(os, "open", full)],
        [(disk_index.Folder, "open_for_writing", read_only), (os, "access", lambda *_: False)],
    ):
        with monkeypatch.context() as patch, warned(1):
            for change in patches:
                patch.setattr(*change)
            assert run(PROMPT + tokens(99)).cached_tokens == 192
    (tmp_path / "file").touch()
    with warned(1):
        assert_same(run(cache={"disk_cache_path": tmp_path / "file"}), expected)


def test_a_newer_format_is_left_alone(run, folder):
    run()
    with closing(sqlite3.connect(folder / "echoic-index.sqlite")) as index:
        index.execute("PRAGMA user_version = 2")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with warned(1):
        assert run(PROMPT + tokens(99)).cached_tokens == 0
    assert "format 2" in echoic("cache", "clear", folder, status=1).stderr
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


def test_format_1_stays_readable(folder):
    """These are the documented bytes, written without echoic."""
    key, data = bytes(range(32)), b"pages"
    (folder / "echoic-blocks").mkdir(parents=True)
    (folder / "echoic-blocks" / key.hex()).write_bytes(data + xxhash.xxh3_128_digest(key + data))
    with closing(sqlite3.connect(folder / "echoic-index.sqlite")) as index, index:
        index.execute("CREATE TABLE entries (key BLOB PRIMARY KEY, size, used, ready)")
        index.execute("CREATE TABLE total AS SELECT 4480 AS size")
        index.execute("INSERT INTO entries VALUES (?, 4480, 1, 1)", [key])
        index.execute("PRAGMA user_version = 1")
    with closing(DiskTier(folder, None)) as tier:
        found = memoryview(bytearray(5))
        assert (tier.holding([key]), tier.read(key, [found]), found) == ({key}, True, data)
    assert chained_digest(root_digest(("salt", b"\x00")), (1, 2)).hex()[:16] == "af397a9bf2e5a8f8"


WRITERS = """
import os, random, signal, sys, time
from echoic import LLM, SamplingParams
import echoic.cache.offload.disk
from support.models import tokens

def write(seed, ready):
    cache = {"disk_cache_path": sys.argv[2], "disk_cache_size": 900_000}
    llm, numbers = LLM(sys.argv[1], num_threads=1, kv_cache_config=cache), random.Random(seed)
    os.write(ready, b"!")
    while True:
        llm.generate(tokens(200, numbers.randrange(30)), SamplingParams(max_tokens=1))

for round in range(50):
    waiting, ready = os.pipe()
    children = [os.fork() or write(2 * round + n, ready) for n in range(2)]
    os.close(ready)
    assert all(os.read(waiting, 1) for _ in children)
    for child in children:
        time.sleep(random.uniform(0, 0.03))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
    print(flush=True)
    input()
"""


def test_two_processes_killed_at_100_moments(tiny, cold, folder):
    prompts = [tokens(200, seed) for seed in range(30)]
    expected, hits = [cold.generate(prompt, exact()) for prompt in prompts], 0
    command = [sys.executable, "-c", WRITERS, tiny, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    env = os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(__file__))}
    with subprocess.Popen(command, env=env, **pipes) as writers:
        for _ in writers.stdout:
            assert sum(path.stat().st_size for path in blocks(folder)) <= 900_000
            # This reader writes nothing, so it mends nothing either.
            cache = {"disk_cache_path": folder, "secondary_offload_min_priority": 100}
            with warned(0), LLM(tiny, kv_cache_config=cache) as llm:
                for output, wanted in zip(llm.generate(prompts, exact()), expected, strict=True):
                    assert_same(output, wanted)
                    hits += output.cached_tokens
            print(file=writers.stdin)
    assert writers.returncode == 0
    assert hits > 1000


def test_the_commands(tiny, folder):
    secret = "a secret " * 9
    echoic(
        "generate",
        tiny,
        secret,
        "--max-tokens",
        1,
        "--disk-cache",
        folder,
        "--disk-cache-size",
        "1.5MB",
    )
    assert not any(b"secret" in p.read_bytes() for p in folder.rglob("*") if p.is_file())
    assert json.loads(echoic("cache", "info", folder, "--json").stdout)["entries"] == 3
    (folder / "notes.txt").write_text("mine")
    echoic("cache", "clear", folder)
    assert "0 entries" in echoic("cache", "info", "--disk-cache", folder).stdout
    assert (blocks(folder), (folder / "notes.txt").read_text()) == ([], "mine")
    assert "no disk cache" in echoic("cache", "clear", folder.parent, status=1).stderr


def test_clearing_mends_a_damaged_index(run, folder):
    run()
    disk_index.Folder(folder).index.write_text("no index" * 999)
    echoic("cache", "clear", folder)
    report = json.loads(echoic("cache", "info", folder, "--json").stdout)
    assert (report["entries"], blocks(folder)) == (0, [])


@pytest.mark.parametrize("method", ["export_pages", "import_pages"])
def test_no_memory_for_a_transfer_is_a_miss(make_llm, cold, folder, monkeypatch, method):
    def fail(*arguments):
        raise MemoryError

    monkeypatch.setattr(f"echoic.backends.cpu.CpuBackend.{method}", fail)
    for _ in range(2):
        with make_llm(kv_cache_config={"disk_cache_path": folder}) as llm:
            output = llm.generate(tokens(70), exact())
    assert output.cached_tokens == 0
    assert_all_cold(cold, [output], exact())
