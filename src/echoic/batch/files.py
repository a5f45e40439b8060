"""The files of a batch job: its rows in, and its results out."""

import json
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from echoic.batch import csv_rows, parquet
from echoic.batch.csv_rows import Columns
from echoic.batch.writing import replacing
from echoic.errors import ConfigError
from echoic.inputs.text_files import Line, json_lines, text_lines
from echoic.settings.validation import suggestion

_MOST_WARNINGS = 10


def read_table(path: Path, columns: Columns) -> Iterator[Line]:
    """Parquet, CSV or JSONL, by its content."""
    rows = parquet.read_rows(path) if parquet.holds_parquet(path) else _read_text(path, columns)
    if (first := next(rows, None)) is None:
        raise ConfigError(f"{path} holds no rows")
    return chain([first], rows)


def _read_text(path: Path, columns: Columns) -> Iterator[Line]:
    lines, skipped, line = text_lines(path), 0, ""
    for line in lines:
        if line.strip(",; \t\n") and line[:4] + line[5:] != "sep=\n":  # Excel's hint.
            break
        skipped += 1
    if "".join(line[:99].split())[:2] in ("[", "[{"):
        raise ConfigError(
            f"{path} is a JSON list, and JSONL has one object in each line; "
            "in pandas, save it with lines=True"
        )
    if not line.lstrip().startswith("{"):
        if separator := csv_rows.find_separator(line, columns):
            return csv_rows.read_rows(path, chain([line], lines), separator, skipped + 1, columns)
        if csv_rows.names_csv(path) and line:
            raise ConfigError(
                f"{path} is read as CSV, so its first line needs a column named "
                f"{' or '.join(columns.needed)}, and it is {line.strip()[:80]!r}"
            )
    return json_lines(chain([""] * skipped, [line], lines))


def warning_of_unread(rows: Iterable[Line], known: set[str]) -> Iterator[Line]:
    warned: set[str] = set()
    for row in rows:
        for key in sorted(row[1].keys() - known - warned) if isinstance(row[1], dict) else ():
            if len(warned) < _MOST_WARNINGS:
                warned.add(key)
                hint = suggestion(key, known)
                warnings.warn(f"{key!r} is only copied to the results{hint}", stacklevel=1)
        yield row


def check_output(path: Path, overwrite: bool, source: Path | None) -> None:
    if source and path.exists() and source.exists() and path.samefile(source):
        raise ConfigError(f"--output {path} is the input file")
    if path.exists() and path.stat().st_size and not overwrite:
        raise ConfigError(f"{path} exists; use --overwrite to replace it")


def write_records(path: Path, records: Iterable[dict[str, Any]], as_parquet: bool) -> None:
    with replacing(path) as file:
        if as_parquet:
            parquet.write(file, records)
        else:
            file.writelines(map(as_line, records))


def as_line(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False, default=parquet.as_text)
    # A lone surrogate from the input goes out as the escape that it came in.
    return text.encode(errors="backslashreplace") + b"\n"
