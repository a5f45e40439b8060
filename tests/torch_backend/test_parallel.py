"""Tensor parallelism, in real processes: over gloo, or with enough GPUs over NCCL."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from echoic import ConfigError, EngineError, LoRARequest
from echoic.backends.choice import has_gpu
from echoic.backends.torch.ranks import Followers, Group

from support import encoder_decoder, gguf_files, vision
from support.families import family_model
from support.models import random_model, tokens
from support.runs import assert_same, context_logits, exact

pytestmark = pytest.mark.torch

WHOLE_BLOCKS = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 16}
SAMPLED = exact(max_tokens=2, temperature=1.0, top_p=0.9, seed=7)
WIDE = {"hidden_size": 80, "intermediate_size": 104, "num_hidden_layers": 1}


@pytest.fixture
def make_split(make_llm):
    def make(ranks, *model, **settings):
        if has_gpu() and torch.cuda.device_count() < ranks:
            pytest.skip(f"needs {ranks} GPUs")
        return make_llm(*model, tensor_parallel_size=ranks, **settings)

    return make


def followers(llm):
    return llm._client._backend()._followers._crew._processes


def test_two_ranks_give_one_ranks_bits_and_share_its_disk_cache(make_llm, make_split, tmp_path):
    cache = {"kv_cache_config": {"disk_cache_path": tmp_path, "tokens_per_block": 16}}
    with make_llm(**cache) as one:
        expected, fingerprint = one.generate(tokens(20), SAMPLED), one.fingerprint
        sizes = one._client.info.cost.weight_bytes, one._client._backend().pool.shape[1]
    with make_split(2, max_num_tokens=13, **cache) as two:
        own = two._client.info.cost.weight_bytes, two._client._backend().pool.shape[1]
        assert (own[0] < 0.6 * sizes[0], own[1]) == (True, sizes[1] / 2)
        hit, fresh = two.generate([tokens(20), tokens(18, 1)], SAMPLED)
        assert (hit.cached_tokens, two.fingerprint) == (16, fingerprint)
        assert_same(hit, expected)
        processes = followers(two)
    assert [process.poll() for process in processes] == [-signal.SIGKILL]
    back = make_llm(**cache).generate(tokens(18, 1), SAMPLED)
    assert back.cached_tokens == 16
    assert_same(back, fresh)


def test_a_dead_rank_fails_the_open_requests_and_ends_the_others(make_split):
    llm = make_split(3)
    processes = followers(llm)
    output = llm.generate_async([1], exact(max_tokens=999), streaming=True)
    next(iter(output))
    processes[1].kill()
    with pytest.raises(EngineError, match=r"rank 2 .* has ended with signal 9"):
        output.result()
    assert all(process.poll() for process in processes)
    with pytest.raises(EngineError, match="rank 2"):
        llm.generate([1])


def test_closing_does_not_wait_for_an_abort_that_waits_for_graphs():
    others, destroyed, waits = Followers(1, "cpu"), threading.Event(), []
    others.group._group = SimpleNamespace(
        abort=lambda: waits.append(destroyed.wait(5)), size=lambda: 1
    )
    others.close()
    destroyed.set()
    others.await_abort()
    assert waits == [True]
    with pytest.raises(RuntimeError, match="aborted"):
        others.group.exchange(torch.zeros(1))


def test_a_result_does_not_count_if_a_rank_died_meanwhile():
    others = Followers(1, "cpu")
    with pytest.raises(EngineError, match="rank 1"):
        others.call(lambda: setattr(others._crew, "death", "rank 1 has ended"))


def test_a_gather_in_the_wrong_order_is_refused(monkeypatch):
    monkeypatch.setattr(Group, "exchange", lambda self, x: torch.stack([x + 1, x]))
    with pytest.raises(ConfigError, match="NCCL_NVLS_ENABLE=0"):
        Group()._try_out(0, 2, "cpu")


@pytest.mark.slow
def test_a_shutdown_destroys_the_graphs_and_ends_a_draft_models_ranks(make_split, tiny):
    draft = {"decoding_type": "DraftTarget", "speculative_model": tiny, "max_draft_len": 2}
    llm, destroyed = make_split(2, speculative_config=draft), []
    backends = llm._client._backend(), llm._client._loop._engine._speculator.drafter._runner.backend
    for own in backends:
        graph = SimpleNamespace(reset=lambda: destroyed.append(True))
        own._programs[0]._graphs._captured[0] = graph, {}
    llm.shutdown()
    crews = [own._followers._crew for own in backends]
    assert [crew._processes[0].poll() for crew in crews] == [-signal.SIGKILL] * 2
    assert len(destroyed) == 2
    assert not any(crew.aborter.is_alive() for crew in crews)


def test_it_needs_the_torch_back_end(make_llm):
    with pytest.raises(ConfigError, match="tensor_parallel_size=2 needs as many GPUs"):
        make_llm(backend="cpu", tensor_parallel_size=2)


@pytest.mark.slow
@pytest.mark.skipif(has_gpu(), reason="runs in the interpreter")
def test_the_ranks_end_with_a_caller_that_is_killed(tiny):
    code = """import os, sys, echoic
