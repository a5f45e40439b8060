"""The scheduler and the cache under random traffic, in pools that are barely large enough."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from echoic import CapacitySchedulerPolicy, ContextChunkingPolicy, SchedulerConfig
from echoic.graph.attention import Chunked, Full, Window
from echoic.retention import Priority

from support.simulation import Simulation
from support.tiers import ForgetfulTier

KINDS = [Full(), Window(1), Window(7), Window(10, 3), Window(13, 5), Chunked(6), Chunked(8)]
MODELS = [{}, {}, {"crosses": True}, {"crosses": True, "cross_fraction": 0.4}]
MODELS += [{"state": 1}, {"state": 3}, {"state": 8}]
kinds = st.lists(st.sampled_from(KINDS), min_size=1, max_size=4)
configs = st.builds(
    SchedulerConfig,
    capacity_scheduler_policy=st.sampled_from(CapacitySchedulerPolicy),
    context_chunking_policy=st.sampled_from(ContextChunkingPolicy),
)


def random_traffic(simulation, numbers, requests):
    known = [[0]]
    while requests:
        action = numbers.random()
        if action < 0.35:
            requests -= 1
            base = numbers.choice(known[-6:])
            prompt = base[: numbers.randint(1, min(len(base), 40))]
            prompt += [numbers.randrange(3) for _ in range(numbers.choice([0, 1, 5, 14, 25]))]
            sequence = simulation.add(
                prompt,
                numbers.choice([1, 2, 9, 20]),
                root=numbers.choice([None, None, None, 1, 2]),
                open_ended=numbers.random() < 0.3,
                logits_from=numbers.choice([None, None, None, 0, 9]),
                keep=numbers.choice([(), (), [(0, 9, Priority(100))], [(4, 99, Priority(0))]]),
            )
            known.append(sequence.tokens if sequence else [1])
        elif action < 0.4 and simulation.live:
            simulation.scheduler.remove(numbers.choice(simulation.live))
            simulation.check_accounts()
        elif action < 0.41:
            simulation.cache.clear()
        elif action < 0.43:
            simulation.cache.dispose(numbers.choice([None, 1, 2]))
        elif action < 0.47:
            simulation.fork(numbers)
        elif simulation.live:
            if action > 0.7:
                simulation.guess(numbers)
            simulation.step()
    simulation.run()


@settings(max_examples=900)
@given(
    kinds,
    st.sampled_from([1, 4, 5, 16]),
    st.integers(2, 24),
    st.sampled_from([1, 3, 7, 64]),
    configs,
    st.sampled_from([{}, {}, {}, {"reuse": False}, {"partial_reuse": False}]),
    st.sampled_from(MODELS),
    st.integers(0, 10**6),
    st.booleans(),
)
def test_every_slot_read_is_right_and_every_request_ends(
    layers, block, blocks, budget, config, reuse, model, seed, tiered
):
    tier = ForgetfulTier() if tiered and reuse.get("reuse", True) else None
    simulation = Simulation(
        layers, block, blocks, budget=budget, config=config, tier=tier, **reuse, **model
    )
    random_traffic(simulation, random.Random(seed), 14)
    if tier:
        simulation.offloader.close()
    if config.capacity_scheduler_policy != "MAX_UTILIZATION":
        assert all(sequence.open_ended for sequence in simulation.preempted)
    simulation.cache.clear()
    assert not simulation.cache.tree.roots


@pytest.mark.parametrize("state", [0, 2])
def test_no_page_is_lost_over_2000_requests(state):  # Known fault: a pool that drifts.
    config = SchedulerConfig(capacity_scheduler_policy="MAX_UTILIZATION")
    simulation = Simulation([Full()], 4, 14, config=config, tier=ForgetfulTier(), state=state)
    random_traffic(simulation, random.Random(0), 2000)
    assert simulation.preempted
    assert simulation.rejected
    assert simulation.forked
    assert simulation.fetched
    assert simulation.cache.reused_blocks


@given(kinds, st.sampled_from([1, 4, 16]), st.integers(1, 50), st.sampled_from([3, 64]), st.data())
def test_a_prompt_hits_up_to_where_it_diverges(layers, block, length, budget, data):
    simulation = Simulation(layers, block, 400, budget=budget)
    first = simulation.run([number % 5 for number in range(length)], outputs=8)
    assert simulation.run(first.tokens[:length]).cached == length - 1
    place = data.draw(st.integers(0, len(first.tokens) - 1))
    assert simulation.run([*first.tokens[:place], 99, 98]).cached == place


def test_eviction_takes_the_least_recently_used_from_its_end():
    simulation = Simulation([Full()], 4, 6)
    old, recent = [1] * 8, [2] * 8
    for prompt in (recent, old, recent[:7], [3] * 12):
        simulation.run(prompt)
    hits = [simulation.cache.match(None, prompt, 8).length for prompt in (old, recent)]
    assert hits == [4, 8]


def test_pages_behind_a_window_are_evicted_first():
    simulation = Simulation([Window(4)], 4, 6, budget=4)
    older, long = [1] * 4, [2] * 20
    for prompt in (older, long, [3] * 4):
        simulation.run(prompt)
    assert simulation.cache.match(None, older, 4).length == 4
    assert simulation.cache.match(None, long, 20).length == 20
    assert simulation.cache.match(None, long, 4).length == 0


def test_disposed_pages_are_recycled_before_new_ones_are_committed():
    simulation = Simulation([Full()], 4, 1000, crosses=True)
    kept = simulation.run([1] * 8, root=1)
    for token in range(50):
        simulation.run([token] * 8, root=2)
        simulation.cache.dispose(2)
    assert simulation.cache.pool.committed < 20
    assert simulation.run([49] * 8, root=2).cached == 17 + 7
    assert simulation.run(kept.tokens[:8], root=1).cached == 10 + 7


def test_admission_counts_what_a_window_holds():
    simulation = Simulation([Window(9)], 4, 6)
    for token in (1, 2, 3):
        simulation.add([token], 500)
    for _ in range(100):
        simulation.step()
    assert len(simulation.scheduler.running) == 2
    assert not simulation.preempted


def test_requests_with_one_source_share_its_encoder_pass():
    simulation = Simulation([Full()], 4, 30, crosses=True)
    sequences = [simulation.add([token], 5, root=1) for token in range(4)]
    simulation.run()
    assert (simulation.encoded, [sequence.cached for sequence in sequences]) == (1, [0, 10, 10, 10])


def test_cross_pages_outlast_the_decoders():
    simulation = Simulation([Full()], 4, 6, crosses=True)
    simulation.run([1] * 8, root=0)
    simulation.run([2] * 16, root=None)
    assert simulation.run([1] * 8, root=0).cached == 3


def test_a_hit_with_no_page_for_its_copy_shrinks_to_the_block():
    simulation = Simulation([Full()], 4, 2)
    simulation.run([1] * 7)
    assert simulation.run([1] * 7).cached == 4


def test_waiting_for_a_prefix_blocks_no_one():
    config = SchedulerConfig(context_chunking_policy="EQUAL_PROGRESS")
    simulation = Simulation([Full()], 4, 50, budget=8, config=config)
    first, twin, other = (simulation.add(p, 9) for p in ([1] * 40, [1] * 40, [2] * 9))
    simulation.step()
    assert simulation.scheduler.running == [first, other]
    assert twin.table is None
    simulation.run()
    assert twin.cached == 39


@pytest.mark.parametrize(
    ("policy", "progress"), [("FIRST_COME_FIRST_SERVED", [2, 10, 0]), ("EQUAL_PROGRESS", [2, 5, 5])]
)
def test_chunking_policies_divide_what_decoding_leaves(policy, progress):
    config = SchedulerConfig(context_chunking_policy=policy)
    simulation = Simulation([Full()], 4, 50, budget=11, config=config)
    sequences = [simulation.add([0], 9)]
    simulation.step()
    sequences += [simulation.add([token] * 30) for token in (1, 2)]
    simulation.step()
    assert [sequence.computed for sequence in sequences] == progress


@pytest.mark.parametrize(
    ("policy", "running"), [("STATIC_BATCH", 1), ("GUARANTEED_NO_EVICT", 2), ("MAX_UTILIZATION", 3)]
)
def test_capacity_policies_admit_on_their_own_terms(policy, running):
    config = SchedulerConfig(capacity_scheduler_policy=policy)
    simulation = Simulation([Full()], 4, 8, config=config)
    simulation.add([0], 16)
    simulation.step()
    simulation.add([1], 16)
    simulation.add([2], 16)
    simulation.step()
    assert len(simulation.scheduler.running) == running


def test_by_default_a_short_prompt_passes_long_ones():
    simulation = Simulation([Full()], 4, 400, budget=16)
    long = [simulation.add([token] * 300) for token in (1, 2, 3)]
    simulation.step()
    short = simulation.add([4] * 8, 9)
    simulation.step()
    assert (short.computed, [own.computed for own in long]) == (8, [24, 0, 0])


def test_short_prompts_starve_no_long_one():
    simulation = Simulation([Full()], 4, 400, budget=16)
    long = simulation.add([0] * 80, 9)
    for token in range(1, 11):
        for own in range(3):
            simulation.add([token, own, *[0] * 6])
        simulation.step()
    assert long.computed == 80


def test_an_abort_does_not_search_the_queue(monkeypatch):
    simulation, looks = Simulation([Full()], 4, 50), []
    sequences = [simulation.add([0]) for _ in range(200)]
    monkeypatch.setattr(type(sequences[0]), "__eq__", lambda a, b: looks.append(0) or a is b)
    for sequence in reversed(sequences):
        simulation.scheduler.remove(sequence)
    assert (simulation.scheduler.waiting, looks) == ([], [])
