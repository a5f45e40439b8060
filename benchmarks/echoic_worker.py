"""Times echoic through its public API: MODEL THREADS [QUANTIZATION]."""

import sys

from echoic import LLM
from echoic.measure.limits import Limits
from echoic.measure.speed import time_decode, time_prefill

from cells import CELLS, OUTPUT_TOKENS, serve

model, threads, *quantization = sys.argv[1:]
llm = LLM(model, num_threads=int(threads), quantization=quantization[0] if quantization else None)
time_prefill(llm, 512, 1)


def run_round():
    timings = {
        cell: time_decode(llm, length, streams, OUTPUT_TOKENS, 1)
        if decodes
        else time_prefill(llm, length, 1)
        for cell, (length, streams, decodes) in CELLS.items()
    }
    limits = Limits.measure(llm)
    return {cell: timing.tokens_per_second for cell, timing in timings.items()} | {
        "kernels": llm.kernels,
        "limits": vars(limits),
        "work": {cell: (timing.tokens, vars(timing.work)) for cell, timing in timings.items()},
    }


serve(run_round)
