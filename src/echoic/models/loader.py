"""From a name to a model that is ready to be recorded."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, cast, get_args

from echoic.errors import CheckpointError, ConfigError
from echoic.graph.graph import Graph, output_rows
from echoic.graph.ops import Attention, Features, Linear, Op
from echoic.graph.storage import KV, Storage, apply_windows
from echoic.graph.weights import Checkpoint, DType, Quantization
from echoic.inputs.encoder_prompt import EncoderPromptReader
from echoic.inputs.files import read_model_json
from echoic.inputs.media import Processor
from echoic.inputs.tokenizer import Tokenizer
from echoic.loading.checkpoint import DummyCheckpoint
from echoic.loading.gguf.locate import find_gguf
from echoic.loading.hub import ModelFiles
from echoic.loading.raw_config import RawConfig
from echoic.loading.recipe import Recipe
from echoic.loading.source import (
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    FolderSource,
    Source,
    load_tokenizer,
)
from echoic.models.layers.decoder import Decoder
from echoic.models.layers.prediction_head import graphs_with_head, head_storage
from echoic.models.layers.weights import Weights, plain_name
from echoic.models.pooling import find_recipe, head_graph
from echoic.models.registry import find_family, gguf_forms
from echoic.settings.validation import check_choice


class ModelSpec(NamedTuple):
    """All that the engine knows of a model's architecture."""

    vocab_size: int
    max_positions: int
    storage: list[Storage]
    crosses: bool
    """Each layer also attends to an encoder's output."""
    head_storage: list[Storage]
    """That of a head for multi-token prediction, which changes no result."""


def open_source(name: str | os.PathLike[str], revision: str | None) -> Source:
    if gguf := find_gguf(name, revision):
        from echoic.loading.gguf.source import GgufSource

        return GgufSource(os.fspath(name), gguf, gguf_forms())
    files = ModelFiles(name, revision, "config.json")
    config = RawConfig(read_model_json(files.folder / "config.json"))
    if not config.get("echoic"):
        return FolderSource(files, config)
    from echoic.loading.saved import SavedSource

    return SavedSource(files, config)


