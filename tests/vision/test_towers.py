"""The pictures of Qwen3-VL, Qwen3.5 and Gemma: against `transformers`, and against themselves."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from echoic import PromptTooLongError, RequestError
from echoic.measure.verify import verify
from echoic.models.loader import Model

from support.data import data_file
from support.models import edit_json, tokens
from support.runs import assert_same, context_logits, exact, per_step
from support.towers import (
    END,
    MODELS,
    SPECIAL,
    START,
    TWO_WAY,
    image_processor,
    kind_of,
    placeholder,
    save_tower_model,
    tower_logits,
)
from support.vision import IMAGE, VIDEO, picture, prompt, span, tiles_encoded

PARAMS = exact(bad_token_ids=[IMAGE, VIDEO, START, END])
EVERYTHING = PARAMS.replace(return_context_logits=True)
LEAD = "The same text comes before every picture: "


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def save(name):
        if name not in made:
            made[name] = save_tower_model(name, folder := tmp_path_factory.mktemp("tower")), folder
        return made[name]

    return save


@pytest.fixture(params=MODELS)
def name(request):
    return request.param


@pytest.fixture
def folder(saved, name):
    return saved(name)[1]


def a_b_a(name):
    asked = (0, " What?"), (1, " What?"), (0, " Why?")
    return [prompt(f"{LEAD}{placeholder(name)}{text}", picture(seed)) for seed, text in asked]


def assert_cold(cold, requests, outputs, params=PARAMS):
    for request, output in zip(requests, outputs, strict=True):
        assert_same(output, cold.generate(request, params))


def error(name, model, output, **media):
    choice = output.outputs[0]
    found = np.concatenate([output.context_logits, choice.generation_logits[1:]])
    ids = torch.tensor([output.prompt_token_ids + choice.token_ids[:-1]])
    return np.abs(found - tower_logits(name, model, ids, **media)).max()


@pytest.mark.parametrize("sizes", [[(61, 45), (19, 90)], [(1, 1), (300, 9)]], ids=str)
@pytest.mark.every_backend(long=["300"])
def test_two_pictures(make_llm, saved, name, sizes):
    (model, folder), mark = saved(name), placeholder(name)
    pictures = [picture(seed, *size) for seed, size in enumerate(sizes)]
    output = make_llm(folder).generate(prompt(f"a {mark} b {mark} c", *pictures), EVERYTHING)
    media = image_processor(name, folder)(pictures, return_tensors="pt")
    assert error(name, model, output, **media) < 1e-3


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5, pictures"])
def test_a_video_has_its_times_as_text(make_llm, saved, name):
    (model, folder), frames = saved(name), [picture(seed, 40, 24) for seed in range(5)]
    request = prompt("a <|vision_start|><|video_pad|><|vision_end|> b", fps=0.5)
    request["multi_modal_data"]["video"] = [frames]
    output = (llm := make_llm(folder)).generate(request, EVERYTHING)
    tile = "<|vision_start|>" + "<|video_pad|>" * 15 + "<|vision_end|>"
    text = "a " + "".join(f"<{time}.0 seconds>{tile}" for time in (1, 5, 8)) + " b"
    assert output.prompt_token_ids == llm.tokenizer.encode(text)

    # The video processor needs torchvision. A picture is a frame twice over, so pair those anew.
    each = image_processor(name, folder)([*frames, frames[-1]], return_tensors="pt")
    pairs = each.pixel_values.view(3, 2, -1, 3, 2, 16)[..., 0, :].permute(0, 2, 3, 1, 4)
    video = {
        "pixel_values_videos": pairs.reshape(-1, 96),
        "video_grid_thw": torch.tensor([[3, 6, 10]]),
    }
    assert error(name, model, output, **video) < 1e-3


@pytest.mark.parametrize("chunk", [None, 7, 50])
def test_a_then_b_then_a(make_llm, folder, name, cold, decodes, chunk):
    llm = make_llm(folder, max_num_tokens=chunk)
    outputs = [llm.generate(request, PARAMS) for request in a_b_a(name)]
    (start, _), block = span(outputs[0]), 32 if "3_5" in name else 1
    shared = len(outputs[2].prompt_token_ids) - len("y?")
    assert [own.cached_tokens for own in outputs[1:]] == [n - n % block for n in (start, shared)]
    assert outputs[0].prompt_token_ids == outputs[1].prompt_token_ids
    assert outputs[0].outputs != outputs[1].outputs
    assert tiles_encoded(llm) == len(decodes) == 2
    assert_cold(cold, a_b_a(name), outputs)


@pytest.mark.parametrize("name", TWO_WAY)
def test_hits_that_end_anywhere_in_a_two_way_picture(make_llm, folder, name, cold):
    llm, request = make_llm(folder, max_num_tokens=9), a_b_a(name)[0]
    start, end = span(expected := cold.generate(request, PARAMS))
    llm.generate(request, PARAMS)
    assert max(per_step(llm.get_stats(), "numCtxTokens")) == end - start
    for length in range(start - 2, end + 2):
        output = llm.generate(
            request, PARAMS.replace(prompt_logprobs=0, prompt_logprobs_start=length + 1)
        )
        assert output.cached_tokens == length
        assert (output.outputs[0].generation_logits == expected.outputs[0].generation_logits).all()


@pytest.mark.parametrize("policy", ["GUARANTEED_NO_EVICT", "MAX_UTILIZATION"])
@pytest.mark.parametrize("name", TWO_WAY)
def test_two_way_pictures_in_any_pool(make_llm, folder, name, policy):
    """A picture needs more pages than its window does."""
    cache, params = (
        {"max_attention_window": [16], "tokens_per_block": 16},
        PARAMS.replace(max_tokens=40),
    )
    cold, served = make_llm(folder, kv_cache_config=cache | {"enable_block_reuse": False}), []
    expected = [cold.generate(request, params) for request in a_b_a(name)]
    for size in range(48, 260, 32):
        settings = {"scheduler_config": {"capacity_scheduler_policy": policy}}
        with make_llm(folder, kv_cache_config=cache | {"max_tokens": size}, **settings) as llm:
            try:
                served.append(llm.generate(a_b_a(name), params))
            except PromptTooLongError as refusal:
                assert "must be computed at once" in str(refusal)  # noqa: PT017
    assert 3 < len(served) < 7
    for outputs in served:
        for output, wanted in zip(outputs, expected, strict=True):
            assert_same(output, wanted)


@pytest.mark.parametrize("name", TWO_WAY)
def test_a_request_that_was_preempted_at_its_picture(make_llm, tmp_path, name):
    save_tower_model(name, tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_json(tmp_path / "config.json", text_config=text | {"sliding_window": 512})
    requests, paused = [[9] * 10, prompt("x" * 150 + placeholder(name) + "?", picture())], 0
    params = [PARAMS.replace(max_tokens=60), PARAMS]
    expected = make_llm(tmp_path).generate(requests[1], PARAMS)
    for spare in (16, 32, 48):
        pool = {"tokens_per_block": 16, "max_tokens": len(expected.prompt_token_ids) + spare}
        settings = {"scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"}}
        llm = make_llm(tmp_path, max_num_tokens=4, kv_cache_config=pool, **settings)
        assert_same(llm.generate(requests, params)[1], expected)
        paused += sum(per_step(llm.get_stats(), "numPausedRequests"))
    assert paused


def test_verify_and_a_saved_model(make_llm, folder, name, tmp_path):
    checks = list(verify(folder, quantization="int8"))
    assert sum("picture" in check.name for check in checks) == 6
    assert sum("video" in check.name for check in checks) == 6 * ("qwen" in name)
    assert [check for check in checks if not check.passed] == []
    (llm := make_llm(folder, quantization="int4")).save(tmp_path)
    assert_cold(make_llm(tmp_path), a_b_a(name)[:1], [llm.generate(a_b_a(name)[0], PARAMS)])


@pytest.mark.parametrize("name", ["gemma3, pictures"])
def test_gemma_3_keeps_its_fingerprint_and_its_texts(make_llm, llm, folder, tmp_path, name):
    save_tower_model(name, tmp_path)
    edit_json(tmp_path / "config.json", vision_config=None)
    text_only, text = make_llm(tmp_path), "x\n<start_of_image>"
    assert text_only.fingerprint == llm.fingerprint
    assert_same(llm.generate(text, PARAMS), text_only.generate(text, PARAMS))
    laid_out = "x\n\n\n<start_of_image>" + "<image_soft_token>" * 36 + "<end_of_image>\n\n"
    for own in (text, laid_out):
        assert llm.generate(prompt(own, picture())).prompt_token_ids == llm.tokenizer.encode(
            laid_out
        )


@pytest.mark.parametrize("name", ["qwen3_5, pictures"])
def test_a_checkpoint_without_its_tower_runs_text(make_llm, llm, tmp_path, name):
    save_tower_model(name, tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({key: own.clone() for key, own in tensors.items() if "visual" not in key}, path)
    with pytest.warns(UserWarning, match="takes no pictures"):
        text_only = make_llm(tmp_path)
    assert_same(text_only.generate(tokens(9), PARAMS), llm.generate(tokens(9), PARAMS))
    with pytest.raises(RequestError, match="takes only text"):
        text_only.generate(a_b_a(name)[0])
    text_only.save(tmp_path / "saved")
    with pytest.warns(UserWarning, match="takes no pictures"):
        assert make_llm(tmp_path / "saved").fingerprint == text_only.fingerprint


@pytest.mark.parametrize("name", ["gemma4, clamped"])
@pytest.mark.parametrize("kind", ["audio", "video"])
def test_gemma_4_refuses_other_media(llm, name, kind):
    with pytest.raises(
        RequestError, match=f"has '{kind}', but this model takes only text and image"
    ):
        llm.generate({"prompt": "x", "multi_modal_data": {kind: [b""]}})


def test_as_converted(make_llm, folder, name, tmp_path):
    from support import llama_cpp

    llama_cpp.peer_file(llama_cpp.SOURCE)
    jobs = (
        (folder, tmp_path / "model.gguf", *["--no-mtp"] * ("3_5" in name)),
        (folder, tmp_path / "mmproj.gguf", "--mmproj"),
    )
    llama_cpp.convert(jobs, SPECIAL[kind_of(name)])
    options = {"qwen3": {"min_pixels": 256, "max_pixels": 3200}, "gemma4": {"max_soft_tokens": 70}}
    request = a_b_a(name)[0] | {"mm_processor_kwargs": options.get(kind_of(name))}
    found, expected = (context_logits(make_llm(own), request) for own in (jobs[0][1], folder))
    assert np.abs(found - expected).max() < (1e-2 if "gemma3" in name else 1e-3)  # One is in F16.


REAL = {"qwen3": "Qwen3-VL-4B-Instruct", "gemma3": "gemma-3-4b-it", "gemma4": "gemma-4-E2B-it"}


@pytest.mark.parametrize(
    ("name", "real"),
    [
        ("qwen3_vl", REAL["qwen3"]),
        ("qwen3_5, pictures", "Qwen3.5-0.8B"),
        ("gemma3, pictures", REAL["gemma3"]),
        ("gemma4, two ways", REAL["gemma4"]),
    ],
)
def test_a_client_sends_a_picture_through_the_real_template(tmp_path, name, real):
    save_tower_model(name, tmp_path)
    template = data_file(f"configs-2026/{real}/chat_template.jinja").read_text()
    (tmp_path / "chat_template.jinja").write_text(template)
    from support.server import about_picture, png, thread_server  # Not on the GPU report's machine.

    with thread_server(tmp_path) as server:
        red, blue, again = (
            server.openai.chat.completions.create(
                model="tiny",
                messages=about_picture(png(61, 45, colour)),
                max_tokens=4,
                temperature=0,
                logprobs=True,
            )
            for colour in ("red", "blue", "red")
        )
    assert again.choices == red.choices != blue.choices
    hits = [own.usage.prompt_tokens_details.cached_tokens for own in (blue, again)]
    assert hits[0] < hits[1] >= again.usage.prompt_tokens - (32 if "3_5" in name else 1)


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("photo", ["coffee.png", "rocket.jpg", "page.png"])
def test_real_processors_on_photographs(name, photo):
    folder, path = data_file(f"configs-2026/{REAL[name]}"), data_file(f"images/photos/{photo}")
    item = Model(folder, None, dummy=True).load_processor().lay_out("image", path, "", {}, None)
    found = item.load_tile(0)
    expected = image_processor(name, folder)([Image.open(path).convert("RGB")], return_tensors="np")
    pixels = expected.pixel_values[0] if name != "qwen3" else expected.pixel_values
    if name == "gemma3":
        pixels = pixels.reshape(3, 64, 14, 64, 14).transpose(1, 3, 0, 2, 4).reshape(4096, -1)
        pixels = pixels[found.tokens]
    elif name == "gemma4":
        assert item.tile_size == expected.num_soft_tokens_per_image[0]
        rows, columns, _ = np.reshape(found.positions, (3, -1))
        pixels = pixels[rows * (columns.max() + 1) + columns].reshape(-1, 256, 3)
        pixels = 2 * pixels.swapaxes(1, 2).reshape(-1, 768) - 1
    assert np.abs(found.features[:, : pixels.shape[1]] - pixels).max() < 1e-6


@pytest.mark.parametrize("real", [*REAL.values(), "Qwen3.5-0.8B", "gemma-4-26B-A4B"])
@pytest.mark.slow
def test_real_configs_take_a_picture(make_llm, tmp_path, real):
    config = json.loads(data_file(f"configs-2026/{real}/config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 6, "num_kv_shared_layers": 0, "num_experts": 8}
    config["vision_config"] |= {"depth": 2, "num_hidden_layers": 2, "deepstack_visual_indexes": [1]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    llm = make_llm(tmp_path, load_format="dummy")
    mark = llm._info.inputs.processor.placeholders["image"]
    request = {"prompt_token_ids": [1, mark, 2], "multi_modal_data": {"image": picture()}}
    assert np.isfinite(
        llm.generate(request, exact(max_tokens=2)).outputs[0].generation_logits
    ).all()
