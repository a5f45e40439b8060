"""Races ONNX Runtime, OpenVINO and sentence-transformers on paragraphs and on short queries."""

import argparse
import json
import random
import sys
import time
from pathlib import Path

import numpy as np
from embedding_worker import measure
from huggingface_hub import snapshot_download

from echoic import LLM
from echoic.llm import client_of
from echoic.settings.machine import usable_cores

import peers
from cells import Worker
from report import cpu_name, judged, publish, table

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2")
HOME, WORKER = peers.HOME / "embeddings", Path(__file__).with_name("embedding_worker.py")
PARAGRAPHS, QUERIES, TARGETS = 64, 40, {"fp32": 1.2, "int8": 1.5}
PEERS = {
    "fp32": [
        ("ONNX Runtime", "model.onnx", "-"),
        ("ONNX Runtime", "fused.onnx", "-"),
        ("OpenVINO", "model.xml", "f32"),
        ("sentence-transformers", "torch", "f32"),
    ],
    "int8": [
        ("ONNX Runtime", "model-int8.onnx", "-"),
        ("ONNX Runtime", "fused-int8.onnx", "-"),
        ("OpenVINO", "model-int8.xml", "f32"),
        *[("OpenVINO", "model-int8.xml", "bf16")] * ("avx512_bf16" in peers.cpu_flags()),
        ("sentence-transformers", "torch", "int8"),
    ],
}


def install():
    if not (HOME / "bin/optimum-cli").exists():
        peers.run(sys.executable, "-m", "venv", HOME)
        packages = "torch==2.13.0 optimum-onnx onnxruntime openvino nncf sentence-transformers"
        peers.run(HOME / "bin/pip", "install", *packages.split())
        peers.run(HOME / "bin/pip", "uninstall", "--yes", "openvino-telemetry")


def make_job(text, limit):
    lines = [line.strip() for line in text.splitlines() if len(line.split()) >= 20]
    chosen = random.Random(0).sample(lines, PARAGRAPHS + QUERIES)
    queries = [" ".join(line.split()[:8]) for line in chosen[PARAGRAPHS:]]
    return {
        "paragraphs": chosen[:PARAGRAPHS],
        "queries": queries,
        "limit": limit,
        "threads": usable_cores(),
    }


def race(model, precision, text, rounds):
    """Each engine's best round, with the least cosine of its vectors to those in float32."""
    source = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    llm = LLM(source, quantization="int8" if precision == "int8" else None)
    job, folder = make_job(text, llm.max_seq_len), HOME / model.replace("/", "--")
    (path := HOME / "job.json").write_text(json.dumps(job))
    command = HOME / "bin/python", WORKER, path, source
    if not (folder / "model-int8.xml").exists():
        peers.run(*command, folder, "export")
    workers = [
        Worker(
            name,
            f"{file} {how}",
            [*command, file if file == "torch" else folder / file, how],
            peers.ENV,
        )
        for name, file, how in PEERS[precision]
    ]
    with LLM(source) as exact:
        expected = exact.embed(job["paragraphs"], truncate=True)
    best = {}

    def own_round():
        llm.reset_prefix_cache()  # No text comes twice in a round.
        return measure(lambda texts: llm.embed(texts, truncate=True, use_tqdm=False), job)

    runs = [("echoic", own_round), *((own.engine, own.run_round) for own in workers)]
    for name, run in runs * rounds:
        time.sleep(0.3)  # The last engine's threads are still spinning.
        found = run()
        found["cosine"] = (np.array(found.pop("vectors")) * expected).sum(1).min()
        print(model, precision, name, found, flush=True)
        for case in "paragraphs", "query":
            best[case, name] = min(
                best.get((case, name), (np.inf,)), (found[case], found["cosine"])
            )
    for worker in workers:
        worker.close()
    lengths = [min(llm.max_seq_len, len(llm.tokenizer.encode(own))) for own in job["paragraphs"]]
    client = client_of(llm)
    operations = (
        2 * sum(lengths) * (client.info.cost.multiplies + client.info.cost.output_multiplies)
    )
    limit = operations / client.measure("int8" if precision == "int8" else "float32")
    llm.shutdown()
    return best, limit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="A paragraph in each line, such as WikiText-2.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="publish the figures and verdicts")
    options = parser.parse_args()
    install()
    names = "echoic", "ONNX Runtime", "OpenVINO", "sentence-transformers"
    rows = [("", *names, "Ratio to the fastest", "Of the arithmetic limit")]
    for model, (precision, target) in ((m, pair) for m in MODELS for pair in TARGETS.items()):
        best, limit = race(model, precision, options.text.read_text(), options.rounds)
        for case in "paragraphs", "query":
            seconds, is_query = [best[case, name][0] for name in names], case == "query"
            cells = [
                f"{s * 1e3:.2f} ms" if is_query else f"{PARAGRAPHS / s:.1f}/s" for s in seconds
            ]
            if precision == "int8" and not is_query:
                cells = [f"{c} ({best[case, n][1]:.4f})" for c, n in zip(cells, names, strict=True)]
            ratio, share = min(seconds[1:]) / seconds[0], 0 if is_query else limit / seconds[0]
            verdict = judged(ratio, target, at_limit=share >= 0.85)
            label = f"{model.split('/')[1]}, {precision}, {case}"
            rows.append((label, *cells, verdict, f"{share:.0%}" if share else ""))
    publish(
        "embeddings", f"{usable_cores()} cores of {cpu_name()}.\n\n{table(rows)}", options.write
    )


if __name__ == "__main__":
    main()
