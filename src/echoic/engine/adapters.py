"""From a `LoRARequest` to a packed adapter, in the caller's thread."""

import re
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from weakref import WeakValueDictionary

from echoic.backends.base import Backend
from echoic.errors import CheckpointError
from echoic.graph.adapters import Adapter, LowRank
from echoic.graph.graph import Graph
from echoic.graph.ops import Linear
from echoic.graph.weights import Weight
from echoic.lora import LoRARequest
from echoic.models.layers.weights import plain_name
from echoic.models.loader import Model

_KEPT_BYTES = 1 << 30
_SETTLED_SECONDS = 2  # Within a tick of its clock, a file could change and keep its times.


class AdapterStore:
    """Keeps the most recently used adapters, beside those that requests hold. For any thread."""

    def __init__(self, model: Model, graphs: Mapping[str, Graph]) -> None:
        self._model, self._graphs = model, graphs
        self._lock = threading.Lock()
        self._by_files: WeakValueDictionary[object, Adapter] = WeakValueDictionary()
        self._kept: OrderedDict[str, Adapter] = OrderedDict()

    def load(self, request: LoRARequest, backend: Backend) -> Adapter:
        from echoic.loading import peft

        files = peft.open_adapter(request.lora_path)
        states = [(files.folder / name).stat() for name in peft.FILES]
        key = tuple((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in states)
        is_settled = time.time() - max(s.st_ctime for s in states) > _SETTLED_SECONDS
        with self._lock:
            if (adapter := self._by_files.get(key)) is None:
                digest, changes = peft.read_adapter(files)
                if (adapter := self._kept.get(digest)) is None:
                    placed = dict(self._place(files.name, changes))
                    size = sum(own.a.nbytes + own.b.nbytes for own in placed.values())
                    adapter = Adapter(digest, backend.pack_adapter(placed), size)
                if is_settled:
                    self._by_files[key] = adapter
            self._kept[adapter.digest] = adapter
            self._kept.move_to_end(adapter.digest)
            while sum(own.nbytes for own in [*self._kept.values()][:-1]) > _KEPT_BYTES:
                self._kept.popitem(last=False)
        return adapter

    def adaptable_layers(self) -> dict[str, tuple[int, ...]]:
        """The shape of each plain matrix in the model's numbered layers, by an adapter's name."""
        return {
            module: shape
            for module, parts in self._targets().items()
            if re.search(r"\b\d+\.", module) and len(shape := next(iter(parts)).shape) == 2
        }

    def clear(self) -> None:
        self._kept = OrderedDict()

    def _place(self, name: str, changes: Mapping[str, LowRank]) -> Iterator[tuple[Weight, LowRank]]:
        config, base, targets = self._model.config, self._model.source.name, self._targets()
        for module, change in changes.items():
            if (parts := targets.get(plain_name(module))) is None:
                weight = f"{module}.weight"
                if weight not in self._model.shapes and self._model.can_ignore(weight, targets):
                    continue  # Such as a tower that is not loaded.
                raise CheckpointError(
                    f"{name} adapts {module}, which {base} lacks or does not run as a plain linear "
                    "layer, as with experts; is it an adapter for another model?"
                )
            for part in parts:
                if (shape := (len(change.b), change.a.shape[1])) != part.shape:
                    raise CheckpointError(
                        f"{name} is an adapter for another model: its {module} has the shape "
                        f"{list(shape)}, and that of {base} {list(part.shape)}"
                    )
                yield part, change.transformed((*config.reordering(part), *part.transforms))

    def _targets(self) -> dict[str, set[Weight]]:
        targets: dict[str, set[Weight]] = {}
        for op in (op for graph in self._graphs.values() for op in graph.ops):
            for part in op.matrix.parts if isinstance(op, Linear) else ():
                targets.setdefault(plain_name(part.name.removesuffix(".weight")), set()).add(part)
        if isinstance(head := self._graphs["decoder"].results.get("logits"), Linear):
            targets["lm_head"] = targets["proj_out"] = set(head.matrix.parts)  # It may be tied.
        return targets
