"""The processes of tensor parallelism. Rank 0 is the engine's own, and the others follow it."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch
import torch.distributed

from echoic.errors import ConfigError, EchoicError, EngineError

Result = TypeVar("Result")

_LAST_WORDS_SECONDS, _LAUNCH_SECONDS, _ABORT_SECONDS = 1.0, 1.0, 10.0
_TRIAL_BYTES = {"cpu": [1 << 10], "cuda": [1 << bits for bits in range(10, 27, 2)]}
"""NCCL chooses its algorithm by the size."""


class Group:
    """All ranks. It is none of PyTorch's global groups, so a caller's own are left alone."""

    def __init__(self) -> None:
        self._group: Any = None
        self._launching, self._is_aborted = threading.Lock(), False

    def join(self, folder: str, rank: int, count: int, device: str) -> None:
        """Waits for the others. They meet through a file, and gloo listens only on loopback."""
        c10d: Any = torch.distributed
        store = c10d.FileStore(os.path.join(folder, "store"), count)
        if device == "cuda":
            self._group = c10d.ProcessGroupNCCL(store, rank, count, c10d.ProcessGroupNCCL.Options())
        else:
            options = c10d.ProcessGroupGloo._Options()
            options._devices = [c10d.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            self._group = c10d.ProcessGroupGloo(store, rank, count, options)
        self._try_out(rank, count, device)

    def exchange(self, x: torch.Tensor) -> torch.Tensor:
        """As bytes, which no rank can round."""
        everyone = x.new_empty((self._group.size(), *x.shape))
        output, source = (own.reshape(-1).view(torch.uint8) for own in (everyone, x))
        with self._launching:
            if self._is_aborted:  # The launch would wait for a lock that the abort holds.
                raise RuntimeError("the group has been aborted")
            work = self._group._allgather_base(output, source)
        work.wait()
        return everyone

    def abort(self) -> None:
        """Ends the gathers in flight, which NCCL would let wait for ever for a rank that is gone.

        NCCL returns only once every CUDA graph that holds one of its gathers is destroyed.
        """
        self._is_aborted = True
        if self._launching.acquire(timeout=_LAUNCH_SECONDS):  # A stuck launch needs the abort.
            self._launching.release()
        with suppress(RuntimeError, AttributeError):
            self._group.abort()

    def _try_out(self, rank: int, count: int, device: str) -> None:
        """NCCL connects in its first gather, where a rank that had failed would hang the others.

        Some of its releases also mix up the ranks' parts, on GPUs that are listed out of order.
        """
        ranks, in_order = torch.arange(count, dtype=torch.uint8, device=device)[:, None], []
        for size in _TRIAL_BYTES[device]:
            in_order.append(bool((self.exchange(ranks[rank].repeat(size)) == ranks).all()))
        if not all(in_order):
            raise ConfigError(
                "the ranks' results are gathered in the wrong order; set NCCL_NVLS_ENABLE=0, or "
                "list the GPUs in ascending order in CUDA_VISIBLE_DEVICES"
            )


class Followers:
    """Any failure ends them all, since a rank that is out of step cannot catch up."""

    def __init__(self, count: int, device: str) -> None:
        """`count` includes rank 0."""
        self._crew = crew = _Crew()
        self.close = weakref.finalize(self, crew.stop)
        self.group, self.folder = crew.group, crew.folder.name
        self._lock = threading.Lock()
        for rank in range(1, count):
            crew.start(rank, _environment(rank, count) if device == "cuda" else None)

    def await_abort(self) -> None:
        """After `close`, and once no CUDA graph holds a gather."""
        self._crew.aborter.join(_ABORT_SECONDS)

    def call(self, own: Callable[[], Result], *message: Any) -> tuple[Result, list[Any]]:
        """They run the named method of `Follower` while this rank runs `own`. For any thread."""
        crew, data = self._crew, pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._lock:
            if not self.close.alive:
                raise EngineError(crew.death or "the other ranks have been stopped")
            try:
                for connection in crew.connections:
                    connection.send_bytes(data)
                result = own()
                replies = [connection.recv() for connection in crew.connections]
                for reply in replies:
                    if isinstance(reply, EchoicError):
                        raise reply
                if crew.death:  # A gather that was aborted raises nothing.
                    raise EngineError(crew.death)
                return result, replies
            except BaseException as error:
                cause = crew.explain(error)
                self.close()
                if cause is error:
                    raise
                raise cause from error


class _Crew:
    """What the watching threads share. They must not keep `Followers` alive."""

    def __init__(self) -> None:
        self.folder, self.group = tempfile.TemporaryDirectory(prefix="echoic-ranks-"), Group()
        self.connections: list[Connection] = []
        self.death = ""
        self._processes: list[subprocess.Popen[bytes]] = []
        self._ended, self._owner = threading.Event(), os.getpid()
        self.aborter = threading.Thread(target=self._abort, name="echoic-ranks", daemon=True)
        self.aborter.start()

    def start(self, rank: int, environment: dict[str, str] | None) -> None:
        """In a session of its own, so that Ctrl-C reaches only the caller."""
        ours, theirs = socket.socketpair()
        self.connections.append(Connection(ours.detach()))
        with theirs:
            program = "-P", "-m", f"{__package__}.follower", str(theirs.fileno()), str(rank)
            process = subprocess.Popen(
                [sys.executable, *program],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        self._processes.append(process)
        name = f"echoic-rank-{rank}"
        threading.Thread(target=self._watch, args=(rank, process), name=name, daemon=True).start()

    def explain(self, error: BaseException) -> BaseException:
        """What this rank sees is often only the echo of another's failure."""
        if isinstance(error, EchoicError) or not isinstance(error, Exception):
            return error
        self._ended.wait(_LAST_WORDS_SECONDS)
        for connection in self.connections:
            with suppress(EOFError, OSError):
                if connection.poll() and isinstance(reply := connection.recv(), EchoicError):
                    return reply
        return EngineError(self.death) if self.death else describe_failure(0, error)

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
        self._end_all()
        for process in self._processes:
            with process:  # Waits for it, and closes its pipe.
                pass
        self.folder.cleanup()

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        status = process.wait()
        if not self._ended.is_set():
            how = f"signal {-status}" if status < 0 else f"status {status}"
            self.death = f"rank {rank} of the tensor-parallel model has ended with {how}"
            self._end_all()

    def _end_all(self) -> None:
        self._ended.set()
        for process in self._processes:
            process.kill()

    def _abort(self) -> None:
        """It waits for the CUDA graphs to go, so no thread that could destroy them may call it."""
        self._ended.wait()
        self.group.abort()


def describe_failure(rank: int, error: Exception) -> EchoicError:
    if isinstance(error, ConfigError):
        return ConfigError(f"in rank {rank}: {error}")
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return EngineError(f"rank {rank} has run out of memory; a smaller KV cache leaves more")
    return EngineError(f"rank {rank} has failed: {type(error).__name__}: {error}")


def _environment(rank: int, count: int) -> dict[str, str]:
    """Its own GPU comes first. The others stay visible, for direct copies between them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:count] if visible else list(map(str, range(count)))
    return os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(names[rank:] + names[:rank])}
