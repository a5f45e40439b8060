"""From a name to a model that is ready to be recorded."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast, get_args

from echoic.errors import CheckpointError, ConfigError
from echoic.graph.graph import Graph, output_rows
from echoic.graph.ops import Attention, Features, Linear
from echoic.graph.storage import KV, Storage, apply_windows
from echoic.graph.weights import Checkpoint, DType
from echoic.inputs.encoder_prompt import EncoderPromptReader
from echoic.inputs.files import read_model_json
from echoic.inputs.media import Processor
from echoic.inputs.tokenizer import NAMED_TEMPLATES, Tokenizer
from echoic.loading.checkpoint import DummyCheckpoint, SafetensorsCheckpoint
from echoic.loading.hub import ModelFiles
from echoic.loading.raw_config import RawConfig
from echoic.models.layers.weights import Weights
from echoic.models.registry import find_family
from echoic.settings.validation import check_choice

_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    NAMED_TEMPLATES,
)
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)


class ModelSpec(NamedTuple):
    """All that the engine knows of a model's architecture."""

    vocab_size: int
    max_positions: int
    storage: list[Storage]
    crosses: bool
    """Each layer also attends to an encoder's output."""


class Model:
    """A model's files and its parsed config. Nothing else is fetched until it is asked for."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None,
        dummy: bool,
        max_seq_len: int | None = None,
    ) -> None:
        """`max_seq_len` is the user's, by which LongRoPE chooses its table."""
        self.files, self._dummy = ModelFiles(name, revision, "config.json"), dummy
        self._raw = raw = RawConfig(read_model_json(self.files.folder / "config.json"))
        self._family_name, family = find_family(raw)
        self.config = family.parse(raw.replaced(max_seq_len=max_seq_len))
        vision, encoder = family.vision_encoder, family.encoder
        self.vision_encoder = vision.parse(raw, self.config.hidden_size) if vision else None
        self.encoder = encoder.parse(raw) if encoder else None

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if self._dummy:
            named = self._raw.get("dtype") or self._raw.get("torch_dtype")
            return DummyCheckpoint(named if named in get_args(DType) else "bfloat16")
        return SafetensorsCheckpoint(self.files)

    def spec(self, windows: Sequence[int], sinks: int) -> ModelSpec:
        """Under the user's windows."""
        config, storage = self.config, apply_windows(self.config.storage, windows, sinks)
        for layer, (own, rope) in enumerate(zip(storage, config.ropes, strict=True)):
            is_plain = any(rope.frequencies) and not (rope.query_growth or rope.axes)
            if isinstance(own, KV) and own.rule.sinks and not is_plain:
                raise ConfigError(f"sink_token_length needs plain RoPE, which layer {layer} lacks")
        return ModelSpec(config.vocab_size, config.max_positions, storage, bool(self.encoder))

    def graphs(self) -> dict[str, Graph]:
        """The `decoder`; perhaps an `encoder`; and a `cross_writer`, which stores its output."""
        config = self.config
        weights = Weights(self.checkpoint, width=config.hidden_size, epsilon=config.epsilon)
        graphs = {"decoder": Graph(logits=output_rows(config.forward(weights)))}
        if encoder := self.vision_encoder or self.encoder:
            weights = weights.at(width=encoder.width, precision="high")
            graphs["encoder"] = Graph(hidden=encoder.forward(weights))
        if self.encoder:
            encoded, writes = Features(self.encoder.width), []
            for layer in range(len(config.rules)):
                x = Linear(encoded, self.encoder.keys_and_values(weights, layer))
                writes.append(Attention(x, layer, 0, config.head_size, pages="cross"))
            graphs["cross_writer"] = Graph(*writes)
        spare = config.spare_tensors
        if unused := [n for n in self.checkpoint.unused() if not any(s in n for s in spare)]:
            raise CheckpointError(
                f"config.json has no place for {len(unused)} of the checkpoint's tensors, "
                f"such as {unused[0]}"
            )
        return graphs

    def identity(self) -> tuple[object, ...]:
        """The model's part of a fingerprint. The first use reads all of the weights."""
        configs = self.config, self.vision_encoder, self.encoder
        return self.checkpoint.digest(), self._family_name, *configs

    def choose_dtype(self, wanted: str, quantization: str | None) -> DType:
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
        path = self.files.find("generation_config.json", optional=True)
        return read_model_json(path) if path else {}

    @property
    def generation(self) -> RawConfig:
        """config.json, under generation_config.json."""
        return self._raw.replaced(**self.generation_config)

    def load_source_reader(self) -> EncoderPromptReader | None:
        return self.encoder.reader(self.generation) if self.encoder else None

    def load_processor(self) -> Processor | None:
        if self.vision_encoder is None:
            return None
        self.files.fetch_optional(_PROCESSOR_FILES[1:], unless_cached=_PROCESSOR_FILES[0])
        image, video, joint = (
            read_model_json(self.files.folder / name) for name in _PROCESSOR_FILES
        )
        saved = {
            "image": joint.get("image_processor") or image,
            "video": joint.get("video_processor") or video,
        }
        try:
            processor = self.vision_encoder.processor(saved)
        except ConfigError as error:
            raise CheckpointError(f"in {_PROCESSOR_FILES[0]}, {error}") from None
        for kind, token in processor.placeholders.items():
            if token >= self.config.vocab_size:
                raise CheckpointError(f"{kind}_token_id={token} is outside the vocabulary")
        return processor

    def load_tokenizer(self, source: Any) -> Tokenizer | None:
        """The model's own tokenizer, or the one that `source` names or is."""
        if source is None:
            files = self.files
            if self._dummy and not files.find("tokenizer.json", optional=True):
                return None  # Random weights are often loaded from a lone config.json.
        elif isinstance(source, str | os.PathLike):
            files = ModelFiles(source, None, "tokenizer.json")
        else:
            return Tokenizer.from_object(source)
        files.find("tokenizer.json")
        files.fetch_optional(_TOKENIZER_FILES[1:], unless_cached=_TOKENIZER_FILES[0])
        return Tokenizer.from_folder(files.folder)
