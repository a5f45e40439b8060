"""Futures, streams, threads, aborts and shutdown."""

import asyncio
import gc
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from echoic import LLM, EngineError, SamplingParams

from support.models import tokens
from support.runs import Gate, assert_all_cold, assert_same, exact, per_step


def test_a_stream_shows_each_step_even_to_a_late_reader(llm, cold):
    stream = llm.generate_async(tokens(9), exact(), streaming=True)
    llm.generate(tokens(9), exact())
    assert [(u.outputs[0].length, u.finished) for u in stream] == [(n, n == 6) for n in range(1, 7)]
    assert_all_cold(cold, [stream], exact())


def test_streamed_choices(llm):
    params, texts = exact(n=3, temperature=1, seed=0), [""] * 3
    for update in llm.generate_async(tokens(9), params, streaming=True):
        for choice in update.outputs:
            texts[choice.index] += choice.text_diff
    assert texts == [choice.text for choice in llm.generate(tokens(9), params).outputs]


def test_asyncio(llm, cold):
    async def read(seed):
        stream = llm.generate_async(tokens(9, seed), exact(), streaming=True)
        ids = [token async for update in stream for token in update.outputs[0].token_ids_diff]
        output = await llm.generate_async(tokens(9, seed), exact()).aresult()
        assert ids == output.outputs[0].token_ids
        return output

    async def read_all():
        return await asyncio.gather(*map(read, range(8)))

    assert_all_cold(cold, asyncio.run(read_all()), exact())


def test_many_threads(llm, cold):
    with ThreadPoolExecutor(12) as pool:
        outputs = list(pool.map(lambda n: llm.generate(tokens(n), exact()), range(1, 100)))
    assert len({output.request_id for output in outputs}) == 99
    assert_all_cold(cold, outputs, exact())


def test_a_timeout_leaves_the_request_running(llm):
    gate = Gate()
    future = llm.generate_async(tokens(9), exact(logits_processor=gate))
    with pytest.raises(TimeoutError):
        future.result(timeout=0.01)
    gate.allow()
    assert future.result().outputs[0].length == 6


def test_abort_while_queued_and_while_decoding(make_llm):
    llm, gate = make_llm(max_batch_size=1), Gate()
    running = llm.generate_async(tokens(9), exact(logits_processor=gate))
    gate.wait()
    queued = llm.generate_async(tokens(9, 1))
    for future in (queued, running):
        future.abort()
    gate.allow()
    choices = [future.result().outputs[0] for future in (running, queued)]
    assert [(c.length, c.finish_reason) for c in choices] == [(1, "cancelled"), (0, "cancelled")]
    assert running.aborted()
    assert llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"] == 0


def test_abort_in_mid_prompt_keeps_what_was_computed(make_llm, cold):
    llm, gate = make_llm(max_num_tokens=21), Gate()
    llm.generate_async([299], exact(logits_processor=gate))
    gate.wait()
    long = llm.generate_async(tokens(200))
    for _ in range(2):
        gate.allow(1)
        gate.wait()
    long.abort()
    gate.allow()
    assert long.result().outputs[0].finish_reason == "cancelled"
    again = llm.generate(tokens(200), exact())
    assert again.cached_tokens == 40
    assert_all_cold(cold, [again], exact())


def test_shutdown_cancels_and_then_refuses(llm):
    params = SamplingParams(max_tokens=None, ignore_eos=True, n=64, temperature=1)
    stream = llm.generate_async(tokens(9), params, streaming=True)
    next(iter(stream))
    llm.shutdown()
    assert {choice.finish_reason for choice in stream.result().outputs} == {"cancelled"}
    with pytest.raises(EngineError, match="shut down"):
        llm.generate("x")


def test_a_failed_engine_leaves_no_one_waiting(llm):
    llm._client._loop._engine.runner.program.run = lambda batch: 1 / 0
    for _ in range(2):
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            llm.generate("x")


def test_an_llm_lives_as_long_as_its_requests_and_no_longer(tiny):
    before = set(threading.enumerate())
    gate = Gate()
    future = LLM(tiny).generate_async(tokens(9), exact(logits_processor=gate))
    (thread,) = {t for t in set(threading.enumerate()) - before if t.name == "echoic-engine"}
    gc.collect()
    gate.allow()
    assert future.result().outputs[0].length == 6
    thread.join(30)
    assert not thread.is_alive()


def test_a_forked_child_gets_an_error_and_no_hang(llm):
    if (child := os.fork()) == 0:
        try:
            llm.generate("x")
        except EngineError:
            os._exit(7)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_results_can_be_pickled(llm):
    output = llm.generate("x", exact())
    assert_same(pickle.loads(pickle.dumps(output)).result(), output)


def test_stats_describe_each_step_once(llm):
    for _ in range(2):
        llm.generate(tokens(70), exact(max_tokens=3))
    steps = llm.get_stats()
    assert per_step(steps, "numCtxTokens") == [70, 0, 0, 1, 0, 0]
    assert [step["numCompletedRequests"] for step in steps] == [0, 0, 1] * 2
    assert [step["kvCacheStats"]["usedNumBlocks"] for step in steps] == [3, 3, 0] * 2
    assert steps[-1]["kvCacheStats"]["cacheHitRate"] == 0.5
    assert llm.get_stats() == []


@pytest.mark.parametrize(
    "fault", [lambda llm: 1 / 0, lambda llm: sys.exit(), lambda llm: llm.generate("x")]
)
def test_a_callback_that_fails_or_would_deadlock_harms_no_one(llm, caplog, fault):
    gate, later = Gate(), threading.Event()
    future = llm.generate_async([1], exact(logits_processor=gate))
    future.add_done_callback(lambda _: fault(llm))
    future.add_done_callback(lambda _: later.set())
    gate.allow()
    assert later.wait(30)
    assert "callback" in caplog.text
    assert llm.generate_async("x").result(float("inf")).finished
