"""A decode step of a real size has tasks enough for 32 threads, and the bits of one."""

import json

import pytest

from support.runs import assert_same, exact

THREADS = 32
_ONE_LAYER = {"num_hidden_layers": 1, "hidden_size": 2048, "num_attention_heads": 32}
_ONE_LAYER |= {"vocab_size": 8192, "max_position_embeddings": 8192}
SHAPES = {
    "SmolLM2-1.7B": _ONE_LAYER | {"model_type": "llama", "intermediate_size": 8192},
    # With 16 of its 128 experts, of which a step still takes 8.
    "Qwen3-30B-A3B": _ONE_LAYER
    | {"model_type": "qwen3_moe", "num_key_value_heads": 4, "head_dim": 128, "num_experts": 16},
}


@pytest.mark.parametrize("name", SHAPES)
def test_no_op_leaves_a_quarter_of_the_threads_idle(make_llm, tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[name]))
    llm, alone = (
        make_llm(tmp_path, load_format="dummy", quantization="int8", num_threads=threads)
        for threads in (THREADS, 1)
    )
    device, prompt = llm._client._live_backend().device, list(range(2300))
    for depth in 2300, 700, 100:
        llm.generate(prompt[:depth], {"max_tokens": 1})
        device.note_tasks(True)
        output = llm.generate(prompt[:depth], exact(max_tokens=1))
        ops = device.note_tasks(False)
        layer = ops[:-1]  # A real model has 24 or 48 of these for one head.
        assert len(layer) >= 5
        for tasks, size in ops:
            if size > 0.02 * sum(size for _, size in layer):
                assert tasks / (tasks + -tasks % THREADS) >= 0.75, (depth, ops)
    assert_same(output, alone.generate(prompt[:depth], exact(max_tokens=1)))
