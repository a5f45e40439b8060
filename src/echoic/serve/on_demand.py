"""Loads each model at its first request, and unloads others to make room for it."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any

from echoic.backends.base import DEFAULT_MEMORY_FRACTIONS
from echoic.config import with_memory_fraction
from echoic.engine.client import TimeSlicer
from echoic.llm import LLM, client_of
from echoic.loading.recipe import Task
from echoic.serve.catalogue import Catalogue, Offer
from echoic.serve.errors import ApiError, logger
from echoic.serve.models import ModelCard, Models, ServedModel, choose, events_of
from echoic.settings.machine import available_memory, usable_memory

_LEAST_POOL_SHARE = 1 / 8


@dataclass(eq=False)
class _Resident:
    model: ServedModel
    bytes: int
    """Its weights, and all that its pool may grow to."""
    users: set["asyncio.Task[Any]"] = field(default_factory=set)


class OnDemandModels(Models):
    """For the event loop. One model loads at a time, while those that are loaded go on serving."""

    def __init__(self, catalogue: Catalogue, memory: int, pool_fraction: float | None) -> None:
        super().__init__()
        self._catalogue, self._memory, self._pool_fraction = catalogue, memory, pool_fraction
        self._offers = catalogue.scan()
        self._residents: dict[str, _Resident] = {}  # By source, the least recently used first.
        self._turn, self._slicer = asyncio.Lock(), TimeSlicer()
        self._loading: asyncio.Task[None] | None = None

    def cards(self) -> Sequence[ModelCard]:
        self._offers = self._catalogue.scan()
        return self._offers

    async def open(self, name: str | None, task: Task | None = "generate") -> ServedModel:
        offer = await self._find(name, task)
        if offer.source not in self._residents:
            async with self._turn:
                await self._bring_in(offer)
        resident = self._touch(offer.source)
        if (user := asyncio.current_task()) and user not in resident.users:
            resident.users.add(user)
            user.add_done_callback(resident.users.discard)
            user.add_done_callback(
                lambda _: offer.source in self._residents and self._touch(offer.source)
            )
        return choose([resident.model], None, task)

    async def take_events(self, name: str | None) -> list[dict[str, Any]] | None:
        """Asking is no use of a model: a poller must neither load one nor keep one loaded."""
        offer = await self._find(name, None)
        if resident := self._residents.get(offer.source):
            return await events_of(resident.model.llm)
        return [] if offer.plan.cache.event_buffer_max_size else None

    async def _find(self, name: str | None, task: Task | None) -> Offer:
        if not any(name in own.names for own in self._offers if own.source in self._residents):
            await asyncio.to_thread(self.cards)
        if problem := self._catalogue.problems.get(name or ""):
            raise ApiError(f"{name} is downloaded, but cannot run: {problem}", "model")
        if not (name or task) and any("generate" in own.outline.tasks for own in self._offers):
            task = "generate"  # So that tokens are counted by the model that a chat would get.
        return choose(self._offers, name, task)

    def _touch(self, source: str) -> _Resident:
        self._residents[source] = resident = self._residents.pop(source)
        return resident

    async def _bring_in(self, offer: Offer) -> None:
        """A load that has begun goes on without its client, since a thread cannot be stopped."""
        if self._loading:
            await asyncio.wait([self._loading])
        if offer.source not in self._residents:
            self._loading = asyncio.create_task(self._load(offer), context=Context())
            self._loading.add_done_callback(lambda own: own.cancelled() or own.exception())
            await asyncio.shield(self._loading)

    async def _load(self, offer: Offer) -> None:
        settings, size = self._budget(offer)
        await self._make_room(size, offer.footprint.weight_bytes)
        llm = await asyncio.to_thread(LLM, offer.source, **settings)
        try:
            model = await asyncio.to_thread(ServedModel, offer.plan, llm)
            if offer.plan.device == "cpu":  # Only now is a pool of so many tokens known in bytes.
                info = client_of(llm).info
                size = offer.footprint.weight_bytes + info.page_count * info.layout.page_bytes
                await self._make_room(size, 0)
        except BaseException:
            llm.shutdown()
            raise
        client_of(llm).share_cores(self._slicer)
        self._residents[offer.source] = _Resident(model, size)
        self.append(model)
        logger.info("loaded %s", offer.names[0])

    def _budget(self, offer: Offer) -> tuple[dict[str, Any], int]:
        """Its settings, and the memory that it may take. A GPU holds one model at a time."""
        plan, weights, whole = offer.plan, offer.footprint.weight_bytes, usable_memory()
        fraction = plan.cache.memory_fraction or self._pool_fraction
        if plan.device != "cpu":
            cache = with_memory_fraction(plan.cache, fraction) if fraction else plan.cache
            return plan.settings | {"kv_cache_config": cache}, self._memory
        if not offer.footprint.has_pool:
            return plan.settings, weights
        ample = max(weights, self._memory * _LEAST_POOL_SHARE)
        pool = fraction * whole if fraction else min(ample, DEFAULT_MEMORY_FRACTIONS["cpu"] * whole)
        pool = min(pool, self._memory - weights)
        keeps_size = plan.cache.max_tokens and not fraction
        cache = plan.cache if keeps_size else with_memory_fraction(plan.cache, pool / whole)
        return plan.settings | {"kv_cache_config": cache}, weights + int(pool)

    async def _make_room(self, size: int, needed_now: int) -> None:
        while self._residents:
            taken = sum(own.bytes for own in self._residents.values())
            if taken + size <= self._memory and needed_now <= available_memory():
                return
            await self._unload_one()

    async def _unload_one(self) -> None:
        """If none is idle, one takes no more requests, and goes once its open ones have ended."""
        source = min(self._residents, key=lambda own: bool(self._residents[own].users))
        resident = self._residents.pop(source)
        if resident.users:
            await asyncio.wait(resident.users)
        self.remove(resident.model)
        await asyncio.to_thread(resident.model.llm.shutdown)
        logger.info("unloaded %s", resident.model.names[0])


@contextmanager
def offer_models(
    catalogue: Catalogue, memory: int, pool_fraction: float | None
) -> Iterator[Models]:
    models = OnDemandModels(catalogue, memory, pool_fraction)
    try:
        yield models
    finally:
        for model in models:
            model.llm.shutdown()
