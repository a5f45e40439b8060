"""Measures the targets for speed and memory that are not in the comparison's table."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from echoic import LLM, SamplingParams
from echoic.backends.cpu.limits import measure_bandwidth
from echoic.measure.speed import random_prompt, time_decode, time_prefill

import peers
from cells import MODELS, SHALLOW
from report import cpu_name, judged, publish, table

MODEL = MODELS[0]
ECHOIC = Path(sys.executable).with_name("echoic")
LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
LARGE = {
    "Llama-3.2-1B": (
        {
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "tie_word_embeddings": True,
        },
        None,
    ),
    "Llama-3.1-8B": ({"intermediate_size": 14336}, "int8"),
}


def at_most(name, value, target, unit):
    return name, judged(value, target, most=True, unit=unit)


def at_least(name, value, target, unit):
    return name, judged(value, target, unit=unit)


def bench(model, *flags):
    """In a process of its own, so that the peak memory is its own."""
    return json.loads(subprocess.check_output([ECHOIC, "bench", model, "--json", *flags]))


def median_ratio(first, second, pairs=9):
    return statistics.median(first() / second() for _ in range(pairs))


def bandwidth_share(model, **settings):
    """A shared machine's bandwidth jumps about, so each run has a reading of its own."""
    with LLM(model, **settings) as llm:
        shares = []
        for _ in range(7):
            timing = time_decode(llm, SHALLOW, 1, 16, 1)
            shares.append(
                timing.work.bytes_read
                / timing.seconds[0]
                / measure_bandwidth(llm.kernels, llm.num_threads)
            )
    return statistics.median(shares)


def limits():
    for model in MODELS:
        report, name = (
            bench(model, "--prefill", "512", "--repeats", "5"),
            Path(model).name,
        )
        (prefill,) = report["results"]
        yield at_least(f"{name}: decode, share of bandwidth", bandwidth_share(model), 0.75, ".0%")
        yield at_least(
            f"{name}: prefill, share of peak arithmetic", prefill["share_of_limit"], 0.6, ".0%"
        )
        allowed = 1.2 * report["weight_bytes"] / 1e6 + 150
        yield at_most(
            f"{name}: MB while loading", report["load_peak_memory_bytes"] / 1e6, allowed, ".0f"
        )


def large_models():
    for name, (config, quantization) in LARGE.items():
        flags = [f"--quantization={quantization}"] * bool(quantization)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(LLAMA_3 | config))
            report = bench(folder, "--load-format=dummy", "--depth=0", "--output-tokens=16", *flags)
            share = bandwidth_share(folder, load_format="dummy", quantization=quantization)
        (decode,) = report["results"]
        name = f"{name}, {report['weights']}"
        rate = f"{decode['tokens_per_second']:.1f} tokens/s"
        yield f"{name}: decode", rate
        yield at_least(f"{name}: decode, share of bandwidth", share, 0.85, ".0%")
        memory = report["peak_memory_bytes"] / report["weight_bytes"]
        yield at_most(f"{name}: peak memory over weights", memory, 1.15, ".2f")
        yield f"{name}: seconds to generate and pack", f"{report['load_seconds']:.1f}"


def step_times(llm, streams, **sampling):
    """The median seconds of a decode step: between two forward passes, and inside one."""
    prompts = [random_prompt(llm, 1) for _ in range(streams)]
    llm.get_stats()
    params = SamplingParams(max_tokens=48, ignore_eos=True, **sampling)
    llm.generate(prompts, params, use_tqdm=False)
    steps = llm.get_stats()
    outside = statistics.median(step["iterLatencyMS"] - step["modelLatencyMS"] for step in steps)
    return outside / 1000, statistics.median(step["modelLatencyMS"] for step in steps) / 1000


def overheads():
    for quantization in (None, "int4"):
        with LLM(MODEL, quantization=quantization) as llm:
            name = quantization or "16-bit"
            for streams in (1, 64):
                outside, inside = step_times(llm, streams)
                what = f"{name}: share of a step outside the model, batch of {streams}"
                yield at_most(what, outside / (outside + inside), 0.05, ".1%")
            greedy = step_times(llm, 1)
            added = step_times(llm, 1, temperature=0.8, top_p=0.95)[0] - greedy[0]
            yield at_most(
                f"{name}: temperature and top-p, added to a step", added / sum(greedy), 0.05, ".1%"
            )

            prompt = random_prompt(llm, 2048)

            def seconds(tokens, llm=llm, prompt=prompt):
                started = time.perf_counter()
                llm.generate(prompt, SamplingParams(max_tokens=tokens, ignore_eos=True))
                return (time.perf_counter() - started) / tokens

            seconds(1)
            steps = median_ratio(lambda: seconds(1), lambda: seconds(32))
            yield at_most(f"{name}: first token of 2,048 cached, in decode steps", steps, 2, ".2f")


def seconds_to_first_output(*command):
    started = time.perf_counter()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(part) for part in command], env=peers.ENV, **pipes) as process:
        while (byte := process.stdout.read(1)).isspace():
            pass
        seconds = time.perf_counter() - started
        process.communicate()
    assert byte
    return seconds


def start_up():
    peers.install()
    question = "Name three fruits."
    with LLM(MODEL) as llm:
        prompt, threads = (
            llm.apply_chat_template([{"role": "user", "content": question}]),
            llm.num_threads,
        )
    peer = (
        peers.LLAMA_BIN / "llama-completion",
        "-m",
        peers.converted(MODEL, "bf16"),
        "-p",
        prompt,
    )
    peer += ("-n", 4, "-t", threads, "-c", 512, "-no-cnv", "--no-display-prompt", "--no-warmup")
    own = (ECHOIC, "generate", MODEL, question, "--max-tokens", 4)
    pairs = [(seconds_to_first_output(*own), seconds_to_first_output(*peer)) for _ in range(7)]
    ours, theirs = map(min, zip(*pairs, strict=True))
    yield "start to first token", f"{ours:.2f} s"
    yield at_most("start to first token, over llama.cpp's", ours / theirs, 3, ".2f")


def crowding():
    def rate(llm):
        decode = time_decode(llm, SHALLOW, 1, 48, 3).tokens_per_second
        return decode, time_prefill(llm, 512, 3).tokens_per_second

    with LLM(MODEL) as llm, LLM(MODEL, num_threads=2 * llm.num_threads) as doubled:
        alone, cases = rate(llm), {"twice the threads": rate(doubled)}
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                cases["a busy neighbour"] = rate(llm)
            finally:
                neighbour.kill()
        for case, rates in cases.items():
            for name, crowded, full in zip(("decode", "prefill"), rates, alone, strict=True):
                yield at_least(
                    f"{name} with {case}, share of full speed", crowded / full, 0.5, ".0%"
                )
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(2)
        yield at_most("idle, share of one core", (time.process_time() - before) / 2, 0.001, ".1%")


GROUPS = {group.__name__: group for group in (limits, large_models, overheads, start_up, crowding)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    args = parser.parse_args()
    rows = [("", "measured"), *(row for group in args.only for row in GROUPS[group]())]
    publish("targets", f"{cpu_name()}.\n\n{table(rows)}", args.write)


if __name__ == "__main__":
    main()
