"""Reads a LoRA adapter as PEFT saves it."""

import hashlib
import math
import os
import re
from typing import NamedTuple

import numpy as np

from echoic.errors import CheckpointError
from echoic.graph.adapters import LowRank
from echoic.graph.weights import Floats, widen
from echoic.inputs.files import read_model_json
from echoic.loading.hub import ModelFiles
from echoic.loading.raw_config import RawConfig
from echoic.loading.safetensors import FLOAT_TYPES, SafetensorsFile

FILES = CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# By default, PEFT saves a copy of the base's head beside an adapter for it.
_FROZEN_HEADS = ("lm_head.base_layer.weight", "lm_head.base_layer.bias")
_REFUSED = (
    "use_dora modules_to_save lora_bias target_parameters alora_invocation_tokens use_qalora "
    "trainable_token_indices layer_replication arrow_config use_bdlora fan_in_fan_out kasa_config"
)
# Others, such as PiSSA, take their start out of the base's weights.
_KEEPS_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class PeftAdapter(NamedTuple):
    digest: str
    changes: dict[str, LowRank]
    """By the name of their module."""


def open_adapter(path: str | os.PathLike[str]) -> ModelFiles:
    """With both files on the disk."""
    files = ModelFiles(path, None, CONFIG)
    if not files.find(WEIGHTS):
        raise CheckpointError(f"{files.name} has no {WEIGHTS}; a pickled adapter is not read")
    return files


def read_config(files: ModelFiles) -> RawConfig:
    raw = RawConfig(read_model_json(files.folder / CONFIG), file=f"{files.name}/{CONFIG}")
    raw.expect(peft_type="LORA", bias="none")
    for key in _REFUSED.split():
        if raw.get(key):
            raise raw.unsupported(key, "plain LoRA and rsLoRA, but neither DoRA nor other variants")
    if raw.get("init_lora_weights") not in _KEEPS_THE_BASE:
        raise raw.unsupported("init_lora_weights", "one that leaves the base model as it is")
    return raw


def read_adapter(files: ModelFiles) -> PeftAdapter:
    raw, pairs = read_config(files), dict[str, dict[str, Floats]]()
    for name, tensor in sorted(SafetensorsFile(files.folder / WEIGHTS).tensors.items()):
        if name.endswith(_FROZEN_HEADS):
            continue
        found = _TENSOR.fullmatch(name)
        if found and (len(tensor.shape) < 2 or not tensor.size):
            raise CheckpointError(
                f"in {files.name}, {name} has the shape {list(tensor.shape)}; "
                "its shards were not gathered from DeepSpeed or FSDP before it was saved"
            )
        if not found or len(tensor.shape) != 2 or tensor.dtype not in FLOAT_TYPES:
            raise CheckpointError(
                f"{files.name} has {name}; only LoRA on linear layers is supported"
            )
        pairs.setdefault(found[1], {})[found[2]] = values = widen(tensor.read())
        if not np.isfinite(values).all():
            raise CheckpointError(f"in {files.name}, {name} has NaN or infinity")
    if not pairs:
        raise CheckpointError(f"{files.name} has no tensors")
    hasher, changes = hashlib.sha256(), {}
    for module, pair in pairs.items():
        if len(pair) < 2 or len(pair["A"]) != pair["B"].shape[1]:
            raise CheckpointError(
                f"in {files.name}, {module} lacks a lora_A and lora_B of one rank"
            )
        rank = len(pair["A"])
        scale = _alpha(raw, module) / (math.sqrt(rank) if raw.flag("use_rslora") else rank)
        changes[module] = LowRank(pair["A"], pair["B"], np.full(rank, scale, np.float32))
        hasher.update(ascii((module, [own.shape for own in changes[module]])).encode())
        for values in changes[module]:
            hasher.update(values.data)
    return PeftAdapter(hasher.hexdigest(), changes)


def _alpha(raw: RawConfig, module: str) -> float:
    patterns = raw.section("alpha_pattern")
    try:
        key = next((key for key in patterns.values if re.match(rf"(.*\.)?({key})$", module)), None)
    except re.error:
        raise raw.unsupported("alpha_pattern", "regular expressions") from None
    return raw.number("lora_alpha", 8) if key is None else patterns.number(key)
