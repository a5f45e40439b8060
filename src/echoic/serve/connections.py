"""Cuts off connections on which no request comes, which uvicorn would keep for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from echoic.serve import settings


class ImpatientProtocol(HttpToolsProtocol):
    """A request's headers must be whole in time, however they trickle in."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch(self.cycle is None or self.cycle.response_complete)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch(False)
        super().connection_lost(exc)

    def _watch(self, awaits_request: bool) -> None:
        if awaits_request and not self._deadline:
            self._deadline = self.loop.call_later(settings.STALL_SECONDS, self.transport.abort)
        elif self._deadline and not awaits_request:
            self._deadline.cancel()
            self._deadline = None
