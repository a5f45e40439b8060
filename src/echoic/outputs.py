"""A request's results, and the future through which they arrive."""

import logging
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from echoic.errors import EchoicError, EngineError, ResultTimeoutError
from echoic.graph.weights import Floats
from echoic.settings.compatibility import missing_attribute

FinishReason = Literal["stop", "length", "cancelled"]
MissReason = Literal["new", "diverged", "evicted", "no_snapshot", "no_room", "scoring", "disabled"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability, and its rank from 1."""

    logprob: float
    rank: int


Logprobs = dict[int, Logprob]


@dataclass(frozen=True)
class FunctionCall:
    """The function that a reply calls."""

    name: str
    arguments: str
    """A JSON object, as the model wrote it."""


def new_call_id() -> str:
    """One that no other call has."""
    return f"call_{os.urandom(12).hex()}"


@dataclass(frozen=True)
class ToolCall:
    """A call in a reply, in OpenAI's shape."""

    function: FunctionCall
    id: str = field(default_factory=new_call_id, compare=False)
    type: str = "function"


@dataclass(frozen=True)
class ToolCallDelta:
    """More of a call's arguments. A call that proves invalid never joins `tool_calls`."""

    id: str
    name: str
    arguments: str


@dataclass
class Parts:
    """What a piece of a chat's reply adds."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Those that it completes."""
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list, compare=False)


@dataclass(frozen=True)
class CacheMiss:
    """Why some of a prompt had to be computed, and the token at which the cause lies."""

    reason: MissReason
    position: int


@dataclass
class Timings:
    """Moments on `time.perf_counter`'s clock. Each is set as it comes, whatever has been read."""

    arrived: float = field(default_factory=perf_counter)
    started: float | None = None
    first_token: float | None = None
    ended: float | None = None


@dataclass(slots=True)
class Delta:
    """What is new in one output."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    logits: list[Floats] | None
    cumulative_logprob: float | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None


@dataclass(slots=True)
class Update:
    """What the engine sends to a `RequestOutput`."""

    deltas: list[Delta]
    cached_tokens: int
    prompt_logprobs: list[Logprobs | None] | None
    context_logits: Floats | None
    finished: bool
    error: EchoicError | None = None
    steps: int = 0
    cache_miss: CacheMiss | None = None


@dataclass
class CompletionOutput:
    """One output. The `_diff` fields hold what the latest update added."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs | None] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    text_diff: str = field(default="", repr=False, compare=False)
    token_ids_diff: list[int] = field(default_factory=list, repr=False, compare=False)
    logprobs_diff: list[Logprobs] = field(default_factory=list, repr=False, compare=False)
    content: str | None = field(default=None, repr=False, compare=False)
    """For a chat: `text`, without its reasoning and its tool calls."""
    reasoning_content: str | None = field(default=None, repr=False, compare=False)
    tool_calls: list[ToolCall] = field(default_factory=list, repr=False, compare=False)
    parts_diff: Parts = field(default_factory=Parts, repr=False, compare=False)
    _parse: Callable[[str, bool], Parts] | None = field(default=None, repr=False, compare=False)
    _logits: list[Floats] | None = field(default=None, repr=False, compare=False)

    @property
    def length(self) -> int:
        """The tokens so far."""
        return len(self.token_ids)

    @property
    def generation_logits(self) -> Floats | None:
        """One row for each token, if they were asked for."""
        if self._logits is None:
            return None
        if len(self._logits) > 1:
            self._logits = [np.concatenate(self._logits)]
        return self._logits[0]

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise missing_attribute(self, name)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_parse": None}

    def _extend(self, delta: Delta) -> None:
        self.text += delta.text
        self.token_ids += delta.token_ids
        self.text_diff, self.token_ids_diff = delta.text, delta.token_ids
        if delta.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += delta.logprobs
            self.logprobs_diff = delta.logprobs
        if delta.logits is not None:
            self._logits = self._logits or []
            self._logits += delta.logits
        self.cumulative_logprob = delta.cumulative_logprob
        self.finish_reason, self.stop_reason = delta.finish_reason, delta.stop_reason
        if self._parse:
            self.parts_diff = parts = self._parse(delta.text, bool(delta.finish_reason))
            self.content = (self.content or "") + parts.content
            self.reasoning_content = (self.reasoning_content or "") + parts.reasoning or None
            self.tool_calls += parts.tool_calls
            self._parse = None if delta.finish_reason else self._parse


