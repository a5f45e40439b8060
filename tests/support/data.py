"""Real data and real checkpoints, which tests do without when they are missing."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("ECHOIC_TEST_DATA") or Path(__file__).parents[3] / "shared" / "data")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def data_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"needs {name} in the folder that ECHOIC_TEST_DATA names")
    return DATA / name


def downloaded(model=SMOL):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(model, "model.safetensors")
    except Exception as error:
        pytest.skip(f"cannot download {model}: {type(error).__name__}")
    return model
