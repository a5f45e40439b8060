import json
import os

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    PreTrainedTokenizerFast,
    Qwen2VLImageProcessorPil,
)

from echoic import SamplingParams
from echoic.measure.accuracy import mean_kl
from echoic.measure.verify import verify
from echoic.models.loader import Model

from support.data import data_file, downloaded
from support.runs import context_logits, exact
from support.vision import IMAGE, VIDEO, picture, prompt

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EVERYTHING = exact(return_context_logits=True, bad_token_ids=[IMAGE, VIDEO])


@torch.no_grad()
def reference(model, **inputs):
    return model(**inputs, use_cache=False).logits[0].float().numpy()


def all_logits(output):
    """Those of the prompt, then of the reply, and the tokens that give them."""
    choice = output.outputs[0]
    logits = np.concatenate([output.context_logits, choice.generation_logits[1:]])
    return logits, torch.tensor([output.prompt_token_ids + choice.token_ids[:-1]])


def qwen_logits(model, ids, **media):
    kinds = (ids == model.config.image_token_id) + 2 * (ids == model.config.video_token_id)
    return reference(model, input_ids=ids, mm_token_type_ids=kinds, **media)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([(61, 45), (19, 90)], {}),
        ([(1, 1), (500, 19)], {}),
        ([(200, 130), (9, 9)], {"size": {"shortest_edge": 900, "longest_edge": 24000}}),
        ([(30, 20), (20, 30)], {"image_mean": [0.1, 0.2, 0.3], "resample": 2}),
    ],
)
@pytest.mark.every_backend(long=["qwen2_vl"])
def test_qwen_with_two_pictures(make_llm, vision_models, name, sizes, options):
    model, folder = vision_models[name]
    pictures = [picture(seed, *size) for seed, size in enumerate(sizes)]
    output = make_llm(folder).generate(
        prompt("a <image> b <image> c", *pictures, **options), EVERYTHING
    )
    found, ids = all_logits(output)
    media = Qwen2VLImageProcessorPil.from_pretrained(folder)(
        pictures, return_tensors="pt", **options
    )
    assert np.abs(found - qwen_logits(model, ids, **media)).max() < 1e-3


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
@pytest.mark.every_backend
def test_qwen_with_a_video_and_a_picture(make_llm, vision_models, name):
    model, folder = vision_models[name]
    frames, still = [picture(seed, 40, 17) for seed in range(7)], picture(9)
    request = prompt("a <video> b <image> c", still, fps=0.8)
    request["multi_modal_data"]["video"] = [frames]
    found, ids = all_logits(make_llm(folder).generate(request, EVERYTHING))

    # The video processor needs torchvision. A picture is a frame twice over, so pair those anew.
    processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
    each = processor([*frames, frames[-1]], return_tensors="pt")
    pairs = each.pixel_values.view(4, 2, -1, 3, 2, 16)[..., 0, :].permute(0, 2, 3, 1, 4)
    video = {
        "pixel_values_videos": pairs.reshape(-1, 3 * 2 * 16),
        "video_grid_thw": torch.tensor([[4, *each.image_grid_thw[0, 1:]]]),
    }
    if name == "qwen2_5_vl":
        video["second_per_grid_ts"] = torch.tensor([2 / 0.8])
    expected = qwen_logits(model, ids, **video, **processor([still], return_tensors="pt"))
    assert np.abs(found - expected).max() < 1e-3


@pytest.mark.parametrize(
    "options",
    [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 101}}, {"do_resize": False}],
    ids=str,
)
@pytest.mark.parametrize("sizes", [[(61, 45), (19, 90)], [(1, 1), (150, 19)]], ids=str)
@pytest.mark.every_backend
def test_idefics3_with_two_pictures(make_llm, vision_models, sizes, options):
    model, folder = vision_models["idefics3"]
    pictures = [picture(seed, *size) for seed, size in enumerate(sizes)]
    text, tokenizer = "a <image>\n<image> c", PreTrainedTokenizerFast.from_pretrained(folder)
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, 16)
    inputs = processor(images=[pictures], text=text, return_tensors="pt", **options)
    output = make_llm(folder).generate(prompt(text, *pictures, **options), EVERYTHING)
    assert output.prompt_token_ids == inputs.input_ids[0].tolist()
    assert np.abs(output.context_logits - reference(model, **inputs)).max() < 1e-3


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantized_towers_stay_close(make_llm, llm, folder, quantization):
    request = prompt("a <image> b", picture())
    found = context_logits(make_llm(folder, quantization=quantization), request)
    assert (
        0 < mean_kl(context_logits(llm, request), found) < {"int8": 0.03, "int4": 0.3}[quantization]
    )


