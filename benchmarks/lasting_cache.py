"""Times the disk cache and the cache's bookkeeping, and measures 8-bit pages and a trace."""

import argparse
import os
import random
import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory

from echoic import LLM, SamplingParams
from echoic.cache import KvCache
from echoic.graph.attention import Full
from echoic.graph.storage import KV, PageLayout
from echoic.inputs.text_files import read_records
from echoic.measure.accuracy import mean_kl
from echoic.measure.speed import time_decode, time_prefill
from echoic.measure.trace import TracedRequest, hit_rate

from cells import MODELS
from report import cpu_name, judged, publish, table, timed

MODEL, ROUNDS = MODELS[0], 3
ONE_TOKEN = SamplingParams(max_tokens=1)


def scratch():
    """Beside the user's files, because the usual place may be in memory."""
    return TemporaryDirectory(dir=Path.home())


def put_out_of_memory(folder):
    for path in Path(folder).glob("echoic-blocks/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart_row(name, model, ask):
    def once(folder):
        with LLM(model, kv_cache_config={"disk_cache_path": folder}) as llm:
            return timed(ask, llm)

    rounds = []
    for _ in range(ROUNDS):
        with scratch() as folder:
            cold, warm = once(folder), once(folder)
            put_out_of_memory(folder)
            rounds.append((cold, warm, once(folder)))
    cold, warm, far = map(min, zip(*rounds, strict=True))
    times = (f"{seconds * 1000:,.0f}" for seconds in (cold, warm))
    return name, *times, judged(cold / warm, 10), f"{far * 1000:,.0f}"


def restarts(picture, clip):
    tokens = random.choices(range(100, 20_000), k=2048)
    parts = [{"type": "image", "path": str(picture)}, {"type": "text", "text": "What is this?"}]
    heard = {"prompt": "", "multi_modal_data": {"audio": clip}}
    cases = [
        ("2,048 tokens", MODEL, lambda llm: llm.generate(tokens, ONE_TOKEN)),
        (
            "a picture",
            "HuggingFaceTB/SmolVLM-256M-Instruct",
            lambda llm: llm.chat([{"role": "user", "content": parts}], ONE_TOKEN),
        ),
        *(
            (
                f"a clip, {size}",
                f"openai/whisper-{size}",
                lambda llm: llm.generate(heard, ONE_TOKEN),
            )
            for size in ("tiny", "base")
        ),
    ]
    heading = ("first token, ms", "cold", "after a restart", "times sooner", "from the device")
    return table([heading, *(restart_row(*case) for case in cases)])


def writing_cost():
    """Each round's time includes the last writes."""

    def once(cache):
        prompts = [random.choices(range(100, 20_000), k=256) for _ in range(16)]
        llm = LLM(MODEL, kv_cache_config=cache, max_batch_size=8)
        params = SamplingParams(max_tokens=32, ignore_eos=True)
        return timed(llm.generate, prompts, params, use_tqdm=False) + timed(llm.shutdown)

    with scratch() as folder:
        rounds = [(once({}), once({"disk_cache_path": folder})) for _ in range(4 * ROUNDS)]
    plain, writing = map(min, zip(*rounds, strict=True))
    cost = judged(1 - plain / writing, 0.03, most=True, unit=".1%", row="writing", column="cost")
    prompts = "fresh prompts of 256 tokens with 32 of output"
    return f"Writing costs {cost} of the throughput on {prompts}."


def bookkeeping():
    """Unrelated prompts of eight blocks, in a full pool, each of which evicts another."""

    def serve(cache, count):
        for _ in range(count):
            tokens = list(random.randbytes(8 * 32))
            hit = cache.match(None, tokens, len(tokens) - 1)
            table = cache.open(None, hit)
            cache.start(table, hit, len(tokens))
            cache.grow(table, len(tokens))
            cache.stop(table, tokens, len(tokens), len(tokens))
            cache.copies.clear()

    def filled(blocks):
        serve(cache := KvCache(PageLayout([KV(Full(), 1, 1)], 32), blocks), blocks // 8)
        return cache

    tracemalloc.start()
    caches = [filled(10_000)]
    size = tracemalloc.get_traced_memory()[0] / 10_000
    tracemalloc.stop()
    caches.append(filled(1_000_000))
    rounds = [[timed(serve, cache, 2000) / 16_000 * 1e6 for cache in caches] for _ in range(ROUNDS)]
    few, many = map(min, zip(*rounds, strict=True))
    return (
        f"Bookkeeping takes {few:.1f} µs a block with 10,000 cached, and {many:.1f} µs with a "
        f"million. It takes {size:.0f} bytes a block, and up to 1,024 more for its token ids."
    )


def narrow_pages(text):
    scoring = SamplingParams(max_tokens=0, return_context_logits=True)
    with LLM(MODEL, dtype="float32") as llm:
        prompt = llm.tokenizer.encode(text[:9000])[:512]
        expected = llm.generate(prompt, scoring).context_logits
    rows = [("pages", "KL to fp32", "prefill 2,048", "decode at 2,048")]
    for dtype in ("auto", "int8"):
        with LLM(MODEL, kv_cache_config={"dtype": dtype}) as llm:
            error = mean_kl(expected, llm.generate(prompt, scoring).context_logits)
            timings = time_prefill(llm, 2048, ROUNDS), time_decode(llm, 2048, 1, 64, ROUNDS)
        rates = (f"{timing.tokens_per_second:,.0f}" for timing in timings)
        rows.append((dtype.replace("auto", "bf16"), f"{error:.5f}", *rates))
    return table(rows)


def trace_rates(path):
    requests = read_records(path, TracedRequest.from_fields)
    sizes = [1 << 20, 1 << 22, 1 << 24, None]
    heading = ("pool, tokens", *(f"{size:,}" if size else "unlimited" for size in sizes))
    return table([heading, ("hit rate", *(f"{hit_rate(requests, size):.1%}" for size in sizes))])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("picture", "clip", "text", "trace"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    args = parser.parse_args()
    parts = (
        f"On {cpu_name()}.",
        restarts(args.picture, args.clip),
        writing_cost(),
        narrow_pages(args.text.read_text()),
        trace_rates(args.trace),
        bookkeeping(),
    )
    publish("cache", "\n\n".join(parts), args.write)


if __name__ == "__main__":
    main()
