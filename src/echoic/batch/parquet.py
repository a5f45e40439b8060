"""Batch jobs in Parquet files."""

import base64
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from echoic.batch.rows import without_nulls
from echoic.errors import ConfigError
from echoic.inputs.text_files import Line

Record = dict[str, Any]

_MAGIC = b"PAR1"
_GROUP_ROWS = 1024


def names_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def holds_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def import_arrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ConfigError("Parquet needs pyarrow, which comes with the ray extra") from None
    return pyarrow


def read_rows(path: Path) -> Iterator[Line]:
    arrow = import_arrow()
    try:
        with arrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            batches = file.iter_batches(_GROUP_ROWS)
            rows = (row for own in batches for row in own.to_pylist(maps_as_pydicts="strict"))
            yield from enumerate(map(without_nulls, rows), 1)
    except (arrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None


def write(file: BinaryIO, records: Iterable[Record]) -> None:
    """A column that Arrow has no one type for, such as logprobs, is written as JSON text.

    It goes through `records` several times, and holds a group of them at a time.
    """
    arrow, types = import_arrow(), _find_types(records)
    schema = arrow.schema(
        (name, arrow.string() if own is None else own) for name, own in types.items()
    )
    with arrow.parquet.ParquetWriter(file, schema) as writer:
        for group in _groups(records):
            columns = [_column([row.get(name) for row in group], types[name]) for name in types]
            writer.write_table(arrow.table(columns, schema=schema))


def _find_types(records: Iterable[Record]) -> dict[str, Any]:
    """None stands for JSON text."""
    arrow = import_arrow()
    types: dict[str, Any] = {}
    for group in _groups(records):
        for name in dict.fromkeys(key for record in group for key in record):
            with _falling_back(types, name):
                if (known := types.setdefault(name, arrow.null())) is not None:
                    both = known, _type_of(name, [record.get(name) for record in group])
                    schemas = [arrow.schema([(name, own)]) for own in both]
                    types[name] = arrow.unify_schemas(schemas, promote_options="permissive")[0].type
    for group in _groups(records):
        for name in [name for name in types if types[name] is not None]:
            with _falling_back(types, name):  # A type may fit each group, and yet not all values.
                column = _column([record.get(name) for record in group], types[name])
                arrow.parquet.write_table(
                    arrow.table([column[:0]], [name]), arrow.MockOutputStream()
                )
    return types


def _type_of(name: str, values: list[Any]) -> Any:
    arrow = import_arrow()
    column = arrow.array(values)
    if "logprobs" in name and column.type.num_fields:
        raise TypeError
    if name == "embedding" and column.type == arrow.list_(arrow.float64()):
        narrow = column.cast(arrow.list_(arrow.float32()))
        return narrow.type if narrow.cast(column.type).equals(column) else column.type
    return column.type


@contextmanager
def _falling_back(types: dict[str, Any], name: str) -> Iterator[None]:
    try:
        yield
    except (import_arrow().ArrowException, TypeError, OverflowError, UnicodeError):
        types[name] = None


def _column(values: list[Any], type: Any) -> Any:
    arrow = import_arrow()
    if type is not None:
        return arrow.array(values, type)
    texts = [None if own is None else json.dumps(own, default=as_text) for own in values]
    return arrow.array(texts, arrow.string())


def _groups(records: Iterable[Record]) -> Iterator[list[Record]]:
    left = iter(records)
    while group := list(islice(left, _GROUP_ROWS)):
        yield group


def as_text(value: object) -> str:
    """For the values of a column that JSON has no type for."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
