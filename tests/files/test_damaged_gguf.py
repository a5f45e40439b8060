"""A bad GGUF file gets one error that names it, and takes little memory."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from echoic import LLM, CheckpointError, ConfigError
from echoic.loading.gguf.container import GgufFile

from support.commands import echoic
from support.gguf_files import convert, family_model, mixed, write

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
EXTREMES = [0, 1, 3, 255, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]


@pytest.fixture(scope="module")
def converted():
    return convert("llama", family_model("llama", **SMALL), mixed("Q8_0", "Q4_0", "F16"))


@pytest.fixture(scope="module")
def good(converted, tmp_path_factory):
    return write(tmp_path_factory.mktemp("damaged") / "good.gguf", *converted)


def refused(path, message):
    with pytest.raises(CheckpointError, match=message) as caught:
        LLM(path)
    assert path.name in str(caught.value)


def loads_or_is_refused(path):
    tracemalloc.start()
    try:
        LLM(path, kv_cache_config={"max_tokens": 64}).shutdown()
        message = path.name
    except ConfigError as error:
        message = str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert path.name in message
    assert len(message) < 1000
    assert peak < 30e6


def test_the_header_is_what_the_gguf_package_reads(good):
    ours, theirs = GgufFile(good), gguf.GGUFReader(good)
    found = {name: (own.shape[::-1], own.offset, own.size) for name, own in ours.tensors.items()}
    assert found == {t.name: (tuple(t.shape), t.data_offset, t.n_bytes) for t in theirs.tensors}
    for key, value in ours.metadata.items():
        own = np.float32(value) if isinstance(value, float) else value
        assert np.array_equal(own, theirs.fields[key].contents())


@pytest.mark.parametrize("keep", [0, 3, 6, 20, 100, 5000, 9000, -100])
def test_cut(good, tmp_path, keep):
    (path := tmp_path / "cut.gguf").write_bytes(good.read_bytes()[:keep])
    refused(path, "truncated|no GGUF file")


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"<!DOCTYPE html>", "no GGUF file"),
        (b"version https://git-lfs", "LFS pointer"),
        (b"GGUF" + struct.pack("<I", 1), "version 1"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<IQ", 3, 2**60), f"claims {2**60} tensors"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 1, 1, 2**50), f"a name has {2**50} bytes"),
    ],
)
def test_foreign_or_absurd(good, tmp_path, start, message):
    (path := tmp_path / "bad.gguf").write_bytes(start + good.read_bytes()[len(start) :])
    refused(path, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "rwkv7"}, "architecture='rwkv7'.*supported: llama"),
        ({"general.type": "adapter"}, "no model, but"),
        ({"tokenizer.ggml.pre": "novel"}, "pre='novel'"),
        ({"tokenizer.ggml.pre": None}, "pre=None"),
        ({"tokenizer.ggml.model": "rwkv"}, "model='rwkv'"),
        ({"tokenizer.ggml.tokens": None, "tokenizer.ggml.token_type": None}, "no vocabulary"),
        ({"tokenizer.ggml.token_type": [1, 1]}, "for each of 300 tokens"),
        ({"tokenizer.ggml.merges": ["no such"]}, "vocabulary of .* is damaged"),
        ({"llama.block_count": None}, "lacks llama.block_count"),
        ({"llama.block_count": 3}, "lacks the tensor blk.2"),
        ({"llama.block_count": 1}, "no place for .*blk.1"),
        ({"llama.feed_forward_length": 64}, r"\[32, 32\].*\[64, 32\]"),
        ({"llama.feed_forward_length": [32, 64]}, "feed_forward_length"),
        ({"llama.expert_count": 8}, "expert_count=8"),
        ({"llama.rope.scaling.type": "dynamic"}, "type='dynamic'"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version=1"),
        ({"split.count": 2}, "part 1 of 2"),
    ],
)
def test_keys(converted, tmp_path, changes, message):
    refused(write(tmp_path / "bad.gguf", converted[0] | changes, converted[1]), message)


def test_a_type_that_cannot_be_decoded(converted, tmp_path):
    tensors = converted[1] | {"output.weight": (np.zeros((300, 32), np.int32), "I32")}
    refused(write(tmp_path / "bad.gguf", converted[0], tensors), "'output.weight' as I32")


def test_the_command_says_it_in_one_line(good, tmp_path):
    (path := tmp_path / "cut.gguf").write_bytes(good.read_bytes()[:-100])
    (line,) = echoic("generate", path, "x", status=1).stderr.splitlines()
    assert "cut.gguf is truncated" in line


@settings(max_examples=250)
@given(st.data())
def test_mutated_headers(good, data):
    content, reader = bytearray(good.read_bytes()), GgufFile(good)
    end = min(tensor.offset for tensor in reader.tensors.values())
    # The vocabulary is most of the header, so half of the places are just past a name.
    names = [name.encode() for name in (*reader.metadata, *reader.tensors)]
    ends = [content.index(name) + len(name) + step for name in names for step in (0, 4, 8, 12, 20)]
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, end) | st.sampled_from(ends))
        width, value = data.draw(st.sampled_from([1, 4, 8])), data.draw(st.sampled_from(EXTREMES))
        content[at : at + width] = (value % 256**width).to_bytes(width, "little")
    (path := good.with_name("mutated.gguf")).write_bytes(content)
    loads_or_is_refused(path)


LATER = [pytest.param(n, marks=pytest.mark.slow) for n in ("gemma3", "llama4", "granite", "phi4")]


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", *LATER])
def test_any_value_for_any_key(tmp_path, name):
    keys, tensors = convert(name, family_model(name))
    odd = [None, 0, -1, 7, 2**24, 2**31 - 1, -0.5, 1e30, float("nan"), True, "x", [1, 2], ["x"]]

    @settings(max_examples=60)
    @given(st.sampled_from(sorted(keys.keys() - {"general.architecture"})), st.sampled_from(odd))
    def check(key, value):
        loads_or_is_refused(write(tmp_path / "mutated.gguf", keys | {key: value}, tensors))

    check()
