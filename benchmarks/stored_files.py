"""Compares start-up, memory and error with llama.cpp's, on its own GGUF files."""

import argparse
import json
import re
import statistics
import sys
import tempfile
from pathlib import Path

from targets import ECHOIC, seconds_to_first_output

from echoic import LLM, SamplingParams
from echoic.measure.accuracy import mean_kl
from echoic.measure.speed import time_decode
from echoic.settings.machine import usable_cores

import peers
from cells import MODELS, SHALLOW
from report import cpu_name, judged, publish, table

LARGE, TYPES = "HuggingFaceTB/SmolLM2-1.7B-Instruct", ("q4_k_m", "q8_0")
PROMPT, OUTPUT, CHUNKS = 512, 32, 8
TOOLS = ("batched-bench", "quantize", "completion", "perplexity")
THREADS = usable_cores()
PEAK = (
    "import sys; from echoic import LLM; from echoic.measure.limits import peak_memory\n"
    "LLM(sys.argv[1]).generate('x'); print(peak_memory())"
)


def their_round(path, flash):
    command = (peers.LLAMA_BIN / "llama-batched-bench", "-m", path, "-fa", flash, "-c", 2048)
    command += ("-t", THREADS, "-tb", THREADS, "--output-format", "jsonl")

    def rows(*sizes):
        lines = peers.run(*command, *sizes).splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    (long,) = rows("-npp", PROMPT, "-ntg", 1, "-npl", 1)
    (decoded,) = rows("-npp", SHALLOW, "-ntg", OUTPUT, "-npl", 1)
    return long["speed_pp"], decoded["speed_tg"]


def decode(llm):
    return time_decode(llm, SHALLOW, 1, OUTPUT, 1).tokens_per_second


def saved_speed(path, folder, rounds):
    with LLM(path) as llm:
        llm.save(folder)
        with LLM(folder) as saved:
            pairs = [decode(saved) / decode(llm) for _ in range(3 * rounds)]
    return "decode when saved, over the file's", judged(statistics.median(pairs), 0.97)


def start_up(path, folder, rounds):
    peer = (peers.LLAMA_BIN / "llama-completion", "-m", path, "-p", "Three fruits are", "-n", 2)
    peer += ("-t", THREADS, "-c", 512, "-no-cnv", "--no-display-prompt", "--no-warmup")
    own = ("Three fruits are", "--raw", "--max-tokens", 2)
    commands = peer, (ECHOIC, "generate", path, *own), (ECHOIC, "generate", folder, *own)
    times = [[seconds_to_first_output(*own) for own in commands] for _ in range(2 * rounds)]
    theirs, *ours = map(min, zip(*times, strict=True))
    for name, own, target in zip(("the file", "a saved folder"), ours, (2, 1.2), strict=True):
        ratio = judged(own / theirs, target, most=True)
        yield f"first token from {name}, over llama.cpp", f"{own:.2f} / {theirs:.2f} s = {ratio}"
    peak = int(peers.run(sys.executable, "-c", PEAK, path))
    yield "peak memory, over the file", judged(peak / path.stat().st_size, 1.15, most=True)


def accuracy(path, text, scratch):
    """Both on the positions that llama.cpp's tool scores: the second half of each chunk."""
    decoded, base = scratch / "decoded.gguf", scratch / "logits"
    peers.run(peers.LLAMA_BIN / "llama-quantize", "--allow-requantize", path, decoded, "f32")
    tool = (peers.LLAMA_BIN / "llama-perplexity", "-f", text, "-c", PROMPT, "--chunks", CHUNKS)
    tool += ("--kl-divergence-base", base)
    peers.run(*tool, "-m", decoded, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    output = peers.run(*tool, "-m", path, "--kl-divergence")
    theirs = float(re.search(r"Mean +KLD: +([\d.]+)", output)[1])
    scoring, errors = SamplingParams(max_tokens=0, return_context_logits=True), []
    with LLM(path) as llm, LLM(path, dtype="float32") as exact:
        tokens = llm.tokenizer.encode(text.read_text())
        for first in range(0, CHUNKS * PROMPT, PROMPT):
            outputs = (
                own.generate(tokens[first : first + PROMPT], scoring) for own in (exact, llm)
            )
            errors.append(mean_kl(*(own.context_logits[PROMPT // 2 : -1] for own in outputs)))
    ours = statistics.mean(errors)
    yield "KL to the decoded weights (135M)", judged(ours, 0.005, most=True, unit=".5f")
    ratio = judged(ours / theirs, 1.25, most=True)
    yield "the same, over llama.cpp's", f"{ours:.5f} / {theirs:.5f} = {ratio}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="prose, of 4,096 tokens or more")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    args = parser.parse_args()
    peers.install_llama_cpp([f"llama-{name}" for name in TOOLS])
    columns = []
    for kind in TYPES:
        path = peers.converted(LARGE, kind)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "saved"
            rows = [saved_speed(path, folder, args.rounds), *start_up(path, folder, args.rounds)]
            rows += accuracy(peers.converted(MODELS[0], kind), args.text, Path(scratch))
        columns.append(rows)
    rows = [(first[0][0], *(own for _, own in first)) for first in zip(*columns, strict=True)]
    text = table([("", *map(str.upper, TYPES)), *rows])
    publish("stored files", f"{cpu_name()}, {THREADS} threads.\n\n{text}", args.write)


if __name__ == "__main__":
    main()
