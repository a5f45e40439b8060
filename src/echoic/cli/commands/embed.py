"""`echoic embed`."""

import sys
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from echoic.cli.options import engine_options
from echoic.cli.replicas import cluster_options, run_jobs
from echoic.inputs.text_files import Line

if TYPE_CHECKING:
    from echoic.cluster.settings import ClusterSettings

_PATH = click.Path(path_type=Path)


@click.command()
@engine_options
@cluster_options
@click.argument("files", nargs=-1, type=_PATH)
@click.option(
    "--input", "source", type=_PATH, help="Rows in JSONL, CSV or Parquet, under any name."
)
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="For results: JSONL, or .parquet.",
)
@click.option("--overwrite", is_flag=True, help="Replace an existing --output file.")
@click.option("--lines", is_flag=True, help="A plain file has a text in each line.")
@click.option("--column", default="text", show_default=True, help="The field with a row's text.")
@click.option("--prompt-name", help="One of the model's prompts, such as query.")
@click.option("--prompt", help="A text to put before each.")
@click.option("--dimensions", type=int, help="Keep only so many.")
@click.option("--truncate", is_flag=True, help="Cut a text that is too long, and do not refuse it.")
@click.option("--cache-salt", help="Share what is cached only under this salt.")
def embed(
    model: str,
    settings: dict[str, Any],
    files: tuple[Path, ...],
    source: Path | None,
    output: Path | None,
    overwrite: bool,
    lines: bool,
    column: str,
    cluster: "ClusterSettings | None",
    **options: Any,
) -> int:
    """Embed FILES or the standard input: each row of a table, and any other file whole."""
    if not (files or source) and sys.stdin.isatty():
        raise click.UsageError("give files, or pipe a text in")

    from echoic.batch.disk_list import DiskList
    from echoic.batch.embedding import Embedder, as_job, columns, read_rows
    from echoic.batch.files import check_output, read_table
    from echoic.batch.journal import model_version
    from echoic.batch.running import run_job

    def read() -> Iterator[Line]:
        yield from read_table(source, columns(column)) if source else ()
        for path in files or ([] if source else [Path("-")]):
            if output and path.is_file():
                check_output(output, True, path)
            named = {"file": str(path)} if len(files) + bool(source) > 1 else {}
            for number, own in read_rows(path, lines, column):
                yield number, named | own if isinstance(own, dict) else f"in {path}, {own}"

    def run(jobs: Iterable[Any]) -> Generator[Any, None, None]:
        needed = ((place, as_job(fields, column)) for place, fields in jobs)
        return run_jobs(model, settings, partial(Embedder, options=options), cluster, needed)

    with DiskList(read()) as rows:
        if not rows:
            raise click.ClickException("the input holds no text")
        identity = "embed", model, model_version(model, settings), settings, column, options
        return int(
            run_job(rows, run, identity, source=source, output=output, overwrite=overwrite) > 0
        )
