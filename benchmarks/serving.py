"""Times the server beside the Python API and `llama-server`, and soaks it."""

import argparse
import asyncio
import json
import random
import re
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from echoic import LLM, SamplingParams

import peers
from cells import MODELS
from report import cpu_name, judged, publish, table

MODEL = MODELS[0]
CLIENTS, OUTPUT_TOKENS, SYSTEM_TOKENS, ROUNDS = 16, 128, 1000, 5
# Slots, flash attention, and whether the slots share one cache.
LLAMA_CANDIDATES = (
    (16, "off", "-no-kvu"),
    (16, "on", "-no-kvu"),
    (16, "on", "-kvu"),
    (8, "off", "-no-kvu"),
)


@contextmanager
def running(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [str(part) for part in (*command, "--port", port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(arguments, env=peers.ENV, **quiet) as process:
        try:
            while not get(port, "/health"):
                if process.poll() is not None:
                    sys.exit(f"{' '.join(arguments)} has failed")
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def echoic_server(*flags):
    return running(sys.executable, "-m", "echoic", "serve", MODEL, *flags)


def get(port, path):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}{path}") as reply:
        return reply.read().decode()


async def post(port, route, body, patience=None):
    """A client that costs little: it reads all that comes as it comes, and parses it at the end."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body)
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    writer.write((head + data).encode())
    try:
        reply = await asyncio.wait_for(reader.read(), patience)
    finally:
        writer.close()
    assert reply.startswith(b"HTTP/1.1 200"), reply[:999]
    return (
        reply.count(b"data: {")
        if body.get("stream")
        else json.loads(reply.partition(b"\r\n\r\n")[2])
    )


async def in_turn(jobs, clients):
    """The results of coroutine functions, of which `clients` run at a time."""
    turns = asyncio.Semaphore(clients)

    async def run(job):
        async with turns:
            return await job()

    return await asyncio.gather(*map(run, jobs))


def overhead():
    rows = [
        (
            "streams",
            "Python API",
            "server",
            "its share",
            "streaming",
            "streaming's share",
            "client's CPU",
        )
    ]
    sampling = {"max_tokens": 2 * OUTPUT_TOKENS, "ignore_eos": True, "temperature": 0}
    with LLM(MODEL) as llm, echoic_server() as port:

        def measure(streams, stream):
            prompts = [random.choices(range(100, 20_000), k=8) for _ in range(streams)]
            bodies = [sampling | {"prompt": prompt, "stream": stream} for prompt in prompts]
            started, used = time.perf_counter(), time.process_time()
            if stream is None:
                llm.generate(prompts, SamplingParams(**sampling), use_tqdm=False)
            else:
                asyncio.run(
                    in_turn([lambda b=b: post(port, "completions", b) for b in bodies], streams)
                )
            seconds = time.perf_counter() - started
            return streams * sampling["max_tokens"] / seconds, (
                time.process_time() - used
            ) / seconds

        for streams in (1, CLIENTS):
            rounds = [[measure(streams, way) for way in (None, False, True)] for _ in range(ROUNDS)]
            (api, _), (whole, _), (streamed, cpu) = map(max, zip(*rounds, strict=True))
            plain = f"{whole:,.0f}", judged(whole / api, 0.9)
            streaming = f"{streamed:,.0f}", judged(streamed / api, 0.8), f"{cpu:.1%} of a core"
            rows.append((streams, f"{api:,.0f}", *plain, *streaming))
    return table(rows)


def system_prompt(chats):
    with LLM(MODEL) as llm:
        text = "You are a helpful assistant. People have asked you things like these. "
        text += " ".join(turns[0] for turns in reversed(chats))
        return llm.tokenizer.decode(llm.tokenizer.encode(text)[:SYSTEM_TOKENS])


async def ask(port, messages, **more):
    body = {"messages": messages, "max_tokens": OUTPUT_TOKENS, "temperature": 0} | more
    return (await post(port, "chat/completions", body))["choices"][0]["message"]["content"]


def converse(port, system, chats, patience=None, **fields):
    """Requests a second, and each request with its reply."""
    answered = []

    async def chat(turns):
        messages = [{"role": "system", "content": system}]
        for turn in turns:
            messages = [*messages, {"role": "user", "content": turn}]
            answered.append((messages, await ask(port, messages, **fields)))
            messages = [*messages, {"role": "assistant", "content": answered[-1][1]}]

    started = time.perf_counter()
    jobs = [lambda turns=turns: chat(turns) for turns in chats]
    asyncio.run(asyncio.wait_for(in_turn(jobs, CLIENTS), patience))
    return len(answered) / (time.perf_counter() - started), answered


def differing(port, answered, cold):
    """Of a sample, sent again alone. `cold(number)` has the fields that avoid the cache."""
    sample = answered[:: max(1, len(answered) // 10)]
    count = sum(
        asyncio.run(ask(port, m, **cold(n))) != reply for n, (m, reply) in enumerate(sample)
    )
    return f"{count} of {len(sample)}"


def llama_server(format, settings, threads):
    command = (peers.LLAMA_BIN / "llama-server", "-m", peers.converted(MODEL, format))
    return running(*command, "-t", threads, "-tb", threads, *settings.split())


def best_llama_settings(system, chats, threads):
    """A trial that takes longer than the best so far is cut short."""
    seconds = {}
    for slots, flash, cache in LLAMA_CANDIDATES:
        settings = f"-np {slots} -c {slots * 2048} -fa {flash} {cache}"
        with llama_server("q8_0", settings, threads) as port, suppress(TimeoutError):
            # Every slot first gets the system prompt, as it would early in the whole run.
            converse(port, system, [["Hi"]] * slots, max_tokens=1)
            firsts, patience = [t[:1] for t in chats[:CLIENTS]], min(seconds.values(), default=None)
            seconds[settings] = CLIENTS / converse(port, system, firsts, patience)[0]
        print(settings, seconds.get(settings, "is slower"), file=sys.stderr, flush=True)
    return min(seconds, key=seconds.get)


def comparison(chats, threads):
    system = system_prompt(chats)
    best = best_llama_settings(system, chats, threads)
    rows = [("weights", "echoic", "differ", "llama-server", "differ", "ratio", "its settings")]
    for name, flags, format in (
        ("16-bit", (), "bf16"),
        ("int8", ("--quantization", "int8"), "q8_0"),
    ):
        with llama_server(format, best, threads) as port:
            theirs, answered = converse(port, system, chats)
            their_changes = differing(port, answered, lambda number: {"cache_prompt": False})
        with echoic_server(*flags) as port:
            own, answered = converse(port, system, chats)
            changes = differing(port, answered, lambda number: {"cache_salt": str(number)})
        rates = f"{own:.2f}", changes, f"{theirs:.2f}", their_changes
        rows.append((name, *rates, judged(own / theirs, 2), f"`{best}`"))
    return table(rows)


def soak(minutes):
    """32 clients, a fifth of which hang up, in a pool that is too small for all."""

    def metric(port, name):
        return float(re.search(rf"^{name} (.*)", get(port, "/metrics"), re.MULTILINE)[1])

    async def client(port, deadline):
        count = 0
        while time.monotonic() < deadline:
            prompt = [random.randrange(100, 108)] * 100 + random.choices(range(20_000), k=20)
            body = {"prompt": prompt, "max_tokens": 32, "stream": random.random() < 0.5}
            patience = random.random() if random.random() < 0.2 else None
            with suppress(TimeoutError):
                await post(
                    port, "completions", body | {"logprobs": random.choice([None, 2])}, patience
                )
            count += 1
        return count

    with echoic_server("--kv-cache-max-tokens", 2048, "--quantization", "int8") as port:
        sizes, requests = [], 0
        for _ in range(minutes):
            deadline = time.monotonic() + 60
            requests += sum(asyncio.run(in_turn([lambda d=deadline: client(port, d)] * 32, 32)))
            sizes.append(f"{metric(port, 'process_resident_memory_bytes') / 1e6:.0f}")
        time.sleep(1)
        held = metric(port, 'echoic_kv_blocks{state="held"}')
    settled = max(map(int, sizes[: minutes // 2]))
    if held or int(sizes[-1]) > 1.1 * settled:
        sys.exit(f"there is a leak: {held:.0f} blocks stay held, and the memory was {sizes} MB")
    return (
        f"In a soak of {requests:,} requests from 32 clients, a fifth of which hung up, the memory "
        f"after each minute was {', '.join(sizes)} MB, and {held:.0f} blocks stayed held."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["overhead", "chats", "soak"])
    parser.add_argument("--questions", type=Path, help="MT-Bench's JSONL, for chats")
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    args = parser.parse_args()
    if args.part == "chats":
        from echoic.settings.machine import usable_cores

        peers.install()
        chats = [json.loads(line)["turns"] for line in args.questions.read_text().splitlines()]
        text = comparison(chats, usable_cores())
    else:
        text = overhead() if args.part == "overhead" else soak(10)
    publish(f"server {args.part}", f"On {cpu_name()}.\n\n{text}", args.write)


if __name__ == "__main__":
    main()
