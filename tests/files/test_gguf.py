"""GGUF files against `transformers` on the same decoded weights, and against themselves."""

import re

import numpy as np
import pytest

from echoic import LLM, ConfigError, DraftTargetDecodingConfig, RequestError
from echoic.graph.encodings import BLOCKS
from echoic.loading.gguf.vocabulary import Vocabulary
from echoic.loading.raw_config import RawConfig
from echoic.measure.accuracy import mean_kl
from echoic.measure.verify import verify

from support import vision
from support.gguf_files import (
    FAMILIES,
    WIDE,
    convert,
    convert_idefics3,
    family_model,
    mixed,
    vocabulary_keys,
    write,
)
from support.models import BOS, END_OF_TURN, EOS, reference_logits, tokens
from support.native import SETS
from support.runs import assert_all_cold, assert_same, context_logits, exact, forcing
from support.server import thread_server

TUNED = [name for name in BLOCKS if name != "FP8" and not name.startswith("affine")]
WIDENED = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S", "TQ1_0", "TQ2_0"]
PROMPT = tokens(70)


def save(folder, name="llama", encoding_of=None, **config):
    """The file, and the logits of `transformers`."""
    model = family_model(name, **config)
    converted = convert(name, model, *[encoding_of] * bool(encoding_of))
    return write(folder / "model.gguf", *converted), reference_logits(model, PROMPT)


def error(llm, expected):
    return np.abs(context_logits(llm, PROMPT) - expected).max()


@pytest.fixture(scope="module")
def every_type(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return save(folder, "llama", mixed(*TUNED, "F16", "BF16"), **WIDE, num_hidden_layers=3)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.every_backend(quick=["torch-llama]"])
def test_each_family_matches_transformers(make_llm, tmp_path, name):
    path, expected = save(tmp_path, name)
    assert error(make_llm(path), expected) < 2e-4


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "phi4"])
def test_each_family_in_mixed_types(make_llm, tmp_path, name):
    config = WIDE | {"moe_intermediate_size": 256, "query_pre_attn_scalar": 32}
    types = mixed("Q4_K", "Q6_K", "Q8_0", "Q5_0")
    path, expected = save(
        tmp_path, name, lambda own: "Q5_K" if "_exps" in own else types(own), **config
    )
    assert error(make_llm(path, dtype="float32"), expected) < 2e-4
    assert 0 < mean_kl(expected, context_logits(make_llm(path), PROMPT)) < 0.01


def test_heads_that_rotate_in_part_keep_their_blocks(make_llm, tmp_path, recwarn):
    path, expected = save(tmp_path, "phi3", mixed("Q4_K"), **WIDE, partial_rotary_factor=0.75)
    assert 0 < mean_kl(expected, context_logits(make_llm(path), PROMPT)) < 0.002
    assert not [own for own in recwarn if "float32" in str(own.message)]


@pytest.mark.parametrize("encoding", [*TUNED, "F16", "BF16"])
@pytest.mark.filterwarnings("error:.*run as float32")
def test_each_type_runs_as_it_is_stored(make_llm, tmp_path, encoding):
    path, expected = save(tmp_path, "llama", mixed(encoding), **WIDE)
    assert error(make_llm(path, dtype="float32"), expected) < 2e-4
    llm = make_llm(path)
    assert 0 < mean_kl(expected, context_logits(llm, PROMPT)) < 0.003
    assert llm._info.cost.weight_bytes < 1.15 * path.stat().st_size


@pytest.mark.parametrize("encoding", WIDENED)
def test_other_types_are_widened_with_a_warning(make_llm, tmp_path, encoding):
    path, expected = save(tmp_path, "llama", mixed(encoding), **WIDE)
    with pytest.warns(UserWarning, match=rf"in {encoding} that run as float32: .* instead of"):
        llm = make_llm(path)
    assert mean_kl(expected, context_logits(llm, PROMPT)) < 1e-5  # Only the cache is rounded.
    assert error(make_llm(path, dtype="float32"), expected) < 2e-4


