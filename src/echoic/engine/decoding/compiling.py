"""Runs llguidance's compiler, which can neither be interrupted nor trusted with a small stack.

As a program, it compiles the grammar on its standard input and keeps nothing: that is a trial.
"""

import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import llguidance

from echoic.settings.patience import PATIENCE, check_wanted

_STACK_BYTES = 1 << 30  # Only what is used takes memory.
_SETTING_STACK = threading.Lock()
_POLL_SECONDS = 0.05
_QUICK_CHARACTERS = 32 << 10  # The time grows with the square of the size.
_SLOW_TURN = threading.Lock()


def compile_grammar(tokens: Any, grammar: str) -> Any:
    """A matcher. For a client that may leave, a large grammar first has to pass a trial."""
    patience = PATIENCE.get()
    if patience is None or len(grammar) <= _QUICK_CHARACTERS:
        return _on_deep_stack(partial(_compile, tokens, grammar))
    while not _SLOW_TURN.acquire(timeout=_POLL_SECONDS):
        check_wanted()
    try:
        _try_in_a_process(grammar, patience.grammar_seconds)
        return _on_deep_stack(partial(_compile, tokens, grammar))
    finally:
        _SLOW_TURN.release()


def _compile(tokens: Any, grammar: str) -> Any:
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(tokens, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # Some faults show only now.
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def _try_in_a_process(grammar: str, seconds: int) -> None:
    """Only its time counts. Any other fault shows again, with its message, in this process."""
    command = [sys.executable, "-P", "-m", __name__, str(seconds)]
    with tempfile.TemporaryFile() as file:
        file.write(grammar.encode())
        file.seek(0)
        with subprocess.Popen(command, stdin=file, stderr=subprocess.DEVNULL) as trial:
            try:
                while not _has_ended(trial):
                    check_wanted()
            finally:
                trial.kill()
    if trial.returncode == -signal.SIGPROF:
        raise ValueError(f"compiling it is past the limit of {seconds} s")


def _has_ended(process: "subprocess.Popen[bytes]") -> bool:
    try:
        process.wait(_POLL_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return True


def _on_deep_stack(work: Callable[[], Any]) -> Any:
    """llguidance recurses along rules and `$ref`s without a limit, and an overflow is fatal."""
    result = Future[Any]()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    with _SETTING_STACK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="echoic-grammar", daemon=True).start()
        except RuntimeError as error:
            raise ValueError(f"there is no room for a stack to compile it: {error}") from None
        finally:
            threading.stack_size(usual)
    while not wait([result], _POLL_SECONDS).done:
        check_wanted()
    return result.result()


if __name__ == "__main__":
    signal.setitimer(signal.ITIMER_PROF, int(sys.argv[1]))  # Its signal ends the process.
    _on_deep_stack(
        partial(_compile, llguidance.LLTokenizer("byte"), sys.stdin.buffer.read().decode())
    )
