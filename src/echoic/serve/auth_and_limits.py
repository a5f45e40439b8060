"""What every request passes first: the key, its origin, the queue's bound and the body's limits.

It also cancels a handler whose client has gone, which the framework does only for streams.
"""

import asyncio
import hmac
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from echoic.errors import EngineError
from echoic.serve.dialects.table import dialect_of
from echoic.serve.errors import ApiError, as_api_error
from echoic.serve.page import FILES
from echoic.serve.settings import MAX_BUFFERED_BODIES, STALL_SECONDS, ServerSettings
from echoic.serve.streaming import starts_stream
from echoic.settings.patience import PATIENCE, Patience

OPEN_PATHS = (*FILES, "/health")
_FAREWELL_SECONDS = 0.5


class _Reply:
    """Knows how far a reply has got, and waits only so long for its reader."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_begun = self.is_streaming = False
        self.events = 0

    async def send(self, message: Message) -> None:
        async with asyncio.timeout(STALL_SECONDS):
            await self._send(message)
        if not self.has_begun:
            self.has_begun, self.is_streaming = True, starts_stream(message)
        elif self.is_streaming:
            self.events += message.get("body", b"").count(b"\ndata: ")
            self.is_streaming = bool(message.get("more_body"))


class AuthAndLimits:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings
        self._open_requests = 0
        self._buffered = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, dialect = _Reply(send), dialect_of(scope["path"])
        if scope["method"] == "HEAD":  # The server leaves the body out.
            scope = {**scope, "method": "GET"}
        try:
            self._check_key(scope)
            if scope["method"] == "POST":
                await self._post(self._check_origin(scope), receive, reply.send)
            else:
                await self._app(scope, receive, reply.send)
        except asyncio.CancelledError:  # The drain is over.
            ending = EngineError("the server is shutting down, and its drain timeout has passed")
            if not reply.has_begun:
                await dialect.error_response(ending)(scope, receive, send)
            elif reply.is_streaming:
                text = dialect.error_event(as_api_error(ending), reply.events)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_FAREWELL_SECONDS):
                        await send({"type": "http.response.body", "body": text.encode()})
        except Exception as error:
            if not reply.has_begun:
                await dialect.error_response(error)(scope, receive, send)
            elif not isinstance(error, TimeoutError):
                raise

    def _check_key(self, scope: Scope) -> None:
        key = self._settings.api_key
        if key is None or (scope["method"] != "POST" and scope["path"] in OPEN_PATHS):
            return
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not any(
            hmac.compare_digest(own.strip().encode("latin-1"), key.encode()) for own in given
        ):
            raise ApiError(
                "the API key is missing or wrong; send Authorization: Bearer KEY, or x-api-key",
                status=401,
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    def _check_origin(self, scope: Scope) -> Scope:
        """A browser asks before it sends JSON to another site, but not before it sends a form."""
        headers, allowed = Headers(scope=scope), self._settings.allowed_origins
        if (origin := headers.get("origin")) is None:
            return scope
        if site := headers.get("sec-fetch-site"):  # Unlike Host, it outlasts a proxy.
            is_own = site in ("same-origin", "none")
        else:
            is_own = origin.partition("://")[2] == headers.get("host")
        is_json = headers.get("content-type", "").lower().startswith("application/json")
        if not (is_own or is_json or origin in allowed or "*" in allowed):
            raise ApiError(f"{origin} is not in --allowed-origins", status=403)
        # A cluster's replica has a guard too, which knows no origins.
        return {**scope, "headers": [pair for pair in scope["headers"] if pair[0] != b"origin"]}

    async def _post(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._open_requests >= self._settings.max_queue_size:
            raise _busy(f"{self._open_requests} requests are open")
        messages: list[Message] = []
        sizes: list[int] = []
        self._open_requests += 1
        try:
            if await self._read_body(scope, receive, messages, sizes):
                await self._run(scope, receive, send, messages)
        finally:
            self._open_requests -= 1
            self._buffered -= sum(sizes)

    async def _read_body(
        self, scope: Scope, receive: Receive, messages: list[Message], sizes: list[int]
    ) -> bool:
        """False if the client has gone."""
        limit = self._settings.max_body_size
        stated, total = int(Headers(scope=scope).get("content-length", 0)), 0
        while max(stated, total) <= limit:
            if messages and not messages[-1].get("more_body"):
                return True
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    messages.append(await receive())
            except TimeoutError:
                raise ApiError(
                    f"the body stopped coming for the limit of {STALL_SECONDS:g} s",
                    status=408,
                    headers={"Connection": "close"},
                ) from None
            if messages[-1]["type"] == "http.disconnect":
                return False
            sizes.append(len(messages[-1].get("body", b"")))
            total += sizes[-1]
            self._buffered += sizes[-1]
            if total <= limit and self._buffered > MAX_BUFFERED_BODIES * max(limit, 32 << 20):
                raise _busy("too many large requests are open")
        raise ApiError(
            f"the body is past the limit of {limit:,} bytes", status=413, code="request_too_large"
        )

    async def _run(self, scope: Scope, receive: Receive, send: Send, body: list[Message]) -> None:
        body.reverse()
        gone = asyncio.ensure_future(receive())

        async def replay() -> Message:
            return body.pop() if body else await asyncio.shield(gone)

        scope["log_body"] = self._settings.log_requests

        async def handle() -> None:
            PATIENCE.set(patience)
            await self._app(scope, replay, send)

        patience = Patience(self._settings.max_grammar_seconds)
        handler = asyncio.ensure_future(handle())
        try:
            await asyncio.wait([handler, gone], return_when=asyncio.FIRST_COMPLETED)
            if handler.done():
                handler.result()
        finally:
            patience.is_over = True
            gone.cancel()
            handler.cancel()


def _busy(reason: str) -> ApiError:
    message = f"the server is full ({reason}); try again shortly"
    return ApiError(message, status=429, code="queue_full", headers={"Retry-After": "1"})
