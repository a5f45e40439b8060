import gc
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from echoic import LLM, ConfigError
from echoic.backends import choice
from echoic.backends.torch import backend as torch_backend
from echoic.backends.torch import sampling, transfers
from echoic.backends.torch.graphs import graph_sizes
from echoic.backends.torch.kernels import matmul
from echoic.backends.torch.kernels.norm import Operand
from echoic.cache.offload.host import HostTier

from support.families import REACH, family_model
from support.models import tokens
from support.runs import assert_all_cold, exact, per_step

pytestmark = pytest.mark.torch

SAMPLED = exact(max_tokens=3, temperature=1.0, top_p=0.9, top_k=50, seed=7)
NO_REUSE = {"enable_block_reuse": False}


@pytest.mark.parametrize("dtype", ["float16", pytest.param("float32", marks=pytest.mark.slow)])
def test_hits_chunks_batches_sinks_and_preemption_at_once(make_llm, dtype):
    sinks = {"max_attention_window": [24, 100], "sink_token_length": 3}
    llm = make_llm(
        dtype=dtype,
        max_num_tokens=37,
        kv_cache_config=sinks | {"tokens_per_block": 16, "max_tokens": 80},
        scheduler_config={"capacity_scheduler_policy": "MAX_UTILIZATION"},
    )
    outputs = llm.generate([tokens(47), tokens(15, 1), tokens(9) + tokens(6, 2)], SAMPLED)
    steps = llm.get_stats()
    assert outputs[2].cached_tokens == 9
    assert max(per_step(steps, "numScheduledRequests")) == 3
    assert sum(step["numPausedRequests"] for step in steps) > 0
    assert_all_cold(make_llm(dtype=dtype, kv_cache_config=sinks | NO_REUSE), outputs, SAMPLED)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe, mixed", "gemma3", "llama4, interleaved"])
def test_families_keep_the_promise(make_llm, tmp_path, name):
    family_model(name).save_pretrained(tmp_path)
    settings = {"skip_tokenizer_init": True, "dtype": "float16"}
    llm = make_llm(tmp_path, max_num_tokens=50, **settings)
    outputs = llm.generate([tokens(4 * REACH), tokens(40) + [299] * 9, tokens(3, 1)], SAMPLED)
    assert outputs[1].cached_tokens == 40
    assert_all_cold(make_llm(tmp_path, kv_cache_config=NO_REUSE, **settings), outputs, SAMPLED)


