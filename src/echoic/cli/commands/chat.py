"""`echoic chat`."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from echoic.cli.display import describe_reuse, note, print_stream
from echoic.cli.media import media_options, read_medium
from echoic.cli.options import engine_options, lora_option, sampling_options, speculating
from echoic.errors import PromptTooLongError, RequestError
from echoic.inputs.files import detect_encoding

if TYPE_CHECKING:
    from echoic.outputs import RequestOutput

_LONGEST_ENDLESS_REPLY = 4096
_HELP = """\
/image PATH   add a picture to the next turn
/reset        start afresh
/help         show this
/exit         end the chat, as Ctrl-D does

Enter sends, and Alt-Enter begins a new line. A paste is part of one turn.
Up, Down and Ctrl-R find earlier turns. Ctrl-C stops a reply, or clears the line."""


@click.command()
@engine_options
@sampling_options
@media_options
@lora_option
@click.option("--system", help="A system message.")
@click.option("--markdown/--no-markdown", default=True, help="Render replies on a terminal.")
@click.option("--history/--no-history", default=True, help="Keep typed turns for the next chat.")
def chat(
    model: str,
    settings: dict[str, Any],
    sampling: dict[str, Any],
    media: dict[str, list[Any]],
    processor_options: dict[str, Any] | None,
    lora: Any,
    system: str | None,
    markdown: bool,
    history: bool,
) -> int:
    """Talk with MODEL. /help lists the commands and keys. From a pipe, each line is a turn."""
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
    messages, failed, is_typed = opening, False, sys.stdin.isatty()
    with LLM(model, **speculating(settings)) as llm:
        check_generates(llm, lora)
        llm.apply_chat_template([*opening, {"role": "user", "content": "Hello"}])  # Fails early.
        ask = partial(llm.chat, lora_request=lora, mm_processor_kwargs=processor_options)
        for line in _turns(history):
            try:
                if line == "/reset":
                    messages = opening
                elif line == "/help" or (is_typed and re.fullmatch("/[a-z?]+", line)):
                    note(_HELP)
                elif line.startswith("/image "):
                    paths = _paths(line.removeprefix("/image ").strip())
                    media.setdefault("image", []).extend([read_medium(p, "image") for p in paths])
                else:
                    asked, media = [*messages, user_message(line, media)], {}
                    reply: Any = ask(asked, params, streaming=True)
                    _show(reply, markdown and is_typed and sys.stdout.isatty())
                    messages = [*asked, {"role": "assistant", "content": reply.outputs[0].text}]
                    if sys.stderr.isatty():
                        note(click.style(f"[{_describe(reply, llm.tokenizer)}]", dim=True))
            except RequestError as error:
                hint = "; /reset starts afresh" if isinstance(error, PromptTooLongError) else ""
                note(f"error: {error}{hint}")
                failed = True
            except KeyboardInterrupt:
                if not is_typed:
                    raise
    return int(failed and not is_typed)


def _show(reply: "RequestOutput", as_markdown: bool) -> None:
    """At a terminal, Ctrl-C ends only the reply. What was shown of it stays in the chat."""
    try:
        if as_markdown:
            from echoic.cli.terminal import render_stream

            render_stream(reply)
        else:
            print_stream(reply)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        print()


def _describe(reply: "RequestOutput", tokenizer: Any) -> str:
    endings = {"stop": "", "length": "reached its limit; "}
    return endings.get(reply.outputs[0].finish_reason or "", "stopped; ") + describe_reuse(
        reply, tokenizer
    )


def _paths(typed: str) -> list[str]:
    """As a shell reads them, which is how a terminal writes a dropped file."""
    if typed.startswith(("data:", "file://")) or os.path.exists(os.path.expanduser(typed)):
        return [typed]
    try:
        return shlex.split(typed)
    except ValueError:
        return [typed]


def _turns(keeps_history: bool) -> Iterator[str]:
    for line in _lines(keeps_history):
        if line.strip() in ("/exit", "/quit"):
            return
        if line.strip():
            yield line.strip()


def _lines(keeps_history: bool) -> Iterator[str]:
    if sys.stdin.isatty():
        from echoic.cli.terminal import typed_turns

        note(click.style("/help lists the commands and keys", dim=True))
        yield from typed_turns(keeps_history)
    else:  # Line by line, so that a program at the other end of a pipe can take turns.
        stream: Any = sys.stdin
        encoding = detect_encoding(stream.buffer.peek())
        stream.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
        yield from stream
