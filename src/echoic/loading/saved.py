"""A model that `LLM.save` wrote: its matrices as the CPU's kernels read them, ready to be mapped.

`docs/stored-formats.md` describes the folder. Every version must stay readable.
"""

import fcntl
import json
import math
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from echoic.errors import CheckpointError, ConfigError
from echoic.graph.weights import STORAGE, Checkpoint, DType, Matrix, Quantization, Weight
from echoic.inputs.files import read_model_json, read_model_text
from echoic.inputs.tokenizer import Tokenizer
from echoic.loading.hub import UNFINISHED_SAVE, ModelFiles
from echoic.loading.raw_config import RawConfig
from echoic.loading.safetensors import SafetensorsFile, write_safetensors
from echoic.loading.source import FolderSource, SavedSettings

VERSION = 1
_WEIGHTS = "packed.safetensors"
_FILES = (
    _WEIGHTS,
    "generation_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


class SavedSource(FolderSource):
    def __init__(self, files: ModelFiles, config: RawConfig) -> None:
        super().__init__(files, config.replaced(echoic=None))
        self._own = own = config.section("echoic")
        if (version := own.size("version")) > VERSION:
            raise CheckpointError(
                f"{self.name} was saved in format {version}, and this echoic reads up to {VERSION}"
            )
        for key, choices in ("dtype", get_args(DType)), ("quantization", get_args(Quantization)):
            if key == "dtype" or own.get(key):
                own.choice(key, dict.fromkeys(choices))
        self.saved = SavedSettings(*map(own.get, SavedSettings._fields))

    @property
    def is_downloaded(self) -> bool:
        return True  # An estimate from the config would be of the model before it was packed.

    def read_json(self, name: str, *, fetch: bool = True) -> Any:
        self.read_files = self._own.section("pooling_files").values
        return self.read_files.get(name)

    def checkpoint(self) -> Checkpoint:
        return _SavedCheckpoint(SafetensorsFile(self._files.require(_WEIGHTS)), self._own)

    def generation_config(self) -> dict[str, Any]:
        return read_model_json(self._files.require("generation_config.json"))

    def processor_options(self) -> Mapping[str, Mapping[str, Any]]:
        self._files.require("processor_config.json")
        return super().processor_options()

    def tokenizer(self, *, optional: bool = False) -> Tokenizer | None:
        if not self._own.flag("has_tokenizer"):
            return None
        config = RawConfig(read_model_json(self._files.require("tokenizer_config.json")))
        named = {key: value for key, value in config.values.items() if key.endswith("_token")}
        definition = read_model_text(self._files.require("tokenizer.json"))
        return Tokenizer(definition, named, config.section("chat_template").values)


class _SavedCheckpoint(Checkpoint):
    """Has the values of small weights. Of those in matrices, it has only the description."""

    is_packed = True

    def __init__(self, file: SafetensorsFile, own: RawConfig) -> None:
        self._file, self._own = file, own
        self.dtype, self.scheme = own.get("dtype"), str(own.get("scheme") or "")
        try:
            described = json.loads(file.metadata["weights"]).items()
            self._weights = {
                name: Weight(name, tuple(shape), str(encoding), order=str(order))
                for name, (shape, encoding, order) in described
            }
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CheckpointError(f"{file.path} has a damaged list of weights: {error}") from None
        mapping = file.map(file.size)
        with suppress(OSError, AttributeError):  # Only a hint, which not every system takes.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self._memory = mapping

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def find(self, name: str, *shape: int) -> Weight:
        if name not in self._weights or self._weights[name].shape != shape:
            raise CheckpointError(f"{self._file.path} has no {name} of the shape {list(shape)}")
        return self._weights[name]

    def stored_slabs(self, weight: Weight) -> Iterator[NDArray[Any]]:
        values = self.packed(weight.name, STORAGE[weight.encoding], math.prod(weight.shape))
        yield values.reshape(-1, *weight.stored_size)[weight.index or 0]

    def input_order(self, weight: Weight) -> NDArray[Any]:
        return self.packed(f"order {weight.order}", np.int32, weight.size[1])

    def are_equal(self, first: Matrix, second: Matrix) -> bool:
        return first.parts == second.parts  # Of equal ones, only one was saved.

    def packed(self, name: str, kind: Any, count: int) -> NDArray[Any]:
        tensor, size = self._file.tensors.get(name), count * np.dtype(kind).itemsize
        if tensor is None or tensor.size != size:
            raise CheckpointError(f"{self._file.path} has no {name} of {size} bytes")
        return np.frombuffer(self._memory, kind, count, tensor.offset)

    def digest(self) -> str:
        if self._file.digest() != self._own.get("sha256"):
            raise CheckpointError(f"{self._file.path} is damaged: its checksum is not as saved")
        return str(self._own.get("source_digest"))


def describe_weights(
    checkpoint: Checkpoint, in_matrices: Iterable[Weight], small: Iterable[Weight]
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """The list of weights, and the values of all that is in no packed matrix."""
    listed: dict[str, Any] = {}
    values: dict[str, NDArray[Any]] = {}
    for weight in in_matrices:
        listed[weight.name] = weight.shape, weight.encoding, weight.order
        if weight.order:
            values[f"order {weight.order}"] = checkpoint.input_order(weight)
    for weight in small:
        if weight.name:
            listed[weight.name] = weight.shape, "float32", ""
            values[weight.name] = checkpoint.read(
                Weight(weight.name, weight.shape, weight.encoding)
            )
    return listed, values


def write(
    folder: Path,
    config: Mapping[str, Any],
    own: Mapping[str, Any],
    weights: Mapping[str, Any],
    tensors: Mapping[str, NDArray[Any]],
    files: Mapping[str, str],
) -> None:
    """The folder has a config.json only once all else is on the disk."""
    try:
        with _claimed(folder) as marker:
            checksum = write_safetensors(
                folder / _WEIGHTS, tensors, {"weights": json.dumps(weights)}
            )
            section = {"version": VERSION, **own, "sha256": checksum}
            texts = {**files, marker.name: json.dumps({**config, "echoic": section}, indent=1)}
            for name, text in texts.items():
                (folder / name).write_text(text, "utf-8")
            _flush(*(folder / name for name in (_WEIGHTS, *texts)), folder)
            marker.rename(folder / "config.json")
        _flush(folder)
    except OSError as error:
        raise ConfigError(f"cannot save to {folder}: {error.strerror}") from None


def check_target(folder: Path) -> None:
    """It must be new, empty, or hold nothing but what a killed save has left."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"cannot save to {folder}: it is no folder")
    names = set(os.listdir(folder)) if folder.exists() else set()
    if names - ({UNFINISHED_SAVE, *_FILES} if UNFINISHED_SAVE in names else set()):
        raise ConfigError(f"cannot save to {folder}: it is not empty")


@contextmanager
def _claimed(folder: Path) -> Iterator[Path]:
    """Locks the folder against other saves, and empties it again if this one fails."""
    check_target(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (marker := folder / UNFINISHED_SAVE).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"cannot save to {folder}: another save is under way") from None
        check_target(folder)  # Another may have ended before the lock was taken.
        try:
            _remove(folder, *_FILES)
            yield marker
        except BaseException:
            if marker.exists():
                _remove(folder, *_FILES, marker.name)
            raise


def _remove(folder: Path, *names: str) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
