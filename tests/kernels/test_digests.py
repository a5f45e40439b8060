"""The same bits on every CPU and in every release, until the numerics version changes."""

import pytest

from echoic.backends.cpu.kernels import NUMERICS_VERSION

from support.dummy import dummy_llm, output_digest
from support.families import DEEPSEEK, DELTA, NEMOTRON, NEMOTRON_EXPERTS, SHARED
from support.native import SETS

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
QWEN_VL = {
    "model_type": "qwen2_5_vl",
    "image_token_id": 290,
    "video_token_id": 291,
    "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]},
    "vision_config": {
        "depth": 2,
        "hidden_size": 40,
        "num_heads": 2,
        "intermediate_size": 50,
        "fullatt_block_indexes": [1],
    },
}
CASES = {
    "bfloat16": {},
    "float16": {"dtype": "float16", "config": {"rope_scaling": YARN}},
    "float32": {"dtype": "float32"},
    "experts": {
        "config": {"model_type": "qwen3_moe", "num_experts": 20, "moe_intermediate_size": 30}
    },
    "vision": {"config": QWEN_VL},
    "t5": {"config": {"model_type": "t5", "d_model": 40, "d_kv": 10, "d_ff": 50, "num_layers": 2}},
    "whisper": {
        "config": {
            "model_type": "whisper",
            "d_model": 24,
            "max_source_positions": 20,
            "encoder_layers": 1,
            "encoder_ffn_dim": 30,
            "decoder_layers": 1,
            "decoder_ffn_dim": 30,
            "decoder_start_token_id": 0,
        }
    },
    "gemma": {"config": {"model_type": "gemma2", "sliding_window": 50}},
    "llama4": {
        "config": {
            "model_type": "llama4_text",
            "attention_chunk_size": 50,
            "floor_scale": 30,
            "no_rope_layers": [0, 1],
        }
    },
    "delta": {"config": DELTA | SHARED | {"model_type": "qwen3_5_moe_text"}},
    "mamba": {"config": NEMOTRON | NEMOTRON_EXPERTS | {"model_type": "nemotron_h"}},
    "latent": {"config": DEEPSEEK | {"model_type": "deepseek_v3"}},
    "gpt-oss": {"config": {"model_type": "gpt_oss", "num_local_experts": 5}},
    "sinks": {"kv_cache_config": {"max_attention_window": [70], "sink_token_length": 3}},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}
# To change a digest, raise NUMERICS_VERSION: users' stored results depend on it.
DIGESTS = {
    1: {
        "experts": "e28151f0fcf21cb8",
        "vision": "62ec497252de9f8b",
        "t5": "e3130442a0b824e4",
        "whisper": "a423a7766c87a73c",
        "gemma": "046fd83d5705edbd",
        "llama4": "6c3140f6b34dcf18",
        "delta": "781218fcb02a6262",
        "mamba": "b40268e9cb118620",
        "latent": "af0fe73450434715",
        "gpt-oss": "b798280600434962",
        "sinks": "ca316483ff1acb0b",
        "int8": "142b6c5e9697c01c",
        "int4": "5175e3e1046f23ff",
        "bfloat16": "706c40e6e3f8db96",
        "float16": "841066e36433350e",
        "float32": "dd908020e8ff8f5d",
    }
}


@pytest.mark.parametrize("kernels", SETS)
@pytest.mark.parametrize("case", CASES)
def test_outputs_match_the_committed_digests(tmp_path, monkeypatch, kernels, case):
    monkeypatch.setenv("ECHOIC_KERNELS", kernels)
    with dummy_llm(tmp_path, **CASES[case]) as llm:
        assert llm.kernels == kernels
        assert output_digest(llm) == DIGESTS[NUMERICS_VERSION][case]
