import json

import pytest

from support.models import SHAPE
from support.runs import assert_same, exact

pytestmark = pytest.mark.torch


def test_a_replay_gives_the_bits_of_a_plain_step(make_llm, tmp_path, monkeypatch):
    from echoic.backends.torch.graphs import Graphs

    (tmp_path / "config.json").write_text(json.dumps(SHAPE | {"model_type": "llama"}))
    prompts, params = [[1, 2], [3, 4], [5, 6]], exact(max_tokens=3)
    run, replayed = Graphs.pack, []

    def counting(*arguments):
        packed = run(*arguments)
        replayed.append(packed is not None)
        return packed

    llm = make_llm(tmp_path, load_format="dummy", kv_cache_config={"enable_block_reuse": False})
    monkeypatch.setattr(Graphs, "pack", counting)
    outputs = llm.generate(prompts, params)
    assert replayed == [False, *[True] * 4]  # Each decode step, and a guess at the next.
    monkeypatch.setattr(Graphs, "pack", lambda *arguments: None)
    for output, expected in zip(outputs, llm.generate(prompts, params), strict=True):
        assert_same(output, expected)
