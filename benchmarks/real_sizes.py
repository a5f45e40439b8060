"""Races llama.cpp and ik_llama.cpp at real sizes: on their own GGUF files, and in int8 and int4."""

import argparse
import re
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import astuple, replace
from pathlib import Path

import hybrids
import shapes
from stored_files import LARGE, THREADS

from echoic import LLM, SamplingParams
from echoic.llm import client_of
from echoic.measure.accuracy import mean_kl
from echoic.measure.limits import Limits, Work
from echoic.measure.speed import random_prompt, time_decode, time_prefill

import peers
from chart import write_chart
from report import cpu_name, judged, publish, table, timed

DEEP, OUTPUT, SCORED, ENOUGH = 16_384, 32, 256, 0.9
# A cell's prompt length and streams, and its targets on the peers' file and in our own format.
SHALLOW = {
    "prefill": (512, 1, 1.25, 1.75),
    "decode": (32, 1, 1.15, 1.3),
    "8 streams": (32, 8, 1.5, 1.75),
}
AT_DEPTH = dict.fromkeys(("prefill 16,384", "decode at 16,384"), (DEEP, 1, 1.75, 2))
SHAPES = {
    "Qwen3-30B-A3B, 4 layers": ("qwen3moe", (4, 2048, 32, 4, 768, 128)),
    "Qwen3-0.6B, 6 layers": ("qwen3", (6, 1024, 16, 8, 3072)),
}
ROWS = [
    ("SmolLM2-1.7B", "q8_0", SHALLOW),
    ("SmolLM2-1.7B", "q4_k_m", SHALLOW),
    ("Qwen3-30B-A3B, 4 layers", "q4_k_m", SHALLOW),
    ("Qwen3-0.6B, 6 layers", "q8_0", AT_DEPTH),
    ("Qwen3.5-0.8B", "q8_0", SHALLOW),
]


def files(name, kind, hybrid):
    """The file in bf16, and as llama.cpp quantizes it."""
    if name == "SmolLM2-1.7B":
        return peers.converted(LARGE, "bf16"), peers.converted(LARGE, kind)
    if name not in SHAPES:
        source = hybrids.random_model(hybrid, kind="bf16")
    elif not (source := peers.HOME / "models" / f"{SHAPES[name][0]}.gguf").exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        architecture, sizes = SHAPES[name]
        shapes.write(partial := source.with_suffix(".partial"), architecture, *shapes.qwen3(*sizes))
        partial.rename(source)
    if not (path := source.with_suffix(f".{kind}.gguf")).exists():
        peers.run(peers.LLAMA_BIN / "llama-quantize", source, path.with_suffix(".partial"), kind)
        path.with_suffix(".partial").rename(path)
    return source, path


def peer_round(binaries, path, flags, cells):
    """Leaves out the cells that it cannot run."""
    found = {}
    for streams in sorted({own[1] for own in cells.values()}):
        lengths = sorted({own[0] for own in cells.values() if own[1] == streams})
        command = [
            binaries / "llama-batched-bench",
            "-m",
            path,
            *flags,
            "-t",
            THREADS,
            "-tb",
            THREADS,
        ]
        command += "-npp", ",".join(map(str, lengths)), "-ntg", OUTPUT, "-npl", streams
        command += "-c", streams * (lengths[-1] + 480)
        with tempfile.TemporaryDirectory() as folder:  # The fork leaves a log behind.
            done = subprocess.run(
                list(map(str, command)), capture_output=True, cwd=folder, env=peers.ENV
            )
        for line in re.findall(rb"^\|[\d .|]+\|$", done.stdout + done.stderr, re.MULTILINE):
            length, _, _, _, _, prefill, _, decode, *_ = map(float, line.split(b"|")[1:-1])
            own = [cell for cell, sizes in cells.items() if sizes[:2] == (length, streams)]
            found |= {cell: prefill if "prefill" in cell else decode for cell in own}
    return found


def own_round(llm, cells):
    """For each cell its rate, and the work of a token."""
    if cells is not AT_DEPTH:
        timings = [time_prefill(llm, 512, 1), *(time_decode(llm, 32, n, OUTPUT, 1) for n in (1, 8))]
        return {
            c: (t.tokens_per_second, t.work, t.tokens) for c, t in zip(cells, timings, strict=True)
        }
    prompt, (prefill, decode) = random_prompt(llm, DEEP), cells
    llm.reset_prefix_cache()
    counts = [SamplingParams(max_tokens=n, ignore_eos=True) for n in (1, OUTPUT)]
    first, rest = (timed(llm.generate, prompt, own) for own in counts)
    return {
        prefill: (DEEP / first, Work.of(llm, 0, DEEP, 1, 1), DEEP),
        decode: (OUTPUT / rest, Work.of(llm, DEEP - 1, DEEP - 1 + OUTPUT, 1, OUTPUT), OUTPUT),
    }