class Model:
    """A model's files and its parsed config. Nothing else is fetched until it is asked for."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None,
        dummy: bool,
        max_seq_len: int | None = None,
        with_head: bool = False,
    ) -> None:
        """`max_seq_len` is the user's, by which LongRoPE chooses its table. `with_head` is for
        multi-token prediction."""
        self.source, self._dummy = open_source(name, revision), dummy
        self._raw = raw = self.source.config
        max_seq_len = max_seq_len or (self.source.saved and self.source.saved.max_seq_len) or None
        self._max_seq_len = max_seq_len
        self.stored_bits = 16
        """Of a typical weight, as far as the config tells."""
        if raw.get("quantization_config"):
            from echoic.loading.quantized import read_method

            self.stored_bits = read_method(raw.section("quantization_config"))[1]
        self._family_name, family = find_family(raw)
        self.config = family.parse(raw.replaced(max_seq_len=max_seq_len))
        self._with_head = with_head and not family.is_bidirectional
        vision, encoder = family.vision_encoder, family.encoder
        self.vision_encoder = vision.parse(raw, self.config.hidden_size) if vision else None
        self.encoder = encoder.parse(raw) if encoder else None
        self.recipe = self._read_recipe()
        """How it embeds or scores texts, if it does."""

    def _read_recipe(self) -> Recipe | None:
        try:
            recipe = find_recipe(self.source, self.config)
        except CheckpointError as error:
            if self.config.is_bidirectional:
                raise
            warnings.warn(f"the model cannot embed, since {error}", stacklevel=5)
            return None
        names = [layer.name for layer in recipe.layers] if recipe else []
        self.source.weight_folders = [name.partition("/")[0] for name in names if "/" in name]
        return recipe

    def generates(self, checkpoint: Checkpoint | None = None) -> bool:
        """An embedder does too, if it is a whole language model."""
        if self.config.is_bidirectional or not self.recipe or self._dummy:
            return not self.config.is_bidirectional
        checkpoint, config = checkpoint or self.checkpoint, self.config
        return any(
            f"{body}{config.table_name}.weight" in checkpoint
            and (config.tied or f"{head}.weight" in checkpoint)
            for body, head in config.locations.items()
        )

    def take_head_if_present(self) -> bool:
        """For multi-token prediction. Random weights have none, since it would never be right."""
        if self._dummy or self.recipe or type(self.config).predict_ahead is Decoder.predict_ahead:
            return False
        config = self.config
        weights = Weights(self.checkpoint, width=config.hidden_size, epsilon=config.epsilon)
        with suppress(CheckpointError, ConfigError):
            graphs_with_head(config, weights, config.forward(weights))
            self._with_head = True
        return self._with_head

    def is_spare(self, name: str) -> bool:
        return self.config.is_spare(name) or ("lm_head." in name and not self.generates())

    def can_ignore(self, name: str, loaded: Iterable[str]) -> bool:
        """For a name that is not among the plain names `loaded`. All of a tower is spare, but in
        one that runs, a name that the checkpoint lacks is a mistake."""
        part = plain_name(name).partition(".")[0] + "."
        runs = self.is_spare(part) and any(own.startswith(part) for own in loaded)
        return self.is_spare(name) and not (runs and name not in self.checkpoint)

    def has_config_of(self, other: str | os.PathLike[str]) -> bool:
        twin = Model(other, None, False, self._max_seq_len)
        return (twin.config, twin.encoder) == (self.config, self.encoder)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self._random_weights() if self._dummy else self.source.checkpoint()

    def _random_weights(self) -> Checkpoint:
        named = self._raw.get("dtype") or self._raw.get("torch_dtype")
        return DummyCheckpoint(named if named in get_args(DType) else "bfloat16")

    def outline(
        self, dtype: str, quantization: Quantization | None
    ) -> tuple[Sequence[Graph], DType, Quantization | None]:
        """From the config alone: graphs, and settings under which they take about its memory."""
        stand_in = self._random_weights()
        if self.stored_bits < 16:
            quantization = "int4" if self.stored_bits <= 4 else "int8"
        chosen = stand_in.dtype if dtype == "auto" else cast(DType, dtype)
        return list(self.graphs(stand_in).values()), chosen, quantization

    def spec(self, windows: Sequence[int], sinks: int) -> ModelSpec:
        """Under the user's windows."""
        config, storage = self.config, apply_windows(self.config.storage, windows, sinks)
        for layer, (own, rope) in enumerate(zip(storage, config.ropes, strict=False)):
            is_plain = any(rope.frequencies) and not (rope.query_growth or rope.axes)
            if isinstance(own, KV) and own.rule.sinks and not is_plain:
                raise ConfigError(f"sink_token_length needs plain RoPE, which layer {layer} lacks")
        head = head_storage(config, storage) if self._with_head else []
        return ModelSpec(config.vocab_size, config.max_positions, storage, bool(self.encoder), head)

    def graphs(self, checkpoint: Checkpoint | None = None) -> dict[str, Graph]:
        """The `decoder`; perhaps a `drafter`, a `head`, or an `encoder` and its `cross_writer`."""
        config, checkpoint = self.config, checkpoint or self.checkpoint
        weights = Weights(checkpoint, width=config.hidden_size, epsilon=config.epsilon)
        self.shapes = weights.shapes
        generates = self.generates(checkpoint)
        logits = (config if generates else replace(config, tied=True)).forward(weights)
        graphs = {"decoder": self._decoder(logits, generates)}
        if self._with_head:
            try:
                graphs = graphs_with_head(config, weights, logits)
            except (CheckpointError, ConfigError) as error:
                raise ConfigError(
                    "MTPDecodingConfig needs the model's own head for multi-token prediction, and "
                    f"{error}; use NGramDecodingConfig"
                ) from None
        if self.recipe and self.recipe.layers:
            graphs["head"] = head_graph(self.recipe, weights)
        if encoder := self.vision_encoder or self.encoder:
            weights = weights.at(width=encoder.width, precision="high")
            try:
                graphs["encoder"] = Graph(hidden=encoder.forward(weights))
            except CheckpointError as error:
                if not (self.vision_encoder and self.vision_encoder.is_optional):
                    raise
                self._drop_tower(error)
        if self.encoder:
            encoded, writes = Features(self.encoder.width), []
            for layer in range(len(config.rules)):
                x = Linear(encoded, self.encoder.keys_and_values(weights, layer))
                writes.append(Attention(x, layer, 0, config.head_size, pages="cross"))
            graphs["cross_writer"] = Graph(*writes)
        if unused := [name for name in checkpoint.unused() if not self.is_spare(name)]:
            raise CheckpointError(
                f"{self._raw.file} has no place for {len(unused)} of the checkpoint's tensors, "
                f"such as {unused[0]}"
            )
        return graphs

    def _decoder(self, last: Op, generates: bool) -> Graph:
        last = output_rows(last)
        if not (self.recipe and isinstance(last, Linear) and last.norm):
            return Graph(logits=last) if generates else Graph(hidden=last)
        return Graph(logits=last if generates else None, hidden=last.x.normalized(last.norm))

    def _drop_tower(self, error: CheckpointError) -> None:
        warnings.warn(f"the model takes no pictures, since {error}", stacklevel=5)
        self.vision_encoder = None

    def identity(self, processor: Processor | None) -> tuple[object, ...]:
        """The model's part of a fingerprint. The first use reads all of the weights."""
        counts = self.vision_encoder and self.vision_encoder.is_in_fingerprint
        tower, processor = (self.vision_encoder, processor) if counts else (None, None)
        configs = self.config, tower, self.encoder, processor
        recipe = () if self.generates() else (self.recipe,)
        return self.checkpoint.digest(), self._family_name, *configs, *recipe

    def choose_dtype(self, wanted: str, quantization: str | None) -> DType:
        if quantization and self.checkpoint.scheme:
            raise ConfigError(
                f"quantization={quantization!r} would quantize {self.source.name} a second time: "
                f"it is stored in {self.checkpoint.scheme}, and runs as it is"
            )
        if wanted != "auto":
            return cast(DType, check_choice("dtype", wanted, get_args(DType)))
        # Beside quantized weights, full precision in the cache would only cost time.
        stored = self.checkpoint.dtype
        return "bfloat16" if quantization and stored == "float32" else stored

    def end_ids(self, tokenizer: Tokenizer | None) -> frozenset[int]:
        """The tokens that the model's two configs and the tokenizer name as ends of a text."""
        found: list[Any] = []
        for source in (self.generation_config, self._raw, self._raw.section("text_config")):
            value = source.get("eos_token_id")
            found += value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(token) is int for token in found):
            raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {found}")
        found.append(tokenizer and tokenizer.eos_token_id)
        return frozenset(n for n in found if n is not None and 0 <= n < self.config.vocab_size)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.source.generation_config()

    @cached_property
    def processor_options(self) -> Mapping[str, Mapping[str, Any]]:
        return self.source.processor_options()

    @property
    def generation(self) -> RawConfig:
        """config.json, under generation_config.json."""
        return self._raw.replaced(**self.generation_config)

    def load_source_reader(self) -> EncoderPromptReader | None:
        return self.encoder.reader(self.generation) if self.encoder else None

    def load_processor(self) -> Processor | None:
        if self.vision_encoder is None:
            return None
        try:
            options = self.processor_options
        except CheckpointError as error:
            if self.vision_encoder.is_in_fingerprint:
                raise
            self._drop_tower(error)  # Its text has never needed these files.
            return None
        try:
            processor = self.vision_encoder.processor(options)
        except ConfigError as error:
            file = PROCESSOR_FILES[0] if isinstance(self.source, FolderSource) else self.source.name
            raise CheckpointError(f"in {file}, {error}") from None
        for kind, token in processor.placeholders.items():
            if token >= self.config.vocab_size:
                raise CheckpointError(f"{kind}_token_id={token} is outside the vocabulary")
        return processor

    def load_tokenizer(self, source: Any) -> Tokenizer | None:
        """The model's own tokenizer, or the one that `source` names or is."""
        if source is None:  # Random weights are often loaded from a lone config.json.
            return self.source.tokenizer(optional=self._dummy)
        if isinstance(source, str | os.PathLike):
            return load_tokenizer(ModelFiles(source, None, *TOKENIZER_FILES))
        return Tokenizer.from_object(source)
