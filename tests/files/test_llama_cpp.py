"""Files that llama.cpp's own tools wrote, and its vocabularies."""

import os
import re

import gguf
import numpy as np
import pytest
import torch

from echoic import LLM
from echoic.loading.gguf.container import GgufFile
from echoic.loading.gguf.vocabulary import Vocabulary
from echoic.loading.raw_config import RawConfig
from echoic.measure.accuracy import mean_kl
from echoic.measure.verify import verify

from support import llama_cpp, vision
from support.data import SMOL, data_file, downloaded
from support.gguf_files import FAMILIES, TOWERS, WIDE, family_model, tower_tokens
from support.llama_cpp import SOURCE, peer_file
from support.models import edit_json, reference_logits, save_tokenizer, tokens
from support.runs import context_logits

PROMPT = tokens(70)
VOCABULARIES = "llama-spm llama-bpe phi-3 qwen2 qwen35 gemma-4 gpt-2 starcoder refact command-r"
VOCABULARIES += " deepseek-coder"
QUANTIZATIONS = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K_M Q4_K_M Q5_K_M Q6_K IQ4_NL IQ4_XS IQ3_S"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each family, its file and the logits of `transformers`."""
    peer_file(SOURCE)
    root, models = tmp_path_factory.mktemp("converted"), {n: family_model(n) for n in FAMILIES}
    models["fused"] = family_model("qwen2")
    models["wide"] = family_model("llama", **WIDE)
    for name, model in models.items():
        model.save_pretrained(root / name)
        save_tokenizer(root / name)
    flags = {"fused": ["--fuse-qkv"]}
    llama_cpp.convert([(root / n, root / f"{n}.gguf", *flags.get(n, ())) for n in models])
    return {n: (root / f"{n}.gguf", reference_logits(own, PROMPT)) for n, own in models.items()}


@pytest.mark.parametrize("name", [*FAMILIES, "fused"])
def test_each_family_as_converted(make_llm, converted, name):
    path, expected = converted[name]
    assert np.abs(context_logits(make_llm(path), PROMPT) - expected).max() < 2e-4


def decoded_model(model, path, architecture="LLAMA"):
    """Gives a model of `transformers` the values that the `gguf` package decodes."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], model.config.num_hidden_layers)
    stored = {own.name: own for own in gguf.GGUFReader(path).tensors}
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, (".weight",))]
        values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        if architecture == "GEMMA3":
            values = values - np.float32("norm" in name)
        elif re.search("[qk]_proj", name):
            values = values.reshape(-1, model.config.head_dim // 2, 2, values.shape[1]).swapaxes(
                1, 2
            )
        parameter.data = torch.tensor(values).reshape(parameter.shape)
    return model


@pytest.mark.parametrize("kind", QUANTIZATIONS.split())
@pytest.mark.filterwarnings("ignore:.*IQ3_S")
def test_each_type_as_quantized(make_llm, converted, tmp_path, kind):
    path = llama_cpp.quantize(converted["wide"][0], tmp_path / "model.gguf", kind)
    expected = reference_logits(decoded_model(family_model("llama", **WIDE), path), PROMPT)
    assert np.abs(expected - converted["wide"][1]).max() > 0.01
    assert np.abs(context_logits(make_llm(path, dtype="float32"), PROMPT) - expected).max() < 1e-3
    assert mean_kl(expected, context_logits(make_llm(path), PROMPT)) < 0.02


@pytest.mark.parametrize("name", TOWERS)
def test_each_tower_as_converted(make_llm, tmp_path, name):
    peer_file(SOURCE)
    vision.save_vision_model(name, folder := tmp_path / "folder", **TOWERS[name])
    edit_json(folder / "preprocessor_config.json", image_mean=[0.3] * 3, image_std=[0.2, 0.4, 0.6])
    if name == "idefics3":
        text = vision.CONFIGS[name]["text_config"] | {"architectures": ["VLlama3ForCausalLM"]}
        edit_json(folder / "config.json", text_config=text | {"rms_norm_eps": 1e-6})
    jobs = (folder, tmp_path / "model.gguf"), (folder, tmp_path / "mmproj.gguf", "--mmproj")
    llama_cpp.convert(jobs, tower_tokens(name))
    vision.assert_same_tower(make_llm(tmp_path / "model.gguf"), make_llm(folder), name)


@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_a_vocabulary_gives_the_expected_ids(name):
    path = peer_file(f"{SOURCE}/models/ggml-vocab-{name}.gguf")
    tokenizer = Vocabulary(RawConfig(GgufFile(path).metadata, file=name)).tokenizer()
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        ids = tokenizer.encode(text, False)
        assert ids == list(map(int, line.split())), text
        assert tokenizer.decode(ids, False) == text


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["q4_k_m", "q8_0"])
def test_real_smol(make_llm, kind):
    from transformers import AutoModelForCausalLM

    path, original = peer_file(f"models/SmolLM2-135M-Instruct/{kind}.gguf"), make_llm(downloaded())
    text, llm = data_file("text/wikitext-2-test.txt").read_text()[:50_000], make_llm(path)
    ids = llm.tokenizer.encode(text)
    assert ids == original.tokenizer.encode(text)
    model = decoded_model(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), path)
    expected = reference_logits(model, ids := ids[:512])
    assert mean_kl(expected, context_logits(make_llm(path, dtype="float32"), ids)) < 1e-8
    assert mean_kl(expected, context_logits(llm, ids)) < 0.005
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = llm.chat(question)
    assert reply.prompt_token_ids == original.chat(question).prompt_token_ids
    assert ("Paris" in reply.outputs[0].text, reply.outputs[0].finish_reason) == (True, "stop")


@pytest.mark.slow
def test_real_smol_vlm(make_llm):
    peer_file("models/SmolVLM-256M-Instruct/mmproj.gguf")
    path = peer_file("models/SmolVLM-256M-Instruct/bf16.gguf")
    content = [{"type": "image", "image": vision.picture()}, {"type": "text", "text": "What?"}]
    original = make_llm(downloaded("HuggingFaceTB/SmolVLM-256M-Instruct"))
    found = []
    for llm in (original, make_llm(path)):
        request = llm.chat_prompt([{"role": "user", "content": content}])
        found.append(
            context_logits(llm, request | {"mm_processor_kwargs": {"size": {"longest_edge": 512}}})
        )
    assert mean_kl(*found) < 0.005


@pytest.mark.slow
def test_real_gemma():
    if not (path := os.environ.get("ECHOIC_GEMMA_GGUF")):
        pytest.skip("needs a GGUF file of Gemma 3 270M, named by ECHOIC_GEMMA_GGUF")
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    sizes = {"hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512}
    config = Gemma3TextConfig(vocab_size=262_144, **sizes)
    model = decoded_model(Gemma3ForCausalLM(config).eval(), path, "GEMMA3")
    with LLM(path) as llm, LLM(path, dtype="float32") as decoded:
        ids = llm.tokenizer.encode(data_file("text/wikitext-2-test.txt").read_text()[:9000])[:700]
        expected = reference_logits(model, ids)
        assert mean_kl(expected, context_logits(decoded, ids)) < 1e-8
        assert mean_kl(expected, context_logits(llm, ids)) < 0.01
        assert "France" in llm.generate("Paris is the capital of").outputs[0].text
    assert [check for check in verify(path) if not check.passed] == []
