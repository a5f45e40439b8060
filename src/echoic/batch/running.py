"""Runs a batch job from its rows to its results, in memory that does not grow with them."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, BinaryIO

from echoic.batch import parquet
from echoic.batch.disk_list import DiskList
from echoic.batch.files import as_line, check_output, write_records
from echoic.batch.jobs import Job, Outcome
from echoic.batch.journal import Journal, open_journal
from echoic.batch.rows import is_openai_request, openai_result
from echoic.batch.writing import copy_mode
from echoic.errors import ConfigError
from echoic.inputs.text_files import Line

Run = Callable[[Iterable[Job]], Generator[Outcome, None, None]]


def run_job(
    lines: DiskList[Line],
    run: Run,
    identity: object,
    *,
    source: Path | None,
    output: Path | None,
    overwrite: bool,
    grows: bool = False,
) -> int:
    """Returns how many rows failed. `identity` is all but the rows that the results depend on.

    If it `grows`, a JSONL file gets each result as it comes, and is put in order at the end.
    """
    with DiskList[dict[str, Any]]() as records, ExitStack() as stack:
        job = _Job(lines, records, run)
        if output is None or str(output) == "-":
            job.to_stream(sys.stdout.buffer)
        elif output.exists() and not output.is_file():
            job.to_stream(stack.enter_context(output.open("wb")))
        else:
            if as_parquet := parquet.names_parquet(output):
                parquet.import_arrow()
            check_output(output, True, source)
            target = output.resolve()
            path = target.with_name(f"{target.name}.partial")
            journal = stack.enter_context(open_journal(path, identity, job.unfinished()))
            if not (journal.is_own or journal.is_empty or overwrite):
                raise ConfigError(
                    f"{path} is from a job with other input, settings or weights; "
                    "use --overwrite to start afresh"
                )
            check_output(output, overwrite or journal.is_own, source)
            copy_mode(target, path)
            job.resume(journal, path)
            job.to_file(target, journal, as_parquet, grows and not as_parquet)
        if 0 < job.failures < (total := len(lines)):
            print(f"{total - job.failures} of {total} requests succeeded", file=sys.stderr)
        return job.failures


class _Job:
    def __init__(self, lines: DiskList[Line], records: DiskList[dict[str, Any]], run: Run) -> None:
        self._lines, self._records, self._run = lines, records, run
        self._done = self.failures = 0

    def unfinished(self) -> Iterator[Job]:
        places = (place for place in range(len(self._lines)) if not self._records.has(place))
        return ((place, self._lines[place][1]) for place in places)

    def resume(self, journal: Journal, path: Path) -> None:
        for outcome in journal.finished():
            self._record(*outcome)
        if self._done:
            counts = f"{self._done} of {len(self._lines)}"
            print(f"resuming: {counts} requests are in {path}", file=sys.stderr)

    def to_stream(self, stream: BinaryIO) -> None:
        """In the order of the input."""
        records, turn = self._records, 0
        try:
            with closing(self._outcomes()) as outcomes:
                for _ in outcomes:
                    while records.has(turn):
                        turn += 1
                        stream.write(as_line(records[turn - 1]))
                    stream.flush()
        finally:
            stream.writelines(
                as_line(records[n]) for n in range(turn, len(records)) if records.has(n)
            )

    def to_file(self, path: Path, journal: Journal, as_parquet: bool, grows: bool) -> None:
        """An old file stays until there is something new."""
        file = None
        with ExitStack() as stack:
            for outcome in stack.enter_context(closing(self._outcomes())):
                journal.add(outcome)
                if grows:
                    fresh = [self._records[outcome[0]]] if file else self._records
                    if not file:
                        stack.callback(write_records, path, self._records, False)
                        file = stack.enter_context(path.open("wb"))
                    file.writelines(map(as_line, fresh))
                    file.flush()
        if not file:
            write_records(path, self._records, as_parquet)

    def _outcomes(self) -> Generator[Outcome, None, None]:
        from tqdm import tqdm

        if self._done == len(self._lines):
            return
        counts: Any = {"initial": self._done, "total": len(self._lines)}
        with (
            closing(self._run(self.unfinished())) as outcomes,
            tqdm(outcomes, unit="request", disable=None, **counts) as progress,
        ):
            for place, described in progress:
                number = self._record(place, described)
                if error := described.get("error"):
                    self.failures += 1
                    progress.write(f"error: line {number}: {error}", file=sys.stderr)
                yield place, described

    def _record(self, place: int, described: dict[str, Any]) -> int:
        """Joins an outcome with its row of the input, and returns the number of that line."""
        number, fields = self._lines[place]
        own = fields if isinstance(fields, dict) else {}
        self._done += not self._records.has(place)
        if is_openai_request(own):
            self._records[place] = openai_result(number, own, described)
        else:
            added = {"line": number} | described
            kept = {f"input_{k}" if k in added and added[k] != v else k: v for k, v in own.items()}
            self._records[place] = kept | added
        return number
