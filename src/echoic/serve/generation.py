"""What the routes that generate text have in common: from a body to the engine and back."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import copy_context
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Self

from echoic.chat.tools import ToolUse
from echoic.engine.client import Request
from echoic.errors import EngineError
from echoic.inputs.prompts import Prompt
from echoic.llm import client_of
from echoic.outputs import CompletionOutput, RequestOutput
from echoic.sampling_params import SamplingParams
from echoic.serve.dialects.schema import Sampling, TextRequest
from echoic.serve.errors import ApiError, unsupported
from echoic.serve.metrics import Metrics
from echoic.serve.models import Models, ServedModel
from echoic.serve.quota import Quota
from echoic.serve.replay import REPLAY_STATE, ReplayState
from echoic.serve.response_store import ResponseStore
from echoic.serve.settings import MAX_SEQUENCES, ServerSettings
from echoic.serve.spellings import with_own_neutrals

_WHOLE_PROMPT = 2**62
_WRITE_CHARACTERS = 64 << 10
# Large grammars wait for their turn to compile, and no other request should wait for their threads.
_GRAMMAR_WORKERS = ThreadPoolExecutor(1024, "echoic-grammars")


class Waker:
    """Sets events from an engine's thread. All those of a step cost the event loop one wake-up."""

    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._called = False

    def wake(self, loop: asyncio.AbstractEventLoop, signal: asyncio.Event) -> None:
        self._due.append(signal)
        if not self._called:
            self._called = True
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._called = False
        while self._due:
            self._due.popleft().set()


@dataclass(frozen=True)
class Service:
    settings: ServerSettings
    models: Models
    metrics: Metrics
    responses: ResponseStore
    waker: Waker


def sampling_params(
    model: ServedModel, body: TextRequest, **more: Any
) -> tuple[SamplingParams, int]:
    """Also how often each output is repeated: greedy choices are equal, and are computed once."""
    given = {name: getattr(body, name) for name in Sampling.model_fields} | more
    # OpenAI's penalties count only the output.
    fields: dict[str, Any] = {"max_tokens": None, "prompt_ignore_length": _WHOLE_PROMPT}
    fields |= {} if body.use_beam_search else model.sampling_defaults
    fields |= {name: value for name, value in given.items() if value is not None}
    fields = with_own_neutrals(fields)
    choices = {"n": fields.pop("n"), "best_of": fields.pop("best_of", None)}
    if (choices["best_of"] or choices["n"]) < choices["n"]:
        raise ApiError("best_of is less than n", "best_of")
    drawing: dict[str, Any] = {
        name: fields.get(name) for name in ("temperature", "top_k", "top_p", "min_p")
    }
    if SamplingParams(**drawing).greedy and not fields.get("use_beam_search"):
        if (choices["best_of"] or 0) > choices["n"]:
            fields.pop("length_penalty", None)  # It would rank equal candidates.
        return SamplingParams(**fields), choices["n"]
    return SamplingParams(**fields | choices), 1


def read_format(body: TextRequest, format: Any, name: str) -> dict[str, Any]:
    """The sampling fields for a format in the shape of `response_format`. `name` is its field's."""
    if not isinstance(format := format or {"type": "text"}, dict):
        raise ApiError(f"{name}: it must be an object", name)
    if (kind := format.get("type")) == "text":
        return {}
    if body.guided_decoding:
        raise ApiError(f"give either {name} or guided_decoding", name)
    if kind == "json_object":
        return {"guided_decoding": {"json_object": True}}
    if kind != "json_schema":
        raise unsupported(name, f"its type is {kind!r}; see guided_decoding")
    if not isinstance(described := format.get(kind), dict) or described.get("schema") is None:
        raise ApiError(f"a {name} of type json_schema needs a schema", name)
    return {"guided_decoding": {"json": described["schema"]}}


