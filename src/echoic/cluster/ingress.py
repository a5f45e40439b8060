"""The app in front of the replicas: it routes each request, and moves it if its replica dies."""

import asyncio
import json
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import replace

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from echoic.cluster import settings
from echoic.cluster.bodies import read_body
from echoic.cluster.fleet import Fleet, ReplicaLostError, Ticket
from echoic.cluster.merging import MergedMetrics
from echoic.cluster.messages import Call, Greeting
from echoic.cluster.relay import Relay
from echoic.errors import EngineError
from echoic.serve.dialects.table import dialect_of
from echoic.serve.errors import as_api_error, logger
from echoic.serve.response_store import ROUTE, ResponseStore
from echoic.serve.settings import HEARTBEAT_SECONDS
from echoic.serve.streaming import json_reply

_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string")
_OWN_HEADERS = (b"authorization", b"x-api-key", b"content-length")
_METRICS = (("GET", "/metrics"), ("GET", "/prometheus/metrics"))


class Ingress:
    def __init__(self, fleet: Fleet, responses: ResponseStore) -> None:
        self._fleet, self._responses = fleet, responses
        self._metrics = MergedMetrics()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, route = Request(scope, receive), (scope["method"], scope["path"])
        headers = [header for header in scope["headers"] if header[0] not in _OWN_HEADERS]
        own_scope = {key: scope[key] for key in _SCOPE_KEYS} | {"headers": headers}
        call = Call(own_scope, await request.body() if route[0] == "POST" else b"")
        if route in _METRICS:
            replies = await self._ask_all(call)
            self._metrics.update({name: body for name, (_, body) in replies.items()})
            text = generate_latest(self._metrics)
            await Response(text, media_type=CONTENT_TYPE_LATEST)(scope, receive, send)
        elif route == ("POST", "/kv_cache_events"):
            await _joined_events(await self._ask_all(call))(scope, receive, send)
        elif route[0] in ("GET", "DELETE") and route[1].rpartition("/")[0] == ROUTE:
            names = route[1].rpartition("/")[2], request.query_params.get("cache_salt")
            await self._responses.answer(request, *names)(scope, receive, send)
        else:
            dialect, kind = dialect_of(route[1]), request.headers.get("content-type", "")
            body, blocks = await asyncio.to_thread(
                read_body, dialect, kind, call.body, self._responses
            )
            call, relay = replace(call, body=body), Relay(send, dialect)
            try:
                await self._forward(call, blocks, relay)
            except EngineError as error:
                await relay.fail(as_api_error(error))

    async def _forward(self, call: Call, blocks: list[int], relay: Relay) -> None:
        clock, tried, attempts = asyncio.get_running_loop().time, set[str | None](), 0
        patience = settings.REPLICA_WAIT_SECONDS if call.body else settings.STATUS_WAIT_SECONDS
        deadline = clock() + patience
        while clock() < deadline:
            ticket = Ticket(self._fleet, blocks, lambda name: name not in tried)
            replies = self._fleet.send(ticket, call, min(deadline, clock() + HEARTBEAT_SECONDS))
            greeted = accepted = False
            relay.restart()
            try:
                async with aclosing(replies):
                    async for part in replies:
                        if isinstance(part, Greeting):
                            greeted, accepted = True, call.fingerprints in (None, part.fingerprints)
                            call = replace(
                                call, fingerprints=call.fingerprints or part.fingerprints
                            )
                            continue
                        for key, tokens in part.tokens.items():
                            call.replay.known.setdefault(key, []).extend(tokens)
                        for stored in part.stored:
                            self._responses.keep(stored)
                        if await relay.pass_on(part.messages):
                            return
            except TimeoutError:
                if greeted:  # It is the client that has stalled.
                    raise
                await relay.keep_alive()
                continue
            except ReplicaLostError as error:
                logger.debug("replica %s is lost", ticket.replica, exc_info=error)
            tried.add(ticket.replica)
            if accepted:
                if (attempts := attempts + 1) == settings.MOST_ATTEMPTS:
                    raise EngineError(f"{attempts} replicas have died with this request open")
                logger.warning("replica %s has died; moving a request", ticket.replica)
                deadline = clock() + patience
            elif ticket.replica is None:
                await asyncio.sleep(0.1)
        raise EngineError(
            f"its replica has died, and none with the same fingerprint came within {patience:g} s"
            if attempts
            else f"no replica has answered within {patience:g} s"
        )

    async def _ask_all(self, call: Call) -> dict[str, tuple[int, bytes]]:
        """The status and body from each replica that answers."""
        replies: dict[str, tuple[int, bytes]] = {}

        async def ask(suits: Callable[[str], bool]) -> None:
            ticket, messages = Ticket(self._fleet, [], suits), []
            deadline = asyncio.get_running_loop().time() + settings.STATUS_WAIT_SECONDS
            with suppress(ReplicaLostError, TimeoutError):
                async for part in self._fleet.send(ticket, call, deadline):
                    messages += [] if isinstance(part, Greeting) else part.messages
                body = b"".join(message.get("body", b"") for message in messages)
                replies[str(ticket.replica)] = messages[0]["status"], body

        await ask(lambda name: True)  # This also brings the members up to date.
        others = [name for name in self._fleet.members if name not in replies]
        await asyncio.gather(*(ask(name.__eq__) for name in others))
        return replies


def _joined_events(replies: dict[str, tuple[int, bytes]]) -> Response:
    events = []
    for name, (status, body) in replies.items():
        if status != 200:
            return Response(body, status, media_type="application/json")
        events += [event | {"replica": name} for event in json.loads(body)]
    return json_reply(events)
