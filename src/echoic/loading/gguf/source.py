"""A model in GGUF files. Its keys become the config.json that it was converted from."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from echoic.errors import CheckpointError
from echoic.graph.weights import Checkpoint
from echoic.inputs.tokenizer import Tokenizer
from echoic.loading.gguf.checkpoint import GgufCheckpoint, read_floats
from echoic.loading.gguf.container import GgufFile
from echoic.loading.gguf.forms import NAMES, YARN_MULTIPLIER, GgufForm, TowerForm
from echoic.loading.gguf.locate import GgufFiles
from echoic.loading.gguf.vocabulary import Vocabulary
from echoic.loading.raw_config import RawConfig
from echoic.loading.source import Source

Forms = Mapping[str, tuple[str, GgufForm, Sequence[tuple[str, TowerForm]]]]
"""By architecture: the `model_type`, its form, and the same two for each of its towers."""

_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING["repetition_penalty"] = "penalty_repeat"
_SCALING = {"factor": "factor", "original_max_position_embeddings": "original_context_length"}
_SCALING |= {key: f"yarn_{key}" for key in ("beta_fast", "beta_slow", "truncate")}
_MOST_LISTED = 4096  # Longer arrays belong to the vocabulary.


class GgufSource(Source):
    def __init__(self, name: str, files: GgufFiles, forms: Forms) -> None:
        self.name, self._files = name, [GgufFile(path) for path in files.parts]
        self._metadata = metadata = RawConfig(self._files[0].metadata, file=str(files.parts[0]))
        self._tensors = {name: own for file in self._files for name, own in file.tensors.items()}
        self._check_whole()
        metadata.expect(**{"prism.hadamard.version": None})  # Such weights are stored rotated.
        model_type, self._form, towers = metadata.choice("general.architecture", forms)
        self._vocabulary, self._names = Vocabulary(metadata), {**NAMES, **self._form.names}
        self._processor_options: dict[str, Any] = {}
        architecture = metadata.get("general.architecture")
        config = self._read_config(_plain(metadata.under(f"{architecture}.")))
        self._sizes = config["head_dim"], config["num_hidden_layers"]
        config["model_type"] = model_type
        self.config = RawConfig(self._add_tower(config, files, towers), file=metadata.file)

    def checkpoint(self) -> Checkpoint:
        return GgufCheckpoint(self._files, self._names, self._form, *self._sizes)

    def generation_config(self) -> dict[str, Any]:
        sampling = _renamed(_plain(self._metadata.under("general.sampling.")), _SAMPLING)
        if suppressed := self._vocabulary.suppressed_ids():
            sampling["bad_token_ids"] = suppressed
        return sampling | {"eos_token_id": self._vocabulary.end_ids()}

    def processor_options(self) -> Mapping[str, Mapping[str, Any]]:
        return {"image": self._processor_options, "video": {}}

    def tokenizer(self, *, optional: bool = False) -> Tokenizer | None:
        return self._vocabulary.tokenizer()

    def version(self) -> object:
        statuses = [(file.path.name, file.path.stat()) for file in self._files]
        return [(name, status.st_size, status.st_mtime_ns) for name, status in statuses]

    def _check_whole(self) -> None:
        for number, file in enumerate(self._files):
            keys = RawConfig(file.metadata, file=str(file.path))
            place, count = keys.count("split.no", 0), max(keys.count("split.count", 1), 1)
            if (place, count) != (number, len(self._files)):
                raise CheckpointError(
                    f"{file.path} is part {place + 1} of {count}, and its name says otherwise; "
                    "parts must lie side by side, with names like NAME-00001-of-00003.gguf"
                )
        count = sum(len(file.tensors) for file in self._files)
        if not self._metadata.count("split.tensors.count", count) == count == len(self._tensors):
            raise CheckpointError(f"the parts of {self._metadata.file} do not belong together")
        kind = self._metadata.get("general.type")
        if isinstance(kind, str) and kind != "model":
            raise CheckpointError(f"{self._metadata.file} holds no model, but a {kind:.100} file")

    def _read_config(self, keys: RawConfig) -> dict[str, Any]:
        if "token_embd.weight" not in self._tensors:
            raise CheckpointError(f"{keys.file} lacks the tensor token_embd.weight")
        width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
        head_size = keys.size("attention.key_length", width // heads)
        self._expect(keys, {"attention.value_length": head_size, "attention.causal": True})
        self._expect(keys, {"pooling_type": 0, "expert_count": 0, YARN_MULTIPLIER: 0})
        for key in self._form.keys.values():
            if key.endswith(".by_layer") and (sizes := keys.get(key)):
                keys = keys.replaced(**{key.removesuffix(".by_layer"): sizes[0]})
        layers = keys.size("block_count", most=4096) - keys.count("nextn_predict_layers", 0)
        epsilon = "attention.layer_norm_rms_epsilon"
        if epsilon not in keys.values and "attention.layer_norm_epsilon" in keys.values:
            epsilon = "attention.layer_norm_epsilon"
        config = {
            "vocab_size": self._tensors["token_embd.weight"].shape[0],
            "hidden_size": width,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": keys.size("attention.head_count_kv", heads),
            "head_dim": head_size,
            "max_position_embeddings": keys.size("context_length", most=2**30 - 1),
            "rms_norm_eps": keys.number(epsilon),
            "rope_theta": keys.positive("rope.freq_base", 10000.0),
            "rope_scaling": self._rope_scaling(keys.under("rope.scaling."), keys),
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "attention_bias": "blk.0.attn_output.bias" in self._tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in self._tensors,
        }
        if keys.get("feed_forward_length") or not keys.get("expert_count"):
            config["intermediate_size"] = keys.size("feed_forward_length")
        if (rotated := keys.size("rope.dimension_count", head_size)) != head_size:
            config["partial_rotary_factor"] = (rotated + 0.5) / max(head_size, 1)
        names = Counter(
            re.sub(r"\d+|\.weight$", lambda n: "#" * n[0].isdigit(), own) for own in self._tensors
        )
        more: dict[str, Any] = {
            "rope.scaling": config["rope_scaling"],
            "rope.divisors": self._table("rope_freqs"),
        }
        more["tensors.in_some_layers"] = [name for name in names if names[name] < layers]
        own = self._form.config(keys.replaced(**more))
        return config | _renamed(keys, self._form.keys) | dict(own)

    def _expect(self, keys: RawConfig, neutral: Mapping[str, Any]) -> None:
        """Of those that the family does not read."""
        keys.expect(**{k: own for k, own in neutral.items() if k not in self._form.keys.values()})

    def _rope_scaling(self, scaling: RawConfig, keys: RawConfig) -> dict[str, Any] | None:
        """Llama 3's scaling has become a table of divisors, which is LongRoPE's with one table."""
        settings = _renamed(scaling, _SCALING)
        if short := self._table("rope_factors_short") or self._table("rope_freqs"):
            tables = {
                "short_factor": short,
                "long_factor": self._table("rope_factors_long") or short,
            }
            amplitude = scaling.positive("attn_factor", 1.0)
            return settings | tables | {"rope_type": "longrope", "attention_factor": amplitude}
        settings.setdefault("factor", keys.number("rope.scale_linear", 0))
        kinds = {"none": None, "linear": "linear", "yarn": "yarn"}
        kind = scaling.with_defaults(type="linear").choice("type", kinds)
        scaling.expect(attn_factor=1, yarn_ext_factor=1, alpha=0)
        return settings | {"rope_type": kind} if kind and settings["factor"] else None

    def _table(self, name: str) -> list[float] | None:
        tensor = self._tensors.get(f"{name}.weight")
        return None if tensor is None else read_floats(tensor)[:_MOST_LISTED].tolist()

    def _add_tower(
        self, text: dict[str, Any], files: GgufFiles, forms: Sequence[tuple[str, TowerForm]]
    ) -> dict[str, Any]:
        """A folder may hold other models' towers too, so the first that fits is taken."""
        find = self._vocabulary.find
        fitting = {
            form.projector: (kind, form)
            for kind, form in forms
            if find(next(iter(form.tokens.values()))) is not None
        }
        damaged = []
        for path in files.towers() if fitting else ():
            try:
                file = GgufFile(path)
            except CheckpointError as error:
                damaged.append(error)
                continue
            keys = _plain(RawConfig(file.metadata, file=str(path)).under("clip."))
            projector = str(keys.get("projector_type") or keys.get("vision.projector_type"))
            if projector not in fitting or keys.get("vision.projection_dim") != text["hidden_size"]:
                continue
            model_type, form = fitting[projector]
            self._files.append(file)
            self._names |= form.names
            vision = keys.under("vision.").replaced(**self._mlp_width(file, keys))
            config, options = form.config(vision)
            self._processor_options = options | _renamed(
                vision, {key: key for key in ("image_mean", "image_std")}
            )
            tokens = {key: find(token) for key, token in form.tokens.items()}
            whole = {"model_type": model_type, "text_config": text}
            return whole | tokens | config | {"tie_word_embeddings": text["tie_word_embeddings"]}
        if damaged:
            raise damaged[0]
        return text

    def _mlp_width(self, file: GgufFile, keys: RawConfig) -> dict[str, int]:
        """From the tensors: some files have a wrong key, and older ones swap the two names."""
        up = file.tensors.get("v.blk.0.ffn_up.weight")
        if up is None or len(up.shape) != 2:
            raise CheckpointError(f"{file.path} lacks the matrix v.blk.0.ffn_up.weight")
        if is_swapped := up.shape[1] != keys.size("vision.embedding_length"):
            other = {"v.blk.#.ffn_up": "v.blk.#.ffn_down", "v.blk.#.ffn_down": "v.blk.#.ffn_up"}
            self._names = {name: other.get(own, own) for name, own in self._names.items()}
        return {"feed_forward_length": up.shape[is_swapped]}


def _renamed(keys: RawConfig, names: Mapping[str, str]) -> dict[str, Any]:
    return {name: keys.get(key) for name, key in names.items() if keys.get(key) is not None}


def _plain(keys: RawConfig) -> RawConfig:
    """With lists for arrays. A list of sizes is also under `<key>.by_layer`. If they are alike in
    all layers that have one, the key itself has that size."""
    found: dict[str, Any] = {}
    for key, value in keys.values.items():
        if isinstance(value, np.ndarray):
            own = value[:_MOST_LISTED]
            found[key] = [float(str(x)) for x in own] if own.dtype == np.float32 else own.tolist()
            if key.endswith(("_length", "_count", "_count_kv")):
                found[f"{key}.by_layer"] = sizes = found[key]
                found[key] = sizes if len({*sizes} - {0}) > 1 else max(sizes, default=0) or None
    return keys.replaced(**found)
