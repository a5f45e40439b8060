"""The flags that add pictures and videos to a message."""

import json
from collections.abc import Callable
from functools import wraps
from typing import Any

import click


def media_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The command gets `media`, the files' bytes by kind, and `processor_options`."""

    @click.option("--image", multiple=True, help="A picture to ask about. May be repeated.")
    @click.option("--video", multiple=True, help="A video to ask about, for Qwen's models.")
    @click.option("--mm-processor-kwargs", metavar="JSON", help="Options for preprocessing them.")
    @wraps(command)
    def run(
        image: list[str], video: list[str], mm_processor_kwargs: str | None, **given: Any
    ) -> Any:
        try:
            options = json.loads(mm_processor_kwargs or "null")
        except ValueError as error:
            raise click.UsageError(f"--mm-processor-kwargs is not valid JSON: {error}") from None
        files = {"image": image, "video": video}
        media = {
            kind: [read_medium(p, kind) for p in paths] for kind, paths in files.items() if paths
        }
        return command(media=media, processor_options=options, **given)

    return run


def read_medium(path: str, kind: str) -> bytes:
    """Read once, so that a wrong path shows before the model loads and a chat keeps its picture."""
    from echoic.inputs.locations import read_bytes

    return read_bytes(path, f"the {kind}")
