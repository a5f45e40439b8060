"""Sends abusive requests beside a steady client, and times loads of ten times the usual size."""

import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from huggingface_hub import snapshot_download
from serving import MODEL, get

from echoic import LLM, SamplingParams

from report import cpu_name, judged, publish, table, timed

ECHOIC = sys.executable, "-m", "echoic"
CAP_MB, MOST_GROWTH_MB, SLOWEST_SECONDS = 4000, 200, 1
PROSE = (Path(__file__).parents[1] / "examples/tides.txt").read_text()
HELLO = [{"role": "user", "content": "a"}]
CHAT, COMPLETION = "chat/completions", "completions"


def prose(size):
    return (PROSE * (size // len(PROSE) + 1))[:size]


def logprobs(count):
    asked = {"n": 128, "logprobs": True, "top_logprobs": 100, "max_tokens": count}
    return {"messages": HELLO, "ignore_eos": True} | asked


def schema(name):
    keys = {f"{name}{number}": {} for number in range(11_000)}
    return {"prompt": "a", "json_schema": {"type": "object", "properties": keys}}


def cases():
    """Each has its route, its bodies, and the seconds after which the clients hang up."""
    end = {"truncate_prompt_tokens": 16, "max_tokens": 1}
    return {
        "10 MB of prose, one layer": (COMPLETION, [{"prompt": prose(10**7)}], None),
        "4 MB, truncated to 16 tokens": (COMPLETION, [{"prompt": prose(4 * 10**6)} | end], None),
        "100,000 messages": (CHAT, [{"messages": HELLO * 100_000}], None),
        "400,000 messages": (CHAT, [{"messages": HELLO * 400_000}], None),
        "10 million token ids": (COMPLETION, [{"prompt": [1] * 10**7}], None),
        "2 million token ids": (COMPLETION, [{"prompt": [999] * 2 * 10**6}], None),
        "128 choices, 64 tokens, 100 logprobs": (CHAT, [logprobs(64)], None),
        "the same with 8,000 tokens": (CHAT, [logprobs(8000)], None),
        "the same with 38, just allowed": (CHAT, [logprobs(38)], None),
        "that again, one layer": (CHAT, [logprobs(38)], None),
        "6,000 tokens": (COMPLETION, [{"prompt": list(range(6000)), "max_tokens": 1}], None),
        "a schema of 11,000 keys": (COMPLETION, [schema("a")], None),
        "four of those, abandoned": (COMPLETION, list(map(schema, "abcd")), 1.5),
        "65 stop strings": (COMPLETION, [{"prompt": "a", "stop": ["a"] * 65}], None),
        "1,025 prompts": (COMPLETION, [{"prompt": ["a"] * 1025}], None),
    }


def one_layer_model(folder):
    source = snapshot_download(MODEL, allow_patterns=["*.json"])
    for path in Path(source).glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    small = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
    small |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 2**17}
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | small))
    return folder


def megabytes(pid):
    """Resident now, with the process's children."""
    with suppress(OSError, TypeError):
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        children = [child for own in lists for child in own.read_text().split()]
        own = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
        return int(own) * 1024 / 1e6 + sum(map(megabytes, children))
    return 0