class Generation:
    """One body's requests. They start when it is read, and are aborted when that stops."""

    def __init__(
        self,
        service: Service,
        model: ServedModel,
        requests: list[Request],
        copies: int,
        replay: ReplayState,
    ) -> None:
        self.model, self.replay = model, replay
        self.outputs = replay.outputs = [request.output for request in requests]
        for (number, index), tokens in replay.known.items():
            requests[number].choices[index].known = tokens.copy()
        self._service, self._requests, self._copies = service, requests, copies
        # A search may end with fewer, which must not move the next prompt's indices.
        self._choices_each = len(self.outputs[0].outputs) * copies

    @classmethod
    async def prepare(
        cls,
        service: Service,
        model: ServedModel,
        body: TextRequest,
        prompts: Callable[[], Sequence[Prompt]],
        tool_use: ToolUse | None = None,
        **more: Any,
    ) -> Self:
        """`prompts` is called in a worker thread. `more` are further sampling fields."""
        client_of(model.llm).check_open()
        replay = REPLAY_STATE.get() or ReplayState()

        def accept() -> Any:
            params, copies = sampling_params(model, body, **more)
            made = prompts()
            if (count := len(made) * (choices := max(body.n, body.best_of or 1))) > MAX_SEQUENCES:
                raise ApiError(f"{count} sequences are past the limit of {MAX_SEQUENCES}", "n")
            requests = client_of(model.llm).prepare(
                made,
                params
                if params.greedy or params.seed is not None
                else [params.replace(seed=replay.seed + n) for n in range(len(made))],
                body.cache_salt,
                body.kv_cache_retention_config,
                streaming=body.stream,
                tool_use=tool_use,
                adapters=model.adapter,
                limit=Quota(len(made), choices, service.settings.max_request_logprobs),
            )
            return cls(service, model, requests, copies, replay)

        may_compile = (
            body.guided_decoding
            or more.get("guided_decoding")
            or (tool_use and tool_use.has_grammar)
        )
        workers = _GRAMMAR_WORKERS if may_compile else None
        loop = asyncio.get_running_loop()
        run: Self = await loop.run_in_executor(workers, copy_context().run, accept)
        return run

    @property
    def usage(self) -> dict[str, Any]:
        prompt = sum(len(output.prompt_token_ids) for output in self.outputs)
        said = self._copies * sum(c.length for output in self.outputs for c in output.outputs)
        cached = sum(min(o.cached_tokens, len(o.prompt_token_ids)) for o in self.outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": said,
            "total_tokens": prompt + said,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    @property
    def cache_miss(self) -> dict[str, Any] | None:
        """Of the first prompt that had one."""
        for number, output in enumerate(self.outputs):
            if output.cache_miss:
                return asdict(output.cache_miss) | (
                    {"prompt": number} if len(self.outputs) > 1 else {}
                )
        return None

    def choices(self, number: int) -> Iterator[tuple[int, RequestOutput, CompletionOutput]]:
        """Those of one prompt, each with its index in the reply."""
        output = self.outputs[number]
        for index, choice in enumerate(output.outputs * self._copies, number * self._choices_each):
            if choice.finish_reason == "cancelled":
                raise EngineError("the server is shutting down")
            yield index, output, choice

    async def finish(self) -> None:
        with self._running():
            for output in self.outputs:
                await output.aresult()

    async def follow(self, render: Callable[[int], str]) -> AsyncGenerator[str, None]:
        """Renders each update of each prompt, and joins those that a slow reader has missed."""
        signal = asyncio.Event()
        for output in self.outputs:
            output._on_update = partial(
                self._service.waker.wake, asyncio.get_running_loop(), signal
            )
        unfinished = dict(enumerate(self.outputs))
        with self._running():
            while unfinished:
                await signal.wait()
                signal.clear()
                for number, output in list(unfinished.items()):
                    text = ""
                    while len(text) < _WRITE_CHARACTERS and output._read():
                        text += render(number)
                    if output.finished:
                        del unfinished[number]
                    if text:
                        yield text
                    if len(text) >= _WRITE_CHARACTERS:  # More is unread, but others come first.
                        signal.set()
                        await asyncio.sleep(0)

    def _running(self) -> AbstractContextManager[None]:
        requests, self._requests = self._requests, []
        return running(self._service, self.model, requests)


@contextmanager
def running(service: Service, model: ServedModel, requests: list[Request]) -> Iterator[None]:
    """Starts the requests, and aborts them on any way out."""
    client_of(model.llm).submit(requests)
    outputs = [request.output for request in requests]
    del requests
    try:
        yield
    finally:
        for output in outputs:
            output.abort()
            service.metrics.record(model, output)
