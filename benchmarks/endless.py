"""Streams a long text through a window with sinks, in a small pool, with reuse on.

Each request is the text so far, and scores only its new part. Perplexity, memory and speed should
stay flat, far past the length that the model was trained on.
"""

import argparse
import math
import statistics
import time
from pathlib import Path

from echoic import LLM, KvCacheConfig, SamplingParams
from echoic.measure.limits import peak_memory
from echoic.measure.tasks import prompt_losses

from cells import MODELS
from report import cpu_name, publish, table

DECODED = 32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MODELS[0])
    parser.add_argument("--tokens", type=int, default=50_000)
    parser.add_argument("--piece", type=int, default=5_000)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--sinks", type=int, default=4)
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    args = parser.parse_args()

    pool = 2 * args.window
    cache = KvCacheConfig(
        max_attention_window=[args.window], sink_token_length=args.sinks, max_tokens=pool
    )
    rows = [
        (
            "tokens",
            "from the cache",
            "perplexity",
            "scored tokens/s",
            "ms per decode step",
            "peak MB",
        )
    ]
    with LLM(args.model, kv_cache_config=cache, max_seq_len=args.tokens + DECODED) as llm:
        tokens = llm.tokenizer.encode(args.text.read_text())[: args.tokens]
        for start in range(0, len(tokens), args.piece):
            prompt = tokens[: start + args.piece]
            scoring = SamplingParams(max_tokens=0, prompt_logprobs=0, prompt_logprobs_start=start)
            started = time.perf_counter()
            output = llm.generate(prompt, scoring)
            rate = (len(prompt) - start) / (time.perf_counter() - started)
            llm.get_stats()
            llm.generate(prompt, SamplingParams(max_tokens=DECODED, ignore_eos=True))
            step = statistics.median(step["iterLatencyMS"] for step in llm.get_stats())
            perplexity = math.exp(statistics.fmean(prompt_losses(output)))
            counts = (f"{len(prompt):,}", f"{output.cached_tokens:,}")
            rows.append(
                (
                    *counts,
                    f"{perplexity:.1f}",
                    f"{rate:,.0f}",
                    f"{step:.1f}",
                    peak_memory() // 10**6,
                )
            )
    method = (
        f"{Path(args.model).name} on {cpu_name()}, with a window of {args.window}, "
        f"{args.sinks} sinks and a pool of {pool:,} tokens."
    )
    publish("endless", f"{method}\n\n{table(rows)}", args.write)


if __name__ == "__main__":
    main()
