"""Installs the programs that stages need, on a machine where that is allowed."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterable

from stages import Stage


def install_programs(stages: Iterable[Stage]) -> None:
    """Those that are missing. The tests that need one skip without it."""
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
