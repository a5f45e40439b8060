"""Runs a command in a process group of its own, until a deadline."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

from gpu_report.report import Outcome
from gpu_report.rows import ROWS_VARIABLE

_LOG_CHARACTERS = 6000
_GRACE_SECONDS = 1


def run(command: Sequence[object], env: Mapping[str, str], cwd: Path, seconds: float) -> Outcome:
    """The outcome keeps the rows that the command had written, however it ended."""
    with tempfile.TemporaryDirectory() as folder:
        log, rows, started = Path(folder, "log"), Path(folder, "rows"), monotonic()
        rows.touch()
        with log.open("wb") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=cwd,
                env={**env, ROWS_VARIABLE: str(rows), "TMPDIR": folder},
                start_new_session=True,
            )
        try:
            outcome = _judge(process.wait(seconds))
        except subprocess.TimeoutExpired:
            outcome = Outcome("timed out", f"its deadline was {seconds:.0f} s")
            with suppress(subprocess.TimeoutExpired):
                process.send_signal(signal.SIGABRT)  # Python's fault handler logs where it was.
                process.wait(_GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver never ends.
                process.wait(_GRACE_SECONDS)
        outcome.seconds = monotonic() - started
        outcome.rows = [json.loads(line) for line in rows.read_text().split("\n")[:-1]]
        if outcome.status != "passed":
            outcome.log = log.read_text(errors="replace")[-_LOG_CHARACTERS:]
    return outcome


def _judge(code: int) -> Outcome:
    if code < 0:
        return Outcome("crashed", signal.strsignal(-code) or f"signal {-code}")
    return Outcome("failed", f"exit status {code}") if code else Outcome("passed")