@pytest.fixture(scope="module")
def smol_vlm():
    name = downloaded(SMOL_VLM)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    return model, AutoProcessor.from_pretrained(name)


@pytest.mark.parametrize(
    ("photo", "options"),
    [
        ("astronaut.png", {"do_image_splitting": False}),
        ("page.png", {"do_image_splitting": False}),
        ("coffee.png", {"size": {"longest_edge": 1024}}),
        ("text.png", {}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_smolvlm_on_photographs(make_llm, smol_vlm, photo, options):
    model, processor = smol_vlm
    path = data_file(f"images/photos/{photo}")
    parts = [{"type": "image", "path": str(path)}, {"type": "text", "text": "Describe this."}]
    messages = [{"role": "user", "content": parts}]
    params = exact(max_tokens=16, return_context_logits=True)
    output = make_llm(SMOL_VLM).chat(messages, params, mm_processor_kwargs=options)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(path)], return_tensors="pt", **options)
    assert output.prompt_token_ids == inputs.input_ids[0].tolist()
    found, ids = all_logits(output)
    expected = reference(model, input_ids=ids, pixel_values=inputs.pixel_values)
    assert mean_kl(expected, found) <= 2e-3
    assert mean_kl(expected[-16:], found[-16:]) <= 2e-3


def test_real_qwen_weights(make_llm):
    folder = os.environ.get("ECHOIC_QWEN_VL") or pytest.skip("needs a Qwen2.5-VL in ECHOIC_QWEN_VL")
    pictures = [
        Image.open(data_file(f"images/photos/{name}")) for name in ("coffee.png", "rocket.jpg")
    ]
    parts = [
        *({"type": "image", "image": p} for p in pictures),
        {"type": "text", "text": "Compare."},
    ]
    messages = [{"role": "user", "content": parts}]
    output = make_llm(folder).chat(messages, exact(max_tokens=16, return_context_logits=True))
    media = Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    found, ids = all_logits(output)
    text = AutoTokenizer.from_pretrained(folder).decode(output.prompt_token_ids)
    assert "Compare." in text
    assert mean_kl(qwen_logits(model, ids, **media)[-16:], found[-16:]) <= 2e-3
    assert [check for check in verify(folder) if not check.passed] == []


@pytest.mark.parametrize(
    "name", ["Qwen2-VL-2B-Instruct", "Qwen2.5-VL-3B-Instruct", "Qwen2.5-VL-7B-Instruct"]
)
def test_real_qwen_configs_in_both_spellings_and_cut_down(make_llm, tmp_path, name):
    folder = data_file(f"configs/{name}")
    AutoConfig.from_pretrained(folder).save_pretrained(tmp_path)
    old, new = (Model(source, None, dummy=True) for source in (folder, tmp_path))
    assert (old.config, old.vision_encoder) == (new.config, new.vision_encoder)
    old.load_processor()

    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "intermediate_size": 256, "vocab_size": 300}
    config |= {"image_token_id": IMAGE, "video_token_id": VIDEO}
    config["vision_config"]["depth"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    request = {
        "prompt_token_ids": [1, IMAGE, 2],
        "multi_modal_data": {"image": picture(0, 170, 60)},
    }
    output = make_llm(tmp_path, load_format="dummy").generate(request, SamplingParams(max_tokens=2))
    assert output.prompt_token_ids.count(IMAGE) == 6 * 2
    assert output.outputs[0].length == 2
