"""How a model's rows become an embedding or a score, as sentence-transformers' files state it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from echoic.errors import CheckpointError
from echoic.loading.raw_config import RawConfig
from echoic.settings.identity import stored_as

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Task = Literal["generate", "transcribe", "embed", "rerank"]

MODULES = "modules.json"
_OLD_KEYS = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
_ACTIVATIONS = {"Identity": "none", "Tanh": "tanh", "Sigmoid": "sigmoid", "GELU": "gelu"}
_ACTIVATIONS |= {"ReLU": "relu", "SiLU": "silu"}


@stored_as("Dense", "name outputs activation biased")
@dataclass(frozen=True)
class Dense:
    name: str
    """Of its linear layer in the checkpoint."""
    outputs: int
    activation: str
    biased: bool = True


@stored_as("Recipe", "task modes layers normalizes pools_prompt prompts default_prompt lower_case")
@dataclass(frozen=True, kw_only=True)
class Recipe:
    """In order: the pooling modes side by side, the layers, and the scaling to length 1."""

    task: Task = "embed"
    modes: tuple[Mode, ...] = ("mean",)
    layers: tuple[Dense, ...] = ()
    normalizes: bool = False
    pools_prompt: bool = True
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt: str | None = None
    lower_case: bool = False
    dimensions: int | None = None
    """How many to keep, unless a request says."""


ReadJson = Callable[[str], Any]
"""Gives None for a file that the model lacks."""


def has_pooling(modules: Any) -> bool:
    return "Pooling" in [kind for kind, _ in _list_modules(modules)]


def read_embedder(read: ReadJson) -> Recipe:
    """Without a list of modules, it is the mean, as in sentence-transformers."""
    fields: dict[str, Any] = {}
    for kind, path in _list_modules(read(MODULES)):
        if kind == "Pooling" and not fields:
            fields = _read_pooling(_config(read, f"{path}/config.json"))
        elif kind == "Dense" and fields and "normalizes" not in fields:
            dense = _read_dense(_config(read, f"{path}/config.json"), path)
            fields["layers"] = (*fields.get("layers", ()), dense)
        elif kind == "Normalize" and fields:
            fields["normalizes"] = True
        elif kind != "Dropout" and (kind, path) != ("Transformer", ""):
            raise CheckpointError(
                f"{MODULES} has a {kind} at {path!r}; supported are a Transformer at the top, and "
                "then Pooling, Dense and Normalize in this order"
            )
    texts = _read_texts(read, "last_hidden_state")
    raw = _config(read, "config_sentence_transformers.json")
    dimensions = None if raw.get("truncate_dim") is None else raw.size("truncate_dim")
    return Recipe(**fields, **texts, dimensions=dimensions)


def read_cross_encoder(read: ReadJson, raw: RawConfig, classifier: tuple[str, str]) -> Recipe:
    """`classifier` names its two linear layers."""
    if (labels := len(raw.get("id2label") or ()) or raw.size("num_labels", 2)) != 1:
        raise CheckpointError(f"a reranker has one label, and this classifier has {labels}")
    named = (
        _config(read, "config_sentence_transformers.json").get("activation_fn")
        or raw.section("sentence_transformers").get("activation_fn")
        or raw.get("sbert_ce_default_activation_function")
    )
    first = Dense(classifier[0], raw.size("hidden_size"), "tanh")
    layers = first, Dense(classifier[1], 1, _activation(named or "Sigmoid"))
    return Recipe(task="rerank", modes=("cls",), layers=layers, **_read_texts(read, "logits"))


def read_length(read: ReadJson) -> int | None:
    """The most tokens that it was trained on, if that is stated."""
    length = _config(read, "sentence_bert_config.json").get("max_seq_length")
    length = length or _config(read, "tokenizer_config.json").get("model_max_length")
    return length if type(length) is int and length > 0 else None


def _config(read: ReadJson, name: str) -> RawConfig:
    if not isinstance(values := read(name) or {}, dict):
        raise CheckpointError(f"{name} must hold a JSON object")
    return RawConfig(values, file=name)


def _list_modules(modules: Any) -> list[tuple[str, str]]:
    try:
        found = [(own["type"].rpartition(".")[2], own["path"].strip("/")) for own in modules or ()]
    except (TypeError, KeyError, AttributeError):
        raise CheckpointError(f"{MODULES} must list modules with a type and a path") from None
    if outside := [path for _, path in found if "/" in path or path == ".."]:
        raise CheckpointError(f"{MODULES} names a folder that is not its own: {outside[0]}")
    return found


def _read_pooling(raw: RawConfig) -> dict[str, Any]:
    if not raw.values:
        raise CheckpointError(f"{raw.file} is missing")
    pairs = zip(get_args(Mode), _OLD_KEYS.split(), strict=True)
    modes = raw.get("pooling_mode") or [m for m, key in pairs if raw.flag(f"pooling_mode_{key}")]
    modes = modes if isinstance(modes, list) else [modes]
    if any(mode not in get_args(Mode) for mode in modes):
        raise raw.unsupported("pooling_mode", ", ".join(get_args(Mode)))
    return {"modes": tuple(modes or ["mean"]), "pools_prompt": raw.flag("include_prompt", True)}


def _read_dense(raw: RawConfig, path: str) -> Dense:
    vector = "sentence_embedding"
    raw.expect(use_residual=False, module_input_name=vector, module_output_name=vector)
    activation = _activation(raw.get("activation_function") or "Tanh")
    return Dense(f"{path}/linear", raw.size("out_features"), activation, raw.flag("bias", True))


def _activation(name: object) -> str:
    if (found := _ACTIVATIONS.get(str(name).rpartition(".")[2])) is None:
        raise CheckpointError(f"the activation {name} is not among {', '.join(_ACTIVATIONS)}")
    return found


def _read_texts(read: ReadJson, output: str) -> dict[str, Any]:
    """`output` is the one of the transformer's that the recipe starts from."""
    module = _config(read, "sentence_bert_config.json")
    module.expect(processing_kwargs={})
    modalities = module.section("modality_config")
    modalities.section("text").expect(method="forward", method_output_name=output)
    if modalities.get("message"):  # sentence-transformers then sends every text through that.
        raise modalities.unsupported("message", "plain text, without the chat template")
    raw = _config(read, "config_sentence_transformers.json")
    prompts = {name: str(text or "") for name, text in raw.section("prompts").values.items()}
    if raw.get("default_prompt_name") not in (None, *prompts):
        raise raw.unsupported("default_prompt_name", "the name of one of its prompts")
    return {
        "prompts": tuple(sorted(prompts.items())),
        "default_prompt": raw.get("default_prompt_name"),
        "lower_case": module.flag("do_lower_case"),
    }
