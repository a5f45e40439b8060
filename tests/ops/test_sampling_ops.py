"""Drawing and scoring tokens, on every back end."""

import numpy as np
import pytest

from echoic.graph.batch import Batch, Span
from echoic.graph.graph import Graph
from echoic.graph.ops import Features

from support.graphs import Arrays, Loaded
from support.native import as_logits, normal
from support.references import FILTERS, draw, probabilities

pytestmark = pytest.mark.every_backend(quick=True)


@pytest.fixture
def loaded(backend):
    return Loaded(backend, Graph(hidden=Features(1)), Arrays()).backend


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_follow_the_distribution_in_any_batch(loaded, filters):
    logits, count = as_logits(2 * normal(2, 301)), 4000
    draws = [draw(position=position, **filters) for position in range(count)]
    drawn = loaded.sample(logits, draws)
    expected, counts = (
        probabilities(logits[0], **filters) * count,
        np.bincount(drawn, minlength=301),
    )
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) < 5 * np.sqrt(expected) + 2).all()
    assert [loaded.sample(logits, [draw(1, top_k=2), own])[1] for own in draws[:30]] == drawn[:30]


@pytest.mark.parametrize("filters", FILTERS[2:], ids=str)
def test_filters_keep_exactly_the_right_tokens(loaded, filters):
    values = np.round(3 * normal(1, 5003), 1)  # With many ties.
    program = loaded.compile(Graph(logits=Features(5003)), Arrays())
    loaded.open_pool(0)
    logits = program.run(Batch([0], [0], [Span(0, 0, 1)], [], [], values)).logits
    loaded.sample(logits, [draw(write_back=True, **filters)])
    assert np.array_equal(logits[0] > -np.inf, probabilities(values[0], **filters) > 0)


def test_ties_and_rows_without_an_answer(loaded):
    rows = [[1, 3, 3], [1, np.nan, 3], [1, np.inf, 3], [-np.inf] * 3, [-np.inf, 0, -np.inf]]
    logits = as_logits(np.array(rows, np.float32))
    assert loaded.sample(logits, [draw(row, 0.0) for row in range(5)]) == [1, -1, -1, -1, 1]
    assert loaded.sample(logits, [draw(row, top_k=1) for row in range(5)]) == [1, -1, -1, -1, 1]


def test_scores(loaded):
    logits = as_logits(np.round(3 * normal(2, 1001)))
    logprob, rank, tokens, logprobs = loaded.score(logits, [0, 1], [3, 17], [9, 5])[1]
    expected = np.log(probabilities(logits[1]))
    order = np.argsort(-expected, kind="stable").tolist()
    assert (rank, tokens) == (order.index(17) + 1, order[:5])
    assert [logprob, *logprobs] == pytest.approx(expected[[17, *tokens]], abs=1e-5)
