"""`LLM.save`: what a loaded model's folder gets, and what it asks of `LLM`'s arguments."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from echoic.backends.base import Backend
from echoic.engine.arguments import EngineArgs
from echoic.errors import ConfigError
from echoic.graph.graph import Graph
from echoic.inputs.tokenizer import Tokenizer
from echoic.loading.source import SavedSettings
from echoic.models.loader import Model


def with_saved(args: EngineArgs, saved: SavedSettings | None) -> EngineArgs:
    """The saved settings take the place of those that are not given."""
    if saved is None:
        return args
    for name, default in ("dtype", "auto"), ("quantization", None):
        if (given := getattr(args, name)) not in (default, own := getattr(saved, name)):
            raise ConfigError(
                f"{name}={given!r} does not apply to {args.model}, which was saved with {own!r}"
            )
    kv = args.kv_cache_config
    if kv.dtype == "auto":
        kv = kv.replace(dtype=saved.kv_dtype)
    if kv.max_attention_window is None and kv.sink_token_length is None:
        windows, sinks = saved.max_attention_window, saved.sink_token_length
        kv = kv.replace(max_attention_window=windows, sink_token_length=sinks)
    return replace(
        args,
        dtype=saved.dtype,
        quantization=saved.quantization,
        max_seq_len=args.max_seq_len or saved.max_seq_len,
        kv_cache_config=kv,
    )


def save(
    model: Model,
    graphs: Collection[Graph],
    args: EngineArgs,
    tokenizer: Tokenizer | None,
    backend: Backend,
    folder: Path,
) -> None:
    from echoic.loading import saved

    saved.check_target(folder)
    matrices, checkpoint, kv = backend.export_matrices(), model.checkpoint, args.kv_cache_config
    ops = [op for graph in graphs for op in graph.ops]
    parts = (part for op in ops for matrix in op.matrices for part in matrix.parts)
    small = (weight for op in ops for weight in op.small_weights)
    weights, values = saved.describe_weights(checkpoint, parts, small)
    settings = SavedSettings(
        backend.plan.dtype,
        args.quantization,
        args.max_seq_len,
        kv.dtype,
        list(kv.max_attention_window or ()) or None,
        kv.sink_token_length,
    )
    own = settings._asdict() | {"scheme": checkpoint.scheme, "source_digest": checkpoint.digest()}
    contents: dict[str, Any] = {"generation_config.json": model.generation_config}
    if model.config.vision_encoder:
        options = model.processor_options.items()
        contents["processor_config.json"] = {f"{kind}_processor": own for kind, own in options}
    if tokenizer:
        templates = {"chat_template": tokenizer.chat_templates}
        contents["tokenizer_config.json"] = {**tokenizer.special_tokens, **templates}
    files = {name: json.dumps(value, indent=1) for name, value in contents.items()}
    files |= {"tokenizer.json": tokenizer.definition} if tokenizer else {}
    own["has_tokenizer"] = tokenizer is not None
    own |= {"pooling_files": model.source.read_files} if model.recipe else {}
    saved.write(folder, model.source.config.values, own, weights, matrices | values, files)
