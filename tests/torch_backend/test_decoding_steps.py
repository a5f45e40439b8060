"""What makes a decode step faster changes no bit."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from echoic.backends.torch import sampling
from echoic.backends.torch.graphs import Graphs
from echoic.backends.torch.kernels import attention
from echoic.backends.torch.run_ahead import RunAhead, following
from echoic.graph.attention import Full, Window
from echoic.graph.batch import Batch, Span
from echoic.graph.graph import Graph
from echoic.graph.ops import Attention, Features, Rope
from echoic.graph.storage import KV, PageLayout

from support.graphs import Arrays, Loaded, Reference
from support.models import tokens
from support.native import normal
from support.references import frequencies
from support.runs import assert_same, exact

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("rule", [Full(), Window(70, 3)], ids=str)
def test_pieces_give_the_same_bits_side_by_side_and_in_turn(monkeypatch, rule):
    monkeypatch.setattr(attention, "PIECE", 64)
    arrays, storage, x = Arrays(), [KV(rule, 1, 16)], normal(150, 64)
    rope, sinks = Rope(tuple(frequencies(16))), arrays.random(2)
    graph = Graph(hidden=Attention(Features(64), 0, 2, 16, 0.25, rope, sink_logits=sinks))
    loaded = Loaded("torch", graph, arrays, storage, "float16")
    whole = loaded.run(x)
    assert np.abs(whole - Reference(arrays, storage, x).run(graph)).max() < 1e-2
    for stored in 256, 2:  # With 2, a row's last pieces find no room.
        monkeypatch.setattr(attention, "STORED_PIECES", stored)
        assert np.array_equal(loaded.run(x, (126, 130, 148, 149)), whole)


def test_penalties_stay_on_the_device_and_give_the_hosts_bits(llm, monkeypatch):
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.3, "frequency_penalty": 0.7}
    params = exact(max_tokens=2, logprobs_mode="processed", logprobs=100, **penalties)
    params, prompts = params.replace(return_generation_logits=False), [[1, 2, 2], tokens(9)]
    mixed = [params.replace(temperature=2.0, seed=1), params]
    expected = llm.generate(prompts, [p.replace(logits_processor=lambda *_: None) for p in mixed])
    monkeypatch.delattr(sampling.DeviceLogits, "__getitem__")
    found = llm.generate(prompts, mixed)
    assert [own.outputs for own in found] == [own.outputs for own in expected]


def test_steps_that_run_ahead_change_no_bit(make_llm, monkeypatch):
    """One prompt ends early, which makes a guess wrong, and the other comes to a block's end."""
    params = [exact(max_tokens=count, temperature=1.0, seed=3) for count in (4, 9)]
    llm, launch, ahead = make_llm(kv_cache_config={"tokens_per_block": 16}), Graphs.launch, []
    generate = partial(llm.generate, [tokens(3), tokens(10, 1)], params)

    def noting(self, batch, packed, drawn=None):
        ahead.append(drawn is not None)
        return launch(self, batch, packed, drawn)

    monkeypatch.setattr(Graphs, "launch", noting)
    outputs = generate()
    assert ahead == [False, False, True, True, False, False, True, False, True, True]
    longer = [*tokens(3), *outputs[0].outputs[0].token_ids[:3], 5]
    outputs.append(llm.generate(longer, exact(max_tokens=1)))
    assert outputs[2].cached_tokens == 6
    monkeypatch.setattr(RunAhead, "prepare", lambda self, batch, graphs, results: results)
    llm.reset_prefix_cache()
    alone = llm.generate(longer, exact(max_tokens=1), cache_salt="other")
    for pair in zip(outputs, [*generate(), alone], strict=True):
        assert_same(*pair)


def test_a_guess_is_wrong_if_a_picture_follows():
    layout, batch = PageLayout([KV(Full(), 1, 16)], 16), Batch([1], [0], [Span(0, 0, 1)], [], [0])
    ahead, graphs = RunAhead(layout), SimpleNamespace(pack=lambda batch: True)
    ahead.prepare(batch, graphs, {})
    picture = following(batch, layout)._replace(features=normal(1, 16), feature_rows=[0])
    assert ahead.take(picture, graphs) is None
