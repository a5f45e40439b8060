"""One peer of embeddings.py, in the peers' own environment. `export` makes their models."""

import json
import sys
import time
from pathlib import Path

import numpy as np

BATCH_SIZES = (1, 4, 16, 32)


def tokenizing(source, limit):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{source}/tokenizer.json")
    padding = (tokenizer.padding or {}).get("pad_id", 0)
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit)

    def batches(texts, size):
        """Sorted by length in tokens, so that little is padding."""
        found = tokenizer.encode_batch_fast(texts) if texts[1:] else [tokenizer.encode(*texts)]
        ids = [own.ids for own in found]
        order = sorted(range(len(ids)), key=lambda n: -len(ids[n]))
        for first in range(0, len(order), size):
            rows = order[first : first + size]
            tokens = np.full((len(rows), len(ids[rows[0]])), padding, np.int64)
            mask = np.zeros_like(tokens)
            for place, row in enumerate(rows):
                tokens[place, : len(ids[row])], mask[place, : len(ids[row])] = ids[row], 1
            yield rows, {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}

    return batches


def export(source, folder, job):
    import nncf
    import openvino
    from onnxruntime import quantization
    from onnxruntime.transformers.optimizer import optimize_model
    from optimum.exporters.onnx import main_export

    main_export(source, folder, task="feature-extraction", library_name="transformers", opset=18)
    plain = f"{folder}/model.onnx"
    optimize_model(plain, "bert", opt_level=0).save_model_to_file(f"{folder}/fused.onnx")
    for name in "model", "fused":
        paths, types = (
            (f"{folder}/{name}{end}.onnx" for end in ("", "-int8")),
            {"DefaultTensorType": 1},
        )
        quantization.quantize_dynamic(*paths, per_channel=True, extra_options=types)
    model = openvino.convert_model(plain)
    openvino.save_model(model, f"{folder}/model.xml", compress_to_fp16=False)
    names = [own.any_name for own in model.inputs]
    batches = tokenizing(source, job["limit"])(job["paragraphs"], 1)
    samples = nncf.Dataset([{name: batch[name] for name in names} for _, batch in batches])
    small = nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(small, f"{folder}/model-int8.xml", compress_to_fp16=False)


def open_graph(path, setting, threads):
    if path.endswith(".onnx"):
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        names = [own.name for own in session.get_inputs()]
        return lambda batch: session.run(None, {name: batch[name] for name in names})[0]
    import openvino

    options = {"INFERENCE_PRECISION_HINT": setting, "INFERENCE_NUM_THREADS": threads}
    options["ENABLE_HYPER_THREADING"] = True
    model = openvino.compile_model(path, "CPU", options)
    request, names = model.create_infer_request(), [own.any_name for own in model.inputs]
    return lambda batch: request.infer({n: batch[n] for n in names}, True, share_outputs=True)[0]


def open_peer(source, path, setting, job):
    if path == "torch":
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(job["threads"])
        model = SentenceTransformer(source, device="cpu")
        if setting == "int8":
            model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
        return lambda texts, size: model.encode(texts, batch_size=size)
    run, batches = open_graph(path, setting, job["threads"]), tokenizing(source, job["limit"])

    def embed(texts, size):
        vectors = {}
        for rows, batch in batches(texts, size):
            sums = (batch["attention_mask"][:, None].astype(np.float32) @ run(batch))[:, 0]
            vectors |= zip(rows, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True)
        return np.stack([vectors[row] for row in range(len(texts))])

    return embed


def measure(embed, job, *size):
    """Seconds for the paragraphs, the median for a query, and the paragraphs' vectors."""
    started = time.perf_counter()
    vectors = embed(job["paragraphs"], *size)
    whole, each = time.perf_counter() - started, []
    for query in job["queries"]:
        started = time.perf_counter()
        embed([query], *size)
        each.append(time.perf_counter() - started)
    return {"paragraphs": whole, "query": float(np.median(each)), "vectors": vectors.tolist()}


def main(job, source, path, setting):
    job = json.loads(Path(job).read_text())
    if setting == "export":
        return export(source, path, job)
    embed = open_peer(source, path, setting, job)
    embed(job["paragraphs"][:8], 4)
    size = min(BATCH_SIZES, key=lambda n: measure(embed, job | {"queries": ["a"]}, n)["paragraphs"])
    for _ in sys.stdin:
        print(json.dumps(measure(embed, job, size) | {"batch": size}), flush=True)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
