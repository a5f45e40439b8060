"""Where a model comes from. A folder in the Hub's layout is the plain case."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from echoic.errors import CheckpointError
from echoic.graph.weights import Checkpoint, DType, Quantization
from echoic.inputs.files import read_any_json, read_model_json
from echoic.inputs.tokenizer import Tokenizer
from echoic.inputs.tokenizer_settings import SETTINGS_FILES
from echoic.inputs.vocabulary_files import VOCABULARY_FILES, find_class
from echoic.loading.checkpoint import SafetensorsCheckpoint, has_shards
from echoic.loading.hub import ModelFiles
from echoic.loading.raw_config import RawConfig

TOKENIZER_FILES = ("tokenizer.json", *VOCABULARY_FILES)
"""A tokenizer has at least one of them."""
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)


class SavedSettings(NamedTuple):
    """The arguments of `LLM` that a fingerprint depends on, as a saved model keeps them."""

    dtype: DType
    quantization: Quantization | None
    max_seq_len: int | None
    kv_dtype: str
    max_attention_window: list[int] | None
    sink_token_length: int | None


class Source(ABC):
    """Shows any format as the Hub's files would show it. Nothing is read until it is asked for."""

    name: str
    config: RawConfig
    saved: SavedSettings | None = None
    weight_folders: Sequence[str] = ()
    """Those with further tensors, to be set before `checkpoint` is called."""
    read_files: Mapping[str, Any] = {}
    """What `read_json` has found, which a saved model keeps."""

    def read_json(self, name: str, *, fetch: bool = True) -> Any:
        """One of sentence-transformers' files, or None. Without `fetch`, only from the disk."""
        return None

    @property
    def is_downloaded(self) -> bool:
        """Whether `checkpoint` can do without the network."""
        return True

    @abstractmethod
    def checkpoint(self) -> Checkpoint: ...

    @abstractmethod
    def generation_config(self) -> dict[str, Any]: ...

    @abstractmethod
    def processor_options(self) -> Mapping[str, Mapping[str, Any]]:
        """For `image` and for `video`."""

    @abstractmethod
    def tokenizer(self, *, optional: bool = False) -> Tokenizer | None: ...

    @abstractmethod
    def version(self) -> object:
        """Changes when the model's files do, and is quick to tell."""


class FolderSource(Source):
    def __init__(self, files: ModelFiles, config: RawConfig) -> None:
        self.name, self.config, self._files = files.name, config, files

    @property
    def is_downloaded(self) -> bool:
        return has_shards(self._files)

    def read_json(self, name: str, *, fetch: bool = True) -> Any:
        if name in SETTINGS_FILES:  # The first of them marks the others as fetched.
            self._files.fetch_optional(SETTINGS_FILES[1:], unless_cached=SETTINGS_FILES[0])
        path = self._files.find(name, optional=True) if fetch else self._files.folder / name
        if not (path and path.exists()):
            return None
        self.read_files = {**self.read_files, name: read_any_json(path)}
        return self.read_files[name]

    def checkpoint(self) -> Checkpoint:
        plain = SafetensorsCheckpoint(self._files, self.weight_folders)
        if not (self.config.get("quantization_config") or plain.has_quantized_tensors):
            return plain
        from echoic.loading.quantized import QuantizedCheckpoint

        return QuantizedCheckpoint(plain, self._quantization())

    def generation_config(self) -> dict[str, Any]:
        path = self._files.find("generation_config.json", optional=True)
        return read_model_json(path) if path else {}

    def processor_options(self) -> Mapping[str, Mapping[str, Any]]:
        self._files.fetch_optional(PROCESSOR_FILES[1:], unless_cached=PROCESSOR_FILES[0])
        image, video, joint = (read_model_json(self._files.folder / n) for n in PROCESSOR_FILES)
        return {
            "image": joint.get("image_processor") or image,
            "video": joint.get("video_processor") or video,
        }

    def tokenizer(self, *, optional: bool = False) -> Tokenizer | None:
        if optional and not self._files.find("tokenizer.json", optional=True):
            with suppress(CheckpointError):
                return _without_definition(self._files)
            return None
        return load_tokenizer(self._files)

    def version(self) -> object:
        return self._files.version()

    def _quantization(self) -> RawConfig:
        """Older tools wrote their settings into a file of their own."""
        if self.config.get("quantization_config"):
            return self.config.section("quantization_config")
        for name, method in ("quantize_config.json", "gptq"), ("hf_quant_config.json", "modelopt"):
            if path := self._files.find(name, optional=True):
                settings = RawConfig(read_model_json(path), file=name)
                return settings.with_defaults(quant_method=method)
        raise self.config.unsupported(
            "quantization_config", "an object, since the checkpoint has quantized tensors"
        )


def load_tokenizer(files: ModelFiles) -> Tokenizer:
    # With a vocabulary in the cache, a start must not depend on the network.
    has_vocabulary = any((files.folder / name).exists() for name in VOCABULARY_FILES)
    if not files.find("tokenizer.json", optional=has_vocabulary):
        return _without_definition(files)
    files.fetch_optional(SETTINGS_FILES[1:], unless_cached=SETTINGS_FILES[0])
    return Tokenizer.from_folder(files.folder)


def _without_definition(files: ModelFiles) -> Tokenizer:
    files.fetch_optional(SETTINGS_FILES[1:], unless_cached=SETTINGS_FILES[0])
    found = [files.find(name, optional=True) for name in find_class(files.folder).files]
    if all(found):
        for name in ("added_tokens.json", "tokenizer.json"):  # The latter, to mark it as missing.
            files.find(name, optional=True)
    return Tokenizer.from_folder(files.folder)
