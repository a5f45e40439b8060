"""All that the layers above the engine may know of it, and ask of it."""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from echoic.backends.base import Backend
from echoic.cache.events import EventLog
from echoic.engine.adapters import AdapterStore
from echoic.engine.core import Engine
from echoic.engine.input_processor import InputProcessor
from echoic.engine.loop import EngineLoop
from echoic.engine.request import Request as Request
from echoic.engine.request import RequestSpec as RequestSpec
from echoic.engine.submission import prepare_requests
from echoic.engine.time_slicing import TimeSlicer as TimeSlicer
from echoic.engine.update_gate import UpdateGate
from echoic.errors import EngineError, RequestError
from echoic.graph.adapters import Adapter
from echoic.graph.graph import Graph, ModelCost
from echoic.graph.storage import PageLayout
from echoic.graph.weights import DType
from echoic.loading.raw_config import RawConfig
from echoic.loading.recipe import Task
from echoic.lora import LoRARequest
from echoic.models.loader import Model
from echoic.outputs import RequestOutput

if TYPE_CHECKING:
    from echoic.engine.pooling.requests import Pooler
    from echoic.engine.pooling.requests import PoolingCall as PoolingCall

_ABLE = {
    "generate": "a language model, such as Llama, Qwen or Gemma",
    "embed": "a sentence-transformers model, such as all-MiniLM-L6-v2 or Qwen3-Embedding",
    "rerank": "a cross-encoder, such as ms-marco-MiniLM-L6-v2, or Qwen3-Reranker",
}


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
    generates: bool
    poolers: "Mapping[Task, Pooler]"
    """For `embed` and `rerank`, if it can."""

    @property
    def tasks(self) -> list[Task]:
        return ["generate", *self.poolers] if self.generates else [*self.poolers]

    def check_task(self, task: Task) -> None:
        if task not in self.tasks:
            raise RequestError(
                f"{self.name} can {' and '.join(self.tasks)}, but to {task} you need {_ABLE[task]}"
            )


class EngineClient:
    """For any thread. It owns the engine's thread, which ends with the client's last reference."""

    def __init__(
        self,
        engine: Engine,
        info: ModelInfo,
        events: EventLog | None,
        model: Model,
        graphs: Mapping[str, Graph],
        save: Callable[[Backend, Path], None],
    ) -> None:
        self.info, self.events, self.stats, self._save = info, events, engine.stats, save
        self._backend: Callable[[], Backend | None] = weakref.ref(engine.runner.backend)
        self._loop, self._request_ids = EngineLoop(engine), itertools.count()
        self.check_open, self.call_between_steps = self._loop.check_open, self._loop.post
        self._model, self._graphs, self._adapters = model, graphs, AdapterStore(model, graphs)
        self.adaptable_layers = self._adapters.adaptable_layers
        self._gate = UpdateGate()
        self.one_version = self._gate.keeping_weights
        self.shutdown = weakref.finalize(self, _shut_down, self._loop, self._adapters)

    def prepare(self, *arguments: Any, **options: Any) -> list[Request]:
        """Checks prompts and makes their requests, but starts none. See `prepare_requests`."""
        self.info.check_task("generate")
        return prepare_requests(self.info.inputs, self.make_request, *arguments, **options)

    def prepare_pooling(self, task: Task, *arguments: Any, **options: Any) -> "PoolingCall":
        """The same for `Pooler.embed` or `Pooler.rerank`."""
        self.info.check_task(task)
        pooler = self.info.poolers[task]
        prepare: Any = pooler.embed if task == "embed" else pooler.rerank
        call: PoolingCall = prepare(self.make_request, *arguments, **options)
        return call

    def load_adapter(self, request: LoRARequest) -> Adapter:
        self.info.check_task("generate")
        return self._adapters.load(request, self._live_backend())

    def update_weights(self, given: Any) -> None:
        from echoic.engine.updating import prepare_update

        if threading.get_ident() == self._loop.thread_id:
            raise RequestError("the engine's own thread cannot wait for an update of its weights")
        with self._gate.updating():
            self.check_open()
            done = self._loop.post_when_idle(
                prepare_update(self._model, self._graphs.values(), given)
            )
            try:
                done.result()
            except BaseException:  # Such as Ctrl-C. One that has begun still needs its tensors.
                if not done.cancel():
                    wait([done])
                raise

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
        self._loop.post_in_turn(partial(Engine.add, requests=requests))

    def share_cores(self, slicer: TimeSlicer) -> None:
        """From now on the engine takes turns with the others that have this slicer."""
        self._loop.share_cores(slicer)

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
        with self.one_version():
            self._save(self._live_backend(), folder)

    def _live_backend(self) -> Backend:
        if (backend := self._backend()) is None:
            raise EngineError("the engine has been shut down")
        return backend

    def _abort(self, request_id: int) -> None:
        with suppress(EngineError):
            self._loop.post_in_turn(partial(Engine.abort, request_id=request_id), at_once_too=True)


def _shut_down(loop: EngineLoop, adapters: AdapterStore) -> None:
    loop.shutdown()
    adapters.clear()  # They hold on to the matrices.
