"""Every feature with every other: a draw equals a lone cold run, or is refused by name at once."""

import random
import re
from collections import Counter
from contextlib import ExitStack, contextmanager

import pytest

from echoic import LLM, ConfigError, EchoicError, LoRARequest, RequestError

from support import gguf_files, vision
from support.adapters import save_adapter
from support.families import FAMILIES, family_model
from support.models import save_tokenizer, tokens
from support.prediction_head import save_with_head
from support.runs import assert_same, exact

MODELS = [
    *(f"text: {name}" for name in FAMILIES if "multimodal" not in name),
    *(f"gguf: {name}" for name in ("llama", "qwen3", "gemma3", "phi3")),
    *(f"pictures: {name}" for name in vision.NAMES),
    "head: qwen3_next",
]
ADAPTED = r".*(attn|mixer)\.o_proj|.*attn\.out_proj|.*shared_mlp\.output_linear"
REFUSALS = (
    "sink_token_length|max_attention_window|KV pool|MTPDecodingConfig|beam search|use_beam_search"
)


class Subject:
    """A model's files, with an adapter for them."""

    def __init__(self, name, folder):
        self.kind, name = name.split(": ")
        self.path, self.adapter, self.folder = folder / "model", None, folder
        if self.kind == "pictures":
            vision.save_vision_model(name, self.path)
            return
        if self.kind == "gguf":
            model = gguf_files.family_model(name, **gguf_files.WIDE, query_pre_attn_scalar=32)
            made = gguf_files.convert(name, model, gguf_files.mixed("Q4_K", "Q6_K", "Q8_0"))
            self.path = gguf_files.write(folder / "model.gguf", *made)
        elif self.kind == "head":
            model = save_with_head(name, self.path)[0]
        else:
            (model := family_model(name)).save_pretrained(self.path)
        if self.path.is_dir():
            save_tokenizer(self.path)
        save_adapter(model, folder / "adapter", target_modules=ADAPTED)
        self.adapter = LoRARequest("a", 1, folder / "adapter")


def draw_arithmetic(numbers, subject):
    """The settings that a result may depend on."""
    formats = [{}, {"dtype": "float32"}]
    if subject.kind != "gguf":
        formats += [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"quantization": "int4"}]
    window = {"max_attention_window": [19]}
    caches = [{}, {}, {"dtype": "int8"}, window, window | {"sink_token_length": 3}]
    return numbers.choice(formats), numbers.choice(caches)


def draw_engine(numbers, subject, folder):
    """The settings that no result may depend on."""
    drafters = [None, {"decoding_type": "NGram"}, {"decoding_type": "Auto"}]
    drafters += [{"decoding_type": "DraftTarget", "speculative_model": subject.path}]
    drafters += [{"decoding_type": "MTP"}] * 3 * (subject.kind == "head")
    policies = "MAX_UTILIZATION", "GUARANTEED_NO_EVICT"
    settings = {
        "max_num_tokens": numbers.choice([None, 7, 33]),
        "num_threads": numbers.choice([1, 3]),
        "speculative_config": numbers.choice(drafters),
        "scheduler_config": {"capacity_scheduler_policy": numbers.choice(policies)},
    }
    cache = {"tokens_per_block": numbers.choice([16, 32])}
    cache |= {"max_tokens": numbers.choice([160, 256, 4096])}
    return settings, cache | numbers.choice([{}, {"disk_cache_path": folder}])


def draw_request(numbers, subject):
    start = tokens(numbers.choice([20, 48, 70]), numbers.randrange(2))
    prompt = {"prompt_token_ids": start + tokens(numbers.randrange(3), 9) * 3}
    if subject.kind == "pictures" and numbers.random() < 0.7:
        prompt["prompt_token_ids"].insert(5, vision.IMAGE)
        prompt["multi_modal_data"] = {"image": [vision.picture(numbers.randrange(2), 32, 32)]}
    fields = {"max_tokens": numbers.choice([1, 9, 24]), "seed": 1} | numbers.choice(
        [
            {},
            {"temperature": 1.0, "top_p": 0.9, "n": 2},
            {"repetition_penalty": 1.2},
            {"use_beam_search": True, "best_of": 3},
        ]
    )
    if numbers.random() < 0.3:
        fields |= {"guided_decoding": {"regex": "[a-f]{2}: (yes|no), \\d{9}"}, "ignore_eos": False}
    return prompt, exact(**fields), {"lora_request": numbers.choice([None, subject.adapter])}


@contextmanager
def refused_by_name(seen, kind):
    try:
        yield
    except kind as error:
        assert re.search(REFUSALS, str(error)), error  # noqa: PT017
        seen["refused"] += 1


def run_wave(numbers, llm, requests, seen):
    """Yields each request that ran to its end, with its output."""
    started = []
    for prompt, params, options in requests:
        with refused_by_name(seen, (RequestError, ConfigError)):
            output = llm.generate_async(prompt, params, **options)
            started.append((output, (prompt, params, options)))
    aborted = [output for output, _ in started if numbers.random() < 0.2]
    for output, request in started:
        if aborted:
            aborted.pop().abort()
        if all(own.finish_reason != "cancelled" for own in output.result().outputs):
            yield request, output


def run_draw(numbers, subject, folder, seen):
    weights, arithmetic = draw_arithmetic(numbers, subject)
    settings, cache = draw_engine(numbers, subject, folder / "cache")
    requests, path, finished = [draw_request(numbers, subject) for _ in range(5)], subject.path, []
    with ExitStack() as stack:

        def load(path, cache, **settings):
            return stack.enter_context(LLM(path, kv_cache_config=arithmetic | cache, **settings))

        cold = llm = None
        with refused_by_name(seen, EchoicError):
            cold = load(path, {"enable_block_reuse": False}, **weights)
            if numbers.random() < 0.15:
                cold.save(path := folder / "saved")
            llm = load(path, cache, **weights, **settings)
        if llm is None:
            return
        finished += run_wave(numbers, llm, requests[:4], seen)
        if "disk_cache_path" in cache:
            llm.shutdown()
            llm = load(path, cache, **weights, **settings)
        finished += run_wave(numbers, llm, requests[1:], seen)
        for (prompt, params, options), output in finished:
            assert_same(output, cold.generate(prompt, params, **options))
            seen.update(compared=1, hits=output.cached_tokens > 0)


@pytest.mark.parametrize("draws", [6, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
def test_any_mix_of_features_equals_a_lone_cold_run(tmp_path, name, draws):
    subject, seen = Subject(name, tmp_path), Counter()
    for number in range(draws):
        print(seed := f"{name} {number}")
        run_draw(random.Random(seed), subject, tmp_path / str(number), seen)
    assert seen["compared"] > 2 * draws
    assert seen["hits"] > 0
