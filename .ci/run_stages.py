"""Runs the chosen stages on this machine: by default, the pre-merge ones."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from programs import install_programs
from stages import Parser, Stage, UsageError, add_selection_flags, select

FAILED, BAD_USAGE, NOTHING_RAN = 1, 2, 3


def gpu_names() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()


def can_run(stage: Stage, gpus: list[str]) -> bool:
    words = set(stage.hardware.lower().split("_"))
    suitable = sum(words <= set(name.lower().replace("-", " ").split()) for name in gpus)
    return stage.hardware == "CPU" or suitable >= stage.gpus


def run(stage: Stage) -> bool:
    print(f"\n=== {stage.name}", flush=True)
    # Workers would share one GPU's memory, and a CPU stage must not find a GPU.
    own = {"CUDA_VISIBLE_DEVICES": ""} if stage.hardware == "CPU" else {"WORKERS": "0"}
    env = os.environ | own | {"STAGE": stage.name}
    return subprocess.run(shlex.split(stage.command), env=env).returncode == 0


def main(arguments: list[str]) -> int:
    parser = Parser(prog=".ci/run", description=__doc__, allow_abbrev=False)
    add_selection_flags(parser)
    try:
        flags = parser.parse_args(arguments)
        chosen = select(flags)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_USAGE
    gpus, results, lines = gpu_names(), [], []
    # The installation mostly waits, so the kernels are built meanwhile.
    runnable = [stage for stage in chosen if can_run(stage, gpus)]
    installation = ThreadPoolExecutor(1).submit(install_programs, runnable)
    for stage in chosen:
        if stage not in runnable:
            outcome = f"not run: there is no {stage.runner} here"
        elif not all(results) and not flags.disable_fail_fast:
            outcome = "not run: an earlier stage has failed"
        else:
            if stage.programs:
                installation.result()
            started = time.monotonic()
            results.append(run(stage))
            outcome = (
                f"{'passed' if results[-1] else 'FAILED'} in {time.monotonic() - started:.0f} s"
            )
        lines.append(f"{stage.name:14}{outcome}")
    print("", *lines, sep="\n")
    return NOTHING_RAN if not results else 0 if all(results) else FAILED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
