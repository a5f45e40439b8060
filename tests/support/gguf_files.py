"""Small models as GGUF files. `tests/files/test_llama_cpp.py` has real converters write them."""

import json
import re

import numpy as np
import pytest
import torch

from echoic.graph.encodings import decode

from support.blocks import random_blocks
from support.families import EXPERTS, GRANITE, WINDOW
from support.models import BOS, EOS, TEMPLATE, VOCABULARY, byte_symbols, random_model
from support.vision import SPECIAL

gguf = pytest.importorskip("gguf")  # The GPU report runs without it.

# Rows of 256 weights take every type.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32}
_ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 256}
_LLAMA_3 = _ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA = WINDOW | {"query_pre_attn_scalar": 12, "final_logit_softcapping": 3.0}
_TABLES = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 2.5, 3.5, 4.5]}
FAMILIES = {
    "llama": ("llama", "llama", {}),
    "llama, biases and yarn": (
        "llama",
        "llama",
        {"attention_bias": True, "mlp_bias": True}
        | {"rope_scaling": _ORIGINAL | {"rope_type": "yarn"}},
    ),
    "llama 3": ("llama", "llama", {"tie_word_embeddings": True, "rope_scaling": _LLAMA_3}),
    "mistral": ("llama", "mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", "qwen2", {}),
    "qwen3": ("qwen3", "qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3moe", "qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "gemma2": ("gemma2", "gemma2", _GEMMA | {"attn_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3",
        "gemma3_text",
        _GEMMA | {"num_hidden_layers": 7, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "llama4": (
        "llama4",
        "llama4_text",
        {"num_hidden_layers": 4, "num_local_experts": 4, "intermediate_size_mlp": 256}
        | {"interleave_moe_layer_step": 2},
    ),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", "granite", GRANITE),
    "phi3": ("phi3", "phi3", WINDOW),
    "phi4": (
        "phi3",
        "phi3",
        {"original_max_position_embeddings": 40, "tie_word_embeddings": True}
        | {"rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 2 / 3, **_TABLES}},
    ),
}
"""GGUF's architecture, the model's type, and a config that GGUF can express."""
TOWERS = {
    "idefics3": {},
    "qwen2_vl": {},
    "qwen2_5_vl": {"window_size": 112, "tokens_per_second": 2},
}
"""Changes that let GGUF express each small tower."""
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size_mlp intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}


def family_model(name, **changes):
    _, model_type, config = FAMILIES[name]
    return random_model(model_type, **json.loads(json.dumps(config | changes)))


def vocabulary_keys(extra=()):
    """Those of `save_tokenizer`."""
    special = ["<s>", "</s>", "<end>", *extra]
    others = [f"[{n}]" for n in range(len(special) - 3, VOCABULARY - 262)] + ["ab", "cd", "ef"]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": [*byte_symbols(), *special, *others]}
    keys["token_type"] = [1] * 256 + [3] * len(special) + [1] * len(others)
    keys |= {"bos_token_id": BOS, "eos_token_id": EOS, "add_bos_token": True}
    own = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return own | {"tokenizer.chat_template": TEMPLATE}


def tower_tokens(name):
    return SPECIAL if name == "idefics3" else ("<|image_pad|>", "<|video_pad|>", *SPECIAL[2:])


def convert(name, model, encoding_of=lambda tensor: "F32"):
    """Keys and tensors for `write`. A quantized matrix is random, and `model` gets its values."""
    architecture = FAMILIES[name][0]
    keys, tensors = _config(model)
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    for number, (own, values) in enumerate(_tensors(architecture, model)):
        encoding = encoding_of(own) if values.ndim > 1 and "gate_inp" not in own else "F32"
        stored = _encode(values, encoding, number)
        if architecture.startswith("gemma") and own.endswith("norm.weight"):
            stored = stored + 1
        if architecture in ("llama", "granite", "smollm3") and re.search(r"attn_[qk]\.", own):
            halves = stored.reshape(-1, 2, model.config.head_dim // 2, *stored.shape[1:])
            stored = halves.swapaxes(1, 2).reshape(stored.shape)
        tensors[own] = stored, encoding
    return {"general.architecture": architecture} | keys | vocabulary_keys(), tensors


def convert_idefics3(model):
    """The arguments of `write` for its text model, and for its tower."""
    text, config = family_model("llama"), model.config.vision_config
    text.model.load_state_dict(model.model.text_model.state_dict())
    text.lm_head = model.lm_head
    keys, tensors = convert("llama", text)
    keys |= vocabulary_keys(SPECIAL)
    sizes = {"embedding_length": config.hidden_size, "block_count": config.num_hidden_layers}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_epsilon": config.layer_norm_eps}
    sizes |= {"image_size": 32, "patch_size": 4, "preproc_image_size": 64}
    sizes |= {"projection_dim": text.config.hidden_size, "projector.scale_factor": 2}
    tower_keys = {"general.architecture": "clip", "clip.projector_type": "idefics3"}
    tower_keys |= {f"clip.vision.{key}": value for key, value in sizes.items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, config.num_hidden_layers)
    tower = {
        names.get_name(name, (".weight", ".bias")): (values.data.numpy(), "F32")
        for name, values in model.named_parameters()
        if "vision_model" in name or "connector" in name
    }
    return (keys, tensors), (tower_keys, tower)


def write(path, keys, tensors, **options):
    """`options` are those of the `gguf` package's writer."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for key, value in keys.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.data_alignment = keys.get("general.alignment") or 32
    for name, (values, encoding) in tensors.items():
        kind = gguf.GGMLQuantizationType[encoding]
        writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def mixed(*encodings):
    """Gives the encodings out in turn."""
    names = {}
    return lambda name: encodings[names.setdefault(name, len(names)) % len(encodings)]


def _config(model):
    config, tensors = model.config.to_dict(), {}
    rope = config["rope_parameters"]
    values = config | (rope := rope.get("full_attention", rope))
    keys = {
        key: next((values[n] for n in names.split() if values.get(n) is not None), None)
        for key, names in _KEYS.items()
    }
    size = config["head_dim"]
    keys["rope.dimension_count"] = int(size * rope.get("partial_rotary_factor", 1))
    if (kind := rope["rope_type"]) == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        tensors["rope_freqs"] = plain / model.model.rotary_emb.inv_freq.numpy()
    elif kind == "longrope":
        tensors = {f"rope_factors_{own}": rope[f"{own}_factor"] for own in ("short", "long")}
        keys["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
    elif kind != "default":
        keys["rope.scaling.type"] = kind
    return keys, {f"{n}.weight": (np.float32(own), "F32") for n, own in tensors.items()}


def _tensors(architecture, model):
    """Views of the parameters, under the names that the `gguf` package gives them."""
    known = next(own for own, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        parts = {name: parameter.data}
        if parameter.ndim == 3:
            stack = parameter.data.mT if architecture == "llama4" else parameter.data
            parts = {f"{name}.weight": stack}
            if "gate_up" in name:
                halves = zip(("gate", "up"), stack.chunk(2, 1), strict=True)
                parts = {f"{name.replace('gate_up', n)}.weight": own for n, own in halves}
        for own, values in parts.items():
            yield names.get_name(own, (".weight", ".bias")), values


def _encode(values, encoding, seed):
    if encoding == "F32":
        return values.numpy().copy()
    if encoding in ("F16", "BF16"):
        rounded = values.to(torch.float16 if encoding == "F16" else torch.bfloat16)
        values.copy_(rounded)
        return rounded.contiguous().view(torch.uint8).numpy()
    rows, size = values[..., 0].numel(), values.shape[-1] ** -0.5
    blocks = random_blocks(encoding, rows, values.shape[-1], seed, size)
    if encoding == "NVFP4":  # In a file, its blocks have no factor.
        blocks = blocks.reshape(rows, -1, 40)[..., :36].copy()
        blocks[..., :4] = blocks[..., :4] % 16 + 8
        blocks = blocks.reshape(rows, -1)
        decoded = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)
    else:
        decoded = decode(blocks, encoding)
    values.copy_(torch.from_numpy(decoded).reshape(values.shape))
    return blocks.reshape(*values.shape[:-1], -1)