def test_an_expert_whose_halves_differ_in_type_is_widened(make_llm, tmp_path):
    config = WIDE | {"moe_intermediate_size": 256}
    path, expected = save(tmp_path, "qwen3_moe", mixed("Q4_K", "Q6_K"), **config)
    with pytest.warns(UserWarning, match="Q4_K, Q6_K that run as float32"):
        assert mean_kl(expected, context_logits(make_llm(path), PROMPT)) < 0.01


def test_experts_with_fused_gates(make_llm, tmp_path):
    keys, tensors = convert("qwen3_moe", model := family_model("qwen3_moe"))
    for layer in range(2):
        halves = [tensors.pop(f"blk.{layer}.ffn_{n}_exps.weight")[0] for n in ("gate", "up")]
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(halves, 1), "F32"
    llm = make_llm(write(tmp_path / "model.gguf", keys, tensors))
    assert error(llm, reference_logits(model, PROMPT)) < 2e-4


def test_fused_queries_keys_and_values(make_llm, tmp_path):
    name = "llama, biases and yarn"
    keys, tensors = convert(name, model := family_model(name))
    for own in [f"blk.{layer}.attn_#.{end}" for layer in range(2) for end in ("weight", "bias")]:
        parts = [tensors.pop(own.replace("#", part))[0] for part in "qkv"]
        tensors[own.replace("#", "qkv")] = np.concatenate(parts), "F32"
    llm = make_llm(write(tmp_path / "model.gguf", keys, tensors))
    assert error(llm, reference_logits(model, PROMPT)) < 2e-4
    tensors["blk.1.attn_qkv.bias"] = np.ones(121, np.float32), "F32"
    with pytest.raises(ConfigError, match=r"attn_qkv\.bias has the shape \[121\].*\[120\]"):
        LLM(write(tmp_path / "long.gguf", keys, tensors))


def test_the_factor_of_an_nvfp4_tensor(make_llm, tmp_path):
    keys, tensors = convert("llama", model := family_model("llama", **WIDE), mixed("NVFP4"))
    tensors["blk.1.ffn_down.scale"] = np.float32([0.3]), "F32"
    model.model.layers[1].mlp.down_proj.weight.data *= 0.3
    llm = make_llm(write(tmp_path / "model.gguf", keys, tensors), dtype="float32")
    assert error(llm, reference_logits(model, PROMPT)) < 2e-4


def test_every_kernel_set_gives_the_same_bits_and_fingerprint(make_llm, every_type, monkeypatch):
    outputs, fingerprints = [], set()
    for kernels in SETS:
        monkeypatch.setenv("ECHOIC_KERNELS", kernels)
        llm = make_llm(every_type[0])
        outputs.append(llm.generate(PROMPT, exact()))
        fingerprints.add(llm.fingerprint)
        assert_same(outputs[-1], outputs[0])
    assert len(fingerprints) == 1
    assert make_llm(every_type[0], dtype="float32").fingerprint not in fingerprints


def test_verify(every_type):
    checks = list(verify(every_type[0]))
    assert checks
    assert [check for check in checks if not check.passed] == []


def test_a_file_drafts_for_another_model(make_llm, cold, every_type):
    drafts = DraftTargetDecodingConfig(max_draft_len=3, speculative_model=every_type[0])
    llm = make_llm(speculative_config=drafts)
    assert_all_cold(cold, [llm.generate(PROMPT, exact())], exact())


def test_text_and_chat_are_as_in_the_folder(make_llm, llm, tmp_path):
    keys, tensors = convert("llama", family_model("llama"))
    keys |= {"tokenizer.ggml.eot_token_id": END_OF_TURN, "general.sampling.temp": 0.25}
    keys["tokenizer.ggml.suppress_tokens"] = [65, 10**6]
    own = make_llm(write(tmp_path / "model.gguf", keys, tensors))
    messages = [{"role": "user", "content": "naïve <end> 語"}]
    assert own.chat(messages).prompt_token_ids == llm.chat(messages).prompt_token_ids
    assert own.generate("é").prompt_token_ids == llm.generate("é").prompt_token_ids
    for end in (EOS, END_OF_TURN):
        choice = own.generate("x", forcing([*"é".encode(), end, 65])).outputs[0]
        assert (choice.text, choice.finish_reason) == ("é", "stop")
    assert own._info.sampling_defaults["temperature"] == 0.25
    with thread_server(tmp_path / "model.gguf") as server:
        asked = {"prompt": "x", "max_tokens": 1, "logit_bias": {"65": 100, "66": 50}}
        assert server.post("completions", **asked)["choices"][0]["text"] == "B"


