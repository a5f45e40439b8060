"""Quantized weights, decoded inside the product."""

import numpy as np
import pytest
import torch

from echoic.backends.choice import place
from echoic.backends.torch.kernels.matmul import DeviceMatrix, matmul
from echoic.backends.torch.kernels.norm import Operand
from echoic.backends.torch.recoding import Quantizer, from_blocks
from echoic.graph.encodings import BLOCKS, decode
from echoic.measure.accuracy import mean_kl

from support import gguf_files
from support.blocks import random_blocks
from support.families import EXPERTS, family_model
from support.models import random_model, tokens
from support.native import normal
from support.quantized import SCHEMES, save_quantized
from support.runs import assert_all_cold, context_logits, exact

pytestmark = pytest.mark.torch

WHOLE_BLOCKS = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 16}
DEVICE = torch.device(place(backend="torch").device)
PROMPT = tokens(12)


def on_device(coded, inputs):
    levels, coding, factors = coded
    return DeviceMatrix(levels, coding=coding, factors=factors, inputs=inputs)


def all_rows(matrix):
    return matrix.look_up(torch.arange(len(matrix.weights), device=DEVICE))


@pytest.mark.parametrize("encoding", BLOCKS)
def test_a_stored_format_multiplies_as_its_decoded_weights_do(encoding):
    inputs = 512 if BLOCKS[encoding].weights == 256 else 160
    blocks = random_blocks(encoding, 6, inputs)
    matrix = on_device(from_blocks(torch.from_numpy(blocks).to(DEVICE), encoding), inputs)
    decoded, expected = all_rows(matrix), decode(blocks, encoding)[:, :inputs]
    if encoding == "NVFP4" or encoding.startswith("affine"):  # Their factors join in another order.
        assert np.abs(decoded.cpu().numpy() - expected).max() < 1e-7
    else:
        assert np.array_equal(decoded.cpu().numpy(), expected)
    x, matrix.gated = Operand(torch.from_numpy(normal(3, inputs)).to(DEVICE).half()), True
    plain = DeviceMatrix(decoded.half(), gated=True)
    assert torch.equal(matmul(x, matrix), matmul(x, plain))


@pytest.mark.parametrize(("format", "error"), [("int8", 0.01), ("int4", 0.1)])
def test_rotated_weights_against_float64(format, error):
    weights, x = normal(70, 100), normal(3, 100, seed=1)
    matrix = on_device(Quantizer()(weights, "float32", format, DEVICE), 100)
    decoded = all_rows(matrix).cpu().numpy().astype(float)
    assert error / 3 < np.std(decoded - weights) < error
    found = matmul(Operand(torch.from_numpy(x).to(DEVICE)), matrix).cpu().numpy()
    assert np.abs(found - x @ decoded.T).max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantizing_at_load_errs_no_more_than_on_a_cpu(make_llm, quantization):
    expected = context_logits(make_llm(backend="cpu", dtype="float32"), PROMPT)
    settings = {"quantization": quantization, "dtype": "float16"}
    llm, on_cpu = make_llm(max_num_tokens=7, **settings), make_llm(backend="cpu", **settings)
    own, other = (mean_kl(expected, context_logits(each, PROMPT)) for each in (llm, on_cpu))
    assert other / 5 < own < other * 1.1
    outputs = llm.generate([[*PROMPT[:9], 1], [2]], exact(max_tokens=2))
    assert outputs[0].cached_tokens == 9
    cold = make_llm(kv_cache_config={"enable_block_reuse": False}, **settings)
    assert_all_cold(cold, outputs, exact(max_tokens=2))


def assert_close_to_float32(make_llm, path):
    exact_weights = make_llm(path, backend="cpu", dtype="float32", skip_tokenizer_init=True)
    llm = make_llm(path, dtype="float16", skip_tokenizer_init=True)
    assert mean_kl(*(context_logits(own, PROMPT) for own in (exact_weights, llm))) < 1e-4
    assert any(getattr(own, "coding", None) for own in llm._client._backend().packed.values())


def test_a_gguf_file_whose_matrices_mix_formats(make_llm, tmp_path):
    mix = gguf_files.mixed("Q8_0", "Q4_0", "F16", "Q5_1", "IQ4_NL")
    made = gguf_files.convert("llama", gguf_files.family_model("llama", **WHOLE_BLOCKS), mix)
    gguf_files.write(tmp_path / "a.gguf", *made)
    assert_close_to_float32(make_llm, tmp_path / "a.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_safetensors(make_llm, tmp_path, scheme):
    shape = {"hidden_size": 128, "intermediate_size": 320, "head_dim": 16, "num_hidden_layers": 1}
    model = random_model("qwen3_moe", **shape | EXPERTS | {"moe_intermediate_size": 128})
    save_quantized(model, tmp_path, *SCHEMES[scheme])
    assert_close_to_float32(make_llm, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe, mixed", "deepseek_v3"])
def test_experts_and_groups_in_int8(make_llm, tmp_path, name):
    family_model(name).save_pretrained(tmp_path)
    settings = {"skip_tokenizer_init": True, "dtype": "float16"}
    plain, own = (make_llm(tmp_path, quantization=q, **settings) for q in (None, "int8"))
    assert 0 < mean_kl(context_logits(plain, PROMPT), context_logits(own, PROMPT)) < 0.01
