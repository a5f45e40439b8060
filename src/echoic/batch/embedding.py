"""Texts to embed, as the rows of a batch job."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from echoic.batch import parquet
from echoic.batch.csv_rows import Columns, names_csv
from echoic.batch.files import read_table
from echoic.batch.jobs import Job, Outcome
from echoic.batch.rows import as_meant
from echoic.errors import ConfigError, RequestError
from echoic.inputs.text_files import Line, read_text, text_lines
from echoic.llm import LLM, client_of

if TYPE_CHECKING:
    from echoic.engine.client import PoolingCall

OPTIONS = ("prompt_name", "dimensions", "truncate", "cache_salt")
_ROWS_AT_ONCE = 128  # What a kill can lose.


@dataclass(frozen=True)
class Embedder:
    """A row's own fields win over `options`, which are those of `LLM.embed`."""

    llm: LLM
    options: dict[str, Any]

    def run(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        """A bad job fails alone."""
        client, left = client_of(self.llm), iter(jobs)
        client.prepare_pooling("embed", [], **self.options)  # A bad option would fail every row.
        while group := list(islice(left, _ROWS_AT_ONCE)):
            calls = {}
            for place, fields in group:
                try:
                    calls[place] = self._prepare(fields)
                except (RequestError, ConfigError) as error:
                    yield place, {"error": str(error)}
            client.submit([call.requests[0] for call in calls.values()])
            for place, call in calls.items():
                tokens = len(call.requests[0].spec.prompt)
                try:
                    yield place, {"embedding": call.result()[0].tolist(), "prompt_tokens": tokens}
                except RequestError as error:
                    yield place, {"error": str(error)}

    def _prepare(self, fields: dict[str, Any] | str) -> "PoolingCall":
        if isinstance(fields, str):
            raise RequestError(fields)
        if not isinstance(text := fields.get("prompt"), str):
            raise RequestError("it has no text; --column names the field that holds it")
        own = as_meant({name: fields.get(name) for name in OPTIONS})
        options = self.options | ({"prompt": None} if "prompt_name" in own else {}) | own
        return client_of(self.llm).prepare_pooling("embed", [text], **options)


def as_job(fields: dict[str, Any] | str, column: str) -> dict[str, Any] | str:
    """Only what a worker needs. A JSON line that is a bare string has been read as a `prompt`."""
    if isinstance(fields, str):
        return fields
    text = fields.get(column, fields.get("prompt") if fields.keys() <= {"prompt", "file"} else None)
    return {"prompt": text} | {name: fields[name] for name in OPTIONS if name in fields}


def columns(column: str) -> Columns:
    return Columns([column], ("prompt_name", "cache_salt"), ("dimensions", "truncate"))


def read_rows(path: Path, by_line: bool, column: str) -> Iterable[Line]:
    """A table has a text in each row. Any other file is one text, or has one in each line."""
    is_jsonl = path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
    if is_jsonl or names_csv(path) or parquet.holds_parquet(path):
        return read_table(path, columns(column))
    if not by_line:
        return [(1, {"file": str(path), column: read_text(path).rstrip("\n")})]
    lines = enumerate(text_lines(path, "strict"), 1)
    return ((number, {column: own.rstrip("\n")}) for number, own in lines if own.strip())