@pytest.mark.parametrize(
    "name", ["lfm2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("qwen3_next", "granite4"))]
)
def test_a_state_keeps_the_promise(make_llm, tmp_path, name):
    family_model(name).save_pretrained(tmp_path)
    settings = {"skip_tokenizer_init": True, "dtype": "float16"}
    llm = make_llm(
        tmp_path, max_num_tokens=13, kv_cache_config={"tokens_per_block": 16}, **settings
    )
    outputs = llm.generate([tokens(20), tokens(17) + [299] * 2, tokens(3, 1)], SAMPLED)
    assert outputs[1].cached_tokens == 16
    assert_all_cold(make_llm(tmp_path, kv_cache_config=NO_REUSE, **settings), outputs, SAMPLED)


def test_decode_steps_share_a_graph_and_keep_their_logits_on_the_device(llm, monkeypatch):
    monkeypatch.delattr(sampling.DeviceLogits, "__getitem__")
    params = SAMPLED.replace(return_generation_logits=False, max_tokens=2)
    assert all(output.finished for output in llm.generate([[1, 2], [3, 4], [5, 6]], params))
    assert list(llm._client._backend()._programs[0]._graphs._steps) == (
        graph_sizes(256) if choice.has_gpu() else [4]
    )


def test_an_engine_made_in_inference_mode(make_llm, cold):
    with torch.inference_mode():
        llm = make_llm(kv_cache_config={"max_tokens": 64, "host_cache_size": 1 << 20})
    params = exact(max_tokens=2)
    outputs = [llm.generate(tokens(40, seed), params) for seed in (0, 1, 0)]
    assert [output.cached_tokens for output in outputs] == [0, 0, 32]
    assert_all_cold(cold, outputs[2:], params)


def test_another_current_gpu_is_refused(monkeypatch):
    plan = SimpleNamespace(quantization=None, cache=SimpleNamespace(dtype="auto"), device="cuda")
    monkeypatch.setattr(torch_backend, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    with pytest.raises(ConfigError, match=r"device is 1.*CUDA_VISIBLE_DEVICES"):
        torch_backend._check(plan)


def test_host_memory_is_pinned_to_the_byte_while_it_is_used(monkeypatch):
    pinned = {}

    def register(address, size, flags):
        pinned[address] = size
        return 0 if size < 10**6 else 2

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=pinned.pop)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    tier = HostTier(transfers.host_memory(5000, pinned=True), 100)
    assert list(pinned.values()) == [5000]
    tier.close()
    assert not pinned
    with pytest.raises(RuntimeError, match="CUDA error 2"):
        transfers.host_memory(10**6, pinned=True)


@pytest.mark.slow
def test_beams(make_llm, cold):
    params = exact(use_beam_search=True, best_of=2, max_tokens=3, repetition_penalty=1.2)
    outputs = [make_llm(max_num_tokens=20).generate(tokens(31), params)]
    assert_all_cold(cold, outputs, params)


def test_a_draft_model(make_llm, tiny, cold):
    draft = {"decoding_type": "DraftTarget", "speculative_model": tiny, "max_draft_len": 2}
    llm = make_llm(speculative_config=draft)
    llm._client._loop._engine._speculator.drafter.priors = [1.0]
    assert_all_cold(cold, [llm.generate(tokens(5), SAMPLED)], SAMPLED)


def test_evicted_blocks_come_back_from_the_host(make_llm, cold):
    llm = make_llm(kv_cache_config={"max_tokens": 96, "host_cache_size": 1 << 20})
    outputs = [llm.generate(tokens(70, seed), exact(max_tokens=1)) for seed in (0, 1, 0)]
    assert [output.cached_tokens for output in outputs] == [0, 0, 64]
    assert_all_cold(cold, outputs[2:], exact(max_tokens=1))


def test_the_disk_keeps_back_ends_apart(make_llm, tmp_path):
    outputs = []
    for backend in ("cpu", "torch", "torch"):
        with make_llm(backend=backend, kv_cache_config={"disk_cache_path": tmp_path}) as llm:
            outputs.append(llm.generate(tokens(40), exact(max_tokens=1)))
    assert [output.cached_tokens for output in outputs] == [0, 0, 32]
    assert outputs[2].outputs == outputs[1].outputs


def test_the_host_tier_keeps_the_latest_within_its_size():
    tier, into = HostTier(memoryview(bytearray(43)), 10), [memoryview(bytearray(10)) for _ in "ab"]
    tier.write([(b"a", bytes(range(20))), (b"b", b"b" * 15)])
    tier.touch([b"a"])
    tier.write([(b"c", b"c" * 10), (b"large", b"d" * 41)])
    assert tier.holding([b"a", b"b", b"c", b"large"]) == {b"a", b"c"}
    assert tier.read(b"a", into)
    assert b"".join(into) == bytes(range(20))
    assert not tier.read(b"c", into)


def test_every_tile_gives_the_same_bits():
    device, numbers = choice.place(backend="torch").device, torch.Generator().manual_seed(0)
    x, weights = (torch.randn(n, 100, generator=numbers).to(device).half() for n in (130, 140))
    matrix = matmul.DeviceMatrix(weights, gated=True)
    narrowest, *others = (
        matmul.matmul(Operand(x), matrix, activation="silu", tile=tile).cpu().numpy()
        for tile in (matmul.NARROW, matmul.WIDE, matmul.TILES[256])
    )
    assert all(np.array_equal(own, narrowest) for own in others)


def test_tiles_are_compared_under_a_callers_default_device(monkeypatch):
    monkeypatch.setattr(matmul, "matmul", lambda x, *_, **__: x.rows)
    matrix = matmul.DeviceMatrix(torch.zeros(3, 5))
    with torch.device("meta"):
        assert matmul.gives_same_bits(matmul.WIDE, matrix, torch.float16)


def test_a_tile_that_gives_other_bits_is_not_used(monkeypatch):
    matrix = matmul.DeviceMatrix(torch.zeros(3, 5, device=choice.place(backend="torch").device))
    monkeypatch.setattr(matmul, "INTERPRETED", False)
    monkeypatch.setattr(matmul, "_AGREEING", {})
    monkeypatch.setattr(matmul, "gives_same_bits", lambda tile, *_: tile.rows > 16)
    chosen = [matmul._choose_tile(rows, matrix, torch.float16) for rows in (1, 64, 65, 257)]
    assert chosen == [matmul.NARROW, matmul.NARROW, matmul.TILES[256], matmul.WIDE]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_config": {"dtype": "int8"}}, "KvCacheConfig.dtype='int8'"),
        ({"kv_cache_config": {"host_cache_size": 100}}, "cannot hold one block"),
        ({"kv_cache_config": {"host_cache_size": 2**60}}, "host_cache_size.*GB"),
        ({"attn_backend": "FLASHINFER", "dtype": "float32"}, "bfloat16"),
        ({"backend": "cpu", "device": "cuda"}, "needs backend='torch'"),
    ],
)
def test_what_it_lacks_is_refused_by_name(make_llm, settings, message):
    with pytest.raises(ConfigError, match=message):
        make_llm(**settings)


def test_auto_takes_a_gpu_if_there_is_one(monkeypatch, tiny):
    monkeypatch.setattr(choice, "has_gpu", lambda: True)
    assert choice.place() == ("cuda", "torch")
    assert choice.place(device="cpu") == choice.place(backend="cpu") == ("cpu", "cpu")
    monkeypatch.setattr(choice, "has_gpu", lambda: False)
    assert choice.place() == ("cpu", "cpu")
    with pytest.raises(ConfigError, match="no CUDA GPU"):
        LLM(tiny, device="cuda")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ConfigError, match=r"needs triton.*\[cuda\]"):
        LLM(tiny, backend="torch")


def test_the_cpu_back_end_does_not_import_torch(tiny):
    code = (
        "import sys, echoic; echoic.LLM(sys.argv[1], device='cpu'); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny], text=True) == "False\n"


def test_a_shutdown_frees_the_device_at_once(llm):
    llm.generate([1], exact(max_tokens=1))
    kept = [
        weakref.ref(part)
        for part in (llm._client._backend().pool, llm._client._backend()._programs[0])
    ]
    gc.disable()
    try:
        llm.shutdown()
        assert [part() for part in kept] == [None, None]
    finally:
        gc.enable()
