"""echoic beside `transformers` on a GPU, with random weights of Llama-3.1-8B's shape.

It needs no network. `--shrunk` tries the script on a tiny model, also in Triton's interpreter.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from echoic import LLM
from echoic.backends.choice import place
from echoic.measure.limits import Limits
from echoic.measure.speed import SHALLOW, time_decode, time_prefill

from report import judged, publish, table, timed

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.llama_8b import save_config

REPEATS = 4  # The first compiles kernels.


def measure_echoic(folder, device, attention, cells, outputs):
    settings = {"load_format": "dummy", "backend": "torch", "attn_backend": attention}
    with LLM(folder, device=device, kv_cache_config={"max_tokens": 65_536}, **settings) as llm:
        timings = [
            time_decode(llm, length, streams, outputs, REPEATS)
            if streams
            else time_prefill(llm, length, REPEATS)
            for length, streams in cells.values()
        ]
        return timings, Limits.measure(llm)


@torch.inference_mode()
def measure_transformers(folder, device, cells, outputs):
    """With cuBLAS and SDPA. Decoding takes the faster of its dynamic and its compiled cache."""
    with torch.device(device):
        config = AutoConfig.from_pretrained(folder)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()

    def seconds(ids, count, cache):
        options = {"min_new_tokens": count, "max_new_tokens": count, "cache_implementation": cache}
        run = lambda: model.generate(ids, do_sample=False, **options).cpu()  # noqa: E731
        return min(timed(run) for _ in range(REPEATS))

    rates = []
    for length, streams in cells.values():
        ids = torch.randint(config.vocab_size, (streams or 1, length), device=device)
        if streams:
            caches = [None, "static"] if device == "cuda" else [None]
            spent = min(seconds(ids, outputs + 1, c) - seconds(ids, 1, c) for c in caches)
            rates.append(streams * outputs / spent)
        else:
            run = lambda ids=ids: model(ids, logits_to_keep=1).logits.cpu()  # noqa: E731
            rates.append(length / min(timed(run) for _ in range(REPEATS)))
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attn-backend", default="TRITON", choices=["TRITON", "FLASHINFER"])
    parser.add_argument("--shrunk", action="store_true")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    args = parser.parse_args()
    device = place("auto" if args.shrunk else "cuda", "torch").device
    long, outputs = (32, 3) if args.shrunk else (2048, 128)
    cells = {
        f"Prefill {long}": (long, 0),
        "Decode": (SHALLOW, 1),
        f"Decode at depth {long}": (long, 1),
        "Decode, 32 streams": (SHALLOW, 32),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = save_config(Path(name), shrunk=args.shrunk)
        timings, limits = measure_echoic(folder, device, args.attn_backend, cells, outputs)
        theirs = measure_transformers(folder, device, cells, outputs)
    rows = [["Tokens a second", "echoic", "transformers", "Ratio"]]
    for cell, timing, rate in zip(cells, timings, theirs, strict=True):
        own = timing.tokens_per_second
        rows.append([cell, f"{own:.0f}", f"{rate:.0f}", f"{own / rate:.2f}"])
    prefill, decode = timings[:2]
    bandwidth = decode.work.bytes_read / min(decode.seconds) / limits.bandwidth
    hardware = torch.cuda.get_device_name() if device == "cuda" else "Triton's interpreter"
    text = (
        f"{hardware}, PyTorch {torch.__version__}, {args.attn_backend} attention.\n\n"
        f"{table(rows)}\n\n"
        f"One stream's share of the memory bandwidth: {judged(bandwidth, 0.7)}. Prefill against "
        f"cuBLAS with SDPA: {judged(prefill.tokens_per_second / theirs[0], 0.75)}."
    )
    publish("gpu", text, args.write and not args.shrunk)


if __name__ == "__main__":
    main()
