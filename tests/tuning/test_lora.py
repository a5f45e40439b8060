"""LoRA equals PEFT, and a request's bits do not depend on its neighbours' adapters."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from echoic import CheckpointError, LoRARequest, SamplingParams
from echoic.measure.accuracy import mean_kl

from support import encoder_decoder, gguf_files, vision
from support.adapters import save_adapter
from support.families import family_model
from support.models import edit_json, random_model, reference_logits, tokens
from support.native import SETS
from support.runs import assert_same, exact, per_step

PROMPT = tokens(70)
SCORING = SamplingParams(max_tokens=0, return_context_logits=True)
PROJECTIONS = r".*\.(self_attn\.(q|q_a|q_b|kv_a|k|v|o)_proj\w*|linear_attn\.\w+_proj\w*)"


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("adapters"), random_model()
    configs = [{}, {"r": 18}, {"r": 1, "target_modules": ["v_proj", "up_proj", "lm_head"]}]
    return [save_adapter(model, root / str(n), n, **own)[0] for n, own in enumerate(configs)]


def assert_like_peft(llm, model, folder, most=1e-6, **config):
    request, reference = save_adapter(model, folder / "adapter", **config)
    expected = reference_logits(reference, PROMPT)
    assert mean_kl(expected, llm.generate(PROMPT, SCORING).context_logits) > 20 * most
    assert (
        mean_kl(expected, llm.generate(PROMPT, SCORING, lora_request=request).context_logits)
        <= most
    )


@pytest.mark.every_backend(quick=["patterns"])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("qwen2", {"rank_pattern": {"k_proj": 9}, "alpha_pattern": {r"1\.mlp\.up_proj": 30}}),
        ("qwen3", {"use_rslora": True}),
        ("gemma2", {"target_modules": ["lm_head", "gate_proj"]}),
        *((name, {}) for name in ("phi4", "gemma4", "gemma3, multimodal", "lfm2", "qwen3_5")),
        *((name, {"target_modules": PROJECTIONS}) for name in ("qwen3_next", "gpt_oss", "llama4")),
        ("llama4, multimodal", {"target_modules": ["q_proj", "v_proj"]}),
        ("deepseek_v3", {"target_modules": ["q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}),
    ],
    ids=lambda own: own if isinstance(own, str) else "patterns" * ("rank_pattern" in own),
)
def test_it_matches_peft(make_llm, tmp_path, name, config):
    (model := family_model(name)).save_pretrained(tmp_path)
    assert_like_peft(make_llm(tmp_path, skip_tokenizer_init=True), model, tmp_path, **config)


def test_quantized_files(make_llm, tmp_path):
    model = gguf_files.family_model("llama", **gguf_files.WIDE)
    mixed = gguf_files.mixed("Q4_K", "Q8_0", "Q6_K")
    path = gguf_files.write(tmp_path / "a.gguf", *gguf_files.convert("llama", model, mixed))
    assert_like_peft(make_llm(path, dtype="float32"), model, tmp_path)
    assert_like_peft(make_llm(path), model, tmp_path, 5e-3)


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_an_encoder_is_adapted_too(make_llm, tmp_path, name):
    model = encoder_decoder.save_model(name, tmp_path)
    lora, adapted = save_adapter(
        model, tmp_path / "adapter", target_modules=r".*\.(q|v|k|fc1|wo)(_proj)?"
    )
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    llm, merged = make_llm(tmp_path), make_llm(tmp_path / "merged", tokenizer=tmp_path)
    prompt = encoder_decoder.request(name, 0)
    assert_like_merged(llm, merged, prompt, lora)


def test_a_tower_is_adapted_too(make_llm, tmp_path):
    model = vision.save_vision_model("idefics3", tmp_path)
    lora, adapted = save_adapter(model, tmp_path / "adapter")
    vision.save_vision_model("idefics3", tmp_path / "merged")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    prompt = vision.prompt("<image>What?", vision.picture())
    assert_like_merged(make_llm(tmp_path), make_llm(tmp_path / "merged"), prompt, lora)


def assert_like_merged(llm, merged, prompt, lora):
    outputs = llm.generate([prompt] * 2, exact(), lora_request=[None, lora])
    plain, found, expected = (
        own.outputs[0].generation_logits for own in (*outputs, merged.generate(prompt, exact()))
    )
    assert mean_kl(expected, found) <= 1e-6 < mean_kl(expected, plain) / 100


@pytest.mark.every_backend
def test_a_mixed_batch_equals_each_alone(llm, cold, adapters, interpreted):
    each = [*adapters, None, adapters[0]] * (1 if interpreted else 3)
    prompts = [PROMPT + tokens(number, number) for number in range(len(each))]
    outputs = llm.generate(prompts, exact(max_tokens=3), lora_request=each)
    assert [output.cached_tokens > 0 for output in outputs[:5]] == [False] * 4 + [True]
    assert max(per_step(llm.get_stats(), "numScheduledRequests")) >= 5
    for output, prompt, own in zip(outputs, prompts, each, strict=True):
        assert_same(output, cold.generate(prompt, exact(max_tokens=3), lora_request=own))


@pytest.mark.parametrize(
    "settings", [{"dtype": "float32"}, {"quantization": "int8"}, {"quantization": "int4"}]
)
def test_every_kernel_set_with_chunks_guesses_and_preemption(
    make_llm, adapters, monkeypatch, settings
):
    cold = make_llm(kv_cache_config={"enable_block_reuse": False}, **settings)
    each, params = [*adapters, None], exact(max_tokens=40)
    expected = [cold.generate(PROMPT, params, lora_request=own) for own in each]
    settings |= {"max_num_tokens": 23, "kv_cache_config": {"max_tokens": 300}}
    settings |= {"scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"}}
    for number, kernels in enumerate(SETS):
        monkeypatch.setenv("ECHOIC_KERNELS", kernels)
        llm = make_llm(
            num_threads=1 + number % 3, speculative_config={"decoding_type": "NGram"}, **settings
        )
        for pair in zip(
            llm.generate([PROMPT] * 4, params, lora_request=each), expected, strict=True
        ):
            assert_same(*pair)
        assert any(step["numPausedRequests"] for step in llm.get_stats())


def test_the_content_is_the_key_in_memory_and_on_disk(make_llm, cold, tmp_path):
    def cached(llm, request):
        output = llm.generate(PROMPT, exact(), lora_request=request)
        assert_same(output, cold.generate(PROMPT, exact(), lora_request=request))
        return output.cached_tokens

    model, cache = random_model(), {"disk_cache_path": tmp_path / "cache"}
    first, twin = (save_adapter(model, tmp_path / name)[0] for name in "ab")
    with make_llm(kv_cache_config=cache) as llm:
        assert (cached(llm, first), cached(llm, twin), cached(llm, None)) == (0, 69, 0)
        edit_json(tmp_path / "a" / "adapter_config.json", lora_alpha=9)
        assert cached(llm, first) == 0
        save_adapter(model, tmp_path / "a", seed=1)
        assert cached(llm, first) == 0
    llm = make_llm(kv_cache_config=cache)
    save_adapter(model, tmp_path / "a", seed=2)
    assert (cached(llm, first), cached(llm, twin)) == (0, 64)


@pytest.mark.parametrize(
    ("shape", "config", "message"),
    [
        ({}, {"use_dora": True}, "use_dora"),
        ({}, {"modules_to_save": ["norm"]}, "modules_to_save"),
        ({}, {"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"intermediate_size": 90}, {}, r"another model: .* \[72, 90\], .* \[72, 100\]"),
        ({"num_hidden_layers": 3}, {}, r"adapts model\.layers\.2\."),
    ],
)
@pytest.mark.filterwarnings("ignore:PiSSA")
def test_what_is_refused(llm, tmp_path, shape, config, message):
    request, _ = save_adapter(random_model(**shape), tmp_path, **config)
    with pytest.raises(CheckpointError, match=message):
        llm.generate(PROMPT, lora_request=request)
    assert llm.generate(PROMPT).cached_tokens == 0


@pytest.mark.parametrize("start", ["astra", "pissa_niter_4", "one still to come"])
def test_only_starts_that_are_known_to_keep_the_base_are_taken(llm, tmp_path, start):
    request, _ = save_adapter(random_model(), tmp_path)
    edit_json(tmp_path / "adapter_config.json", init_lora_weights=start)
    with pytest.raises(CheckpointError, match="init_lora_weights"):
        llm.generate(PROMPT, lora_request=request)


def test_damaged_adapters(llm, tmp_path):
    request, path = (
        save_adapter(random_model(), tmp_path)[0],
        tmp_path / "adapter_model.safetensors",
    )
    (name, first), *rest = ((key, own.clone()) for key, own in load_file(path).items())
    for tensors, message in (
        ([(name, first * torch.nan), *rest], "NaN"),
        (rest, "of one rank"),
        ([(name, torch.empty(0)), *rest], r"shape \[0\].*shards were not gathered"),
        ([(name, first.flatten()), *rest], "shards were not gathered"),
    ):
        save_file(dict(tensors), path)
        with pytest.raises(CheckpointError, match=message):
            llm.generate(PROMPT, lora_request=request)
    with pytest.raises(CheckpointError, match="no folder"):
        llm.generate(PROMPT, lora_request=LoRARequest("a", 1, tmp_path / "none"))
    with pytest.raises(TypeError, match="must be a LoRARequest"):
        llm.generate(PROMPT, lora_request="a")
