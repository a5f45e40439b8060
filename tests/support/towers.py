"""Small models of Qwen3-VL, Qwen3.5 and Gemma that take pictures, with their references."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file

from support.families import DELTA, EXPERTS, GEMMA_3, GEMMA_4, GEMMA_4_EXPERTS, SHARED
from support.models import SHAPE, randomize, save_tokenizer
from support.vision import IMAGE, TEMPLATE, VIDEO

START, END = 261, 262
SPECIAL = {
    "qwen3": ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
    "gemma3": ("<image_soft_token>", "<unused>", "<start_of_image>", "<end_of_image>"),
    "gemma4": ("<|image|>", "<|video|>", "<|image>", "<image|>"),
}
_SIZES = {"hidden_size": 40, "intermediate_size": 50, "patch_size": 4}
_QWEN = _SIZES | {"depth": 3, "num_heads": 2, "out_hidden_size": 72, "num_position_embeddings": 36}
_QWEN |= {"deepstack_visual_indexes": [0, 2]}
_SECTIONS = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 2, 1]}
_QWEN_TEXT = {"rope_parameters": _SECTIONS, "num_hidden_layers": 3}
_QWEN_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_GEMMA = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA_4 = _GEMMA | {"num_key_value_heads": 2, "head_dim": 20}
_GEMMA_4_TOKENS = _QWEN_TOKENS | {"boi_token_id": START, "eoi_token_id": END}
_GEMMA_3_TOKENS = {"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END}
MODELS = {
    "qwen3_vl": (_QWEN_TEXT, _QWEN, _QWEN_TOKENS),
    "qwen3_vl_moe": (_QWEN_TEXT | EXPERTS | {"moe_intermediate_size": 32}, _QWEN, _QWEN_TOKENS),
    "qwen3_5, pictures": (
        DELTA | {"rope_parameters": _SECTIONS | {"mrope_section": [1, 1, 1]}},
        _QWEN | {"deepstack_visual_indexes": []},
        _QWEN_TOKENS,
    ),
    "qwen3_5_moe, pictures": (
        DELTA | SHARED | {"rope_parameters": _SECTIONS | {"mrope_section": [1, 1, 1]}},
        _QWEN | {"deepstack_visual_indexes": []},
        _QWEN_TOKENS,
    ),
    "gemma3, pictures": (
        GEMMA_3
        | {
            "final_logit_softcapping": None,
            "query_pre_attn_scalar": 12,
            "sliding_window_pattern": 6,
            "num_hidden_layers": 6,
            "rope_local_base_freq": 1e4,
        },
        _GEMMA | {"image_size": 48, "vision_use_head": False},
        _GEMMA_3_TOKENS | {"mm_tokens_per_image": 36},
    ),
    "gemma4, clamped": (GEMMA_4, _GEMMA_4 | {"use_clipped_linears": True}, _GEMMA_4_TOKENS),
    "gemma4, two ways": (
        GEMMA_4_EXPERTS | {"use_bidirectional_attention": "vision"},
        _GEMMA_4 | {"standardize": True},
        _GEMMA_4_TOKENS,
    ),
}
"""The configs of the text, of the tower and of the whole."""
TWO_WAY = "gemma3, pictures", "gemma4, two ways"
_PREPROCESSORS = {
    "qwen3": {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 3200}}
    | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    "gemma3": {"size": {"height": 48, "width": 48}, "image_seq_length": 36}
    | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    "gemma4": {"patch_size": 4, "max_soft_tokens": 70, "image_mean": [0] * 3, "image_std": [1] * 3},
}


def kind_of(name):
    return next(kind for kind in SPECIAL if name.startswith(kind))


def placeholder(name):
    return SPECIAL[kind_of(name)][2 * (kind_of(name) == "gemma3")]


def save_tower_model(name, folder):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text, tower, whole = copy.deepcopy(MODELS[name])
    config = AutoConfig.for_model(
        name.partition(",")[0], text_config=SHAPE | text, vision_config=tower, **whole
    )
    model = randomize(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    _as_published(name, folder / "model.safetensors")
    save_tokenizer(folder, TEMPLATE, SPECIAL[kind_of(name)])
    (folder / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSORS[kind_of(name)]))
    return model


def _as_published(name, path):
    tensors = {}
    for key, own in load_file(path).items():
        key = (
            key.replace("vision_tower.", "vision_tower.vision_model.") if "gemma3" in name else key
        )
        is_turned = name == "qwen3_vl_moe" and ".experts." in key
        tensors[key] = (own.mT if is_turned else own).clone().contiguous()
    save_file(tensors, path, {"format": "pt"})


def image_processor(name, folder):
    import transformers

    names = {"qwen3": "Qwen2VL", "gemma3": "Gemma3", "gemma4": "Gemma4"}
    return getattr(transformers, f"{names[kind_of(name)]}ImageProcessorPil").from_pretrained(folder)


@torch.no_grad()
def tower_logits(name, model, ids, **media):
    key = "token_type_ids" if kind_of(name) == "gemma3" else "mm_token_type_ids"
    media = {k: own for k, own in media.items() if not k.startswith("num_")}
    media[key] = (ids == IMAGE) + 2 * (ids == VIDEO)
    return model(input_ids=ids, use_cache=False, **media).logits[0].float().numpy()
