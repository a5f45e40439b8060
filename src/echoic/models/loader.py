"""From a name to a model that is ready to be recorded."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, get_args

from echoic.errors import CheckpointError, ConfigError
from echoic.graph.attention import AttentionKind, apply_windows
from echoic.graph.ops import DType, Ops, Tensor
from echoic.inputs.encoder_prompt import EncoderPromptReader
from echoic.inputs.files import read_model_json
from echoic.inputs.media import Processor
from echoic.inputs.tokenizer import NAMED_TEMPLATES, Tokenizer
from echoic.loading.checkpoint import Checkpoint, DummyCheckpoint, StoredCheckpoint
from echoic.loading.hub import ModelFiles
from echoic.loading.raw_config import RawConfig
from echoic.models.registry import find_family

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


class Model:
    """The config is read at once, so that an unsupported model is refused before any download."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None, dummy: bool) -> None:
        self.files = ModelFiles(name, revision, "config.json")
        self._raw = RawConfig(read_model_json(self.files.folder / "config.json"))
        self.family_name, self.family = find_family(self._raw)
        self.config = self.family.parse(self._raw)
        tower = self.family.tower
        self.tower = None if tower is None else tower.parse(self._raw, self.config.hidden_size)
        source = self.family.source_encoder
        self.source_encoder = None if source is None else source.parse(self._raw)
        self._dummy = dummy

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if self._dummy:
            named = self._raw.get("dtype") or self._raw.get("torch_dtype")
            return DummyCheckpoint(named if named in get_args(DType) else "bfloat16")
        return StoredCheckpoint(self.files)

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens that the model's two configs name as ends of a text."""
        sources = self.generation_config, self._raw, self._raw.section("text_config")
        found: list[Any] = []
        for source in sources:
            value = source.get("eos_token_id")
            found += value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(token) is int for token in found):
            raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {found}")
        return frozenset(token for token in found if 0 <= token < self.config.vocab_size)

    def attention_kinds(self, windows: Sequence[int], sinks: int) -> list[AttentionKind]:
        """Each layer's rule, under the user's windows."""
        kinds = apply_windows(self.config.kinds, windows, sinks)
        for layer, (kind, rope) in enumerate(zip(kinds, self.config.ropes, strict=True)):
            if kind.sinks and (rope.query_growth or rope.axes or not any(rope.frequencies)):
                raise ConfigError(f"sink_token_length needs plain RoPE, which layer {layer} lacks")
        return kinds

    def forward(self, ops: Ops) -> Tensor:
        return self.family(self.config, self.checkpoint, ops).forward()

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        path = self.files.find("generation_config.json", optional=True)
        return read_model_json(path) if path else {}

    @property
    def generation(self) -> RawConfig:
        """config.json, under generation_config.json."""
        return self._raw.replaced(**self.generation_config)

    def load_source_reader(self) -> EncoderPromptReader | None:
        if self.source_encoder is None:
            return None
        return self.source_encoder.reader(self.generation)

    def check_all_used(self) -> None:
        spare = self.family.spare_tensors
        if unused := [
            name for name in self.checkpoint.unused() if not any(s in name for s in spare)
        ]:
            raise CheckpointError(
                f"config.json has no place for {len(unused)} of the checkpoint's tensors, "
                f"such as {unused[0]}"
            )

    def load_processor(self) -> Processor | None:
        if self.tower is None:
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
            processor = self.tower.processor(saved)
        except ConfigError as error:
            raise CheckpointError(f"in {_PROCESSOR_FILES[0]}, {error}") from None
        for kind, token in processor.placeholders.items():
            if token >= self.config.vocab_size:
                raise CheckpointError(f"{kind}_token_id={token} is outside the vocabulary")
        return processor

    def load_tokenizer(self, source: Any) -> Tokenizer:
        """The model's own tokenizer, or the one that `source` names or is."""
        if source is None:
            files = self.files
        elif isinstance(source, str | os.PathLike):
            files = ModelFiles(source, None, "tokenizer.json")
        else:
            return Tokenizer.from_object(source)
        files.find("tokenizer.json")
        files.fetch_optional(_TOKENIZER_FILES[1:], unless_cached=_TOKENIZER_FILES[0])
        return Tokenizer.from_folder(files.folder)
