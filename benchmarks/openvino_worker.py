"""Times OpenVINO GenAI, in the peers' environment: FOLDER THREADS KV_PRECISION STEP_TOKENS."""

import itertools
import sys
from time import perf_counter

import numpy as np
import openvino
import openvino_genai as genai

from cells import CELLS, OUTPUT_TOKENS, serve

folder, threads, kv_precision, step_tokens = sys.argv[1:]
if kv_precision == "16-bit":
    features = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    kv_precision = "bf16" if "BF16" in features else "f16"
scheduling = genai.SchedulerConfig()
scheduling.max_num_batched_tokens = int(step_tokens)
scheduling.enable_prefix_caching = False
scheduling.cache_size = 1
properties = {"INFERENCE_NUM_THREADS": int(threads), "KV_CACHE_PRECISION": kv_precision}
pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)
request_ids = itertools.count()


def run(length, streams, outputs):
    """Tokens a second, of the prefill and of the decoding after it."""
    config = genai.GenerationConfig(max_new_tokens=1 + outputs, ignore_eos=True)
    prompts = np.random.default_rng().integers(10, 40_000, (streams, 1, length))
    started = perf_counter()
    handles = [pipeline.add_request(next(request_ids), openvino.Tensor(p), config) for p in prompts]
    for _ in range(-(-length * streams // int(step_tokens))):
        pipeline.step()
    prefilled, steps = perf_counter(), 0
    while pipeline.has_non_finished_requests():
        pipeline.step()
        steps += 1
    ended = perf_counter()
    assert steps == outputs
    assert all(len(handle.read_all()[0].generated_ids) == 1 + outputs for handle in handles)
    return length * streams / (prefilled - started), outputs * streams / (ended - prefilled)


def run_round():
    rates = {shape: run(*shape, outputs) for shape, outputs in SHAPES.items()}
    return {cell: rates[n, streams][decodes] for cell, (n, streams, decodes) in CELLS.items()}


SHAPES = {(n, streams): OUTPUT_TOKENS * decodes for n, streams, decodes in CELLS.values()}
for shape in SHAPES:  # It compiles kernels for each new shape.
    run(*shape, 2)
serve(run_round)
