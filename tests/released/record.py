"""Records what `data` lacks, and changes nothing that it has.

Run it with the echoic whose results are to be kept: `PYTHONPATH=tests python THIS_FILE`.
"""

import contextlib
import json
import tempfile
from pathlib import Path
from unittest import mock

import PIL.features

from echoic import LLM, ConfigError
from echoic.cli.app import app

from support import (
    embedders,
    encoder_decoder,
    families,
    pinned,
    pinned_features,
    pinned_files,
    towers,
    vision,
)
from support.models import edit_json, random_model

ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 256}
LLAMAS = {
    "llama": {},
    "llama, biases and yarn": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}
    | {"rope_scaling": ORIGINAL | {"rope_type": "yarn"}},
    "llama, tied": {"tie_word_embeddings": True}
    | {
        "rope_scaling": ORIGINAL
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
}
FILES = "config.json", "generation_config.json", "preprocessor_config.json"


def save_reference(name, folder):
    if name in LLAMAS:
        random_model(**LLAMAS[name]).save_pretrained(folder)
    elif name == "phi3, longrope":
        families.longrope_model(0.67).save_pretrained(folder)
    elif name in families.FAMILIES:
        families.family_model(name).save_pretrained(folder)
    elif name in towers.MODELS:
        towers.save_tower_model(name, folder)
        if "gemma4" in name:  # So many tokens need no resizing.
            edit_json(folder / "preprocessor_config.json", max_soft_tokens=9)
    elif name in vision.NAMES:
        vision.save_vision_model(name, folder)
    else:
        encoder_decoder.save_model(name, folder)


def describe(folder):
    from safetensors import safe_open

    files = {n: json.loads((folder / n).read_text()) for n in FILES if (folder / n).exists()}
    with safe_open(folder / "model.safetensors", "pt") as file:
        tensors = {key: file.get_slice(key).get_shape() for key in sorted(file.keys())}
    return {"files": files, "tensors": tensors}


def record_models(scratch):
    for name in (
        *LLAMAS,
        *families.FAMILIES,
        "phi3, longrope",
        *vision.NAMES,
        *towers.MODELS,
        *encoder_decoder.MODELS,
    ):
        if (stem := name.replace(", ", "-").replace(" ", "-")) in pinned.MODELS:
            continue
        (folder := scratch / f"reference {stem}").mkdir()
        save_reference(name, folder)
        pinned.MODELS[stem] = describe(folder)
        (pinned.DATA / "models" / f"{stem}.json").write_text(json.dumps(pinned.MODELS[stem]) + "\n")


@contextlib.contextmanager
def table(name):
    """A JSON object with a line for each entry."""
    path = pinned.DATA / name
    yield (entries := json.loads(path.read_text()) if path.exists() else {})
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_results(scratch):
    with table("results.json") as known:
        for name in pinned.MODELS:
            folder = pinned.save(name, scratch / name)
            for mode in pinned.MODES:
                with contextlib.suppress(ConfigError):  # Not every model takes a window.
                    known.setdefault(f"{name}: {mode}", pinned.results(name, folder, mode))


def record_files(scratch):
    with table("files.json") as known:
        for name in pinned_files.FILES:
            known.setdefault(name, pinned_files.results(name, scratch / f"file {name}"))
    if not (pinned.DATA / "saved-1").exists():
        with LLM(pinned.save("llama", scratch / "llama"), device="cpu", quantization="int4") as llm:
            llm.save(pinned.DATA / "saved-1")


def record_features(scratch):
    (pinned.DATA / "encoders").mkdir(exist_ok=True)
    with table("features.json") as known:
        for kind, labels in [
            *((own, 0) for own in embedders.ENCODERS),
            ("bert", 1),
            ("roberta", 1),
        ]:
            if (name := kind + "-reranker" * labels) not in pinned_features.ENCODERS:
                described = describe(
                    embedders.save_encoder(scratch / f"reference {name}", kind, labels)
                )
                pinned_features.ENCODERS[name] = described
                (pinned.DATA / "encoders" / f"{name}.json").write_text(json.dumps(described) + "\n")
            known.setdefault(name, pinned_features.encoder_results(name, scratch / name))
        known.setdefault("adapter", pinned_features.adapter_results(scratch / "adapter"))


def record_disk(scratch):
    with table("disk.json") as known:
        jpeg = PIL.features.version("libjpeg_turbo")
        known.setdefault("decoders", f"Pillow {PIL.__version__}, JPEG {jpeg}")
        for name in [name for name in pinned.DISK_CASES if name not in known]:
            for _ in ("miss", "hit"):
                known[name] = pinned.through_disk(name, scratch / name, pinned.DATA / "disk-cache")


def record_journals(scratch):
    """As a kill would leave them, within the last row."""
    for job in pinned.JOBS:
        if not (path := pinned.DATA / f"journal-{job}.jsonl").exists():
            (folder := scratch / f"job {job}").mkdir()
            with contextlib.chdir(folder), mock.patch.object(Path, "unlink"):
                app.main(pinned.job_arguments(job, folder), standalone_mode=False)
            path.write_bytes((folder / "out.parquet.partial").read_bytes()[:-9])


if __name__ == "__main__":
    (pinned.DATA / "models").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        for record in (
            record_models,
            record_results,
            record_files,
            record_features,
            record_disk,
            record_journals,
        ):
            record(Path(name))
