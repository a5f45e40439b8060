"""`echoic chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from echoic.cli.display import describe_reuse, note, print_stream
from echoic.cli.media import media_options, read_medium
from echoic.cli.options import engine_options, lora_option, sampling_options, speculating
from echoic.errors import PromptTooLongError, RequestError
from echoic.inputs.files import detect_encoding

_LONGEST_ENDLESS_REPLY = 4096


@click.command()
@engine_options
@sampling_options
@media_options
@lora_option
@click.option("--system", help="A system message.")
def chat(
    model: str,
    settings: dict[str, Any],
    sampling: dict[str, Any],
    media: dict[str, list[Any]],
    processor_options: dict[str, Any] | None,
    lora: Any,
    system: str | None,
) -> int:
    """Talk with MODEL, a line for each turn.

    /image PATH adds a picture to the next turn, /reset starts afresh, and /exit or Ctrl-D ends.
    """
    from echoic import LLM, SamplingParams
    from echoic.batch.jobs import check_generates, user_message
    from echoic.config import MAX_POSITIONS, KvCacheConfig

    params = SamplingParams(max_tokens=None).replace(**sampling)
    cache = KvCacheConfig.coerce("kv_cache_config", settings.get("kv_cache_config"))
    if cache.sink_token_length:
        if not (cache.max_tokens or cache.memory_fraction):
            # No turn goes back further than a reply, so more would only fill the memory.
            size = max(cache.max_attention_window or ()) + 2 * _LONGEST_ENDLESS_REPLY
            settings["kv_cache_config"] = cache.replace(max_tokens=size)
        settings.setdefault("max_seq_len", MAX_POSITIONS)
        # Nothing else would end a reply that goes round in circles.
        params.max_tokens = sampling.get("max_tokens", _LONGEST_ENDLESS_REPLY)
    opening: list[dict[str, Any]] = (
        [] if system is None else [{"role": "system", "content": system}]
    )
    messages, failed = opening, False
    with LLM(model, **speculating(settings)) as llm:
        check_generates(llm, lora)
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
                    asked,
                    params,
                    streaming=True,
                    lora_request=lora,
                    mm_processor_kwargs=processor_options,
                )
                print_stream(reply)
            except RequestError as error:
                hint = "; /reset starts afresh" if isinstance(error, PromptTooLongError) else ""
                note(f"error: {error}{hint}")
                failed = True
                continue
            messages = [*asked, {"role": "assistant", "content": reply.outputs[0].text}]
            if sys.stderr.isatty():
                note(click.style(f"[{describe_reuse(reply, llm.tokenizer)}]", dim=True))
    return int(failed and not sys.stdin.isatty())


def _turns() -> Iterator[str]:
    for line in _lines():
        if line.strip() in ("/exit", "/quit"):
            return
        if line.strip():
            yield line.strip()


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (Gives `input` line editing.)
    else:  # Line by line, so that a program at the other end of a pipe can take turns.
        stream: Any = sys.stdin
        encoding = detect_encoding(stream.buffer.peek())
        stream.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
        yield from stream
        return
    with suppress(EOFError):
        while True:
            yield input("> ")
