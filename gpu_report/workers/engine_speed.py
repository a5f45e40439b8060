"""echoic beside `transformers` on a GPU, with random weights of Llama-3.1-8B's shape."""

import sys
import tempfile
from pathlib import Path
from time import perf_counter
from timeit import timeit

import torch
from torch.profiler import ProfilerActivity, profile

from echoic import LLM, SamplingParams
from echoic.backends.choice import place
from echoic.measure.speed import SHALLOW, Timing, time_decode, time_prefill

from gpu_report.rows import add_row
from gpu_report.workers.baseline import Baseline
from support.llama_8b import save_config


def measure_echoic(
    folder: Path,
    device: str,
    cells: list[tuple[int, int]],
    outputs: int,
    repeats: int,
    quantization: str | None = None,
) -> list[Timing]:
    """A cell is a length and its streams; none stands for a prefill."""
    from echoic.backends.torch.limits import measure_bandwidth

    bandwidth, timings, started = measure_bandwidth(device), [], perf_counter()
    settings = {
        "load_format": "dummy",
        "backend": "torch",
        "device": device,
        "quantization": quantization,
    }
    with LLM(folder, kv_cache_config={"max_tokens": 40_960}, **settings) as llm:
        load = {
            "Weights": quantization or "16-bit",
            "Seconds to load and warm up": perf_counter() - started,
        }
        add_row("Start", load | {"Bandwidth, GB/s": bandwidth / 1e9})
        for length, streams in cells:
            timing = (
                time_decode(llm, length, streams, outputs, repeats)
                if streams
                else time_prefill(llm, length, repeats)
            )
            share = timing.work.bytes_read / min(timing.seconds) / bandwidth if streams else None
            rates = {"Tokens/s": timing.tokens_per_second, "Share of the bandwidth": share}
            add_row("echoic", {"Cell": timing.name, "Weights": load["Weights"]} | rates)
            timings.append(timing)
        idle = {"Share of one stream's time": idle_share(llm, outputs)}
        add_row("The GPU idles", {"Weights": load["Weights"]} | idle)
    return timings


def idle_share(llm: LLM, outputs: int) -> float:
    """What the profiler finds no kernel in. Its own cost counts as idle."""
    params = SamplingParams(max_tokens=outputs, ignore_eos=True)
    wanted = ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU
    with profile(activities=[wanted]) as recorded:
        seconds = timeit(lambda: llm.generate([1], params), number=1)
    return 1 - sum(own.self_device_time_total for own in recorded.key_averages()) / 1e6 / seconds


def main(shrunk: bool) -> None:
    device = place("auto" if shrunk else "cuda", "torch").device
    long, streams, outputs, repeats = (16, 2, 2, 1) if shrunk else (2048, 32, 64, 3)
    cells = [(long, 0), (SHALLOW, 1), (long, 1), (SHALLOW, streams)]
    with tempfile.TemporaryDirectory() as name:
        folder = save_config(Path(name), shrunk=shrunk)
        deep = [] if shrunk else [(32_768, 1)]
        timings = measure_echoic(folder, device, cells + deep, outputs, repeats)
        measure_echoic(folder, device, [(SHALLOW, 1)], outputs, repeats, "int4")
        peer = Baseline(folder, device)
    for (length, streams), timing in zip(cells, timings, strict=False):
        rate = (
            peer.decode_rate(length + outputs // 2, streams, outputs)
            if streams
            else peer.prefill_rate(length, repeats)
        )
        rates = {"Tokens/s": rate, "echoic over it": timing.tokens_per_second / rate}
        add_row("transformers", {"Cell": timing.name} | rates)


if __name__ == "__main__":
    main("--shrunk" in sys.argv)
