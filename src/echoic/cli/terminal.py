"""A chat's two ends at a terminal: a line editor, and replies as rendered Markdown."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines

from echoic.cli.display import harmless
from echoic.outputs import RequestOutput

# Without HTML, which would be dropped, and without pictures, whose addresses would be.
_PARSER = MarkdownIt("js-default").disable("image")


def typed_turns(keeps_history: bool) -> Iterator[str]:
    """A paste is part of one turn. Ctrl-C clears the line, and Ctrl-D ends."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        "> ",
        history=_saved_history() if keeps_history else InMemoryHistory(),
        key_bindings=keys,
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
    )
    with suppress(EOFError):
        while True:
            try:
                line = session.prompt()
            except KeyboardInterrupt:
                print("/exit or Ctrl-D ends the chat", file=sys.stderr)
                continue
            yield line


def _saved_history() -> History:
    folder = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "echoic"
    try:
        (folder := folder.expanduser()).mkdir(0o700, parents=True, exist_ok=True)
        os.close(os.open(folder / "chat-history", os.O_RDWR | os.O_CREAT, 0o600))
    except (OSError, RuntimeError) as error:
        print(f"warning: the history will not be kept: {error}", file=sys.stderr)
        return InMemoryHistory()
    return FileHistory(folder / "chat-history")


def render_stream(output: RequestOutput) -> None:
    """Each block is printed for good once the next begins. Only the last is drawn again."""
    console, block = Console(), _OpenBlock()
    choice, is_thinking = output.outputs[0], False
    live = Live(block, console=console, transient=True, refresh_per_second=12)
    try:
        for _ in output:
            if thought := choice.parts_diff.reasoning:
                live.stop()
                console.out(harmless(thought), style="dim", end="", highlight=False)
                is_thinking = True
            if text := choice.parts_diff.content:
                if is_thinking:
                    console.out("\n")
                is_thinking = False
                live.start()
                if finished := block.add(harmless(text)):
                    console.print(_markdown(finished), "")
    finally:
        output.abort()
        rest, block.text = block.text, ""
        live.stop()
        console.print(_markdown(rest) if rest else "")


class _OpenBlock:
    def __init__(self) -> None:
        self.text = ""

    def add(self, text: str) -> str:
        """Returns the blocks that have ended. Only a whole line can tell that one has."""
        self.text += text
        if "\n" not in text:
            return ""
        lines = self.text.split("\n")
        tokens = _PARSER.parse("\n".join(lines[:-1]))
        last = max((own.map[0] for own in tokens if own.map and not own.level), default=0)
        self.text = "\n".join(lines[last:])
        return "\n".join(lines[:last]).strip("\n")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Its end, since what scrolls off the screen cannot be drawn again."""
        lines = console.render_lines(_markdown(self.text), options, pad=False)
        yield SegmentLines(lines[-max(1, console.height - 2) :], new_lines=True)


def _markdown(text: str) -> Any:
    shown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    shown.parsed = _PARSER.parse(text)
    for child in (child for token in shown.parsed for child in token.children or ()):
        child.type = "hardbreak" if child.type == "softbreak" else child.type
    return shown
