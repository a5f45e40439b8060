"""How many cores and how much memory this process may use."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")
_FEW_THREADS = 4


def usable_cores(root: Path = _ROOT) -> int:
    """A quota rounds down: threads that wait for each other stall when one is throttled."""
    quotas = []
    for folder in _cgroup_folders(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError, ZeroDivisionError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    quotas.append(max(1, int(quota) // int(period)))
    return min([_allowed_cores(root), *quotas])


def usable_memory(root: Path = _ROOT) -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroup_folders(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def available_memory(root: Path = _ROOT) -> int:
    """What other programs leave, where the system tells."""
    with suppress(OSError, ValueError, IndexError):
        return int((root / "proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10
    return usable_memory(root)


def memory_with_swap(root: Path = _ROOT) -> int:
    """Weights past this cannot be loaded at all."""
    limits = []
    with suppress(OSError, ValueError, IndexError):
        limits.append(
            int((root / "proc/meminfo").read_text().split("SwapTotal:")[1].split()[0]) << 10
        )
        for folder in _cgroup_folders(root, "memory"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / "memory.swap.max").read_text()))
    return usable_memory(root) + min(limits, default=0)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _physical_cores(root: Path, allowed: set[int]) -> int:
    """Hyperthreads share their multipliers, and many cores fill the memory's bandwidth anyway."""
    with suppress(OSError):
        places = (root / f"sys/devices/system/cpu/cpu{n}/topology" for n in allowed)
        cores = len({(own / "thread_siblings_list").read_text() for own in places})
        return max(cores, min(len(allowed), _FEW_THREADS))
    return len(allowed)


def _allowed_cores(root: Path) -> int:
    if hasattr(os, "sched_getaffinity"):
        return _physical_cores(root, os.sched_getaffinity(0))
    if sys.platform == "darwin":
        import subprocess

        with suppress(OSError, ValueError, subprocess.CalledProcessError):
            performance_cores = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
            return int(subprocess.check_output(performance_cores, stderr=subprocess.DEVNULL))
    return os.cpu_count() or 1


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroups of versions 1 and 2, and their ancestors, whose limits hold too."""
    mount = root / "sys/fs/cgroup"
    yield from (mount, mount / controller)
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (mount / controllers / folder for folder in (group, *group.parents))
