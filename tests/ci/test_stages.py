import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import run_stages
from programs import install_programs
from stages import STAGES

from echoic.backends.choice import has_gpu

ROOT = Path(__file__).parents[2]
BEFORE = ["Lint", "Package", "CPU", "H100_PCIe", "2xH100_PCIe"]


@pytest.fixture
def run(monkeypatch):
    def run(flags, gpus=("NVIDIA H100 PCIe", "NVIDIA L40S", "NVIDIA A30") * 2, failing=None):
        ran = []
        monkeypatch.setattr(run_stages, "gpu_names", lambda: gpus)
        monkeypatch.setattr(run_stages, "install_programs", lambda _: None)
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
        ("--stage-list A30 --post-merge --gpu-type 'A30, L40S'", ["L40S", "A30", "2xL40S"]),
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


@pytest.mark.parametrize("may_sudo", [False, True])
def test_a_runner_installs_only_what_it_lacks_and_only_if_it_may(tmp_path, monkeypatch, may_sudo):
    programs = {"clang++": "", "apt-get": f'echo "$@" >>{tmp_path}/installed'}
    programs["sudo"] = '[ "$1" = -n ] || "$@"' if may_sudo else "exit 1"
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (installed := tmp_path / "installed").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CI", "true")
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    install_programs(stage for stage in STAGES if stage.name in ("Lint", "Emulators"))
    commands = "update -qq\ninstall -y -qq --no-install-recommends qemu-user\n"
    assert installed.read_text() == commands * may_sudo


def run_tests(folder, stage, marker, body="...", *options):
    (folder / "test_it.py").write_text(
        f"import pytest\n@pytest.mark.{marker}\ndef test_it(): {body}"
    )
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "--stage", stage]
    command += ["--disable-plugin-autoload", "-p", "xdist", *options, folder]  # It starts sooner.
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_a_test_in_no_stage_is_an_error(tmp_path):
    status, text = run_tests(tmp_path, "CPU", "gpu")
    assert status
    assert "test_it belongs to no stage" in text


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_stage_that_only_skips_does_not_pass(tmp_path, workers):
    status, text = run_tests(tmp_path, "Emulators", "emulated", "pytest.skip()", workers)
    assert status
    assert "no test of stage Emulators has run" in text
    assert run_tests(tmp_path, "Emulators", "emulated", "...", workers)[0] == 0


def test_a_gpu_stage_does_not_pass_in_the_interpreter(tmp_path):
    status, text = run_tests(tmp_path, "L40S", "torch")
    assert (status == 0) == has_gpu() == ("PyTorch finds no GPU" not in text)
