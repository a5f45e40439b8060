"""Batch jobs in Parquet files."""

import base64
import json
from pathlib import Path
from typing import Any

from echoic.batch.jobs import without_nulls
from echoic.errors import ConfigError
from echoic.inputs.text_files import Line

_MAGIC = b"PAR1"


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


def read_rows(path: Path) -> list[Line]:
    arrow = import_arrow()
    try:
        rows = arrow.parquet.read_table(path).to_pylist(maps_as_pydicts="strict")
    except (arrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not rows:
        raise ConfigError(f"{path} holds no rows")
    return list(enumerate(map(without_nulls, rows), 1))


def encode(records: list[dict[str, Any]]) -> bytes:
    """A column that Arrow has no one type for, such as logprobs, is written as JSON text."""
    arrow, columns = import_arrow(), {}
    for name in dict.fromkeys(key for record in records for key in record):
        values = [record.get(name) for record in records]
        try:
            columns[name] = arrow.array(values)
            if name == "embedding" and columns[name].type == arrow.list_(arrow.float64()):
                narrow = columns[name].cast(arrow.list_(arrow.float32()))
                is_exact = narrow.cast(columns[name].type).equals(columns[name])
                columns[name] = narrow if is_exact else columns[name]
            if "logprobs" in name and columns[name].type.num_fields:
                raise TypeError
            arrow.parquet.write_table(
                arrow.table([columns[name][:0]], [name]), arrow.MockOutputStream()
            )
        except (arrow.ArrowException, TypeError, OverflowError, UnicodeError):
            texts = [None if v is None else json.dumps(v, default=as_text) for v in values]
            columns[name] = arrow.array(texts, arrow.string())
    file = arrow.BufferOutputStream()
    arrow.parquet.write_table(arrow.table(columns), file)
    return bytes(file.getvalue())


def as_text(value: object) -> str:
    """For the values of a column that JSON has no type for."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
