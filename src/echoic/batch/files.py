"""The files of a batch job."""

import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from echoic.batch import parquet
from echoic.batch.jobs import KEYS, Outcome
from echoic.batch.writing import write_whole
from echoic.errors import ConfigError
from echoic.inputs.text_files import Line, read_lines
from echoic.settings.validation import suggestion


def read_table(path: Path) -> list[Line]:
    return parquet.read_rows(path) if parquet.holds_parquet(path) else read_lines(path)


def read_jobs(path: Path) -> list[Line]:
    jobs = read_table(path)
    others = {key for _, fields in jobs if isinstance(fields, dict) for key in fields} - KEYS
    for key in sorted(others)[:10]:
        warnings.warn(f"{key!r} is only copied to the results{suggestion(key, KEYS)}", stacklevel=1)
    return jobs


class Results:
    """Writes each result as soon as it is there. To a stream, it keeps the order of the input."""

    def __init__(self, stream: TextIO, in_order: bool) -> None:
        self.lines: dict[int, str] = {}
        self._stream = stream
        self._in_order = in_order
        self._next = 0

    def add(self, place: int, record: dict[str, Any]) -> None:
        self.lines[place] = _as_line(record)
        if not self._in_order:
            if len(self.lines) == 1:  # A file's old contents stay until there is something new.
                self._stream.truncate(0)
            self._stream.write(self.lines[place])
        while self._in_order and self._next in self.lines:
            self._stream.write(self.lines.pop(self._next))
            self._next += 1
        self._stream.flush()

    def sorted(self) -> list[str]:
        return [self.lines[place] for place in sorted(self.lines)]


@contextmanager
def open_results(path: Path | None, overwrite: bool, source: Path | None) -> Iterator[Results]:
    if path is None or str(path) == "-":
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        yield from _to_stream(sys.stdout)
    elif path.exists() and not path.is_file():
        with path.open("w", encoding="utf-8") as stream:
            yield from _to_stream(stream)
    else:
        check_output(path, overwrite, source)
        yield from _to_file(path.resolve())


def check_output(path: Path, overwrite: bool, source: Path | None) -> None:
    if source and path.exists() and source.exists() and path.samefile(source):
        raise ConfigError(f"--output {path} is the input file")
    if path.exists() and path.stat().st_size and not overwrite:
        raise ConfigError(f"{path} exists; use --overwrite to replace it")


def write_records(path: Path, records: list[dict[str, Any]]) -> None:
    is_parquet = parquet.names_parquet(path)
    write_whole(path, parquet.encode(records) if is_parquet else "".join(map(_as_line, records)))


def _as_line(record: dict[str, Any]) -> str:
    text = json.dumps(record, ensure_ascii=False, default=parquet.as_text)
    # A lone surrogate from the input goes out as the escape that it came in.
    return text.encode(errors="backslashreplace").decode() + "\n"


def _to_stream(stream: TextIO) -> Iterator[Results]:
    results = Results(stream, in_order=True)
    try:
        yield results
    finally:
        stream.writelines(results.sorted())


def _to_file(path: Path) -> Iterator[Results]:
    """Appends as results finish, so that a kill loses none, and puts them in order at the end."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as stream:
        results = Results(stream, in_order=False)
        try:
            yield results
        finally:
            if results.lines:
                write_whole(path, "".join(results.sorted()))


def record_all(
    jobs: list[Line], outcomes: Iterable[Outcome], add: Callable[[int, dict[str, Any]], None]
) -> int:
    """Joins each outcome with its row of the input. Returns how many failed."""
    from tqdm import tqdm

    failures = 0
    with tqdm(outcomes, total=len(jobs), unit="request", disable=None) as progress:
        for place, described in progress:
            number, fields = jobs[place]
            if "error" in described:
                failures += 1
                progress.write(f"error: line {number}: {described['error']}", file=sys.stderr)
            own = fields if isinstance(fields, dict) else {}
            added = {"line": number} | described
            kept = {f"input_{k}" if added.get(k, v) != v else k: v for k, v in own.items()}
            add(place, kept | added)
    if 0 < failures < len(jobs):
        print(f"{len(jobs) - failures} of {len(jobs)} requests succeeded", file=sys.stderr)
    return failures
