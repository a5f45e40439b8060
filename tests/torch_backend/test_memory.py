"""The warm-up, the pool's size, and steps that run out of memory."""

import pytest
import torch

from echoic import ConfigError, RequestError
from echoic.backends.torch import backend as torch_backend
from echoic.backends.torch import memory, sampling, toolchain
from echoic.backends.torch.program import TorchProgram
from echoic.backends.torch.warm_up import made_up_batch

from support import encoder_decoder, vision
from support.models import tokens
from support.runs import assert_same, exact
from support.speech import QUICK, babble, save_listener

pytestmark = pytest.mark.torch

NO_REUSE = {"enable_block_reuse": False}


@pytest.fixture
def steps(monkeypatch):
    """Lists the rows of each pass that runs. Those of more than `most` run out of memory."""

    class Steps(list):
        most = float("inf")

    def limited(program, step):
        if len(step.tokens) > steps.most:
            raise torch.OutOfMemoryError
        steps.append(len(step.tokens))
        return run(program, step)

    steps, run = Steps(), TorchProgram._run_whole
    monkeypatch.setattr(TorchProgram, "_run_whole", limited)
    return steps


@pytest.fixture
def small_gpu(monkeypatch):
    """It has 3 MB free, of which a step takes one."""
    monkeypatch.setattr(torch_backend, "_warms_up", lambda plan: True)
    monkeypatch.setattr(memory, "free_bytes", lambda: 3_000_000)
    monkeypatch.setattr(memory, "peak_bytes", lambda work: work() or 1_000_000)


def test_the_pool_takes_what_the_warm_up_leaves(request, make_llm, cold, steps):
    expected = cold.generate([1, 2], exact(max_tokens=2))
    request.getfixturevalue("small_gpu")
    steps.clear()
    llm = make_llm(max_num_tokens=3, kv_cache_config={"free_gpu_memory_fraction": 0.5})
    assert list(dict.fromkeys(steps)) == [4, 2, 1]
    block_bytes = 32 * 2 * 2 * 2 * 12 * 2
    assert llm.get_kv_cache_capacity()["maxNumBlocks"] == 1_000_000 // block_bytes
    assert_same(llm.generate([1, 2], exact(max_tokens=2)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*vision.NAMES, "whisper", "t5", "bart"])
def test_every_encoder_warms_up(make_llm, small_gpu, tmp_path, name):
    (vision.save_vision_model if name in vision.NAMES else encoder_decoder.save_model)(
        name, tmp_path
    )
    llm = make_llm(tmp_path, max_num_tokens=2, kv_cache_config={"max_tokens": 256})
    prompt = [1, 2] if name in vision.NAMES else encoder_decoder.request(name, 0)
    assert llm.generate(prompt, exact(max_tokens=1)).outputs[0].length == 1


def test_a_step_without_room_runs_in_halves(make_llm, steps):
    llm = make_llm(kv_cache_config=NO_REUSE | {"max_attention_window": [5, 100]})
    prompts = [tokens(7), tokens(2, 1), tokens(3, 2)]
    params = exact(max_tokens=1, temperature=1.0, top_k=9, seed=1, logprobs_mode="processed")
    steps.clear()
    expected = llm.generate(prompts, params)
    steps.most = 4
    for output, whole in zip(llm.generate(prompts, params), expected, strict=True):
        assert_same(output, whole)
    assert steps == [12, 3, 3, 3, 3]


@pytest.mark.slow
def test_halves_cut_through_a_picture(make_llm, steps, tmp_path):
    vision.save_vision_model("qwen2_vl", tmp_path)
    llm = make_llm(tmp_path, kv_cache_config=NO_REUSE)
    prompt = vision.prompt("a <image> b", vision.picture(0, 32, 32))
    expected = llm.generate(prompt, exact(max_tokens=1))
    steps.clear()
    steps.most = 6
    assert_same(llm.generate(prompt, exact(max_tokens=1)), expected)
    assert sum(steps) == len(expected.prompt_token_ids) > 2 * steps.most


@pytest.mark.slow
def test_halves_keep_the_times_of_words(make_llm, tmp_path, monkeypatch):
    llm = make_llm(save_listener(tmp_path), max_seq_len=16, kv_cache_config=NO_REUSE)
    options = QUICK | {"language": "en", "word_timestamps": True}
    expected = llm.transcribe((babble(1), 16_000), **options)
    assert any(segment.words for segment in expected.segments)
    run = TorchProgram._run

    def limited(program, batch):
        if len(batch.tokens) > 3:
            raise torch.OutOfMemoryError
        return run(program, batch)

    monkeypatch.setattr(TorchProgram, "_run", limited)
    assert llm.transcribe((babble(1), 16_000), **options).segments == expected.segments


def test_draws_and_scores_without_room_run_in_halves(llm, monkeypatch):
    prompts = [[1], [2], [3]]
    params = exact(max_tokens=1, temperature=1.0, top_p=0.8, seed=1, logprobs_mode="processed")
    expected, fixed_point, refused = llm.generate(prompts, params), sampling._fixed_point, []

    def limited(shares):
        if len(shares) > 1:
            refused.append(len(shares))
            raise torch.OutOfMemoryError
        return fixed_point(shares)

    monkeypatch.setattr(sampling, "_fixed_point", limited)
    for output, whole in zip(llm.generate(prompts, params), expected, strict=True):
        assert_same(output, whole)
    assert refused == [3, 2, 3, 2]


def test_a_row_without_room_fails_its_request_alone(llm, steps):
    expected = llm.generate([1, 2], exact(max_tokens=1))
    steps.most = 0
    with pytest.raises(RequestError, match="not enough memory"):
        llm.generate([3, 4], exact(max_tokens=1, n=2, temperature=1.0))
    steps.most = 100
    assert_same(llm.generate([1, 2], exact(max_tokens=1)), expected)
    assert llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"] == 0


def test_no_room_around_the_draws_fails_only_the_request(llm, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(llm._client._backend()._ahead, "fetch", refuse)
    with pytest.raises(RequestError, match="not enough memory"):
        llm.generate([1], exact(max_tokens=1))


def test_an_instalment_of_one_op_waits_for_the_device(llm, monkeypatch):
    own, waits = llm._client._backend(), []
    monkeypatch.setattr(TorchProgram, "_synchronize", lambda program: waits.append(program))
    program = own._programs[0]
    program.start(made_up_batch(program, own.layout, 1))
    assert (program.resume(-1), waits) == (None, [program])


def test_a_missing_c_compiler_is_named(monkeypatch):
    class Broken:
        @property
        def active(self):
            raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(toolchain.triton.runtime, "driver", Broken())
    with pytest.raises(ConfigError, match="needs a C compiler"):
        toolchain.check_compiler()
