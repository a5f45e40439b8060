"""All that the layers above the engine may know of it, and ask of it."""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from echoic.backends.base import Backend
from echoic.cache.events import EventLog
from echoic.engine.core import Engine
from echoic.engine.input_processor import InputProcessor
from echoic.engine.loop import EngineLoop
from echoic.engine.request import Request as Request
from echoic.engine.request import RequestSpec
from echoic.engine.submission import prepare_requests
from echoic.engine.time_slicing import TimeSlicer
from echoic.errors import EngineError
from echoic.graph.graph import ModelCost
from echoic.graph.storage import PageLayout
from echoic.graph.weights import DType
from echoic.loading.raw_config import RawConfig
from echoic.outputs import RequestOutput


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The facts about a loaded model. They outlast its shutdown, and keep no weight alive."""

    name: str
    inputs: InputProcessor
    """Its tokenizer, its readers of pictures and clips, and its limits."""
    dtype: DType
    weights: str
    """Their format, or the scheme of a quantized checkpoint."""
    kernels: str
    threads: int
    cost: ModelCost
    layout: PageLayout
    page_count: int
    pool_fraction: float
    sampling_defaults: Mapping[str, Any]
    """generation_config.json."""
    generation: RawConfig
    """config.json, under generation_config.json."""
    fingerprint: Callable[[], str]


class EngineClient:
    """For any thread. It owns the engine's thread, which ends with the client's last reference."""

    def __init__(
        self,
        engine: Engine,
        info: ModelInfo,
        events: EventLog | None,
        save: Callable[[Backend, Path], None],
    ) -> None:
        self.info, self.events, self.stats, self._save = info, events, engine.stats, save
        self._backend: Callable[[], Backend | None] = weakref.ref(engine.runner.backend)
        self._loop, self._request_ids = EngineLoop(engine), itertools.count()
        self.check_open, self.call_between_steps = self._loop.check_open, self._loop.post
        self.shutdown = weakref.finalize(self, self._loop.shutdown)

    def prepare(self, *arguments: Any, **options: Any) -> list[Request]:
        """Checks prompts and makes their requests, but starts none. See `prepare_requests`."""
        return prepare_requests(self.info.inputs, self.make_request, *arguments, **options)

    def make_request(self, text: str | None, spec: RequestSpec) -> Request:
        output = RequestOutput(
            next(self._request_ids),
            text,
            ((spec.source and spec.source.tokens) or spec.prompt).copy(),
            seed=spec.seed,
            count=spec.params.n,
            streaming=spec.streaming,
            engine_thread=self._loop.thread_id,
            on_abort=self._abort,  # Also keeps the engine alive until the request ends.
        )
        return Request(spec, output)

    def submit(self, requests: Sequence[Request]) -> None:
        """The requests arrive together."""
        self.call_between_steps(partial(Engine.add, requests=requests))

    def dispose(self, root: Hashable) -> None:
        """What is cached under this root is evicted first."""
        with suppress(EngineError):
            self.call_between_steps(lambda engine: engine.scheduler.cache.dispose(root))

    def clear_cache(self) -> None:
        done = threading.Event()

        def clear(engine: Engine) -> None:
            try:
                engine.clear_caches()
            finally:
                done.set()

        self.call_between_steps(clear)
        if threading.get_ident() != self._loop.thread_id:
            done.wait()

    def measure(self, format: str | None) -> float:
        """See `Backend.measure`."""
        return self._live_backend().measure(format)

    def save(self, folder: Path) -> None:
        self.check_open()
        self._save(self._live_backend(), folder)

    def _live_backend(self) -> Backend:
        if (backend := self._backend()) is None:
            raise EngineError("the engine has been shut down")
        return backend

    def _abort(self, request_id: int) -> None:
        with suppress(EngineError):
            self.call_between_steps(partial(Engine.abort, request_id=request_id))


def share_cores(clients: Sequence[EngineClient]) -> None:
    """From now on these engines take turns."""
    slicer = TimeSlicer()
    for client in clients if len(clients) > 1 else ():
        client._loop.share_cores(slicer)
