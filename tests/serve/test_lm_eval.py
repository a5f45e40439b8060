"""lm-eval as the docs run it, from an environment of its own, on tasks that need no download."""

import json
import os
import subprocess
import sys

import pytest

from support.data import downloaded
from support.server import command_server

pytestmark = pytest.mark.lm_eval

FACTS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": list(FACTS.values()),
        "metric_list": [{"metric": "acc"}],
    },
    "say": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 5, "temperature": 0},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
    },
}


def test_scoring_and_generating(tmp_path):
    model, data, venv = downloaded(), tmp_path / "facts.jsonl", tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "-q", "lm-eval[api]", "transformers"], check=True)
    data.write_text("\n".join(json.dumps({"land": k, "city": v}) for k, v in FACTS.items()))
    (folder := tmp_path / "tasks").mkdir()
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        text = {"doc_to_text": "The capital of {{land}} is", "doc_to_target": "{{city}}"}
        fields = {"task": name, "test_split": "test"} | source | text | task
        (folder / f"{name}.yaml").write_text(json.dumps(fields))
    with command_server(model) as server:
        arguments = f"model={model},base_url={server.url}/v1/completions,num_concurrent=4"
        command = [venv / "bin/lm_eval", "--model", "local-completions", "--model_args", arguments]
        command += ["--tasks", ",".join(TASKS), "--include_path", folder, "--output_path", tmp_path]
        subprocess.run(command, check=True, env=os.environ | {"HF_DATASETS_OFFLINE": "1"})
    results = json.loads(next(tmp_path.glob("*/results_*.json")).read_text())["results"]
    assert results["choose"]["acc,none"] == 1
    assert results["say"]["exact_match,none"] > 0.5
