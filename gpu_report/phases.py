"""What each phase runs. Each has its own process, since an illegal access ruins a CUDA context."""

import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Self

from gpu_report import process
from gpu_report.report import Outcome, Row

ROOT = Path(__file__).parents[1]
_GPU_STAGE = "H100_PCIe"
_MOST_TEST_WORKERS = 8
_SMOKE_TESTS = "tests/ops", "tests/torch_backend/test_graphs.py"
_FIRST_TESTS = "tests/ops/", "tests/engine/", "tests/torch_backend/"
_COMPARISON = "tests/gpu/test_full_width.py"


class Settings:
    """What the phases share. A fallback that passes the smoke phase joins `env`."""

    def __init__(self, shrunk: bool, installed: bool, build_dir: Path, ptxas: Path | None) -> None:
        self.shrunk, self.build_dir, self.has_gpu = shrunk, build_dir, False
        self.ptxas = ptxas.resolve() if ptxas else shutil.which("ptxas")
        self.site = Path(tempfile.mkdtemp(prefix="echoic-report-"))
        paths = [self.site] * (not installed) + [ROOT, ROOT / "tests", os.getenv("PYTHONPATH")]
        self.env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.getenv('PATH', '')}",
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTHONFAULTHANDLER": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HF_HUB_OFFLINE": "1",
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        shutil.rmtree(self.site)

    def python(self, seconds: float, *arguments: object, **env: str) -> Outcome:
        return process.run([sys.executable, *arguments], self.env | env, ROOT, seconds)

    def worker(self, name: str, seconds: float, **env: str) -> Outcome:
        flags = ["--shrunk"] * self.shrunk
        return self.python(seconds, "-m", f"gpu_report.workers.{name}", *flags, **env)

    def pytest(self, seconds: float, *arguments: str, shrunk_to: str, **env: str) -> Outcome:
        """`shrunk_to` picks the few tests of a shrunk run."""
        flags = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "gpu_report.workers.tests"]
        if self.shrunk:
            flags += ["-m", "torch and not gpu", "-k", shrunk_to]
        else:
            workers = min(_MOST_TEST_WORKERS, os.cpu_count() or 1) if len(arguments) > 1 else 0
            flags += ["--stage", _GPU_STAGE, "-p", "xdist", f"-n{workers}", "--maxschedchunk=1"]
        return _count_tests(self.python(seconds, "-m", "pytest", *flags, *arguments, **env))


@dataclass(frozen=True)
class Phase:
    name: str
    weight: int
    """About the seconds that it should take on an H100 with 16 cores."""
    run: Callable[[Settings, float, float], Outcome]
    """Takes its seconds, and the moment by which the whole run must end."""
    needs_gpu: bool = True


def inspect_machine(settings: Settings, seconds: float) -> tuple[str, Outcome]:
    """The report's first line, and the facts."""
    found = settings.worker("machine", seconds)
    facts = {row["Fact"]: row["Value"] for row in found.rows}
    settings.has_gpu = "GPU" in facts
    if settings.has_gpu:
        headline = f"echoic on {facts['GPU']}."
    else:
        why = facts.get("No GPU") or f"the search for one {found.summary}"
        headline = f"No GPU was found: {why}."
        if settings.shrunk:
            settings.env["TRITON_INTERPRET"] = "1"
            headline += " Triton's interpreter stands in."
    return headline + " The models are shrunk, so speeds mean nothing." * settings.shrunk, found


def _build(settings: Settings, seconds: float, end: float) -> Outcome:
    flags = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    places = "--target", settings.site, f"--config-settings=build-dir={settings.build_dir}"
    return settings.python(seconds, "-m", "pip", "install", *flags, *places, ".")


def _smoke(settings: Settings, seconds: float, end: float) -> Outcome:
    """Triton 3.6's assembler is known to miscompile some kernels for Hopper, hence the fallbacks.

    One that helps serves the later phases, and this phase has failed all the same.
    """

    def attempt(env: dict[str, str]) -> Outcome:
        limit = max(1, min(seconds, end - monotonic()))
        return settings.pytest(limit, *_SMOKE_TESTS, shrunk_to="rms or replay", **env)

    outcome = attempt({})
    # A deadline that cut short tests which were passing says nothing against the assembler.
    tables = {row["table"] for row in outcome.rows}
    only_slow = outcome.status == "timed out" and tables & {"Tests", "Failed"} == {"Tests"}
    if outcome.status in ("passed", "skipped") or only_slow:
        return outcome
    for env in _fallbacks(settings):
        name, again = " ".join(f"{key}={value}" for key, value in env.items()), attempt(env)
        outcome.seconds += again.seconds
        outcome.rows.append({"table": "Fallbacks", "With": name, "Outcome": again.summary})
        if again.status == "passed":
            settings.env |= env
            outcome.reason += f"; it passes with {name}, which the later phases use"
            break
    return outcome


def _fallbacks(settings: Settings) -> Iterator[dict[str, str]]:
    yield {"DISABLE_MMA_V3": "1"}
    if settings.ptxas:  # Newer releases of Triton read the second name for Hopper too.
        names = "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"
        yield dict.fromkeys(names, str(settings.ptxas))


def _tests(settings: Settings, seconds: float, end: float) -> Outcome:
    """Only files with tests for the GPU, since others import what the machine may lack."""
    files = [
        str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if re.search(r"mark\.(every_backend|torch)\b", path.read_text(encoding="utf-8"))
    ]
    files.remove(_COMPARISON)
    files.sort(key=lambda name: [not name.startswith(first) for first in _FIRST_TESTS])
    return settings.pytest(seconds, *files, shrunk_to="inference_mode or test_scores")


def _comparison(settings: Settings, seconds: float, end: float) -> Outcome:
    return settings.pytest(seconds, _COMPARISON, shrunk_to="shrunk")


def _worker(name: str, **env: str) -> Callable[[Settings, float, float], Outcome]:
    return lambda settings, seconds, end: settings.worker(name, seconds, **env)


def _count_tests(outcome: Outcome) -> Outcome:
    """Turns the rows of `workers.tests` into counts, and lists of the tests that did not pass."""
    latest = {row["Test"]: row for row in outcome.rows if row["table"] == "Tests"}
    counts = Counter(row["Outcome"] for row in latest.values())
    rows: list[Row] = [row for row in outcome.rows if row["table"] != "Tests"]
    if counts.keys() - {"not reached", "cut off"}:
        rows.insert(0, {"table": "Tests", **counts})
    for row in latest.values():
        if row["Outcome"] in ("failed", "cut off", "skipped"):
            rows.append(
                {"table": row["Outcome"].capitalize(), "Test": row["Test"], "Why": row["Why"]}
            )
    if outcome.status == "passed" and not counts["passed"]:
        outcome.status = "skipped"
    tally = ", ".join(f"{count} {name}" for name, count in counts.items())
    outcome.reason, outcome.rows = "; ".join(filter(None, (outcome.reason, tally))), rows
    return outcome


PHASES = {
    phase.name: phase
    for phase in (
        Phase("build", 70, _build, needs_gpu=False),
        Phase("smoke", 70, _smoke),
        Phase("tests", 150, _tests),
        Phase("comparison", 45, _comparison),
        Phase("engine", 70, _worker("engine_speed")),
        Phase("kernels", 50, _worker("kernel_speed")),
        Phase("cpu", 100, _worker("cpu_speed", CUDA_VISIBLE_DEVICES=""), needs_gpu=False),
    )
}
