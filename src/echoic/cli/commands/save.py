"""`echoic save`."""

from pathlib import Path
from typing import Any

import click

from echoic.cli.options import EngineSettings, layered_engine_options, merge_settings


@click.command()
@click.argument("model")
@click.argument("folder", type=click.Path(path_type=Path))
@layered_engine_options
def save(model: str, folder: Path, layers: EngineSettings) -> None:
    """Write MODEL's packed weights to FOLDER, which then starts at once and gives the same bits.

    FOLDER keeps the settings that the bits depend on, such as --quantization, and no others.
    """
    from echoic.llm import LLM
    from echoic.loading.saved import check_target
    from echoic.settings.machine import gigabytes

    check_target(folder := folder.expanduser())
    settings: dict[str, Any] = {"device": "cpu", **merge_settings(*layers)}
    with LLM(model, **settings) as llm:
        llm.save(folder)
    print(f"saved {gigabytes(sum(path.stat().st_size for path in folder.iterdir()))} to {folder}")
