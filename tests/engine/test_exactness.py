"""The promise: every run equals a lone run with reuse off."""

import numpy as np
import pytest

from echoic import SamplingParams

from support.models import tokens
from support.runs import assert_all_cold, assert_same, exact, per_step

BLOCK = 32
SAMPLED = exact(temperature=1.0, top_p=0.9, top_k=50, seed=7)


@pytest.mark.parametrize("length", [1, 2, 31, 32, 33, 64, 300])
@pytest.mark.every_backend(long=["-1]", "-2]", "-31]", "-64]"])
def test_a_repeat_hits_all_but_its_last_token(llm, cold, length):
    outputs = [llm.generate(tokens(length), exact()) for _ in range(3)]
    assert [output.cached_tokens for output in outputs] == [0, length - 1, length - 1]
    assert_all_cold(cold, outputs, exact())


def test_a_hit_ends_at_the_very_token_that_differs(llm, cold):
    stem = tokens(70)
    outputs = [llm.generate(stem, exact())]
    for place in range(70):
        outputs.append(llm.generate([*stem[:place], 299, *stem[place + 1 :]], exact()))
        assert outputs[-1].cached_tokens == place
    outputs.append(llm.generate(stem, exact()))
    assert_all_cold(cold, outputs, exact())


def test_generated_tokens_are_reused(llm, cold):  # Known fault: a fully cached prompt.
    prompt = tokens(2 * BLOCK)
    llm.generate(prompt, exact())
    reply = llm.generate(prompt, exact(max_tokens=40)).outputs[0].token_ids
    follow_up = llm.generate([*prompt, *reply, 5, 6], exact())
    assert follow_up.cached_tokens == len(prompt) + len(reply) - 1
    assert_all_cold(cold, [follow_up], exact())


@pytest.mark.every_backend
def test_like_blocks_do_not_collide(llm, cold):  # Known fault: weak block hashes.
    first = [100] * 70
    llm.generate(first, exact())
    shifted = llm.generate([101, 69, *first[2:]], exact())
    swapped = llm.generate([100, 131, 99, *first[3:]], exact())
    other_parent = llm.generate([7] * BLOCK + first[BLOCK:], exact())
    assert [o.cached_tokens for o in (shifted, swapped, other_parent)] == [0, 1, 0]
    assert_all_cold(cold, [shifted, swapped, other_parent], exact())


@pytest.mark.parametrize("chunk", [1, BLOCK - 1, BLOCK, BLOCK + 1])
@pytest.mark.parametrize("length", [2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1])
@pytest.mark.every_backend(quick=["65-31"], long=["-1]"])
def test_chunks_in_a_pool_that_just_fits(make_llm, cold, chunk, length):
    llm = make_llm(max_num_tokens=chunk, kv_cache_config={"max_tokens": length})
    output = llm.generate(tokens(length), exact(max_tokens=1))
    assert len(llm.get_stats()) == -(-length // chunk)
    assert_all_cold(cold, [output], exact(max_tokens=1))


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("others", [0, 1, 5, 31])
def test_neither_neighbours_nor_threads_matter(make_llm, cold, threads, others):
    llm = make_llm(num_threads=threads)
    prompts = [tokens(300), *(tokens(3 + number, number + 1) for number in range(others))]
    outputs = llm.generate(prompts, SAMPLED)
    assert max(per_step(llm.get_stats(), "numScheduledRequests")) == others + 1
    assert_all_cold(cold, outputs, SAMPLED)


@pytest.mark.parametrize("block", [16, 64, 128])
@pytest.mark.parametrize("chunking", ["FIRST_COME_FIRST_SERVED", "EQUAL_PROGRESS"])
@pytest.mark.every_backend(long=["FIRST", "-64"])
def test_block_sizes_with_hits_chunks_and_batches(make_llm, cold, block, chunking):
    llm = make_llm(
        max_num_tokens=37,
        kv_cache_config={"tokens_per_block": block},
        scheduler_config={"context_chunking_policy": chunking},
    )
    outputs = llm.generate([tokens(n) + tokens(20, n) for n in (530, 255, 129, 17)], SAMPLED)
    assert [output.cached_tokens for output in outputs] == [0, 255, 129, 17]
    assert_all_cold(cold, outputs, SAMPLED)


@pytest.mark.parametrize("reuse", [True, False])
def test_preemption(make_llm, cold, reuse):
    llm = make_llm(
        kv_cache_config={"max_tokens": 6 * BLOCK, "enable_block_reuse": reuse},
        scheduler_config={"capacity_scheduler_policy": "MAX_UTILIZATION"},
    )
    params = SAMPLED.replace(max_tokens=70, repetition_penalty=1.2, prompt_logprobs=1)
    outputs = llm.generate([tokens(20 + seed, seed) for seed in range(6)], params)
    assert sum(step["numPausedRequests"] for step in llm.get_stats()) > 0
    assert_all_cold(cold, outputs, params)


@pytest.mark.every_backend
def test_a_recycled_page_may_hold_anything(make_llm, cold):
    llm = make_llm(kv_cache_config={"max_tokens": 4 * BLOCK})
    backend = llm._client._backend()
    nan = b"\xff" * backend.layout.page_bytes
    backend.import_pages(range(4), lambda pages: [p.__setitem__(slice(None), nan) for p in pages])
    assert bytes(backend.export_pages([3])[0]) == nan
    assert_all_cold(cold, llm.generate([tokens(5), tokens(37, 1)], exact()), exact())


def test_a_seed_gives_one_result(make_llm, llm):  # Known fault: the first reply differs.
    first = llm.generate(tokens(50), SAMPLED)
    for _ in range(4):
        assert_same(llm.generate(tokens(50), SAMPLED), first)
        llm.generate(tokens(40, 1), SAMPLED)
    assert_same(make_llm().generate(tokens(50), SAMPLED), first)


@pytest.mark.every_backend
def test_prompt_logprobs_cold_warm_and_chunked(make_llm, cold):
    llm, params = make_llm(max_num_tokens=13), exact(prompt_logprobs=1)
    outputs = [llm.generate(tokens(117), params) for _ in range(2)]
    scores = outputs[1].outputs[0].prompt_logprobs
    assert scores[0] is None
    assert all(token in score for token, score in zip(tokens(117)[1:], scores[1:], strict=True))
    assert_all_cold(cold, outputs, params)
    assert llm.generate(tokens(117)).cached_tokens == 116


@pytest.mark.every_backend(long=True)
def test_scoring_a_reply_gives_the_logprobs_of_generating_it(llm):
    prompt = tokens(45)
    reply = llm.generate(prompt, SAMPLED.replace(max_tokens=40)).outputs[0]
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=2, prompt_logprobs_start=45)
    scored = llm.generate(prompt + reply.token_ids, scoring)
    assert scored.cached_tokens == 44
    assert scored.outputs[0].prompt_logprobs == [None] * 45 + reply.logprobs
    everything = SamplingParams(max_tokens=1, return_context_logits=True)
    logits = llm.generate(prompt + reply.token_ids, everything).context_logits
    assert np.array_equal(logits[44:-1], reply.generation_logits)