llm = echoic.LLM(sys.argv[1], backend="torch", device="cpu", tensor_parallel_size=2)
print(llm._client._backend()._followers._crew._processes[0].pid, flush=True)
os.kill(os.getpid(), 9)"""
    # The output ends only once the other rank has closed it too.
    done = subprocess.run([sys.executable, "-c", code, tiny], stdout=subprocess.PIPE, timeout=120)
    status = Path(f"/proc/{int(done.stdout)}/fd")
    assert not (status.exists() and os.listdir(status))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_moe, mixed", {"quantization": "int4"}),
        ("gemma3", {"dtype": "bfloat16"}),
        ("qwen3_next", {}),
        ("granite4", {}),
        ("gpt_oss", {}),
        ("deepseek_v3", {}),
    ],
)
def test_any_number_of_ranks_gives_the_same_logits(make_split, tmp_path, name, settings):
    family_model(name).save_pretrained(tmp_path)
    found = []
    for ranks in 1, 2, 4:
        with make_split(ranks, tmp_path, skip_tokenizer_init=True, **settings) as llm:
            found.append(context_logits(llm, tokens(5)))
    assert all(np.array_equal(own, found[0]) for own in found)


@pytest.mark.slow
def test_adapters_updates_and_the_host_tier_on_four_ranks(make_split, tmp_path):
    from support.adapters import save_adapter

    random_model("qwen2", **WIDE).save_pretrained(tmp_path / "model")
    save_adapter(random_model("qwen2", **WIDE), tmp_path / "lora")
    lora, found = LoRARequest("a", 1, str(tmp_path / "lora")), []
    weights = random_model("qwen2", **WIDE).state_dict()
    new = {name: own * 0.9 for name, own in weights.items() if "proj" in name}
    cache = {"max_tokens": 32, "tokens_per_block": 16, "host_cache_size": 1 << 20}
    for ranks in 1, 4:
        llm = make_split(ranks, tmp_path / "model", skip_tokenizer_init=True, kv_cache_config=cache)
        outputs = [llm.generate(tokens(20, seed), SAMPLED) for seed in (0, 1, 0)]
        assert outputs[2].cached_tokens == 16
        outputs += llm.generate([[1, 2], [1, 2]], SAMPLED, lora_request=[lora, None])
        llm.update_weights(new)
        found.append([*outputs, llm.generate([1, 2], SAMPLED)])
        assert len({own.outputs[0].cumulative_logprob for own in found[-1][3:]}) == 3
    for pair in zip(*found, strict=True):
        assert_same(*pair)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gguf", "qwen2_vl", "t5"])
def test_stored_formats_and_encoders_on_two_ranks(make_split, tmp_path, kind):
    path, prompt = tmp_path, tokens(4)
    if kind == "gguf":
        mix = gguf_files.mixed("Q8_0", "Q4_0", "F16", "Q5_1", "IQ4_NL")
        made = gguf_files.convert("llama", gguf_files.family_model("llama", **WHOLE_BLOCKS), mix)
        gguf_files.write(path := tmp_path / "a.gguf", *made)
    elif kind == "t5":
        encoder_decoder.save_model(kind, path)
        prompt = encoder_decoder.request(kind, 0)
    else:
        vision.save_vision_model(kind, path)
        prompt = vision.prompt("a <image> b", vision.picture(0, 32, 32))
    assert_same(*(make_split(ranks, path).generate(prompt, SAMPLED) for ranks in (1, 2)))
