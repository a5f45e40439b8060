"""The CPU back end on 1 to 16 threads, with random weights of SmolLM2-360M's shape."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from echoic.settings.machine import usable_cores

from gpu_report.rows import add_row
from support.dummy import dummy_llm, output_digest

_SHAPE = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 49_152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
_SHRUNK = {"vocab_size": 300, "intermediate_size": 64, "num_hidden_layers": 1}
_THREADS = 16, 8, 4, 2, 1
_PREFILL, _STREAMS, _OUTPUTS = 256, 16, 8


def compare_bits(folder: Path, shape: dict[str, object]) -> bool:
    """On two layers of the full width, and also on more threads than there are cores."""
    agree = True
    for quantization in (None, "int8"):
        digests = {}
        for threads in _THREADS:
            settings = {"device": "cpu", "num_threads": threads, "quantization": quantization}
            with dummy_llm(folder, shape | {"num_hidden_layers": 2}, **settings) as llm:
                digests[str(threads)] = output_digest(llm)
        agree &= (same := len(set(digests.values())) == 1)
        add_row(
            "Digests by threads", {"Weights": quantization or "bfloat16", "Equal": same} | digests
        )
    return agree


def time_echoic(folder: Path, threads: int, flags: str) -> None:
    flags += f" --load-format dummy --device cpu --num-threads {threads} --json --repeats 2"
    flags += f" --prefill {_PREFILL} --depth 0 --batch {_STREAMS} --output-tokens {_OUTPUTS}"
    command = [sys.executable, "-m", "echoic", "bench", str(folder), *flags.split()]
    found = json.loads(subprocess.check_output(command))
    rates = [result["tokens_per_second"] for result in found["results"]]
    more = {"Bandwidth, GB/s": found["limits"]["bandwidth"] / 1e9}
    _add_rates(f"echoic, {found['kernels']}", found["weights"], threads, rates, more)


def time_transformers(folder: Path, counts: list[int]) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    # Without bfloat16 instructions, PyTorch's float32 is several times faster.
    dtype = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    with torch.device("meta"):  # Its own initialization would take longer than the timing.
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)
    model.to_empty(device="cpu").eval().tie_weights()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(0.01)

    def rate(rows: int, length: int) -> float:
        ids, cache, times = torch.ones((rows, length), dtype=torch.long), None, []
        for _ in range(2 if length > 1 else 4):
            started = perf_counter()
            result = model(ids, past_key_values=cache, logits_to_keep=1)
            times.append(perf_counter() - started)
            cache = result.past_key_values if length == 1 else None
        return rows * length / min(times)

    for threads in counts:
        torch.set_num_threads(threads)
        with torch.inference_mode():
            rates = [rate(1, _PREFILL), rate(1, 1), rate(_STREAMS, 1)]
        _add_rates("transformers", dtype, threads, rates, {})


def _add_rates(
    engine: str, weights: str, threads: int, rates: list[float], more: dict[str, float]
) -> None:
    cells = f"Prefill {_PREFILL}", "Decode", f"{_STREAMS} streams"
    row = {"Engine": engine, "Weights": weights, "Threads": threads}
    add_row("Tokens a second", row | dict(zip(cells, rates, strict=True)) | more)


def main(shrunk: bool) -> None:
    shape = _SHAPE | (_SHRUNK if shrunk else {})
    counts = [threads for threads in _THREADS if threads <= usable_cores()][: 1 if shrunk else None]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        agree = compare_bits(folder, shape)
        (folder / "config.json").write_text(json.dumps(shape))
        for threads in counts:
            for flags in ("", "--quantization int8"):
                time_echoic(folder, threads, flags)
        time_transformers(folder, sorted({counts[0], counts[-1]}, reverse=True))
    if not agree:
        sys.exit("the number of threads has changed the bits")


if __name__ == "__main__":
    main("--shrunk" in sys.argv)