@contextmanager
def server(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*ECHOIC, "serve", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while not get(port, "/health"):
                assert process.poll() is None, command
                time.sleep(0.1)
            yield process, port
        finally:
            process.kill()


def send(port, route, data, patience=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=patience)
    connection.request("POST", f"/v1/{route}", data, {"Content-Type": "application/json"})
    try:
        return connection.getresponse()
    except TimeoutError:
        return connection.close()


def slowest_token(port):
    """Of one reply under a grammar. With logprobs, every token has its event."""
    body = {"prompt": "Hi there", "max_tokens": 16, "regex": "[a-z ]{999}", "logprobs": 0}
    last, slowest = time.perf_counter(), 0
    for line in (reply := send(port, COMPLETION, json.dumps(body | {"stream": True}))):
        if line.startswith(b"data: {"):
            slowest, last = max(slowest, time.perf_counter() - last), time.perf_counter()
    assert reply.status == 200
    return slowest


def outcome(port, route, data, patience):
    if not (reply := send(port, route, data, patience)):
        return "hung up"
    text = reply.read()
    if reply.status == 200:
        return "200"
    limit = re.search(
        r"(limit of|context length is) [\d,]*\d( s\b)?", json.loads(text)["error"]["message"]
    )
    return f"{reply.status}, {limit[0] if limit else f'**names no limit**: {text[:300]}'}"


def withstand(model, route, bodies, patience):
    data = [json.dumps(body, separators=(",", ":")).encode() for body in bodies]
    with server(*model) as (process, port), ThreadPoolExecutor(8) as threads:
        slowest_token(port)
        before, ends = megabytes(process.pid), []

        def peak():
            most = 0
            while not ends or time.monotonic() < ends[0]:
                if (most := max(most, megabytes(process.pid))) > CAP_MB:
                    process.kill()
                time.sleep(0.01)
            return most

        watch, slowest = threads.submit(peak), 0
        replies = [threads.submit(outcome, port, route, own, patience) for own in data]
        try:
            while not watch.done():
                slowest = max(slowest, slowest_token(port))
                if not ends and all(own.done() for own in replies):
                    ends.append(time.monotonic() + 1)  # For work that outlives its client.
        finally:
            ends.append(0)
        growth = judged(watch.result() - before, MOST_GROWTH_MB, most=True, unit=".0f")
        return replies[0].result(), judged(slowest, SLOWEST_SECONDS, most=True), growth


def batch_job(model, rows):
    """Seconds and peak megabytes of the whole command."""
    source = model / "rows.jsonl"
    lines = (json.dumps({"prompt": f"{row} {prose(200)}"}) for row in range(rows))
    source.write_text("\n".join(lines))
    command = [*ECHOIC, "generate", model, "--load-format", "dummy", "--max-tokens", "1"]
    command += "--input", source, "--output", model / "out.jsonl", "--overwrite"
    started = time.perf_counter()
    with subprocess.Popen([*command, "--kv-cache-max-tokens", "32768"]) as process:
        peak = 0
        while process.poll() is None:
            peak = max(peak, megabytes(process.pid))
            time.sleep(0.05)
    assert process.returncode == 0
    return time.perf_counter() - started, peak


def scaling(model):
    """A window keeps attention linear, so that only the engine's own costs can grow faster."""
    one, window = SamplingParams(max_tokens=1), {"max_attention_window": [256]}
    with LLM(model, load_format="dummy", kv_cache_config=window) as llm:

        def generate(prompts):
            llm.reset_prefix_cache()
            return timed(llm.generate, prompts, one, use_tqdm=False)

        def abort(count):
            long = SamplingParams(max_tokens=9999, ignore_eos=True)
            outputs = [llm.generate_async([n % 999, n // 999], long) for n in range(count)]
            started = time.perf_counter()
            for output in reversed(outputs):
                output.abort()
            for output in outputs:
                output.result()
            return time.perf_counter() - started

        loads = {
            "a prompt of 50,000 characters, s": lambda times: generate(prose(50_000 * times)),
            "a queue of 2,000, s": lambda times: generate(list(map(str, range(2000 * times)))),
            "aborting 2,000, the newest first, s": lambda times: abort(2000 * times),
        }
        found = {
            name: [min(load(times) for _ in range(3)) for times in (1, 10)]
            for name, load in loads.items()
        }
    jobs = batch_job(model, 2000), batch_job(model, 20_000)
    found["a batch job of 2,000 rows, s"], found["its peak, MB"] = zip(*jobs, strict=True)
    rows = [(name, f"{a:,.2f}", f"{b:,.2f}", f"{b / a:.1f}") for name, (a, b) in found.items()]
    return table([("", "usual", "ten times that", "ratio"), *rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    options = parser.parse_args()
    rows = [("request", "reply", "slowest token, s", "growth, MB")]
    with tempfile.TemporaryDirectory() as folder:
        small = one_layer_model(Path(folder))
        for name, case in cases().items():
            model = (small, "--load-format", "dummy") if "one layer" in name else (MODEL,)
            rows.append((name, *withstand(model, *case)))
            print(rows[-1], flush=True)
        machine = f"On {len(os.sched_getaffinity(0))} cores of {cpu_name()}."
        publish("abuse", f"{machine}\n\n{table(rows)}\n\n{scaling(small)}", options.write)


if __name__ == "__main__":
    main()
