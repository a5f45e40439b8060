"""The choice of kernel set and thread count."""

import logging
import os

import pytest

from echoic import ConfigError
from echoic.backends.cpu import _native, backend, kernels
from echoic.settings import machine

from support.dummy import dummy_llm
from support.native import SETS


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 16),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "300000 100000"}, 3),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/job\n",
                "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "250000\n",
                "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
    ],
)
def test_threads_follow_the_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.usable_cores(tmp_path) == cores


def test_threads_follow_the_mask_and_are_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {3, 9}, raising=False)
    monkeypatch.setattr(backend, "usable_cores", lambda: machine.usable_cores(tmp_path))
    with caplog.at_level(logging.INFO, "echoic"), dummy_llm(tmp_path) as llm:
        assert llm.num_threads == 2
    assert "2 threads" in caplog.text


def test_memory_follows_the_container(tmp_path):
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text("1000000\n")
    assert machine.usable_memory(tmp_path) == 1000000


@pytest.mark.parametrize("name", SETS)
def test_every_set_passes_the_check_at_load(name):
    assert _native.agrees_with_portable(name)


def test_a_forced_set_runs_or_raises(monkeypatch):
    monkeypatch.setenv("ECHOIC_KERNELS", "portable")
    assert kernels.choose_kernels() == "portable"
    monkeypatch.setenv("ECHOIC_KERNELS", "mmx")
    with pytest.raises(ConfigError, match=r"mmx.*portable"):
        kernels.choose_kernels()


def test_a_set_that_disagrees_is_skipped_with_a_warning(monkeypatch):
    monkeypatch.delenv("ECHOIC_KERNELS", raising=False)
    monkeypatch.setattr(_native, "supported_sets", lambda: ["broken", "portable"])
    monkeypatch.setattr(kernels, "_is_right", lambda name: False)
    with pytest.warns(UserWarning, match="broken"):
        assert kernels.choose_kernels() == "portable"


@pytest.mark.parametrize(("threads", "cores"), [(32, 16), (6, 4), (2, 2)])
def test_hyperthreads_count_only_on_a_small_machine(tmp_path, monkeypatch, threads, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(threads)), raising=False)
    for number in range(threads):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{number}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{number // 2 * 2}-{number | 1}")
    assert machine.usable_cores(tmp_path) == cores