@pytest.mark.parametrize("kind", [1, 4])
def test_what_some_exporters_leave_out(make_llm, tmp_path, kind):
    """The template's BOS, and the type of the token that ends a turn."""
    keys, tensors = convert("gemma2", family_model("gemma2"))
    keys["tokenizer.ggml.tokens"][END_OF_TURN] = "<end_of_turn>"
    keys["tokenizer.ggml.token_type"][END_OF_TURN] = kind
    keys["tokenizer.chat_template"] = "{{ messages[0].content }}<end_of_turn>"
    llm = make_llm(write(tmp_path / "model.gguf", keys, tensors))
    reply = llm.chat([{"role": "user", "content": "A"}], forcing([66, END_OF_TURN, 67]))
    assert (reply.prompt_token_ids, reply.outputs[0].text) == ([BOS, 65, END_OF_TURN], "B")


@pytest.mark.parametrize("asked", [None, False, True])
def test_gemma_4_begins_with_bos_whatever_the_file_says(asked):
    keys = {"model": "gemma4", "tokens": ["a", "<bos>"], "token_type": np.array([1, 3])}
    keys |= {"bos_token_id": 1, "add_bos_token": asked}
    metadata = RawConfig({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert Vocabulary(metadata).tokenizer().encode("a") == [1, 0]


def test_yarn_has_its_usual_amplitude(make_llm, tmp_path):
    keys, tensors = convert(name := "llama, biases and yarn", model := family_model(name))
    keys["llama.rope.scaling.yarn_attn_factor"] = 0.878
    llm = make_llm(write(tmp_path / "model.gguf", keys, tensors))
    assert error(llm, reference_logits(model, PROMPT)) < 2e-4


@pytest.mark.parametrize("swapped", [False, True])
def test_the_tower_that_fits_is_taken(make_llm, tmp_path, swapped):
    model = vision.save_vision_model("idefics3", tmp_path / "folder")
    text, (keys, tensors) = convert_idefics3(model)
    path = write(tmp_path / "model.gguf", *text)
    write(tmp_path / "mmproj-model-f16.gguf", keys | {"clip.vision.projection_dim": 9}, tensors)
    with pytest.raises(RequestError, match="needs its own mmproj file"):
        make_llm(path).generate(vision.prompt("<image>", vision.picture()))
    (tmp_path / "mmproj-a-model-f16.gguf").write_bytes(b"GGUF")
    with pytest.raises(ConfigError, match=r"a-model-f16\.gguf is truncated"):
        LLM(path)
    if swapped:  # As older converters wrote them.
        other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        tensors = {re.sub("ffn_[a-z]+", lambda m: other[m[0]], n): t for n, t in tensors.items()}
    write(tmp_path / "mmproj.gguf", keys, tensors)
    vision.assert_same_tower(llm := make_llm(path), make_llm(tmp_path / "folder"), "idefics3")
    llm.save(tmp_path / "saved")
    request = vision.prompt("<image>", vision.picture())
    assert_same(
        make_llm(tmp_path / "saved").generate(request, exact()), llm.generate(request, exact())
    )


def test_nothing_is_quantized_twice(every_type):
    with pytest.raises(ConfigError, match="a second time"):
        LLM(every_type[0], quantization="int4")


@pytest.mark.parametrize(
    ("special", "ends"),
    [
        (("<|end|>", "<|return|>", "<|call|>"), [260, 261]),
        (("<turn|>", "<|tool_response>"), [259, 260]),
    ],
)
def test_the_tokens_that_end_a_reply_of_gpt_oss_or_gemma_4(make_llm, tmp_path, special, ends):
    keys, tensors = convert("llama", family_model("llama"))
    llm = make_llm(write(tmp_path / "model.gguf", keys | vocabulary_keys(special), tensors))
    assert llm._info.inputs.end_ids == {EOS, *ends}