@pytest.mark.parametrize("budget", [None, 16])
@pytest.mark.parametrize("policy", ["GUARANTEED_NO_EVICT", "MAX_UTILIZATION", "STATIC_BATCH"])
def test_requests_that_arrive_together_compute_their_prefix_once(make_llm, cold, budget, policy):
    llm = make_llm(max_num_tokens=budget, scheduler_config={"capacity_scheduler_policy": policy})
    outputs = llm.generate([[*tokens(100), 260 + number, 1] for number in range(8)], exact())
    assert [output.cached_tokens for output in outputs] == [0] + [100] * 7
    assert sum(per_step(llm.get_stats(), "numCtxTokens")) == 100 + 8 * 2
    assert_all_cold(cold, outputs, exact())


@pytest.mark.every_backend
def test_answers_scored_behind_one_context_compute_it_once(llm, cold):
    params = exact(prompt_logprobs=0, prompt_logprobs_start=90)
    outputs = llm.generate([tokens(90) + tokens(5, seed) for seed in range(1, 5)], params)
    assert [output.cached_tokens for output in outputs] == [0, 89, 89, 89]
    assert_all_cold(cold, outputs, params)


@pytest.mark.every_backend
def test_choices_share_their_prompt(llm, cold):
    params = SAMPLED.replace(n=4)
    output = llm.generate(tokens(100), params)
    assert sum(per_step(llm.get_stats(), "numCtxTokens")) == 100 + 3
    assert len({tuple(choice.token_ids) for choice in output.outputs}) == 4
    assert_all_cold(cold, [output], params)


@pytest.mark.parametrize(
    ("switch", "hit"), [("enable_block_reuse", 0), ("enable_partial_reuse", 2 * BLOCK)]
)
def test_reuse_can_be_limited(make_llm, llm, switch, hit):
    limited = make_llm(kv_cache_config={switch: False})
    outputs = [*limited.generate([tokens(90)] * 2, exact()), limited.generate(tokens(90), exact())]
    assert [output.cached_tokens for output in outputs] == [0, hit, hit]
    assert_all_cold(llm, outputs, exact())


def test_salts_keep_tenants_apart(llm):
    salts = ["a", "b", None, "a", "b"]
    assert [o.cached_tokens for o in llm.generate([tokens(40)] * 3, cache_salt=salts[:3])] == [
        0
    ] * 3
    assert [llm.generate(tokens(40), cache_salt=s).cached_tokens for s in ("a", "c")] == [39, 0]


def test_reset_forgets_the_cache(llm):
    llm.generate(tokens(40))
    llm.reset_prefix_cache()
    assert llm.generate(tokens(40)).cached_tokens == 0


def test_unlimited_requests_decode_together_in_a_small_pool(make_llm):
    llm = make_llm(kv_cache_config={"max_tokens": 16 * BLOCK})
    params = SamplingParams(max_tokens=None, ignore_eos=True)
    outputs = llm.generate([[seed, 1, 2] for seed in range(16)], params)
    assert max(per_step(llm.get_stats(), "numGenRequests")) == 16
    assert {output.outputs[0].finish_reason for output in outputs} == {"length"}
    assert {output.outputs[0].length for output in outputs} == {16 * BLOCK + 1 - 3}
