import subprocess
import sys

COMMAND = (sys.executable, "-m", "echoic")


def echoic(*arguments, status=0, input=""):
    """Runs the command. `status=None` expects any failure."""
    run = subprocess.run(
        [*COMMAND, *map(str, arguments)], input=input.encode(), capture_output=True, timeout=600
    )
    run.stdout, run.stderr = run.stdout.decode(), run.stderr.decode()
    assert "Traceback" not in run.stderr
    assert run.returncode != 0 if status is None else run.returncode == status, run.stderr
    return run
