"""`LLM.update_weights`: all checks in the caller's thread, and then the swap in the engine's."""

import os
import re
from collections.abc import Callable, Collection, Mapping

from echoic.engine.core import Engine
from echoic.errors import CheckpointError, ConfigError
from echoic.graph.graph import Graph
from echoic.graph.ops import Embed
from echoic.graph.weights import Weight
from echoic.loading import updates
from echoic.loading.checkpoint import SafetensorsCheckpoint
from echoic.loading.hub import ModelFiles
from echoic.loading.updates import NewTensor, NewWeights, UpdatedCheckpoint
from echoic.models.layers.weights import plain_name
from echoic.models.loader import Model
from echoic.settings.validation import suggestion

_TIED = re.compile(r"(.*\.)?(lm_head|proj_out|embed_tokens|embeddings|shared)\.weight")


def prepare_update(
    model: Model, graphs: Collection[Graph], given: NewWeights
) -> Callable[[Engine], None]:
    """Changes nothing. What it returns is for an engine that has no requests."""
    if (scheme := model.checkpoint.scheme) or model.checkpoint.is_packed:
        raise ConfigError(
            f"{model.source.name} is {f'stored in {scheme}' if scheme else 'a saved model'}, so "
            "its weights cannot be updated; load the plain checkpoint, with quantization if need be"
        )
    ops = [op for graph in graphs for op in graph.ops]
    small = {own.name: own for op in ops for own in op.small_weights if own.name}
    parts = {own.name: own for op in ops for m in op.matrices for own in m.parts if own.name}
    tables = [op.table.parts[0] for op in ops if isinstance(op, Embed) and model.config.tied]
    weights, placed = small | parts, []
    by_plain_name = {plain_name(name): own for name, own in weights.items()}
    for tensor in _read(model, given):
        if weight := _find(model, weights, by_plain_name, tables, tensor.weight):
            placed.append((weight.name, tensor.copied() if weight.name in small else tensor))
    if not placed:
        raise CheckpointError(f"the update has none of the tensors of {model.source.name}")
    tensors, digests = dict(placed), dict[str, str]()
    found = updates.checked_digests([tensor for _, tensor in placed])
    for (name, tensor), digest in zip(placed, found, strict=True):
        if digests.setdefault(name, digest) != digest:
            raise CheckpointError(
                f"the update has two values for {name}, which {tensor.weight.name} repeats or is "
                "tied to"
            )
    checkpoint = UpdatedCheckpoint(model.checkpoint, tensors, digests, len(weights))

    def swap(engine: Engine) -> None:
        engine.runner.backend.update(checkpoint, tensors.keys())
        checkpoint.keep_only(set(small))
        model.checkpoint = checkpoint
        engine.forget_old_weights()

    return swap


def _read(model: Model, given: NewWeights) -> list[NewTensor]:
    if not isinstance(given, str | os.PathLike):
        return updates.from_memory(given)
    files = ModelFiles(
        given, None, "model.safetensors", "config.json", "model.safetensors.index.json"
    )
    if files.find("config.json", optional=True) and not model.has_config_of(given):
        raise CheckpointError(f"{files.name} has another config than {model.source.name}")
    return updates.from_folder(SafetensorsCheckpoint(files, model.source.weight_folders))


def _find(
    model: Model,
    weights: Mapping[str, Weight],
    by_plain_name: Mapping[str, Weight],
    tied: list[Weight],
    new: Weight,
) -> Weight | None:
    """The weight that it replaces. None for one that the model does not need."""
    weight = weights.get(new.name) or by_plain_name.get(plain_name(new.name))
    if weight is None and tied and _TIED.fullmatch(new.name):
        weight = tied[0]
    if weight is None:
        if model.can_ignore(new.name, by_plain_name):
            return None
        raise CheckpointError(
            f"{model.source.name} has no tensor {new.name}{suggestion(new.name, weights)}"
        )
    if (shape := model.shapes[weight.name]) != new.shape:
        raise CheckpointError(
            f"the new {new.name} has the shape {list(new.shape)}, and the model's is {list(shape)}"
        )
    return weight
