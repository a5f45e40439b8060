"""Runs a batch job, with a journal from which an interrupted one resumes."""

import hashlib
import json
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from echoic.batch import parquet
from echoic.batch.files import check_output, open_results, record_all, write_records
from echoic.batch.jobs import Job, Outcome
from echoic.errors import ConfigError
from echoic.inputs.text_files import Line
from echoic.loading import peft
from echoic.lora import LoRARequest
from echoic.models.loader import open_source
from echoic.settings.identity import spell

Run = Callable[[list[Job]], Generator[Outcome, None, None]]

_VERSION = 1


def model_version(model: str, settings: dict[str, Any]) -> object:
    revision = settings.get("revision")
    return open_source(model, None if revision is None else str(revision)).version()


def adapter_version(lora: LoRARequest) -> str:
    return peft.read_adapter(peft.open_adapter(lora.lora_path)).digest


def run_job(
    lines: list[Line],
    run: Run,
    identity: object,
    *,
    source: Path | None,
    output: Path | None,
    overwrite: bool,
    resumes: bool,
) -> int:
    """Returns how many rows failed. `identity` is all but the rows that the results depend on."""
    jobs: list[Job] = [(place, fields) for place, (_, fields) in enumerate(lines)]
    if output and parquet.names_parquet(output):
        parquet.import_arrow()
        resumes = True  # Such a file cannot grow row by row.
    if (
        not resumes
        or output is None
        or str(output) == "-"
        or (output.exists() and not output.is_file())
    ):
        with open_results(output, overwrite, source) as results, closing(run(jobs)) as outcomes:
            return record_all(lines, outcomes, results.add)
    check_output(output, overwrite, source)
    output = output.resolve()
    journal = output.with_name(f"{output.name}.partial")
    records: dict[int, dict[str, Any]] = {}
    with closing(_journaled(journal, jobs, run, identity, overwrite)) as outcomes:
        failures = record_all(lines, outcomes, records.__setitem__)
    write_records(output, [records[place] for place in range(len(jobs))])
    journal.unlink(missing_ok=True)
    return failures


def _journaled(
    path: Path, jobs: list[Job], run: Run, identity: object, overwrite: bool
) -> Generator[Outcome, None, None]:
    digest = hashlib.sha256(spell(identity).encode())
    for job in jobs:
        digest.update(spell(job).encode())
    header = json.dumps({"echoic_journal": _VERSION, "job": digest.hexdigest()}).encode()
    old_header, *entries = (path.read_bytes() if path.exists() else b"").split(b"\n")
    if old_header not in (header, b"") and not overwrite:
        raise ConfigError(
            f"{path} is from a job with other input, settings or weights; "
            "use --overwrite to start afresh"
        )
    finished = dict(_read(entries)) if old_header == header else {}
    if finished:
        print(f"resuming: {len(finished)} of {len(jobs)} requests are in {path}", file=sys.stderr)
    yield from finished.items()
    if len(finished) == len(jobs):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    lead = b"" if finished else header
    with (
        closing(run([job for job in jobs if job[0] not in finished])) as outcomes,
        path.open("ab") as file,
    ):
        for outcome in outcomes:
            if "error" not in outcome[1]:  # Those are tried again: a missing file may have come.
                if lead:
                    file.truncate(0)
                # The line's end comes first, in case a kill has cut the last one short.
                file.write(lead + b"\n" + json.dumps(outcome).encode())
                file.flush()
                lead = b""
            yield outcome


def _read(entries: list[bytes]) -> Iterator[Outcome]:
    for entry in entries:
        with suppress(ValueError, TypeError):
            place, described = json.loads(entry)
            yield place, described
