"""Replies: JSON at once, or server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from operator import call
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from echoic.serve.errors import ApiError, as_api_error
from echoic.serve.settings import HEARTBEAT_SECONDS

DONE = "data: [DONE]\n\n"
COMMENT = ": waiting\n\n"

# All in ASCII, because some clients split lines at Unicode's line ends too.
# A function stands for its result, so that a large reply is made piece by piece as it is written.
to_json = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=call
).encode


def json_reply(body: Any, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), headers=headers, media_type="application/json")


def event(body: Any) -> str:
    return f"data: {to_json(body)}\n\n"


def named_event(name: str, /, **fields: Any) -> str:
    return f"event: {name}\n{event({'type': name} | fields | {'type': name})}"


def error_chunk(error: ApiError) -> str:
    return event(error.body) + DONE


def starts_stream(message: Message) -> bool:
    return any(value.startswith(b"text/event-stream") for _, value in message.get("headers", ()))


class EventStream(Response):
    """Sends its headers at once, and `keep_alive` whenever it has been silent for a while."""

    def __init__(
        self,
        events: AsyncGenerator[str, None],
        describe_error: Callable[[ApiError], str] = error_chunk,
        keep_alive: Callable[[], str] = lambda: COMMENT,
    ) -> None:
        self._events = events
        self._describe_error, self._keep_alive = describe_error, keep_alive
        self._last_sent = 0.0
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        clock = asyncio.get_running_loop().time

        async def write(text: str) -> None:
            self._last_sent = clock()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def beat() -> None:
            while True:
                if (rest := self._last_sent + HEARTBEAT_SECONDS - clock()) > 0:
                    await asyncio.sleep(rest)
                else:
                    await write(self._keep_alive())

        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._last_sent = clock()
        heartbeat = asyncio.ensure_future(beat())
        try:
            async with aclosing(self._events) as events:
                async for text in events:
                    await write(text)
        except TimeoutError:
            raise
        except Exception as error:
            await write(self._describe_error(as_api_error(error)))
        finally:
            heartbeat.cancel()
        await send({"type": "http.response.body"})
