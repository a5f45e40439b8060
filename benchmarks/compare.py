"""Runs echoic, llama.cpp and OpenVINO GenAI in turn, and writes the table."""

import argparse
import sys
from pathlib import Path

from echoic.measure.limits import Limits, Work
from echoic.settings.machine import usable_cores

import peers
from cells import CELLS, MODELS, Worker
from report import cpu_name, judged, publish, table

# The ratio to the faster peer that each cell should reach, in the order of CELLS.
TARGETS = {
    "16-bit": (1.05, 1.05, 1.2, 1.4, 1.3),
    "int8": (1.6, 1.3, 1.5, 1.8, 2.2),
    "int4": (1.4, 1.4, 1.5, 1.8, 2.0),
}
ENOUGH_BANDWIDTH = 0.9  # A decode cell that reads this fast is met whatever its ratio.
STILL_IN_THE_RUNNING = 0.8


def race(model, precision, threads, rounds):
    """Every round's results, for each contender. echoic comes first."""
    command = [sys.executable, Path(__file__).with_name("echoic_worker.py"), model, threads]
    command += [precision] * (precision != "16-bit")
    field = [Worker("echoic", "defaults", command), *peers.contenders(model, precision, threads)]
    results = {contender: [] for contender in field}
    try:
        for number in range(1, rounds + 1):
            for contender in field:
                results[contender].append(found := contender.run_round())
                rates = "".join(f"{found[cell]:8.0f}" for cell in CELLS)
                print(
                    f"{number}{rates}  {contender.engine} {precision}: {contender.setting}",
                    flush=True,
                )
            field = [contender for contender in field if may_be_best(contender, results)]
    finally:
        for contender in results:
            contender.close()
    return results


def best(results, engine, cell):
    rates = [
        (r[cell], c.setting) for c, rounds in results.items() if c.engine == engine for r in rounds
    ]
    return max(rates, default=(0, ""))[0]


def may_be_best(contender, results):
    return any(
        found[cell] >= STILL_IN_THE_RUNNING * best(results, contender.engine, cell)
        for found in results[contender]
        for cell in CELLS
    )


def best_limits(rounds):
    return Limits(**{key: max(r["limits"][key] for r in rounds) for key in rounds[0]["limits"]})


def judge(results, precision):
    """Yields each cell's row of the table."""
    own_rounds = next(iter(results.values()))
    limits = best_limits(own_rounds)
    for cell, target in zip(CELLS, TARGETS[precision], strict=True):
        own, *others = (best(results, name, cell) for name in ("echoic", "llama.cpp", "OpenVINO"))
        tokens, work = own_rounds[0]["work"][cell]
        least, limit = limits.least_seconds(Work(**work))
        ratio, share = own / max(others), least * own / tokens
        at_limit = CELLS[cell][2] and limit == "bandwidth" and share >= ENOUGH_BANDWIDTH
        rates = [f"{rate:,.0f}" if rate else "" for rate in (own, *others)]
        yield cell, *rates, judged(ratio, target, at_limit=at_limit), f"{share:.0%} of {limit}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--precisions", nargs="+", default=list(TARGETS), choices=TARGETS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    args = parser.parse_args()

    peers.install()
    features = peers.check_llama_features(args.models[0])
    rows, own_rounds = [("", "tokens/s", "echoic", "llama.cpp", "OpenVINO", "ratio", "limit")], []
    for model in args.models:
        for precision in args.precisions:
            results = race(model, precision, args.threads, args.rounds)
            own_rounds += next(iter(results.values()))
            for number, row in enumerate(judge(results, precision)):
                rows.append((f"{Path(model).name}, {precision}" * (number == 0), *row))

    limits = best_limits(own_rounds)
    method = (
        f"{cpu_name()}, {args.threads} threads, `{own_rounds[0]['kernels']}` kernels, "
        f"best of {args.rounds} rounds. Limits: {limits.bandwidth / 1e9:.0f} GB/s and "
        f"{limits.fma / 1e9:.0f} GFLOP/s of FMA.\nPeers: {peers.versions()}. "
        f"llama.cpp reports {', '.join(features)}."
    )
    if "amx_tile" in peers.cpu_flags():
        method += " The peers use this CPU's AMX units, and echoic does not."
    publish("comparison", f"{method}\n\n{table(rows, labels=2)}", args.write)


if __name__ == "__main__":
    main()
