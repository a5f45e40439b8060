"""Builds, tests and times echoic on this machine, offline, and writes one report."""

import argparse
import signal
import sys
from pathlib import Path
from time import monotonic

from gpu_report.phases import PHASES, ROOT, Phase, Settings, inspect_machine
from gpu_report.report import Outcome, Report

FAILED, NOTHING_RAN = 1, 3
_INSPECTION_SECONDS = 90


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m gpu_report", description=__doc__)
    add, names = parser.add_argument, ", ".join(list(PHASES)[1:])
    add("phases", nargs="*", metavar="PHASE", help=f"of {names}; by default all")
    add("--output", type=Path, default=ROOT / "build/gpu-report.md", help="the JSON goes beside it")
    add("--seconds", type=_positive, default=570, help="for the whole run; by default 570")
    add(
        "--deadline",
        type=_deadline,
        action="append",
        default=[],
        metavar="PHASE=SECONDS",
        help="in place of that phase's share of the time",
    )
    add("--shrunk", action="store_true", help="tiny models; without a GPU, in Triton's interpreter")
    add("--installed", action="store_true", help="test the installed echoic, and build nothing")
    add("--build-dir", type=Path, default=ROOT / "build/report", help="for CMake's objects")
    add("--ptxas", type=Path, help="the assembler to fall back on; by default the one on PATH")
    flags = parser.parse_args(arguments)
    for name in [*flags.phases, *dict(flags.deadline)]:
        if name not in PHASES:
            parser.error(f"there is no phase {name}; see {', '.join(PHASES)}")
    if flags.output.is_dir() or flags.output.suffix == ".json":
        parser.error(f"--output names the Markdown file, and {flags.output} cannot be it")
    if flags.ptxas and not flags.ptxas.is_file():
        parser.error(f"there is no file {flags.ptxas}")
    return flags


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is no time")
    return float(text)


def _deadline(text: str) -> tuple[str, float]:
    name, _, seconds = text.partition("=")
    return name, _positive(seconds)


def share_of_time(phase: Phase, later: list[Phase], left: float) -> float:
    """What one phase leaves, the later ones share. All depend on the build, so it may take most."""
    if phase.name == "build":
        return 0.8 * left
    return left * phase.weight / sum(other.weight for other in (phase, *later))


def run_phases(flags: argparse.Namespace, settings: Settings, report: Report, end: float) -> None:
    due = []
    for phase in PHASES.values():
        if flags.phases and phase.name not in ("build", *flags.phases):
            report.set(phase.name, Outcome("skipped", "it was not chosen"))
        elif phase.name == "build" and flags.installed:
            report.set(phase.name, Outcome("skipped", "the installed echoic is tested"))
        elif phase.needs_gpu and not (settings.has_gpu or flags.shrunk):
            report.set(phase.name, Outcome("skipped", "there is no GPU"))
        else:
            due.append(phase)
    while due:
        phase, left = due.pop(0), end - monotonic()
        if left < 1:
            report.set(phase.name, Outcome("not run", "the time was up"))
            continue
        report.set(phase.name, Outcome("unfinished", "the report ended during it"))
        seconds = min(left, dict(flags.deadline).get(phase.name) or share_of_time(phase, due, left))
        outcome = phase.run(settings, seconds, end)
        report.set(phase.name, outcome)
        print(f"{phase.name}: {outcome.summary}", flush=True)
        if phase.name == "build" and outcome.status != "passed":
            for other in due:
                report.set(other.name, Outcome("not run", "there is no build"))
            return


def main(arguments: list[str]) -> int:
    flags = parse(arguments)
    end = monotonic() + flags.seconds
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the running phase is ended too.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        report = Report(flags.output, list(PHASES))
    except OSError as error:
        sys.exit(f"cannot write {flags.output}: {error.strerror}")
    with Settings(
        flags.shrunk, flags.installed, flags.build_dir.resolve(), flags.ptxas
    ) as settings:
        report.start(*inspect_machine(settings, min(_INSPECTION_SECONDS, flags.seconds / 4)))
        print(report.headline, flush=True)
        run_phases(flags, settings, report, end)
    print(f"The report is in {flags.output}")
    ran = {name: o.status for name, o in report.phases.items() if o.status != "skipped"}
    if set(ran.values()) - {"passed"}:
        return FAILED
    return 0 if set(ran) & set(flags.phases or list(PHASES)[1:]) else NOTHING_RAN


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
