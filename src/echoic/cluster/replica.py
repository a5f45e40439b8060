"""A replica: the single server's app, behind Ray Serve in place of a socket."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from starlette.types import Message

from echoic.cache.offload.disk import DEFAULT_SIZE
from echoic.cluster.connection import Allotment, marking_errors
from echoic.cluster.messages import Call, Greeting, Part
from echoic.llm import LLM, client_of
from echoic.serve.app import make_app
from echoic.serve.errors import logger
from echoic.serve.models import ModelPlan, load_models
from echoic.serve.replay import REPLAY_STATE, ReplayState, Tokens
from echoic.serve.run import quieten_warnings
from echoic.serve.settings import ServerSettings


class Replica:
    def __init__(
        self,
        plans: Sequence[ModelPlan],
        budget: float | None,
        settings: ServerSettings,
        allotment: Allotment,
    ) -> None:
        logging.basicConfig(format="%(message)s")
        logger.setLevel(logging.INFO)
        self._stack = ExitStack()
        with marking_errors():
            own = [replace(plan, settings=allotment.settings(plan.settings)) for plan in plans]
            loading = load_models(own, budget, allotment.memory_portion())
            self._models = self._stack.enter_context(loading)
        self._app = make_app(self._models, replace(settings, max_queue_size=sys.maxsize))
        self._greeting = Greeting(
            [model.fingerprint for model in self._models],
            sum(_cached_tokens(model.llm) for model in self._models.bases),
        )
        quieten_warnings()

    def check_health(self) -> None:
        """Ray Serve replaces a replica for which this raises."""
        for model in self._models:
            client_of(model.llm).check_open()

    def __del__(self) -> None:
        """Ray Serve calls this when it stops a replica. The disk cache gets its last blocks."""
        self._stack.close()

    async def answer(self, ticket: None, call: Call) -> AsyncIterator[Greeting | Part]:
        self.check_health()
        yield self._greeting
        if call.fingerprints not in (None, self._greeting.fingerprints):
            return
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        task = asyncio.ensure_future(self._run(call, outbox))
        told: dict[tuple[int, int], int] = {}
        try:
            ended = False
            while not ended:
                messages = [
                    await outbox.get(),
                    *(outbox.get_nowait() for _ in range(outbox.qsize())),
                ]
                ended = messages[-1] is None
                self.check_health()  # The app's report of a dead engine is for no client to see.
                stored, call.replay.stored = call.replay.stored, []
                yield Part(list(filter(None, messages)), _new_tokens(call.replay, told), stored)
            await task
        finally:
            task.cancel()

    async def _run(self, call: Call, outbox: "asyncio.Queue[Message | None]") -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": call.body})
        REPLAY_STATE.set(call.replay)
        try:
            await self._app(call.scope, inbox.get, outbox.put)
        finally:
            outbox.put_nowait(None)


def _cached_tokens(llm: LLM) -> int:
    """The most that its largest tier holds."""
    cache, capacity = llm.args.kv_cache_config, llm.get_kv_cache_capacity()
    pool = capacity["maxNumBlocks"] * client_of(llm).info.layout.page_bytes
    disk = (cache.disk_cache_size or DEFAULT_SIZE) if cache.disk_cache_path else 0
    return capacity["maxNumTokens"] * max(pool, cache.host_cache_size or 0, disk) // pool


def _new_tokens(replay: ReplayState, told: dict[tuple[int, int], int]) -> Tokens:
    found = {}
    for number, output in enumerate(replay.outputs):
        for choice in output.outputs if output._streaming else ():
            key = number, choice.index
            if tokens := choice.token_ids[told.get(key, len(replay.known.get(key, ()))) :]:
                found[key], told[key] = tokens, choice.length
    return found