class RequestOutput:
    """A request's results, and a future for them.

    A streaming request changes only as its reader iterates, so no difference is ever missed.
    """

    def __init__(
        self,
        request_id: int,
        prompt: str | None,
        prompt_token_ids: list[int],
        *,
        seed: int | None,
        count: int,
        streaming: bool,
        on_abort: Callable[[int], None],
        engine_thread: int | None,
    ) -> None:
        self._engine_thread = engine_thread
        self.request_id = request_id
        self.prompt = prompt
        self.prompt_token_ids = prompt_token_ids
        self.seed = seed
        self.outputs = [CompletionOutput(index) for index in range(count)]
        self.finished = False
        self.cached_tokens = 0
        self.cache_miss: CacheMiss | None = None
        """None if all of the prompt that could come from the cache did."""
        self.context_logits: Floats | None = None
        self.error: EchoicError | None = None
        self.decoding_iter = 0
        """The steps in which its first output got tokens."""
        self.timings = Timings()
        self._streaming = streaming
        self._on_update: Callable[[], object] | None = None
        self._on_abort: Callable[[int], None] | None = on_abort
        self._aborted = False
        self._unread: deque[Update] = deque()
        self._lock = threading.Lock()
        self._watchers: list[tuple[bool, Callable[[], object]]] = []

    def __repr__(self) -> str:
        return (
            f"RequestOutput(request_id={self.request_id}, prompt={self.prompt!r}, "
            f"outputs={self.outputs}, cached_tokens={self.cached_tokens}, finished={self.finished})"
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise missing_attribute(self, name)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {
            "_on_abort": None,
            "_on_update": None,
            "_lock": None,
            "_watchers": [],
        }

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    @property
    def avg_decoded_tokens_per_iter(self) -> float:
        """Above 1 where speculation has paid."""
        return self.outputs[0].length / max(1, self.decoding_iter)

    def result(self, timeout: float | None = None) -> Self:
        """Waits for the end. Raises the request's error if it failed."""
        self._wait(for_end=True, timeout=timeout)
        while self._read():
            pass
        return self

    async def aresult(self) -> Self:
        """Like `result`, without blocking the event loop."""
        await self._await(for_end=True)
        return self.result()

    def abort(self) -> None:
        """Ends the request with `finish_reason="cancelled"`. What it computed stays cached."""
        if on_abort := self._on_abort:
            self._aborted = True
            on_abort(self.request_id)

    def aborted(self) -> bool:
        """Whether it was cut short by `abort`."""
        return self._aborted

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Calls back once `result()` would not wait, perhaps in the engine's thread."""
        if not self._watch(True, lambda: callback(self)):
            callback(self)

    def __iter__(self) -> Iterator[Self]:
        if not self._streaming:
            yield self.result()
            return
        while True:
            self._wait(for_end=False)
            if not self._read():
                return
            yield self

    async def __aiter__(self) -> AsyncIterator[Self]:
        if not self._streaming:
            yield await self.aresult()
            return
        while True:
            await self._await(for_end=False)
            if not self._read():
                return
            yield self

    def _deliver(self, update: Update) -> None:
        # This may be the last reference to the LLM, whose shutdown must not run under the lock.
        _owner = self._on_abort
        with self._lock:
            if self._streaming:
                self._unread.append(update)
            else:
                self._apply(update)
            if update.finished:
                self._on_abort, self.timings.ended = None, perf_counter()
            due = [wake for for_end, wake in self._watchers if update.finished or not for_end]
            self._watchers = [] if update.finished else [w for w in self._watchers if w[0]]
        for wake in filter(None, (*due, self._on_update)):
            try:
                wake()
            except BaseException:
                logging.getLogger("echoic").exception(
                    "a callback of request %d raised", self.request_id
                )

    def _read(self) -> bool:
        """Applies the oldest unread update, if there is one."""
        with self._lock:
            found = bool(self._unread)
            if found:
                self._apply(self._unread.popleft())
        if self.error:
            raise self.error
        return found

    def _apply(self, update: Update) -> None:
        for output in self.outputs:
            output.text_diff, output.token_ids_diff, output.logprobs_diff = "", [], []
            output.parts_diff = Parts()
            output.prompt_logprobs = update.prompt_logprobs
        for delta in update.deltas:
            self.outputs[delta.index]._extend(delta)
        self.cached_tokens, self.context_logits = update.cached_tokens, update.context_logits
        self.error, self.finished = update.error, update.finished
        self.decoding_iter, self.cache_miss = update.steps, update.cache_miss
        if update.finished and not update.error:  # A search may find fewer than were asked for.
            self.outputs = [output for output in self.outputs if output.finish_reason]

    def _watch(self, for_end: bool, wake: Callable[[], object]) -> bool:
        """Has `wake` called at the next update or at the end. False if that has already come."""
        with self._lock:
            if self._on_abort is None or (self._unread and not for_end):
                return False
            self._watchers.append((for_end, wake))
            return True

    def _unwatch(self, for_end: bool, wake: Callable[[], object]) -> None:
        with self._lock, suppress(ValueError):
            self._watchers.remove((for_end, wake))

    def _refuse_deadlock(self) -> None:
        if self._on_abort and threading.get_ident() == self._engine_thread:
            raise EngineError("a callback or logits processor cannot wait for its own engine")

    def _wait(self, *, for_end: bool, timeout: float | None = None) -> None:
        self._refuse_deadlock()
        signal = threading.Lock()
        signal.acquire()
        if self._watch(for_end, signal.release) and not signal.acquire(
            timeout=-1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        ):
            self._unwatch(for_end, signal.release)
            raise ResultTimeoutError(f"request {self.request_id} did not finish in {timeout} s")

    async def _await(self, *, for_end: bool) -> None:
        import asyncio

        loop, signal = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(signal.set)

        if self._watch(for_end, wake):
            try:
                await signal.wait()
            finally:
                self._unwatch(for_end, wake)
