import numpy as np
import pytest

from echoic.backends.cpu import _native

from support.native import SETS, as_logits, normal
from support.references import FILTERS, draw, probabilities

DEVICES = [_native.Device(kernels, 2) for kernels in SETS]


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_follow_the_distribution_in_every_set(filters):
    logits, count = as_logits(2 * normal(1, 301)), 4000
    draws = [draw(position=position, **filters) for position in range(count)]
    drawn = [device.sample(logits, draws) for device in DEVICES]
    assert all(tokens == drawn[0] for tokens in drawn)
    expected = probabilities(logits[0], **filters) * count
    counts = np.bincount(drawn[0], minlength=301)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) < 5 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("filters", FILTERS[2:], ids=str)
@pytest.mark.parametrize("spread", [0.1, 3])
def test_filters_keep_exactly_the_right_tokens(filters, spread):
    values = np.round(spread * normal(1, 5003), 1)  # With many ties.
    for device in DEVICES:
        logits = as_logits(values)
        device.sample(logits, [draw(write_back=True, **filters)])
        assert np.array_equal(logits[0] > -np.inf, probabilities(values[0], **filters) > 0)


@pytest.mark.parametrize("device", DEVICES, ids=SETS)
def test_ties_and_rows_without_an_answer(device):
    rows = [[1, 3, 3], [1, np.nan, 3], [1, np.inf, 3], [-np.inf] * 3, [-np.inf, 0, -np.inf]]
    logits = as_logits(np.array(rows, np.float32))
    assert device.sample(logits, [draw(row, 0.0) for row in range(5)]) == [1, -1, -1, -1, 1]
    assert device.sample(logits, [draw(row, top_k=1) for row in range(5)]) == [1, -1, -1, -1, 1]


def test_scores():
    logits = as_logits(3 * normal(2, 1001))
    scores = [device.score(logits, [1], [17], [5]) for device in DEVICES]
    assert all(score == scores[0] for score in scores)
    logprob, rank, tokens, logprobs = scores[0][0]
    expected = np.log(probabilities(logits[1]))
    order = np.argsort(-expected).tolist()
    assert (rank, tokens) == (order.index(17) + 1, order[:5])
    assert [logprob, *logprobs] == pytest.approx(expected[[17, *tokens]], abs=1e-5)
