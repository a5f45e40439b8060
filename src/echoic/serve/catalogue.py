"""The models that `--on-demand` offers: those that were named, and all that are downloaded."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from echoic.engine.outline import read_outline
from echoic.errors import ConfigError
from echoic.loading.hub_cache import cached_models
from echoic.serve.errors import log_once
from echoic.serve.models import ModelCard, ModelPlan
from echoic.settings.machine import gigabytes


class Offer(ModelCard):
    def __init__(self, plan: ModelPlan, memory: int) -> None:
        outline, self.footprint = read_outline(plan.source, plan.settings)
        super().__init__(plan.names, plan.source, outline)
        self.plan = plan
        if plan.device == "cpu" and (needed := self.footprint.weight_bytes) >= memory:
            raise ConfigError(
                f"the weights of {plan.names[0]} need {gigabytes(needed)}, and --model-memory "
                f"is {gigabytes(memory)}; try --quantization int8"
            )


class Catalogue:
    """For any thread. It reads each model's headers once, and again if its files change."""

    def __init__(
        self, named: Sequence[ModelPlan], plan_for: Callable[[str], ModelPlan], memory: int
    ) -> None:
        self._named = [Offer(plan, memory) for plan in named]
        self._plan_for, self._memory = plan_for, memory
        self._read: dict[object, Offer | str] = {}
        self._lock = threading.Lock()
        self.problems: dict[str, str] = {}
        """Why a downloaded model is not offered."""

    def scan(self) -> list[Offer]:
        taken = {name for own in self._named for name in (own.source, *own.names)}
        with self._lock:
            found = [c for c in cached_models() if c.revision == "main" and c.name not in taken]
            read = {c: self._read.get(c) or self._offer(c.name, str(c.path)) for c in found}
            self._read = dict(read.items())
            self.problems = {c.name: own for c, own in read.items() if isinstance(own, str)}
        return [*self._named, *(own for own in read.values() if isinstance(own, Offer))]

    def _offer(self, name: str, path: str) -> Offer | str:
        """By its path, so that nothing that it lacks is ever downloaded."""
        try:
            return Offer(replace(self._plan_for(name), source=path), self._memory)
        except (ConfigError, OSError) as error:
            problem = " ".join(str(error).replace(path, "it").split())
            log_once(f"not offering {name}: {problem}")
            return problem
