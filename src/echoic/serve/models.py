"""The models that a server runs, which share the cores and one memory budget."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import Any, TypeVar

from echoic.backends.base import DEFAULT_MEMORY_FRACTIONS
from echoic.backends.choice import place
from echoic.config import KvCacheConfig, with_memory_fraction
from echoic.engine.client import TimeSlicer
from echoic.engine.outline import Outline, outline_of
from echoic.errors import CheckpointError, ConfigError
from echoic.graph.adapters import Adapter
from echoic.llm import LLM, client_of
from echoic.loading import peft
from echoic.loading.recipe import Task
from echoic.lora import LoRARequest
from echoic.sampling_params import SamplingParams
from echoic.serve.errors import ApiError
from echoic.settings.identity import digest

Card = TypeVar("Card", bound="ModelCard")

_CHECKPOINT_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "bad_token_ids",
)


@dataclass(frozen=True)
class ModelPlan:
    source: str
    names: Sequence[str]
    settings: dict[str, Any]
    """For `LLM`."""
    chat_template: str | None = None
    adapters: Sequence[LoRARequest] = ()
    """Those that it is offered. Each goes to one model that it fits."""

    @property
    def cache(self) -> KvCacheConfig:
        return KvCacheConfig.coerce("kv_cache_config", self.settings.get("kv_cache_config"))

    @property
    def device(self) -> str:
        return place(*(self.settings.get(name, "auto") for name in ("device", "backend"))).device


@dataclass(eq=False)
class ModelCard:
    """What is known of a model, loaded or not."""

    names: Sequence[str]
    source: str
    outline: Outline
    parent: str | None = None
    """Of an adapter, its base."""
    created: int = field(default_factory=lambda: int(time.time()))


class ServedModel(ModelCard):
    def __init__(self, plan: ModelPlan, llm: LLM) -> None:
        super().__init__(plan.names, plan.source, outline_of(client_of(llm).info))
        self.llm = llm
        self.chat_template = plan.chat_template
        self.fingerprint = llm.fingerprint
        self.sampling_defaults = self._read_sampling_defaults()
        self.adapter: Adapter | None = None

    def adapted(self, request: LoRARequest) -> "ServedModel":
        """The adapter is read once, so every request under its name gets the same."""
        twin = copy(self)
        twin.adapter = adapter = client_of(self.llm).load_adapter(request)
        twin.names, twin.parent = [request.lora_name], self.names[0]
        twin.outline = self.outline._replace(tasks=["generate"])
        twin.fingerprint = digest(self.fingerprint, adapter.digest).hex()
        return twin

    def _read_sampling_defaults(self) -> dict[str, Any]:
        saved = client_of(self.llm).info.sampling_defaults
        found = {name: saved[name] for name in _CHECKPOINT_SAMPLING if saved.get(name) is not None}
        if saved.get("do_sample") is False:
            found["temperature"] = 0
        if found.get("top_k") == -1:
            del found["top_k"]
        try:
            SamplingParams(**found)
        except ConfigError as error:
            raise CheckpointError(f"in generation_config.json, {error}") from None
        return {"temperature": 1.0} | found


class Models(list[ServedModel]):
    """Those that are loaded."""

    @property
    def bases(self) -> list[ServedModel]:
        """One for each engine."""
        return [model for model in self if model.parent is None]

    def cards(self) -> Sequence[ModelCard]:
        """All that are offered. This may read the disk."""
        return self

    async def open(self, name: str | None, task: Task | None = "generate") -> ServedModel:
        """It stays loaded until the calling task ends."""
        return choose(self, name, task)

    async def take_events(self, name: str | None) -> list[dict[str, Any]] | None:
        """Those of a model's cache since the last call. None if they are off."""
        return await events_of(choose(self, name, None).llm)


async def events_of(llm: LLM) -> list[dict[str, Any]] | None:
    is_on = client_of(llm).events is not None
    return await asyncio.to_thread(llm.get_kv_cache_events) if is_on else None


