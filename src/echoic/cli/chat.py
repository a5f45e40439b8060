"""`echoic chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from echoic.cli.display import note, print_stream
from echoic.cli.media import media_options, read_medium, user_message
from echoic.cli.options import engine_options, sampling_options
from echoic.cli.reading import read_text
from echoic.errors import PromptTooLongError, RequestError

_LONGEST_ENDLESS_REPLY = 4096


@click.command()
@engine_options
@sampling_options
@media_options
@click.option("--system", help="A system message.")
def chat(
    model: str,
    settings: dict[str, Any],
    sampling: dict[str, Any],
    media: dict[str, list[Any]],
    processor_options: dict[str, Any] | None,
    system: str | None,
) -> int:
    """Talk with MODEL, a line for each turn.

    /image PATH adds a picture to the next turn, /reset starts afresh, and /exit or Ctrl-D ends.
    """
    from echoic import LLM, SamplingParams
    from echoic.config import MAX_POSITIONS, KvCacheConfig

    params = SamplingParams(max_tokens=None).replace(**sampling)
    if KvCacheConfig.coerce("kv_cache_config", settings.get("kv_cache_config")).sink_token_length:
        settings.setdefault("max_seq_len", MAX_POSITIONS)
        # Nothing else would end a reply that goes round in circles.
        params.max_tokens = sampling.get("max_tokens", _LONGEST_ENDLESS_REPLY)
    opening: list[dict[str, Any]] = (
        [] if system is None else [{"role": "system", "content": system}]
    )
    messages, failed = opening, False
    with LLM(model, **settings) as llm:
        llm.apply_chat_template([*opening, {"role": "user", "content": "Hello"}])  # Fails early.
        for line in _turns():
            if line == "/reset":
                messages = opening
                continue
            try:
                if line.startswith("/image "):
                    media.setdefault("image", []).append(
                        read_medium(line.removeprefix("/image ").strip(), "image")
                    )
                    continue
                asked, media = [*messages, user_message(line, media)], {}
                reply = llm.chat(
                    asked, params, streaming=True, mm_processor_kwargs=processor_options
                )
                print_stream(reply)
            except RequestError as error:
                hint = "; /reset starts afresh" if isinstance(error, PromptTooLongError) else ""
                note(f"error: {error}{hint}")
                failed = True
                continue
            messages = [*asked, {"role": "assistant", "content": reply.outputs[0].text}]
            if sys.stderr.isatty():
                total = len(reply.prompt_token_ids)
                note(
                    click.style(
                        f"[{reply.cached_tokens} of {total} prompt tokens cached]", dim=True
                    )
                )
    return int(failed and not sys.stdin.isatty())


def _turns() -> Iterator[str]:
    for line in _lines():
        if line.strip() in ("/exit", "/quit"):
            return
        if line.strip():
            yield line.strip()


def _lines() -> Iterator[str]:
    if sys.stdin.seekable() and not sys.stdin.isatty():  # A saved file, in any encoding.
        yield from read_text(None).split("\n")
        return
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (Gives `input` line editing.)
    sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    with suppress(EOFError):
        while True:
            yield input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff")