def errors(source, engines, text):
    """The mean KL of each from the source in float32. Random weights get random tokens."""
    scoring = SamplingParams(max_tokens=0, return_context_logits=True)
    with LLM(source, dtype="float32", skip_tokenizer_init=not text) as exact:
        tokens = exact.tokenizer.encode(text)[:SCORED] if text else random_prompt(exact, SCORED)
        expected = exact.generate(tokens, scoring).context_logits
    return [mean_kl(expected, llm.generate(tokens, scoring).context_logits) for llm in engines]


def race(name, kind, cells, options, ratios):
    """Yields the table's rows, and adds the chart's bars to `ratios`."""
    source, path = files(name, kind, options.hybrid)
    own_format, text = "int8" if kind == "q8_0" else "int4", options.text.read_text()[:9999]
    field = {
        (peer, flash, *more): (binaries, path, ["-fa", flash, *more], cells)
        for peer, binaries, more in (
            ("llama.cpp", peers.LLAMA_BIN, []),
            ("ik", peers.IK_BIN, []),
            ("ik", peers.IK_BIN, ["-rtr"]),  # Repacking helps some types and slows others.
        )
        for flash in ("on", "off")
    }
    theirs, ours, readings = {}, [{}, {}], [[], []]
    with ExitStack() as stack:
        engines = [
            stack.enter_context(LLM(file, quantization=own, skip_tokenizer_init=True))
            for file, own in ((path, None), (source, own_format))
        ]
        divergences = errors(source, engines, text * (name == "SmolLM2-1.7B"))
        for _ in range(1 if cells is AT_DEPTH else options.rounds):
            for llm, best, read in zip(engines, ours, readings, strict=True):
                for cell, found in own_round(llm, cells).items():
                    best[cell] = max(found, best.get(cell, found), key=lambda own: own[0])
                read += [Limits.measure(llm) for _ in range(3)]
            time.sleep(0.1)
            for (peer, *flags), arguments in field.items():
                print(name, kind, peer, *flags, rates := peer_round(*arguments), flush=True)
                for cell, rate in rates.items():
                    theirs[peer, cell] = max(rate, theirs.get((peer, cell), 0))
    # A low reading of a limit would flatter the shares.
    bandwidth = max(own.bandwidth for read in readings for own in read)
    peaks = (Limits(*map(max, *map(astuple, read))) for read in readings)
    limits = [replace(own, bandwidth=bandwidth) for own in peaks]
    for number, (cell, (_, _, *targets)) in enumerate(cells.items()):
        rates = [theirs.get((peer, cell), 0) for peer in ("llama.cpp", "ik")]
        row = [f"{name}, {kind.upper()} and {own_format}" * (number == 0), cell]
        row += [f"{rate:,.1f}" if rate else "cannot run it" for rate in rates]
        for best, limit, target in zip(ours, limits, targets, strict=True):
            rate, work, tokens = best[cell]
            least, which = limit.least_seconds(work)
            ratio, share = rate / max(rates), least * rate / tokens
            verdict = judged(ratio, target, at_limit=share >= ENOUGH)
            row.append(f"{rate:,.1f} = {verdict}, {share:.0%} of {which}")
            if cells is SHALLOW:
                ratios.setdefault(f"{name}, {kind.upper()}", {}).setdefault(cell, []).append(ratio)
        yield row
    sizes = [client_of(llm).info.cost.weight_bytes / 1e6 for llm in engines]
    facts = [f"{size:,.0f} MB, KL {kl:.4f}" for size, kl in zip(sizes, divergences, strict=True)]
    yield ["", "size and error", "", "", *facts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, default=Path(__file__).parents[1] / "examples/tides.txt"
    )
    parser.add_argument(
        "--hybrid", type=Path, help="a folder with Qwen3.5-0.8B's config and template"
    )
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    options = parser.parse_args()
    peers.install_llama_cpp(["llama-batched-bench", "llama-quantize"])
    peers.install_ik_llama_cpp()
    rows = [
        (
            "",
            "tokens/s",
            "llama.cpp",
            "ik_llama.cpp",
            "echoic, on their file",
            "echoic, int8 or int4",
        )
    ]
    ratios = {}
    for row in ROWS if options.hybrid else ROWS[:-1]:
        rows += race(*row, options, ratios)
        print(table(rows, labels=2), flush=True)
    publish(
        "real sizes", f"{cpu_name()}, {THREADS} threads.\n\n{table(rows, labels=2)}", options.write
    )
    if options.write:
        write_chart("Speed as a multiple of the faster of llama.cpp and ik_llama.cpp", ratios)


if __name__ == "__main__":
    main()
