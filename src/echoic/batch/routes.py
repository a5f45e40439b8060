"""Rows in OpenAI's Batch format. Each goes through the server's own app, without a socket."""

import asyncio
import json
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import httpx2

from echoic.batch.parquet import as_text
from echoic.batch.rows import as_meant
from echoic.errors import EngineError, RequestError
from echoic.llm import LLM, client_of
from echoic.lora import LoRARequest
from echoic.serve.app import make_app
from echoic.serve.models import ModelPlan, Models, ServedModel
from echoic.serve.settings import ServerSettings
from echoic.serve.spellings import OTHER_NAMES

Start = Callable[[dict[str, Any]], Future[dict[str, Any]]]

_TEXT_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_ROUTES = (*_TEXT_ROUTES, "/v1/embeddings", "/v1/rerank")


@contextmanager
def open_routes(
    llm: LLM, lora: LoRARequest | None, sampling: dict[str, Any], salt: str | None
) -> Iterator[Start]:
    """Yields a function that starts a row. `sampling` and `salt` are defaults for its body."""
    name = client_of(llm).info.name
    model = ServedModel(ModelPlan(name, [name], {}), llm)
    model = model.adapted(lora) if lora else model
    unbounded: Any = dict.fromkeys(("max_queue_size", "max_body_size"), sys.maxsize)
    app = make_app(Models([model]), ServerSettings(response_store_size=0, **unbounded))
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://batch")

    async def call(url: str, body: dict[str, Any]) -> dict[str, Any]:
        content, kind = json.dumps(body, default=as_text), {"Content-Type": "application/json"}
        reply = await client.post(url, content=content, headers=kind)
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError  # The app has taken it for the end of a drain.
        found = reply.json()
        error = {} if reply.is_success else found["error"]
        if reply.status_code == 503:
            raise EngineError(error["message"])
        response = {"status_code": reply.status_code, "request_id": found.get("id"), "body": found}
        return {"response": response, "error": error.get("message"), "code": error.get("code")}

    def start(row: dict[str, Any]) -> Future[dict[str, Any]]:
        url, body = _read(row)
        if (asked := body.pop("model", None)) not in (None, *model.names):
            warnings.warn(f"requests for the model {asked!r:.100} run on {name}", stacklevel=1)
        defaults = (_left_unset(sampling, body) if url in _TEXT_ROUTES else {}) | {
            "cache_salt": salt
        }
        return asyncio.run_coroutine_threadsafe(call(url, defaults | body), loop)

    with _event_loop() as loop:
        yield start


def _left_unset(sampling: dict[str, Any], body: dict[str, Any]) -> dict[str, Any]:
    """A body wins over a flag under any spelling. The server would take the two for a conflict."""
    taken = {own.partition(".")[0] for other, own in OTHER_NAMES.items() if body.get(other)}
    holders = [body.get(name) for name in ("text", "output_config")]
    formats = [body.get(name) for name in ("response_format", "output_format")]
    formats += [own.get("format") for own in holders if isinstance(own, dict)]
    if any(own and own != {"type": "text"} for own in formats):
        taken.add("guided_decoding")
    return {name: value for name, value in sampling.items() if name not in taken}


def _read(row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    url, body = row.get("url"), row.get("body")
    if str(row.get("method") or "POST").upper() != "POST":
        raise RequestError(f"method must be POST, not {row['method']!r:.50}")
    if url not in _ROUTES:
        raise RequestError(f"url must be one of {', '.join(_ROUTES)}, not {url!r:.100}")
    if not isinstance(body, dict):
        raise RequestError("body must be an object")
    if (body := as_meant(body)).get("stream"):
        raise RequestError("stream is not supported in a batch")
    return url, body


@contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """In a thread. At the end, its open tasks are cancelled."""
    started, ended = Future[asyncio.AbstractEventLoop](), Future[None]()

    async def serve() -> None:
        started.set_result(asyncio.get_running_loop())
        await asyncio.wrap_future(ended)

    thread = threading.Thread(target=asyncio.run, args=[serve()], name="echoic-batch", daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        ended.set_result(None)
        thread.join()
