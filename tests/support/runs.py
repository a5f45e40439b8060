"""Running requests, and comparing their results bit for bit."""

import threading

import numpy as np

from echoic import SamplingParams


def exact(**fields):
    """Parameters that return everything that the promise covers."""
    defaults = {
        "max_tokens": 6,
        "ignore_eos": True,
        "logprobs": 2,
        "return_generation_logits": True,
    }
    return SamplingParams(**defaults | fields)


def assert_same(output, expected):
    for found, wanted in zip(output.outputs, expected.outputs, strict=True):
        assert wanted.generation_logits.size
        assert np.array_equal(found.generation_logits, wanted.generation_logits)
        assert found == wanted


def assert_all_cold(cold, outputs, params):
    for output in outputs:
        assert_same(output, cold.generate(output.prompt_token_ids, params))


def context_logits(llm, prompt):
    params = SamplingParams(max_tokens=0, return_context_logits=True)
    return llm.generate(prompt, params).context_logits


def per_step(steps, key):
    return [step["inflightBatchingStats"][key] for step in steps]


def forcing(script, **fields):
    """Parameters under which the model says these tokens."""
    start = []

    def force(request_id, logits, token_ids, stream, client):
        start.append(len(token_ids[0]))
        logits[script[len(token_ids[0]) - start[0]]] = 1e9

    return SamplingParams(**{"max_tokens": len(script)} | fields, logits_processor=force)


class Gate:
    """A logits processor that holds the engine in each step until it is let through."""

    def __init__(self):
        self._arrived, self._allowed = threading.Semaphore(0), threading.Semaphore(0)

    def __call__(self, *arguments):
        self._arrived.release()
        assert self._allowed.acquire(timeout=30)

    def wait(self):
        assert self._arrived.acquire(timeout=30)

    def allow(self, steps=10_000):
        self._allowed.release(steps)
