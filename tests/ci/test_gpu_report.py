"""`make gpu-report`, shrunk, as on a machine with few packages and no network."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gpu_report import phases, process
from gpu_report.__main__ import share_of_time
from gpu_report.report import Outcome, Report

ROOT = Path(__file__).parents[2]
NEEDED = (
    "torch triton transformers numpy pillow jinja2 click pyyaml tqdm xxhash sortedcontainers "
    "hypothesis pytest pytest-xdist scikit-build-core nanobind cmake ninja pip"
)
# Runs first in every process. A process whose arguments contain a key of FAULTS runs its value.
SITE = """
import os, signal, subprocess, sys, time
sys.modules.update(dict.fromkeys({blocked}))
if {builds}:
    sys.meta_path[:] = [f for f in sys.meta_path if "editable" not in type(f).__module__]
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print(arguments, file=open({network!r}, "a"))
        raise OSError("there is no network")
sys.addaudithook(refuse)
for word, code in {faults}.items():
    if any(word in argument for argument in sys.orig_argv):
        exec(code)
"""
HANG = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "600"]).pid, file=open("{folder}/child", "w"), flush=True)
time.sleep(600)
"""
NO_TORCH = {"workers.machine": "sys.modules['torch'] = None"}  # Saves its import.


def modules_beyond(names):
    """Those of the installed packages that `names` do not bring."""
    wanted, found = names.split(), {"echoic"}
    while wanted:
        if (name := canonicalize_name(wanted.pop())) not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            wanted += [r.name for r in needs if not r.marker or r.marker.evaluate({"extra": ""})]
    owners = metadata.packages_distributions().items()
    beyond = [name for name, own in owners if found.isdisjoint(map(canonicalize_name, own))]
    return [name for name in beyond if name.isidentifier() and not name.startswith("__")]


@pytest.fixture
def start(tmp_path):
    pytest.importorskip("triton")

    def start(*flags, faults=None):
        blocked = modules_beyond(NEEDED)
        assert {"av", "llguidance", "fastapi", "jiwer"} <= set(blocked)
        values = {"blocked": blocked, "faults": faults or {}, "network": str(tmp_path / "network")}
        site = SITE.format(builds="--installed" not in flags, **values)
        (tmp_path / "sitecustomize.py").write_text(site)
        env = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
        env = {k: v for k, v in env.items() if not k.startswith(("PYTEST_", "TRITON_"))}
        env |= {"ECHOIC_TEST_DATA": str(tmp_path), "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-m", "gpu_report", "--output", tmp_path / "report.md", *flags]
        return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)

    return start


def read(folder):
    found = json.loads((folder / "report.json").read_text())["phases"]
    return found, {name: phase["status"] for name, phase in found.items()}


def has_ended(pid):
    listed = subprocess.run(["ps", "-o", "stat=", "-p", pid.strip()], capture_output=True)
    return listed.stdout[:1] in (b"", b"Z")


@pytest.mark.slow
def test_every_phase_runs_offline_and_one_that_hangs_is_cut_off(start, tmp_path):
    # The objects of `make test` save a build of minutes.
    flags = "--shrunk", "--seconds=3000", "--build-dir=build/dev", "--deadline=comparison=2"
    run = start(*flags, faults={"test_full_width": HANG.format(folder=tmp_path)})
    first_line = run.communicate()[0].splitlines()[0]
    found, statuses = read(tmp_path)
    text = (tmp_path / "report.md").read_text()
    assert statuses == dict.fromkeys(phases.PHASES, "passed") | {"comparison": "timed out"}, text
    assert run.returncode == 1
    assert first_line.startswith("No GPU was found")
    assert text.startswith(first_line)
    assert "sitecustomize.py" in found["comparison"]["log"]  # Where it hung.
    assert has_ended((tmp_path / "child").read_text())
    assert not (tmp_path / "network").exists()
    tables = {row["table"] for phase in found.values() for row in phase["rows"]}
    assert tables >= {"Tests", "echoic", "transformers", "Products, µs", "Digests by threads"}


@pytest.mark.slow
def test_the_comparison_runs_alone(start, tmp_path):
    assert start("comparison", "--shrunk", "--installed").wait() == 0
    found, statuses = read(tmp_path)
    assert statuses == dict.fromkeys(phases.PHASES, "skipped") | {"comparison": "passed"}
    assert found["comparison"]["rows"][1]["Our KL"] > 0


