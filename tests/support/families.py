"""A small random model of each family, with windows and chunks that fit no block."""

from support.models import SHAPE, random_model, randomize

REACH, SWITCH = 21, 40
WINDOW = {"sliding_window": REACH}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 36}
GEMMA = WINDOW | {"query_pre_attn_scalar": 20, "final_logit_softcapping": 3.0}
GEMMA_3 = GEMMA | {
    "num_hidden_layers": 4,
    "sliding_window_pattern": 3,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
LLAMA_4 = {
    "num_hidden_layers": 4,
    "attention_chunk_size": REACH,
    "floor_scale": 16,
    "attn_scale": 0.5,
    "num_local_experts": 4,
    "intermediate_size_mlp": 90,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 7,
}
FAMILIES = {
    "mistral": ("mistral", WINDOW),
    "mistral, no window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", WINDOW),
    "qwen2, late windows": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe, mixed": (
        "qwen3_moe",
        EXPERTS | WINDOW | {"use_sliding_window": True, "mlp_only_layers": [1]},
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "num_hidden_layers": 3}),
    "gemma3": ("gemma3_text", GEMMA_3),
    "gemma3, multimodal": ("gemma3", GEMMA_3 | {"final_logit_softcapping": None}),
    "llama4": ("llama4_text", LLAMA_4),
    "llama4, interleaved": (
        "llama4_text",
        LLAMA_4 | {"interleave_moe_layer_step": 2, "num_experts_per_tok": 2, "use_qk_norm": False},
    ),
    "llama4, multimodal": ("llama4", LLAMA_4),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "smollm3, windows": (
        "smollm3",
        WINDOW
        | {"use_sliding_window": True, "no_rope_layers": [0, 1], "tie_word_embeddings": False},
    ),
    "granite": ("granite", GRANITE),
    "phi3": ("phi3", WINDOW),
    "phi4": ("phi3", {"partial_rotary_factor": 0.67, "tie_word_embeddings": True}),
}


def family_model(name):
    from transformers import AutoConfig, AutoModelForImageTextToText

    model_type, config = FAMILIES[name]
    if "multimodal" not in name:
        return random_model(model_type, **config)
    whole = AutoConfig.for_model(model_type, text_config=SHAPE | config, vision_config=dict(VISION))
    return randomize(AutoModelForImageTextToText.from_config(whole, attn_implementation="eager"))


def longrope_model(rotated):
    """A Phi-3 whose long table `transformers` takes past `SWITCH` tokens."""
    pairs = range(int(SHAPE["head_dim"] * rotated) // 2)
    tables = {"short_factor": [1 + n / 10 for n in pairs], "long_factor": [1.5 + n for n in pairs]}
    rope = {"rope_type": "longrope", "partial_rotary_factor": rotated, **tables}
    return random_model("phi3", rope_parameters=rope, original_max_position_embeddings=SWITCH)
