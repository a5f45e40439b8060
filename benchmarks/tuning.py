"""What LoRA adapters cost in decoding, and an update of the weights beside a load."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from echoic import LLM, LoRARequest, SamplingParams
from echoic.loading.safetensors import SafetensorsFile, write_safetensors
from echoic.settings.machine import usable_cores

from report import cpu_name, judged, publish, table, timed

MODEL, RANK, TOKENS = "HuggingFaceTB/SmolLM2-360M-Instruct", 16, 16


def save_adapter(source, folder, seed):
    """On every linear layer but the head, in float32, as PEFT saves it."""
    numbers, tensors = np.random.default_rng(seed), {}
    for name, stored in SafetensorsFile(Path(source, "model.safetensors")).tensors.items():
        if name.endswith("_proj.weight"):
            for side, shape in ("A", (RANK, stored.shape[1])), ("B", (stored.shape[0], RANK)):
                own = f"base_model.model.{name.removesuffix('weight')}lora_{side}.weight"
                tensors[own] = 0.01 * numbers.standard_normal(shape, np.float32)
    folder.mkdir()
    write_safetensors(folder / "adapter_model.safetensors", tensors, {})
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
    return LoRARequest(folder.name, seed, folder)


def step_seconds(llm, adapters):
    """The median of the steps in which all streams decode."""
    prompts = [[100 + n] * 8 for n in range(len(adapters))]
    params = SamplingParams(max_tokens=TOKENS, ignore_eos=True)
    llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
    steps = llm.get_stats()
    full = [s for s in steps if s["inflightBatchingStats"]["numGenRequests"] == len(adapters)]
    return np.median([step["iterLatencyMS"] for step in full]) / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    write = parser.parse_args().write
    source = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    rows = [("", "Base", "With the change", "Cost")]
    with tempfile.TemporaryDirectory() as scratch, LLM(source) as llm:
        adapters = [save_adapter(source, Path(scratch, str(n)), n) for n in range(8)]
        for label, each, most in (
            ("1 stream", adapters[:1], 0.15),
            ("16 streams, 8 adapters", adapters * 2, 0.25),
        ):
            rounds = [
                [step_seconds(llm, own) for own in ([None] * len(each), each)] for _ in range(20)
            ]
            base, adapted = len(each) / np.min(rounds, 0)
            verdict = judged(1 - adapted / base, most, most=True, unit=".1%")
            rows.append(
                (f"LoRA, {label}", f"{base:.1f} tokens/s", f"{adapted:.1f} tokens/s", verdict)
            )
    for quantization in None, "int8", "int4":
        loads, updates = [], []
        for _ in range(3):
            opened = []
            loads.append(
                timed(lambda o=opened, q=quantization: o.append(LLM(source, quantization=q)))
            )
            with opened[0] as llm:
                updates.append(timed(llm.update_weights, source))
        load, update = min(loads), min(updates)
        verdict = f"{judged(update / load, 1, most=True)} of a load"
        rows.append(
            (
                f"Updating all weights, {quantization or 'bf16'}",
                f"{load:.2f} s",
                f"{update:.2f} s",
                verdict,
            )
        )
    publish("tuning", f"{usable_cores()} cores of {cpu_name()}.\n\n{table(rows)}", write)


if __name__ == "__main__":
    main()
