"""Passes a reply on to the client, once, however many replicas have a go at it."""

import re
from collections import Counter, defaultdict

import xxhash
from starlette.types import Message, Send

from echoic.errors import EngineError
from echoic.serve.dialects.table import Dialect
from echoic.serve.errors import ApiError
from echoic.serve.streaming import starts_stream

_CHOICE = re.compile(rb'"choices":\[\{"index":(\d+)')
_USAGE = b'"usage":{'  # Every dialect writes it last. From there on, replicas may differ.


class Relay:
    """Each choice's events come in one order, though the choices may interleave in any."""

    def __init__(self, send: Send, dialect: Dialect) -> None:
        self._send, self._dialect = send, dialect
        self._keep_alive = dialect.keep_alive.encode()
        self.streams = False
        """Whether the client has had the start of a stream."""
        self._held: list[Message] = []
        self._sent: Counter[bytes] = Counter()
        self._seen: Counter[bytes] = Counter()
        self._sent_digests: defaultdict[bytes, int] = defaultdict(int)
        self._seen_digests: defaultdict[bytes, int] = defaultdict(int)

    def restart(self) -> None:
        self._held.clear()
        self._seen.clear()
        self._seen_digests.clear()

    async def pass_on(self, messages: list[Message]) -> bool:
        """Returns whether the reply is complete."""
        body, ended = b"", False
        for message in messages:
            if message["type"] == "http.response.start":
                await self._start(message)
                continue
            ended = not message.get("more_body")
            if self.streams:
                body += self._new_events(message.get("body", b""))
            else:
                self._held.append(message)
        if self.streams and (body or ended):
            if ended and self._seen.total() < self._sent.total():
                raise _diverged()
            await self._write(body, more=not ended)
        for message in self._held if ended else ():
            await self._send(message)
        return ended

    async def keep_alive(self) -> None:
        if self.streams:
            await self._write(self._keep_alive)

    async def fail(self, error: ApiError) -> None:
        if not self.streams:
            raise error
        text = self._dialect.error_event(error, self._sent.total())
        await self._write(text.encode(), more=False)

    async def _start(self, message: Message) -> None:
        is_stream = starts_stream(message)
        if self.streams and not is_stream:
            raise _diverged()
        if not is_stream:
            self._held.append(message)
        elif not self.streams:
            self.streams = True
            await self._send(message)

    def _new_events(self, data: bytes) -> bytes:
        fresh: list[bytes] = []
        for text in data.split(b"\n\n")[:-1]:
            if text == self._keep_alive.rstrip() or self._is_new(text):
                fresh += text, b"\n\n"
        return b"".join(fresh)

    def _is_new(self, text: bytes) -> bool:
        choice = found[1] if (found := _CHOICE.search(text)) else b""
        self._seen[choice] += 1
        lasting = text.partition(_USAGE)[0]
        digest = xxhash.xxh3_64_intdigest(lasting, self._seen_digests[choice])
        self._seen_digests[choice] = digest
        if self._seen[choice] > self._sent[choice]:
            self._sent[choice], self._sent_digests[choice] = self._seen[choice], digest
            return True
        if self._seen[choice] == self._sent[choice] and digest != self._sent_digests[choice]:
            raise _diverged()
        return False

    async def _write(self, body: bytes, *, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


def _diverged() -> EngineError:
    return EngineError("its replica has died, and the next one did not reproduce the reply so far")
