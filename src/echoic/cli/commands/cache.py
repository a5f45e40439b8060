"""`echoic cache`."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from echoic.cache.offload.disk_index import Folder

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.group()
def cache() -> None:
    """Look after a disk cache."""


@cache.command()
@click.argument("folder", type=_FOLDER, required=False)
@click.option("--disk-cache", type=_FOLDER, help="The same as FOLDER.")
@click.option("--json", "as_json", is_flag=True)
def info(folder: Path | None, disk_cache: Path | None, as_json: bool) -> None:
    """Show what FOLDER holds."""
    with _opened(folder or disk_cache) as found, closing(found.open_for_reading()) as index:
        query = "SELECT count(*), coalesce(sum(size), 0) FROM entries WHERE ready"
        entries, size = index.execute(query).fetchone()
        version = index.execute("PRAGMA user_version").fetchone()[0]
    if as_json:
        print(json.dumps({"format": version, "entries": entries, "bytes": size}))
    else:
        count = "1 entry" if entries == 1 else f"{entries:,} entries"
        print(f"{found.path}: {count}, {size / 1e6:,.1f} MB, format {version}")


@cache.command()
@click.argument("folder", type=_FOLDER, required=False)
@click.option("--disk-cache", type=_FOLDER, help="The same as FOLDER.")
def clear(folder: Path | None, disk_cache: Path | None) -> None:
    """Remove all blocks from FOLDER, and nothing else. Engines may be using it."""
    from echoic.cache.offload.disk import is_damage
    from echoic.cache.offload.disk_index import transaction

    with _opened(folder or disk_cache) as found:
        try:
            with closing(found.open_for_writing()) as index, transaction(index):
                found.remove_blocks()
                index.execute("DELETE FROM entries")
        except sqlite3.Error as error:
            if not is_damage(error):
                raise
            found.remove_blocks()
            found.remove_index()
            found.open_for_writing().close()
    print(f"{found.path} is empty")


@contextmanager
def _opened(path: Path | None) -> "Iterator[Folder]":
    from echoic.cache.offload.disk_index import Folder, NewerFormatError

    if path is None:
        raise click.UsageError("name the cache's folder")
    folder = Folder(path)
    if not (folder.index.exists() or folder.blocks.exists()):
        raise click.ClickException(f"{path} holds no disk cache")
    try:
        yield folder
    except NewerFormatError as error:
        raise click.ClickException(f"{path} is left alone: {error}") from None
    except sqlite3.Error as error:
        raise click.ClickException(f"cannot use the index in {path}: {error}") from None
