"""The thread that runs the engine, and the way in for all other threads."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from echoic.engine.core import Engine
from echoic.engine.time_slicing import TimeSlicer
from echoic.errors import EngineError

logger = logging.getLogger("echoic")

Command = Callable[[Engine], None]


class EngineLoop:
    """Owns the engine and its thread. Commands from any thread run in order, between two steps."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._inbox: SimpleQueue[Command | None] = SimpleQueue()
        self._held: deque[tuple[Command, Future[None] | None]] = deque()
        """A command that waits for the engine to be idle, with its future; then those behind it."""
        self._lock = threading.RLock()
        self._closed: str | None = None  # Why it takes no more work.
        self._slicer: TimeSlicer | None = None
        self._process = os.getpid()
        if engine.encoder_runner:
            engine.encoder_runner.wake = partial(self._inbox.put, lambda engine: None)
        if engine.offloader:
            engine.offloader.wake = partial(self._inbox.put, Engine.finish_reads)
        self._thread = threading.Thread(target=self._run, name="echoic-engine", daemon=True)
        self._thread.start()
        self.thread_id = self._thread.ident

    def share_cores(self, slicer: TimeSlicer) -> None:
        def join(engine: Engine) -> None:
            self._slicer, engine.token_budget.shares_cores = slicer, True

        self.post(join)

    def check_open(self) -> None:
        if self._closed:
            raise EngineError(self._closed)

    def shutdown(self) -> None:
        """Cancels all requests, and frees the model."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._closed = self._closed or "the engine has been shut down"
            self._inbox.put(None)
            if engine := self._engine:
                engine.runner.backend.cancel()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def post(self, command: Command) -> None:
        if os.getpid() != self._process:
            raise EngineError("an LLM does not survive fork(); create it in the child process")
        with self._lock:
            self.check_open()
            self._inbox.put(command)

    def post_when_idle(self, command: Command) -> Future[None]:
        """It runs once the open requests have ended. If it raises, the engine has failed."""
        future = Future[None]()
        self.post(lambda _: self._held.append((command, future)))
        return future

    def post_in_turn(self, command: Command, *, at_once_too: bool = False) -> None:
        """It does not pass a command that waits for the engine to be idle."""

        def run(engine: Engine) -> None:
            if self._held:
                self._held.append((command, None))
            if at_once_too or not self._held:
                command(engine)

        self.post(run)

    def _release(self, engine: Engine) -> None:
        while self._held:
            command, future = self._held[0]
            if future and engine.requests and not future.cancelled():
                return
            if not future or future.set_running_or_notify_cancel():
                command(engine)
                if future:
                    future.set_result(None)
            self._held.popleft()

    def _run(self) -> None:
        engine, failure = self._engine, None
        assert engine is not None
        try:
            self._serve(engine)
        except BaseException as error:
            logger.debug("the engine has failed", exc_info=True)
            failure = EngineError(f"the engine has failed: {type(error).__name__}: {error}")
            failure.__cause__ = error
            with self._lock:
                self._closed = str(failure)
            while not self._inbox.empty():
                with suppress(Exception):
                    self._obey(engine)
        if self._slicer:
            self._slicer.leave(self)
        for command, future in self._held:
            with suppress(Exception):
                future.set_exception(EngineError(self._closed)) if future else command(engine)
        self._held.clear()
        engine.abandon(failure)
        self._engine = None

    def _serve(self, engine: Engine) -> None:
        busy = False
        while True:
            # Only what is there now, so that commands cannot starve the steps. Idle, it blocks.
            for _ in range(self._inbox.qsize() or not busy):
                if not self._obey(engine):
                    return
            self._release(engine)
            if self._slicer and engine.requests:
                self._slicer.take(self)
            busy = bool(engine.requests) and engine.step() and bool(engine.requests)
            if self._slicer and not busy:
                self._slicer.leave(self)
            busy = busy or bool(self._held and not engine.requests)

    def _obey(self, engine: Engine) -> bool:
        command = self._inbox.get()
        if command:
            command(engine)
        return command is not None
