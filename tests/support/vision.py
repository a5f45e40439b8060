"""Small vision-language models with random weights, and pictures for them."""

import io
import json

import numpy as np
from PIL import Image

from support.models import SHAPE, randomize, save_tokenizer
from support.runs import context_logits

NAMES = ("idefics3", "qwen2_vl", "qwen2_5_vl")
IMAGE, VIDEO = 259, 260
SPECIAL = ("<image>", "<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text or '[<' + part.type + '>]' }}{% endfor %}"
    "{% endif %}<end>{% endfor %}assistant: "
)
_TEXT = SHAPE | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 2, 3]}
}
_QWEN = {"text_config": _TEXT, "image_token_id": IMAGE, "video_token_id": VIDEO}
_TOWER = {"depth": 3, "num_heads": 2, "patch_size": 4}
CONFIGS = {
    "idefics3": {
        "text_config": SHAPE | {"model_type": "llama"},
        "image_token_id": IMAGE,
        "vision_config": {
            "hidden_size": 40,
            "intermediate_size": 50,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 4,
        },
    },
    "qwen2_vl": _QWEN | {"vision_config": _TOWER | {"embed_dim": 40, "hidden_size": 72}},
    "qwen2_5_vl": _QWEN
    | {
        "vision_config": _TOWER
        | {"hidden_size": 40, "out_hidden_size": 72, "intermediate_size": 50}
        | {"window_size": 24, "fullatt_block_indexes": [1], "tokens_per_second": 3}
    },
}
PREPROCESSORS = {
    "idefics3": {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    "qwen": {"patch_size": 4, "min_pixels": 256, "max_pixels": 3200},
}


def save_vision_model(name, folder, **tower):
    from transformers import AutoConfig, AutoModelForImageTextToText

    values = json.loads(json.dumps(CONFIGS[name]))
    values["vision_config"] |= tower
    config = AutoConfig.for_model(name, **values)
    model = randomize(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    save_tokenizer(folder, TEMPLATE, SPECIAL)
    options = PREPROCESSORS.get(name, PREPROCESSORS["qwen"])
    (folder / "preprocessor_config.json").write_text(json.dumps(options))
    return model


def picture(seed=0, width=61, height=45):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def prompt(text, *pictures, **options):
    return {
        "prompt": text,
        "multi_modal_data": {"image": list(pictures)},
        "mm_processor_kwargs": options,
    }


def span(output):
    """Where the prompt's first embedding of a picture is, and where its last one ends."""
    slots = [place for place, token in enumerate(output.prompt_token_ids) if token == IMAGE]
    return slots[0], slots[-1] + 1


def tiles_encoded(llm):
    """Since the engine started."""
    return llm._client._loop._engine.encoder_runner.tiles_encoded


def assert_same_tower(llm, original, name):
    """A file's logits for a picture are those of its folder. GGUF lacks Qwen's limits on pixels."""
    options = {} if name == "idefics3" else {"min_pixels": 256, "max_pixels": 30_000}
    request = {"prompt_token_ids": [1, IMAGE, 2], "mm_processor_kwargs": options}
    request["multi_modal_data"] = {"image": [picture(0, 150, 130)]}
    assert np.abs(context_logits(llm, request) - context_logits(original, request)).max() < 1e-3
