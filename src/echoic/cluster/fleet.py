"""Sends a call to one of Ray Serve's replicas, through its hook for request routers."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.request_router import RequestRouter

from echoic.cluster.messages import Call, Greeting, Part
from echoic.cluster.prefixes import BLOCK_TOKENS
from echoic.cluster.routing import PrefixRouter


class ReplicaLostError(Exception):
    pass


class Ticket:
    """Goes with a call as far as the hook, which runs on a thread of Ray's in this process."""

    def __init__(self, fleet: "Fleet", blocks: Sequence[int], suits: Callable[[str], bool]) -> None:
        self.replica: str | None = None
        self._fleet, self._blocks, self._suits = fleet, blocks, suits
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def choose(self, names: list[str]) -> str | None:
        """Ray asks again if the replica turns out to be gone."""
        router = self._fleet.router
        with self._fleet.lock:
            self._fleet.members = names
            router.keep_only(names)
            if self._closed:  # Its request has been counted out.
                return None
            router.finish(self.replica)
            suitable = [name for name in names if self._suits(name)]
            self.replica = suitable[router.start(self._blocks, suitable)] if suitable else None
            return self.replica

    def close(self) -> None:
        with self._fleet.lock:
            if not self._closed:
                self._fleet.router.finish(self.replica)
            self._closed = True


class TicketRouter(RequestRouter):  # type: ignore[misc]
    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        pending_request.routing_context.should_backoff = True
        chosen = pending_request.args[0].choose(list(replicas))
        return [[replicas[chosen]] if chosen else []]


class Fleet:
    def __init__(self, handle: Any) -> None:
        self.router, self.lock = PrefixRouter(), threading.Lock()
        self.members: list[str] = []
        """As of the latest call."""
        self._answer = handle.options(method_name="answer", stream=True)

    async def send(
        self, ticket: Ticket, call: Call, deadline: float
    ) -> AsyncGenerator[Greeting | Part, None]:
        """Raises TimeoutError if no replica has greeted by the deadline, on the loop's clock."""
        response, ended = self._answer.remote(ticket, call), False
        try:
            async with asyncio.timeout_at(deadline):
                greeting = await anext(response)
            with self.lock:
                self.router.set_capacity(ticket.replica, greeting.pool_tokens // BLOCK_TOKENS)
            yield greeting
            async for part in response:
                yield part
            ended = True
        except (RayError, RayServeException) as error:
            raise ReplicaLostError from error
        finally:
            ticket.close()
            if not ended:
                response.cancel()
