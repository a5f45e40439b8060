from collections import Counter

import numpy as np
import pytest

from echoic import SamplingParams

from support.data import downloaded
from support.models import tokens
from support.runs import assert_same, exact

PROMPT = tokens(20)


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def generate(llm, **fields):
    return llm.generate(PROMPT, exact(**fields)).outputs[0]


@pytest.mark.parametrize(
    "fields", [{}, {"temperature": 0, "top_p": 0.5}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_greedy_takes_the_largest_logit(llm, fields):
    choice = generate(llm, **fields)
    assert choice.token_ids == choice.generation_logits.argmax(-1).tolist()


def test_a_drawn_seed_is_reported_and_repeats(llm):
    first, second = llm.generate([PROMPT] * 2, exact(temperature=1))
    assert first.seed != second.seed
    assert_same(llm.generate(PROMPT, exact(temperature=1, seed=first.seed)), first)


@pytest.mark.every_backend
def test_logprobs_hold_the_top_tokens_and_the_chosen_one(llm):
    choice = generate(llm, temperature=2, seed=0, logprobs=3, repetition_penalty=2)
    expected = log_softmax(choice.generation_logits)
    for token, scores, row in zip(choice.token_ids, choice.logprobs, expected, strict=True):
        order = np.argsort(-row).tolist()
        assert set(scores) == {*order[:3], token}
        for other, score in scores.items():
            assert score.logprob == pytest.approx(row[other], abs=1e-5)
            assert score.rank == order.index(other) + 1
    total = expected[range(choice.length), choice.token_ids].sum()
    assert choice.cumulative_logprob == pytest.approx(total, abs=1e-4)


@pytest.mark.every_backend
def test_processed_logprobs_are_those_drawn_from(llm):
    choice = generate(llm, temperature=0.5, top_k=2, seed=0, logprobs_mode="processed")
    expected = log_softmax(np.sort(choice.generation_logits[0])[:-3:-1] / 0.5)
    assert [score.logprob for score in choice.logprobs[0].values()] == pytest.approx(
        expected, abs=1e-5
    )


def test_penalties_count_the_prompt_and_the_output(llm):
    choice = generate(
        llm, max_tokens=40, repetition_penalty=1.3, presence_penalty=-2.0, frequency_penalty=0.4
    )
    counts = Counter(PROMPT)
    for token, raw in zip(choice.token_ids, choice.generation_logits, strict=True):
        row = raw.copy()
        for seen, count in counts.items():
            row[seen] = (row[seen] * 1.3 if row[seen] < 0 else row[seen] / 1.3) + 2 - 0.4 * count
        assert token == row.argmax()
        counts[token] += 1
    assert choice.token_ids != generate(llm, max_tokens=40).token_ids


@pytest.mark.every_backend
def test_logit_bias_leaves_the_returned_logits_raw(llm):
    plain, biased = generate(llm), generate(llm, logit_bias={"7": 100.0})
    assert biased.token_ids == [7] * 6
    assert np.array_equal(biased.generation_logits[0], plain.generation_logits[0])


def test_bans(llm):
    a, b = ord("a"), ord("b")
    lured = {"logit_bias": {a: 200, b: 100}, "max_tokens": 5}
    assert generate(llm, **lured, bad_token_ids=[a]).text == "bbbbb"
    assert generate(llm, **lured, bad_token_ids=[[a, a]]).text == "ababa"
    assert generate(llm, **lured, bad="aaa").text == "aabaa"
    assert generate(llm, **lured | {"max_tokens": 4}, no_repeat_ngram_size=2).text == "aaba"


def test_best_of_returns_the_likeliest(llm):
    params = exact(temperature=1, seed=3, n=5)
    ranked = sorted(llm.generate(PROMPT, params).outputs, key=lambda c: -c.cumulative_logprob)
    best = llm.generate(PROMPT, params.replace(n=2, best_of=5, logprobs=None)).outputs
    assert [(c.index, c.token_ids) for c in best] == list(
        enumerate(c.token_ids for c in ranked[:2])
    )


def test_length_penalty_ranks_by_logprob_per_length(llm):
    params = exact(temperature=1, seed=3, n=8, max_tokens=30, stop_token_ids=list(range(30)))
    params.include_stop_str_in_output = True
    choices = llm.generate(PROMPT, params).outputs
    best = llm.generate(PROMPT, params.replace(n=1, best_of=8, length_penalty=2)).outputs[0]
    assert (
        best.token_ids == max(choices, key=lambda c: c.cumulative_logprob / c.length**2).token_ids
    )
    assert best.token_ids != max(choices, key=lambda c: c.cumulative_logprob).token_ids


@pytest.mark.every_backend
def test_a_processor_sees_its_request_and_may_return_logits(llm):
    calls = []

    def processor(request_id, logits, token_ids, stream, client):
        calls.append((request_id, token_ids))
        return -logits

    output = llm.generate(PROMPT, exact(max_tokens=2, logits_processor=[processor]))
    choice = output.outputs[0]
    assert choice.token_ids == choice.generation_logits.argmin(-1).tolist()
    assert calls == [(output.request_id, [PROMPT + choice.token_ids[:n]]) for n in (0, 1)]


def test_truncation_keeps_the_last_tokens(llm):
    output = llm.generate(tokens(5000), SamplingParams(truncate_prompt_tokens=9))
    assert output.prompt_token_ids == tokens(5000)[-9:]


def test_a_bad_word_is_banned_after_a_space_too(make_llm):
    llm, question = make_llm(downloaded()), "The capital of France is"
    assert "Paris" in llm.generate(question, SamplingParams(max_tokens=3)).outputs[0].text
    assert (
        "Paris"
        not in llm.generate(question, SamplingParams(max_tokens=3, bad="Paris")).outputs[0].text
    )


@pytest.mark.every_backend
def test_filtered_tokens_are_not_among_the_likeliest(llm):
    choice = generate(llm, top_k=2, logprobs=5, logprobs_mode="processed")
    assert [len(scores) for scores in choice.logprobs] == [2] * 6
