"""What every request passes first: the key, its origin, the queue's bound and the body's limits.

It also cancels a handler whose client has gone, which the framework does only for streams.
"""

import asyncio
import hmac
import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from echoic.serve.dialects.table import dialect_of
from echoic.serve.errors import ApiError, logger
from echoic.serve.settings import MAX_BUFFERED_BODIES, MAX_JSON_DEPTH, STALL_SECONDS, ServerSettings

OPEN_PATHS = ("/", "/page.js", "/page.css", "/health")


class AuthAndLimits:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings
        self._open_requests = 0
        self._buffered = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def send_in_time(message: Message) -> None:
            nonlocal begun
            begun = True
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)

        try:
            self._check_key(scope)
            if scope["method"] == "POST":
                await self._post(self._check_origin(scope), receive, send_in_time)
            else:
                await self._app(scope, receive, send_in_time)
        except Exception as error:
            if not begun:
                await dialect_of(scope["path"]).error_response(error)(scope, receive, send)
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
                raise ApiError("the body stopped coming", status=408) from None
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
        handler = asyncio.ensure_future(self._app(scope, replay, send))
        try:
            await asyncio.wait([handler, gone], return_when=asyncio.FIRST_COMPLETED)
            if handler.done():
                handler.result()
        finally:
            gone.cancel()
            handler.cancel()


def _busy(reason: str) -> ApiError:
    message = f"the server is full ({reason}); try again shortly"
    return ApiError(message, status=429, code="queue_full", headers={"Retry-After": "1"})


class _CheckedRequest(Request):
    async def json(self) -> Any:
        too_deep = ApiError(f"the body nests deeper than the limit of {MAX_JSON_DEPTH} levels")
        try:
            value = json.loads(await self.body())
        except RecursionError:
            raise too_deep from None
        except ValueError as error:
            raise ApiError(f"the body is not valid JSON: {error}") from None
        level = [value]
        for _ in range(MAX_JSON_DEPTH + 1):
            nested = [item for item in level if isinstance(item, dict | list)]
            level = [v for item in nested for v in (item.values() if type(item) is dict else item)]
            if not nested:
                if self.scope.get("log_body"):
                    logger.info("%s %.10000a", self.url.path, value)
                return value
        raise too_deep


class CheckedRoute(APIRoute):
    """Its JSON has a bounded depth."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def checked(request: Request) -> Response:
            return await handle(_CheckedRequest(request.scope, request.receive))

        return checked
