"""Times a batch job on Ray, and replays a trace through the router.

Run the job under tests/isolated.sh with HF_HUB_OFFLINE=1, once the model is downloaded.
"""

import argparse
import heapq
import json
import random
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from echoic.cluster.routing import PrefixRouter
from echoic.inputs.text_files import read_records
from echoic.measure.trace import TRACE_BLOCK, SimulatedCache, TracedRequest, hit_rate

from cells import MODELS
from report import cpu_name, judged, publish, table

ROWS, PROMPT_TOKENS = 96, 512
POOL_TOKENS = 1 << 20
PREFILL_RATE, DECODE_RATE = 10_000, 30  # Tokens a second, which set how long a request is open.


def job():
    with TemporaryDirectory() as name:
        folder, numbers = Path(name), count()

        def start(rows, *flags):
            source = folder / f"{next(numbers)}.jsonl"
            prompts = [random.choices(range(100, 20_000), k=PROMPT_TOKENS) for _ in range(rows)]
            source.write_text("".join(json.dumps({"prompt_token_ids": p}) + "\n" for p in prompts))
            files = "--input", source, "--output", source.with_suffix(".out")
            options = "--max-tokens", "4", "--num-threads", "1", *flags
            return subprocess.Popen(
                [sys.executable, "-m", "echoic", "generate", MODELS[0], *files, *options]
            )

        def seconds(processes):
            started = time.perf_counter()
            if any([process.wait() for process in processes]):  # noqa: C419
                sys.exit("a job has failed")
            return time.perf_counter() - started

        times = {
            "one replica": seconds([start(ROWS, "--replicas", "1")]),
            "two replicas": seconds([start(ROWS, "--replicas", "2")]),
            "two plain processes": seconds([start(ROWS // 2) for _ in range(2)]),
        }
    rows = [("one thread each", "seconds", "prompt tokens a second", "times one replica")]
    for name, spent in times.items():
        ratio = times["one replica"] / spent
        shown = judged(ratio, 1.5) if name == "two replicas" else f"{ratio:.2f}"
        rows.append((name, f"{spent:.0f}", f"{ROWS * PROMPT_TOKENS / spent:.0f}", shown))
    return f"On {cpu_name()}.\n\n{table(rows)}"


def replay(arrivals, replicas, by_prefix):
    """The hit rate, and the highest load over the mean, by requests or by computed tokens."""
    names, blocks = range(replicas), POOL_TOKENS // TRACE_BLOCK
    router, caches = PrefixRouter(), [SimulatedCache(blocks) for _ in names]
    for name in names:
        router.set_capacity(name, blocks)
    served, computed, open_until = [0] * replicas, [0] * replicas, []
    for number, (moment, outputs, request) in enumerate(arrivals):
        while open_until and open_until[0][0] <= moment:
            router.finish(heapq.heappop(open_until)[1])
        chosen = router.start(request.blocks, names) if by_prefix else number % replicas
        missed = request.length - caches[chosen].serve(request)
        served[chosen] += 1
        computed[chosen] += missed
        heapq.heappush(open_until, (moment + missed / PREFILL_RATE + outputs / DECODE_RATE, chosen))
    rate = 1 - sum(computed) / sum(request.length for *_, request in arrivals)
    return rate, max(max(load) * replicas / sum(load) for load in (served, computed))


def routing(path):
    arrivals = read_records(
        path, lambda f: (f["timestamp"] / 1000, f["output_length"], TracedRequest.from_fields(f))
    )
    rows = [
        ("replicas", "routing", "hit rate", "share of one cache's", "highest load over the mean")
    ]
    for replicas in (8, 64):
        whole = hit_rate([request for *_, request in arrivals], replicas * POOL_TOKENS)
        rate, load = replay(arrivals, replicas, True)
        load = judged(load, 1.5, most=True)
        rows.append((replicas, "by prefix", f"{rate:.1%}", judged(rate / whole, 0.85), load))
        rate, load = replay(arrivals, replicas, False)
        rows.append((replicas, "round-robin", f"{rate:.1%}", f"{rate / whole:.2f}", f"{load:.2f}"))
    return table(rows, labels=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["job", "routing"])
    parser.add_argument("--trace", type=Path, help="Mooncake's of conversations, for routing")
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    args = parser.parse_args()
    publish(
        f"cluster {args.part}", job() if args.part == "job" else routing(args.trace), args.write
    )


if __name__ == "__main__":
    main()