def test_without_a_gpu_only_the_cpu_phase_runs_and_a_crash_is_named(start, tmp_path):
    run = start("--installed", faults=NO_TORCH | {"cpu_speed": "os.kill(os.getpid(), 11)"})
    assert run.communicate()[0].startswith("No GPU was found: this Python lacks torch.\n")
    found, statuses = read(tmp_path)
    assert statuses == dict.fromkeys(phases.PHASES, "skipped") | {"cpu": "crashed"}
    assert (run.returncode, found["smoke"]["reason"]) == (1, "there is no GPU")
    assert start("tests", "--installed", faults=NO_TORCH).wait() == 3


def test_nothing_runs_without_a_build(start, tmp_path):
    assert start(faults=NO_TORCH | {"--no-index": "print('no compiler'); os._exit(2)"}).wait() == 1
    found, statuses = read(tmp_path)
    assert (statuses["build"], statuses["cpu"]) == ("failed", "not run")
    assert "no compiler" in found["build"]["log"]


def test_a_report_that_is_ended_says_so_and_leaves_no_process(start, tmp_path):
    run = start("--installed", faults=NO_TORCH | {"cpu_speed": HANG.format(folder=tmp_path)})
    while run.poll() is None and not ((child := tmp_path / "child").exists() and child.read_text()):
        time.sleep(0.05)
    run.terminate()
    assert run.wait() == 128 + signal.SIGTERM
    assert read(tmp_path)[1]["cpu"] == "unfinished"
    assert has_ended(child.read_text())


@pytest.mark.parametrize("helps", ["DISABLE_MMA_V3", "TRITON_PTXAS_PATH", None])
def test_a_fallback_serves_the_later_phases_and_hides_no_failure(monkeypatch, tmp_path, helps):
    def run(command, env, cwd, seconds):
        status = "passed" if helps in env else "failed"
        return Outcome(status, rows=[{"table": "Tests", "Test": "t", "Outcome": status, "Why": ""}])

    monkeypatch.setattr(process, "run", run)
    with phases.Settings(False, False, tmp_path, tmp_path / "ptxas") as settings:
        outcome = phases.PHASES["smoke"].run(settings, 10, time.monotonic() + 10)
    tries = [row["Outcome"].split()[0] for row in outcome.rows if row["table"] == "Fallbacks"]
    assert outcome.status == "failed"
    assert tries == {"DISABLE_MMA_V3": ["passed"], None: ["failed"] * 2}.get(
        helps, ["failed", "passed"]
    )
    assert {"DISABLE_MMA_V3", "TRITON_PTXAS_PATH"} & set(settings.env) == {helps} - {None}


def test_tests_that_fail_skip_or_are_cut_off_are_listed(tmp_path):
    bodies = "pass", "assert 1 == 2", "pytest.skip('no data')", "os.kill(os.getpid(), 9)", "pass"
    tests = [f"@pytest.mark.torch\ndef test_{n}(): {body}" for n, body in enumerate(bodies)]
    (tmp_path / "test_it.py").write_text("\n".join(["import os, pytest", *tests]))
    with phases.Settings(True, True, tmp_path, None) as settings:
        settings.env.pop("PYTEST_XDIST_WORKER", None)
        outcome = settings.pytest(60, str(tmp_path), shrunk_to="test")
        assert settings.pytest(60, str(tmp_path), shrunk_to="test_2").status == "skipped"
    counts, *listed = outcome.rows
    assert outcome.status == "crashed"
    names = "passed", "failed", "skipped", "cut off", "not reached"
    assert counts == {"table": "Tests"} | dict.fromkeys(names, 1)
    whys = [(row["table"], row["Why"].strip()) for row in listed]
    assert whys == [("Failed", "assert 1 == 2"), ("Skipped", "no data"), ("Cut off", "")]


def test_the_shares_add_up_to_the_time_that_is_left():
    due, left = list(phases.PHASES.values()), 570.0
    while due:
        left -= (share := share_of_time(due.pop(0), due, left))
        assert share > 0
    assert left == pytest.approx(0)


def test_a_message_cannot_break_a_table(tmp_path):
    Report(tmp_path / "report.md", ["a"]).set("a", Outcome("failed", "x | <b>\ny"))
    assert "| a | failed | 0 | x \\| \\<b> y |" in (tmp_path / "report.md").read_text()
