import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import run_stages

BEFORE = ["Lint", "Package", "CPU", "H100_PCIe", "2xH100_PCIe"]


@pytest.fixture
def run(monkeypatch):
    def run(flags, gpus=("NVIDIA H100 PCIe", "NVIDIA L40S", "NVIDIA A30") * 2, failing=None):
        ran = []
        monkeypatch.setattr(run_stages, "gpu_names", lambda: gpus)
        monkeypatch.setattr(run_stages, "run", lambda s: ran.append(s.name) or s.name != failing)
        return run_stages.main(shlex.split(flags)), ran

    return run


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        ("", BEFORE),
        ("--skip-test", ["Package"]),
        ("--stage-list 'Ray, CPU'", ["CPU", "Ray"]),
        ("--stage-list CPU --add-multi-gpu-test", ["CPU", "2xH100_PCIe", "2xL40S"]),
        ("--gpu-type 'A30, H100_PCIe'", ["H100_PCIe", "2xH100_PCIe", "A30"]),
        ("--add-multi-gpu-test", [*BEFORE, "2xL40S"]),
        ("--only-multi-gpu-test", ["2xH100_PCIe"]),
        ("--only-multi-gpu-test --post-merge", ["2xH100_PCIe", "2xL40S"]),
        ("--disable-multi-gpu-test", BEFORE[:4]),
        ("--extra-stage Soak", [*BEFORE, "Soak"]),
    ],
)
def test_selections(run, flags, stages):
    assert run(flags) == (0, stages)


@pytest.mark.parametrize(
    "flags",
    [
        "--stage-list Nothing",
        "--stage-list ' , '",
        "--extra-stage cpu",
        "--gpu-type CPU",
        "--stage-list CPU --only-multi-gpu-test",
        "--skip-test --stage-list CPU",
        "--add-multi-gpu-test --only-multi-gpu-test",
        "--skip",
    ],
)
def test_an_unknown_or_empty_selection_is_an_error(run, flags):
    assert run(flags) == (2, [])


def test_missing_hardware_never_passes(run, capsys):
    assert run("", ["NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3"]) == (0, BEFORE[:4])
    assert "2xH100_PCIe   not run" in capsys.readouterr().out
    assert run("--gpu-type L40S", ["NVIDIA L40"]) == (3, [])


def test_failing_fast(run):
    assert run("", failing="Package") == (1, BEFORE[:2])
    assert run("--disable-fail-fast", failing="Package") == (1, BEFORE)


def test_a_test_in_no_stage_is_an_error(tmp_path):
    (tmp_path / "test_it.py").write_text("import pytest\n@pytest.mark.gpu\ndef test_stray(): ...")
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", "pytest", "-c", root / "pyproject.toml", "--stage", "CPU"]
    done = subprocess.run([*command, tmp_path], capture_output=True, text=True)
    assert done.returncode
    assert "test_stray belongs to no stage" in done.stderr + done.stdout
