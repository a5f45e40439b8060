"""Batch jobs in CSV files, as pandas and Excel write them."""

import ast
import csv
import json
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from echoic.errors import ConfigError
from echoic.inputs.text_files import Line

_SEPARATORS = ",;\t"


class Columns(NamedTuple):
    """What a command knows of a table's columns. Any other holds text, and is only copied."""

    needed: Collection[str]
    """A table has at least one of these."""
    text: Collection[str] = ()
    typed: Collection[str] = ()
    """Their cells are numbers, flags, lists or objects."""

    def name_of(self, heading: str) -> str:
        plain = re.sub("[ -]", "_", heading.strip().lower())
        is_known = any(plain in own for own in self)
        return plain if is_known and heading not in self.needed else heading


def names_csv(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))


def find_separator(heading: str, columns: Columns) -> str | None:
    """The one with which this line names a column that is needed."""
    for separator in _SEPARATORS:
        with suppress(csv.Error):
            names = next(csv.reader([heading], delimiter=separator), [])
            if any(columns.name_of(name) in columns.needed for name in names):
                return separator
    return None


def read_rows(
    path: Path, lines: Iterator[str], separator: str, first: int, columns: Columns
) -> Iterator[Line]:
    """`lines` begin with the heading, whose number is `first`. An empty cell is left out."""
    csv.field_size_limit(1 << 30)
    heading, number = next(lines), first
    is_spaced = f"{separator} " in heading  # As typed by hand. Otherwise a space is a text's own.
    reader = csv.reader(
        chain([heading], lines), delimiter=separator, strict=True, skipinitialspace=is_spaced
    )
    try:
        names = list(map(columns.name_of, next(reader)))
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise ConfigError(f"{path} has two columns named {twice[0]!r}")
        number = first + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield number, _read_row(names, cells, separator, columns)
            number = first + reader.line_num
    except csv.Error as error:
        raise ConfigError(f"{path}, line {number}: the quotes are not valid CSV: {error}") from None


def _read_row(names: list[str], cells: list[str], separator: str, columns: Columns) -> Any:
    try:
        "".join(cells).encode()
    except UnicodeError:
        return "not valid UTF-8; in Excel, save as CSV UTF-8"
    if any(cells[len(names) :]):
        return (
            f"it has {len(cells)} cells under {len(names)} headings; "
            f"put quotes around a text with {separator!r}"
        )
    return {
        name: _value_of(name, cell, separator) if name in columns.typed else cell
        for name, cell in zip(names, cells, strict=False)
        if name and (cell.strip() if name in columns.typed else cell)
    }


def _value_of(name: str, cell: str, separator: str) -> Any:
    """In JSON, or as pandas prints it. What is neither stays text, for its field to judge."""
    if name == "stop" and not cell.startswith(("['", '["', "[]")):
        return cell
    if separator != ",":  # As where the comma is the decimal sign, and 1.000 may be a thousand.
        if re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell):
            return cell
        if re.fullmatch(r"-?\d+,\d+", cell):
            return float(cell.replace(",", "."))
    with suppress(ValueError, RecursionError):
        return json.loads(cell.lower() if cell.strip().lower() in ("true", "false") else cell)
    if cell.lstrip().startswith(("[", "{")):
        faults = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
        with suppress(*faults), warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(cell.strip())))
    return cell
