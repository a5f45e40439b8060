"""Installs what the chosen stages need."""

import os
import platform
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stages import Stage


def install(stages: Sequence[Stage]) -> None:
    """Downloading and unpacking leave a core idle, so the kernels are built meanwhile."""
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(job, stages) for job in (install_programs, install_libraries)]
        building = os.environ | {"PIP_NO_DEPS": "true"}
        subprocess.run(["make", "--silent", ".venv/.package"], check=True, env=building)
    for job in jobs:
        job.result()


def install_libraries(stages: Iterable[Stage]) -> None:
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    wanted = project["dependencies"]
    if any(stage.tests for stage in stages):
        wanted += project["optional-dependencies"]["test"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *wanted], check=True)


def install_programs(stages: Iterable[Stage]) -> None:
    """Those that are missing, where that is allowed. The tests that need one skip without it."""
    wanted = {name: package for stage in stages for name, package in stage.programs.items()}
    if platform.machine() != "x86_64":
        wanted.pop("aarch64-linux-gnu-g++", None)
    missing = [package for name, package in wanted.items() if not shutil.which(name)]
    if missing and shutil.which("apt-get") and (admin := _as_root()) is not None:
        subprocess.run([*admin, "apt-get", "update", "-qq"], check=True)
        install = "apt-get", "install", "-y", "-qq", "--no-install-recommends"
        subprocess.run([*admin, *install, *missing], check=True, stdout=subprocess.DEVNULL)


def _as_root() -> list[str] | None:
    """What goes before a command. A developer's sudo is left alone."""
    if os.geteuid() == 0:
        return []
    if os.environ.get("CI") and shutil.which("sudo"):
        asked = subprocess.run(["sudo", "-n", "true"], capture_output=True)
        return None if asked.returncode else ["sudo"]
    return None
