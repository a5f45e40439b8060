import ast
import inspect
import subprocess
import sys
import zipfile
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echoic import ConfigError
from echoic.backends.choice import has_gpu
from echoic.backends.torch.flashinfer_attention import paged_requests
from echoic.cache.blocks import BlockRule
from echoic.graph.attention import Chunked, Full, Window

from support import flashinfer_double
from support.families import LLAMA_4
from support.models import random_model, tokens
from support.runs import exact

pytestmark = pytest.mark.torch

B = 16
KINDS = [Full(), Window(1), Window(B), Window(B + 5), Window(2 * B + 1), Chunked(B), Chunked(2 * B)]
SHAPE = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
MODELS = {
    "full": ("llama", {}),
    "window and cap": (
        "gemma2",
        {"sliding_window": 21, "attn_logit_softcapping": 2.0, "num_hidden_layers": 3},
    ),
    "chunks": ("llama4_text", LLAMA_4 | {"attention_chunk_size": 32, "moe_layers": []}),
}


def seen_by_each_row(kind, chunks, reserved):
    """As FlashInfer reads the table. Sequence s has page 100 s + n for block n."""
    spans, tables, row = [], [], 0
    for number, (first, count) in enumerate(chunks):
        gap, blocks = (
            BlockRule(kind, 1, B).hidden(first),
            -(-(first + count) // B) + reserved,
        )
        spans.append((row, first, count))
        tables.append(([100 * number + block for block in range(gap, blocks)], 0, gap))
        row += count
    requests, seen = paged_requests(kind, B, spans, tables), []
    for (first, end), (start, stop), last in zip(
        pairwise(requests.qo_indptr),
        pairwise(requests.paged_kv_indptr),
        requests.paged_kv_last_page_len,
        strict=True,
    ):
        assert 1 <= last <= B
        slots = [
            page * B + slot for page in requests.paged_kv_indices[start:stop] for slot in range(B)
        ]
        slots = slots[: (stop - start - 1) * B + last]
        for length in range(len(slots) - (end - first) + 1, len(slots) + 1):
            seen.append(slots[:length][-kind.size if isinstance(kind, Window) else 0 :])
    return seen


def expected_by_each_row(kind, chunks):
    return [
        [100 * number * B + key for key in range(*kind.keys(position)[1:3])]
        for number, (first, count) in enumerate(chunks)
        for position in range(first, first + count)
    ]


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("length", [k * B + d for k in (1, 3) for d in (-1, 0, 1)])
def test_every_chunk_size_after_every_hit(kind, length):  # Known fault: last_page_len.
    for hit in range(length):
        for size in range(1, length - hit + 1):
            chunk = [(hit, size)]
            assert seen_by_each_row(kind, chunk, 3) == expected_by_each_row(kind, chunk)


@given(
    st.sampled_from(KINDS),
    st.lists(st.tuples(st.integers(0, 200), st.integers(1, 70)), min_size=1, max_size=5),
    st.integers(0, 4),
)
def test_batches(kind, chunks, reserved):
    assert seen_by_each_row(kind, chunks, reserved) == expected_by_each_row(kind, chunks)


def test_a_table_by_hand():
    requests = paged_requests(
        Full(), B, [(0, 10, 22), (22, 32, 1)], [([7, 8, 9], 0, 0), ([1, 2, 3], 0, 0)]
    )
    assert list(vars(requests).values()) == [[0, 22, 23], [0, 2, 5], [7, 8, 1, 2, 3], [16, 1]]


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer_double)
    flashinfer_double.calls.clear()
    return flashinfer_double.calls


@pytest.fixture
def open_model(make_llm, tmp_path):
    def open_model(name, attention, cache=None, **settings):
        model_type, config = MODELS[name]
        random_model(model_type, **SHAPE | config).half().save_pretrained(tmp_path)
        settings["kv_cache_config"] = {"tokens_per_block": B} | (cache or {})
        return make_llm(tmp_path, skip_tokenizer_init=True, attn_backend=attention, **settings)

    return open_model


def compare_with_triton(open_model, name, cache=None):
    llm, params = open_model(name, "FLASHINFER", cache, max_num_tokens=48), exact(max_tokens=2)
    prompts = [tokens(65), tokens(37) + tokens(10, 1)]
    outputs, triton = llm.generate(prompts, params), open_model(name, "TRITON", cache)
    assert outputs[1].cached_tokens == 37
    for found, expected in zip(outputs, triton.generate(prompts, params), strict=True):
        difference = found.outputs[0].generation_logits - expected.outputs[0].generation_logits
        assert np.abs(difference).max() < 0.05
    assert llm.kernels == "flashinfer"
    assert llm.fingerprint != triton.fingerprint
    return llm


@pytest.mark.parametrize("name", MODELS)
def test_chunked_context_and_hits_against_the_double(open_model, calls, name):
    llm = compare_with_triton(open_model, name)
    runs = sum(call[0] == "run" for call in calls)
    assert runs == len(llm.get_stats()) * len(llm._info.layout.layers)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_chunked_context_and_hits_against_flashinfer(open_model, name):
    pytest.importorskip("flashinfer")
    compare_with_triton(open_model, name)


def test_layers_with_sinks_stay_with_triton(open_model, calls):
    cache = {"max_attention_window": [24], "sink_token_length": 2}
    with pytest.warns(UserWarning, match="can run no layer"):
        assert open_model("full", "FLASHINFER", cache).kernels == "triton"
    cache["max_attention_window"] = [100, 24, 100]
    llm = open_model("window and cap", "FLASHINFER", cache)
    llm.generate(tokens(30), exact(max_tokens=1))
    assert [call[0] for call in calls].count("run") == 2


def test_a_missing_package_names_the_extra(open_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(ConfigError, match=r"\[flashinfer\]"):
        open_model("full", "FLASHINFER")


@pytest.mark.slow
def test_the_calls_bind_to_the_real_wheel(open_model, calls, tmp_path):
    """It is read and not imported, which would take CUDA."""
    if has_gpu():
        pytest.skip("it downloads a wheel, and the tests on a GPU must run offline")
    open_model("window and cap", "FLASHINFER").generate([1, 2], exact(max_tokens=1))
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"]
    subprocess.run([*download, "-qd", tmp_path, "flashinfer-python>=0.7.8,<0.8"], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        module = ast.parse(wheel.read("flashinfer/prefill.py"))
        assert b"BatchPrefillWithPagedKVCacheWrapper" in wheel.read("flashinfer/__init__.py")
    named = {getattr(node, "name", ""): node for node in module.body}
    methods = {}
    for node in named["BatchPrefillWithPagedKVCacheWrapper"].body:
        if isinstance(node, ast.FunctionDef) and node.name in ("__init__", "plan", "run"):
            source = f"def {node.name}({ast.unparse(node.args)}): pass"
            exec(f"from __future__ import annotations\n{source}", methods)
    assert {call[0] for call in calls} == {"__init__", "plan", "run"}
    for name, arguments, keywords in calls:
        bound = inspect.signature(methods[name]).bind(None, *arguments, **keywords).arguments
        assert "args" not in bound
        assert bound.get("kv_layout", "HND") == "HND"
