"""A small random model of each family, with windows and chunks that fit no block."""

import copy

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
DELTA = {
    "num_hidden_layers": 4,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 28}
SHARED |= {"num_hidden_layers": 2, "full_attention_interval": 2}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
NEMOTRON = {
    "num_hidden_layers": 4,
    "mamba_num_heads": 6,
    "mamba_head_dim": 24,
    "n_groups": 2,
    "ssm_state_size": 10,
}
NEMOTRON_EXPERTS = {
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 36,
    "moe_shared_expert_intermediate_size": 28,
    "routed_scaling_factor": 2.5,
}
GRANITE_4 = GRANITE | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "shared_intermediate_size": 28,
    "num_local_experts": 5,
    "mamba_n_heads": 6,
    "mamba_d_state": 10,
}
GEMMA_4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 24,
    "final_logit_softcapping": 3.0,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": SHAPE["vocab_size"],
    "pad_token_id": 0,
}
GEMMA_4_EXPERTS = GEMMA_4 | EXPERTS | {"enable_moe_block": True, "top_k_experts": 3}
GEMMA_4_EXPERTS |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
GEMMA_4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_EXPERTS |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 16}
YARN |= {"rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL = {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.4}}
LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 20,
    "kv_lora_rank": 22,
    "qk_rope_head_dim": 12,
    "qk_nope_head_dim": 10,
    "v_head_dim": 14,
    "n_routed_experts": 9,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 36,
}
DEEPSEEK = LATENT | {"first_k_dense_replace": 1, "n_group": 3, "topk_group": 2}
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", DELTA | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | SHARED),
    "qwen3_next": ("qwen3_next", DELTA | SHARED | {"mlp_only_layers": [1]}),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 8}),
    "lfm2, biases": ("lfm2", LFM2 | {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "lfm2_moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*M"}),
    "nemotron_h, experts": ("nemotron_h", NEMOTRON | NEMOTRON_EXPERTS),
    "nemotron_h, latent": ("nemotron_h", NEMOTRON | NEMOTRON_EXPERTS | {"moe_latent_size": 20}),
    "granite4": ("granitemoehybrid", GRANITE_4),
    "granite4, dense with rope": (
        "granitemoehybrid",
        GRANITE_4 | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "granite4, no attention": ("granitemoehybrid", GRANITE_4 | {"layer_types": ["mamba"] * 3}),
}
ATTENDING = {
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
    "gemma4": ("gemma4_text", GEMMA_4),
    "gemma4, experts": ("gemma4_text", GEMMA_4_EXPERTS),
    "gpt_oss": ("gpt_oss", WINDOW | {"num_local_experts": 5, "num_experts_per_tok": 3}),
    "ministral3": ("ministral3", MINISTRAL),
    "ministral3, multimodal": ("mistral3", MINISTRAL | {"model_type": "ministral3"}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK | {"rope_parameters": YARN}),
    "deepseek_v3, lite": (
        "deepseek_v3",
        DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False},
    ),
    "glm": ("glm4_moe_lite", LATENT),
    "phi3": ("phi3", WINDOW),
    "phi4": ("phi3", {"partial_rotary_factor": 0.67, "tie_word_embeddings": True}),
}
FAMILIES = ATTENDING | HYBRIDS


def family_model(name, **changes):
    from transformers import AutoConfig, AutoModelForImageTextToText

    model_type, config = FAMILIES[name][0], copy.deepcopy(FAMILIES[name][1] | changes)
    if "multimodal" not in name:
        return random_model(model_type, **config)
    tower = {"model_type": "pixtral"} if model_type == "mistral3" else {}
    whole = AutoConfig.for_model(
        model_type, text_config=SHAPE | config, vision_config=VISION | tower
    )
    return randomize(AutoModelForImageTextToText.from_config(whole, attn_implementation="eager"))


def longrope_model(rotated):
    """A Phi-3 whose long table `transformers` takes past `SWITCH` tokens."""
    pairs = range(int(SHAPE["head_dim"] * rotated) // 2)
    tables = {"short_factor": [1 + n / 10 for n in pairs], "long_factor": [1.5 + n for n in pairs]}
    rope = {"rope_type": "longrope", "partial_rotary_factor": rotated, **tables}
    return random_model("phi3", rope_parameters=rope, original_max_position_embeddings=SWITCH)
