"""`echoic chat` at a terminal."""

import io
import os
import signal
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pexpect
from rich.console import Console

from echoic.cli import terminal
from echoic.cli.commands.chat import _paths
from echoic.outputs import Parts

from support.commands import COMMAND


@contextmanager
def chatting(tiny, folder, *flags):
    env = os.environ | {
        "XDG_STATE_HOME": str(folder),
        "TERM": "xterm",
        "PROMPT_TOOLKIT_NO_CPR": "1",
    }
    arguments = [*COMMAND[1:], "chat", str(tiny), *map(str, flags)]
    # A shell starts a job in the background with Ctrl-C ignored, and children inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with pexpect.spawn(COMMAND[0], arguments, env=env, timeout=60, preexec_fn=heed) as chat:
        await_prompt(chat)
        yield chat
        chat.sendcontrol("d")
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0


def await_prompt(chat):
    chat.expect_exact("\x1b[?2004h")  # The editor asks for bracketed pastes.


def prompt_tokens(chat, keys):
    chat.send(keys + "\r")
    chat.expect(r"of (\d+) prompt tokens cached")
    count = int(chat.match[1])
    await_prompt(chat)
    return count


def test_a_paste_is_one_turn_and_the_history_lasts(tiny, llm, tmp_path):
    asked = llm.apply_chat_template([{"role": "user", "content": "one\ntwo\nthree"}])
    expected = len(llm.tokenizer.encode(asked, False))
    with chatting(tiny, tmp_path, "--max-tokens", 2) as chat:
        chat.send("/help\r")
        chat.expect("Ctrl-C stops a reply")
        await_prompt(chat)
        assert prompt_tokens(chat, "\x1b[200~one\rtwo\rthree\x1b[201~") == expected
    with chatting(tiny, tmp_path, "--max-tokens", 2) as chat:
        chat.expect(">")
        chat.send("\x1b[A")
        chat.expect("three")
        assert prompt_tokens(chat, "") == expected
    assert (tmp_path / "echoic/chat-history").stat().st_mode & 0o777 == 0o600


def test_ctrl_c_ends_only_the_reply(tiny, tmp_path):
    endless = "--max-attention-window", 64, "--sink-token-length", 4, "--max-tokens", 10**6
    with chatting(tiny, tmp_path, *endless, "--regex", "[QZ]{900000}", "--no-history") as chat:
        counts = []
        for _ in range(2):
            chat.send("go\r")
            chat.expect("[QZ]{3}")
            chat.sendcontrol("c")
            chat.expect(r"stopped; \d+ of (\d+)")
            counts.append(int(chat.match[1]))
            await_prompt(chat)
        assert counts[1] > 2 * counts[0]
        chat.sendcontrol("c")
        await_prompt(chat)
    assert not list(tmp_path.iterdir())


def test_a_dropped_files_path_is_read_as_a_shell_reads_it(tmp_path):
    (path := tmp_path / "my photo.webp").touch()
    for typed in (str(path), f"'{path}'", f'"{path}"', str(path).replace(" ", "\\ ")):
        assert _paths(typed) == [str(path)]


def test_markdown_is_rendered_and_no_text_is_lost(monkeypatch):
    text = "**Bold** <b>x</b>\x1b[2J\nnext\n\n```py\na = 1\n\nb = 2\n```\n\n<div>\n\n1. p\n\n2. q\n"

    class Reply:
        outputs = (SimpleNamespace(),)
        abort = tuple

        def __iter__(self):
            for self.outputs[0].parts_diff in (Parts("hm"), *(Parts("", c) for c in text)):
                yield self

    screen = io.StringIO()
    monkeypatch.setattr(terminal, "Console", lambda: Console(file=screen, width=40))
    terminal.render_stream(Reply())
    assert list(filter(None, map(str.strip, screen.getvalue().splitlines()))) == [
        *("hm", "Bold <b>x</b>\ufffd[2J", "next", "a = 1", "b = 2", "<div>", "1 p", "2 q")
    ]
