"""The journal from which an interrupted batch job resumes."""

import fcntl
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from echoic.batch.jobs import Job, Outcome
from echoic.errors import ConfigError
from echoic.loading import peft
from echoic.lora import LoRARequest
from echoic.models.loader import open_source
from echoic.settings.identity import spell

_VERSION = 1


def model_version(model: str, settings: dict[str, Any]) -> object:
    revision = settings.get("revision")
    return open_source(model, None if revision is None else str(revision)).version()


def adapter_version(lora: LoRARequest) -> str:
    return peft.read_adapter(peft.open_adapter(lora.lora_path)).digest


class Journal:
    """Another job's entries stay until this one has something to record."""

    def __init__(self, file: BinaryIO, header: bytes) -> None:
        self._file, self._header = file, header
        file.seek(0)
        found = file.readline().rstrip(b"\n")
        self.is_own, self.is_empty = found == header, not found

    def finished(self) -> Iterator[Outcome]:
        for entry in self._file if self.is_own else ():
            with suppress(ValueError, TypeError):
                place, described = json.loads(entry)
                yield place, described

    def add(self, outcome: Outcome) -> None:
        """Failures are tried again, since a missing file may have come."""
        if not self.is_own:
            self._file.truncate(0)
            self._file.write(self._header)
            self.is_own = True
        if not outcome[1].get("error"):
            # The line's end comes first, in case a kill has cut the last one short.
            self._file.write(b"\n" + json.dumps(outcome).encode())
        self._file.flush()


@contextmanager
def open_journal(path: Path, identity: object, jobs: Iterable[Job]) -> Iterator[Journal]:
    """It is removed once the job is done, or if it has stayed empty."""
    digest = hashlib.sha256(spell(identity).encode())
    for job in jobs:
        digest.update(spell(job).encode())
    header = json.dumps({"echoic_journal": _VERSION, "job": digest.hexdigest()}).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        with suppress(OSError):  # Some file systems have no locks.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another job is writing {path}") from None
        try:
            yield Journal(file, header)
        except BaseException:
            if not path.stat().st_size:
                path.unlink()
            raise
        path.unlink(missing_ok=True)
