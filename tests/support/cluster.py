"""A real Ray of two nodes on loopback, and the processes that it has."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support.server import until

ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": uuid.uuid4().hex,
}


def demand_isolation():
    routes = Path("/proc/net/route")
    if not routes.exists() or len(routes.read_text().splitlines()) > 1:
        pytest.skip("needs a network namespace of its own; run it under tests/isolated.sh")


class Family:
    """The processes that inherit `env`."""

    def __init__(self):
        self.env = {"ECHOIC_TEST_FAMILY": uuid.uuid4().hex}

    def processes(self, title=""):
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                ours = self.env["ECHOIC_TEST_FAMILY"].encode() in (folder / "environ").read_bytes()
                if ours and title.encode() in (folder / "cmdline").read_bytes():
                    found.append(int(folder.name))
        return found

    def kill(self, *processes):
        for process in processes:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)


@contextmanager
def family():
    demand_isolation()
    made = Family()
    made.env["SPT_NOENV"] = "1"  # Or Ray's process titles would overwrite the environment.
    try:
        yield made
    finally:
        until(lambda: made.kill(*made.processes()) or not made.processes())


@contextmanager
def two_nodes(*flags):
    with family() as ray, tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        ray.address = f"127.0.0.1:{port}"
        start = [Path(sys.executable).with_name("ray"), "start", "--num-cpus=1", *flags]
        start += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"]
        head += ["--ray-client-server-port=1999"]
        for number, role in enumerate((head, [f"--address={ray.address}"])):
            env = os.environ | ENV | ray.env
            env["CUDA_VISIBLE_DEVICES"] = str(number) if "--num-gpus=1" in flags else ""
            subprocess.run([*start, *role], env=env, check=True, stdout=subprocess.DEVNULL)
        yield ray
