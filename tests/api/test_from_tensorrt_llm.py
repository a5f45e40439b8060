"""Scripts, files and flags that were written for TensorRT-LLM."""

import subprocess
import sys

import numpy as np
import pytest

import echoic
from echoic import LLM, KvCacheConfig, SamplingParams, SchedulerConfig, llmapi
from echoic.settings import compatibility
from echoic.settings.compatibility import TABLE, Honoured, Ignored, Refused

from support import commands
from support.server import command_server

SCRIPT = """
import sys
from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm.llmapi import CapacitySchedulerPolicy, CudaGraphConfig, KvCacheConfig
from tensorrt_llm.llmapi import SchedulerConfig

for _ in range(2):
    with LLM(
        model=sys.argv[1],
        tensor_parallel_size=1,
        max_input_len=2048,
        attn_backend="TRTLLM",
        enable_chunked_prefill=True,
        cuda_graph_config=CudaGraphConfig(batch_sizes=[1, 2], enable_padding=True),
        kv_cache_config=KvCacheConfig(free_gpu_memory_fraction=0.1, copy_on_partial_reuse=True),
        scheduler_config=SchedulerConfig(
            capacity_scheduler_policy=CapacitySchedulerPolicy.MAX_UTILIZATION,
            use_python_scheduler=True,
        ),
    ) as llm:
        params = SamplingParams(temperature=0.8, top_p=0.95, seed=1, pad_id=0)
        outputs = llm.generate(["Hello", "Bye"], params, lora_request=None)
print([output.outputs[0].token_ids for output in outputs])
"""
OPTIONS = """
enable_chunked_prefill: true
max_seq_len: 256
disable_overlap_scheduler: true
cuda_graph_config:
  enable_padding: true
  batch_sizes: [1, 2, 4]
kv_cache_config:
  dtype: auto
  enable_block_reuse: true
  free_gpu_memory_fraction: 0.1
scheduler_config:
  capacity_scheduler_policy: GUARANTEED_NO_EVICT
  use_python_scheduler: true
"""


def test_a_script_runs_under_another_package_name(tiny, cold):
    command = [sys.executable, "-W", "always", "-c", SCRIPT.replace("tensorrt_llm", "echoic"), tiny]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    expected = cold.generate(["Hello", "Bye"], SamplingParams(temperature=0.8, top_p=0.95, seed=1))
    assert run.stdout.strip() == str([output.outputs[0].token_ids for output in expected])
    for name in ("max_input_len", "TRTLLM", "cuda_graph", "use_python"):
        assert run.stderr.count(name) == 1


def test_a_yaml_file_and_flags(tiny, tmp_path):
    (path := tmp_path / "extra.yml").write_text(OPTIONS)
    flags = ["--tp_size", 1, "--trust_remote_code", "--max_batch_size=4", "--log_level", "info"]
    flags += ["--kv_cache_free_gpu_memory_fraction", 0.05, "--served_model_name", "--tp"]
    with command_server(tiny, "--extra_llm_api_options", path, *flags) as server:
        assert [(m.id, m.max_model_len) for m in server.openai.models.list()] == [("--tp", 256)]
        assert server.log().count("has no effect") == 5
    run = commands.echoic("generate", tiny, "Hi", "--tp_size=2", status=1)
    assert "tensor_parallel_size=2 needs as many GPUs" in run.stderr
    assert "lm-eval" in commands.echoic("eval", tiny, "mmlu", status=2).stderr


@pytest.mark.parametrize(
    "owner", ["LLM", "generate", "SamplingParams", "KvCacheConfig", "SchedulerConfig"]
)
def test_every_argument_meets_its_rule(owner, tiny, llm, monkeypatch):
    monkeypatch.setattr(compatibility, "_warned", set())
    make, fields = {
        "LLM": (lambda **given: LLM(tiny, **given).shutdown(), vars(llm.args)),
        "generate": (
            lambda **given: llm.generate("Hi", **given),
            {*LLM.generate.__code__.co_varnames, *LLM.generate_async.__code__.co_varnames},
        ),
        **{c.__name__: (c, vars(c())) for c in (SamplingParams, KvCacheConfig, SchedulerConfig)},
    }[owner]
    for name, rule in TABLE[owner].items():
        if isinstance(rule, Refused):
            with pytest.raises(ValueError, match=f"{name} is not supported"):
                make(**{name: 7})
        elif isinstance(rule, Ignored):
            with pytest.warns(UserWarning, match=f"{name} has no effect"):
                make(**{name: 7})
        else:
            assert (getattr(rule, "renamed", None) or name) in fields


def test_attributes_and_classes(llm):
    output = llm.generate("Hi", SamplingParams(embedding_bias=np.eye(300)[65] * 99, max_tokens=2))
    assert output.outputs[0].text == "AA"
    for name, rule in TABLE["attributes"].items():
        found = any(hasattr(owner, name) for owner in (llm, output, output.outputs[0]))
        assert found == isinstance(rule, Honoured), name
    with pytest.raises(AttributeError, match="timings"):
        _ = output.outputs[0].request_perf_metrics
    for name, rule in TABLE["classes"].items():
        if isinstance(rule, Refused):
            with pytest.raises(ValueError, match=name):
                getattr(llmapi, name)(max_draft_len=1)
        elif isinstance(rule, Honoured):
            assert getattr(llmapi, name) is getattr(echoic, name)


def test_the_idioms_of_its_examples(make_llm, monkeypatch):
    monkeypatch.setattr(compatibility, "_warned", set())
    with pytest.warns(UserWarning, match="has no effect") as warned:
        llm = make_llm(torch_compile_config=llmapi.TorchCompileConfig(), print_iter_log=False)
    assert len(warned) == 2
    messages, tokenizer = [{"role": "user", "content": "Hi"}], llm.tokenizer
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert text == llm.apply_chat_template(messages)
    plain = llm.apply_chat_template(messages, add_generation_prompt=False)
    assert tokenizer.apply_chat_template([messages]) == [tokenizer.encode(plain, False)]

    def favour(request_id, logits, *_):
        logits[..., 65] += 99

    for wanted in True, False:
        params = SamplingParams(logprobs=wanted, logits_processor=favour, max_tokens=2)
        choice = llm.generate(text, params).outputs[0]
        assert (choice.text, bool(choice.logprobs)) == ("AA", wanted)