def choose(cards: Sequence[Card], name: str | None, task: Task | None) -> Card:
    """Without a name, the first that suits, and of those, one that is made for the task."""
    named = [card for card in cards if not name or name in card.names]
    if not named:
        served = ", ".join(name for card in cards for name in card.names) or "none"
        message = f"there is no model {name!r:.200}; this server has {served}"
        raise ApiError(message, "model", status=404, code="model_not_found")
    if able := [card for card in named if task in (None, *card.outline.tasks)]:
        return min(able, key=lambda card: _is_side_task(card, task))
    problem = "takes no audio" if task == "transcribe" else f"cannot {task}"
    if "transcribe" in named[0].outline.tasks:
        problem = "takes only audio, at /v1/audio/transcriptions"
    others = ", ".join(card.names[0] for card in cards if task in card.outline.tasks)
    advice = f"these can {task}: {others}" if others else f"no model here can {task}"
    raise ApiError(f"{named[0].names[0]} {problem}; {advice}", "model")


def _is_side_task(card: ModelCard, task: Task | None) -> bool:
    """A Qwen3 can both chat and rerank, and only its name tells what it is for."""
    if len(card.outline.tasks) < 2 or task is None:
        return False
    is_pooler = "embed" in card.outline.tasks or "rerank" in (card.source + card.names[0]).lower()
    return is_pooler == (task == "generate")


def check_names(names: Sequence[str]) -> None:
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"two models are named {twice[0]}; see --served-model-name")


@contextmanager
def load_models(
    plans: Sequence[ModelPlan], budget: float | None, portion: float = 1.0
) -> Iterator[Models]:
    """`portion` is this process's part of the budget, where others share the machine."""
    adapters = list(dict.fromkeys(own for plan in plans for own in plan.adapters))
    names = [name for plan in plans for name in plan.names] + [own.lora_name for own in adapters]
    check_names(names)
    served = {}
    with ExitStack() as stack:
        for device in dict.fromkeys(plan.device for plan in plans):
            sharers = [plan for plan in plans if plan.device == device]
            for plan, llm in _load_within(sharers, budget, portion, device):
                stack.enter_context(llm)
                served[plan.names[0]] = ServedModel(plan, llm)
            slicer = TimeSlicer()
            for plan in sharers if len(sharers) > 1 else ():
                client_of(served[plan.names[0]].llm).share_cores(slicer)
        bases = [served[plan.names[0]] for plan in plans]
        yield Models([*bases, *(_adapt(own, bases) for own in adapters)])


def _adapt(request: LoRARequest, bases: list[ServedModel]) -> ServedModel:
    """The model that the adapter names as its base, or else the only one that it fits."""
    named = peft.read_config(peft.open_adapter(request.lora_path)).get("base_model_name_or_path")
    able = [own for own in bases if "generate" in own.outline.tasks]
    able = [own for own in able if named in (client_of(own.llm).info.name, *own.names)] or able
    fitting, errors = (
        [],
        [ConfigError(f"no model here generates text, as {request.lora_name} needs")],
    )
    for base in able:
        try:
            fitting.append(base.adapted(request))
        except CheckpointError as error:
            errors.append(error)
    if len(fitting) > 1:
        raise ConfigError(
            f"the adapter {request.lora_name} fits several models; serve its base under the name "
            f"in its adapter_config.json, {named}"
        )
    if not fitting:
        raise errors[-1]
    return fitting[0]


def _load_within(
    plans: Sequence[ModelPlan], budget: float | None, portion: float, device: str
) -> Iterator[tuple[ModelPlan, LLM]]:
    """Pools with no size of their own share evenly what the others leave of the `budget`."""
    left, whole = (budget or DEFAULT_MEMORY_FRACTIONS[device]) * portion, 1.0
    flexible = [p for p in plans if not (p.cache.max_tokens or p.cache.memory_fraction)]
    for plan in sorted(plans, key=lambda plan: plan in flexible):
        settings = plan.settings
        if plan in flexible or (budget and not plan.cache.memory_fraction):
            if left <= 0:
                raise ConfigError(
                    f"the other models' pools leave no memory for that of {plan.source}; "
                    "raise --free-memory-fraction"
                )
            share = left / len(flexible) if plan in flexible else left
            cache = with_memory_fraction(plan.cache, min(1, share / whole))
            settings = settings | {"kv_cache_config": cache}
        llm = LLM(plan.source, **settings)
        taken = client_of(llm).info.pool_fraction * whole
        if plan not in flexible:
            left -= taken
        if device == "cuda":  # There a fraction is of what the earlier pools have left free.
            whole -= taken
        yield plan, llm
