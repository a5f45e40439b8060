"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from echoic.errors import CheckpointError, ConfigError
from echoic.inputs.vocabulary_files import VOCABULARY_FILES
from echoic.loading import repository
from echoic.loading.repository import HUB_ID, ListingError, mark_of, set_mark

UNFINISHED_SAVE = "config.json.partial"
_MODEL_SUFFIXES = (".safetensors", ".json", ".jinja")
_OTHER_FORMATS = {
    "adapter_config.json": "an adapter (LoRA); give it as lora_request or --lora, with its base",
    ".onnx": "an ONNX model",
    ".bin": "a pickled PyTorch checkpoint",
    ".pth": "a pickled PyTorch checkpoint",
}


class ModelFiles:
    """A folder with a model's files. Those of a Hub model are downloaded when first asked for."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None, *needed: str) -> None:
        """One of the `needed` files must exist. Errors name the first."""
        first = needed[0]
        self.name = os.fspath(model)
        self._revision = revision
        self._remote = self._was_cached = False
        self._unreachable = "HF_HUB_OFFLINE is set" if repository.is_offline() else ""
        """Why optional files are not asked for, if they are not."""
        path = Path(os.path.expanduser(self.name))
        if self.name and os.path.isdir(path):
            if revision is not None:
                raise ConfigError(f"revision applies to Hub models, and {self.name} is a folder")
            self.folder = path
        elif os.path.exists(path):
            self._refuse_other_format([self.name] * (first == "config.json"))
            raise CheckpointError(f"{self.name!r} is no folder; give the folder that holds {first}")
        elif isinstance(model, str) and HUB_ID.fullmatch(self.name):
            self._remote = True
            cached = repository.cached_snapshot(self.name, revision)
            self._was_cached = any((cached / name).exists() for name in needed)
            self.folder = cached if self._was_cached else self._download_first(needed)
        else:
            raise CheckpointError(f"there is no folder {self.name}")
        if not any((self.folder / name).exists() for name in needed):
            raise self.missing(first)

    def find(self, name: str, *, optional: bool = False) -> Path | None:
        """Only an `optional` file is remembered as missing; others are asked for again."""
        if not self._is_known(name):
            self._download_optional(name) if optional else self._download(name)
        path = self.folder / name
        return path if path.exists() else None

    def fetch_optional(self, names: Sequence[str], *, unless_cached: str) -> None:
        """Downloads those that exist. Once `unless_cached` is there, the network is not needed.

        A name that ends in a slash stands for all that is in that folder.
        """
        unlisted = mark_of(self.folder, ".unlisted", unless_cached)
        if self._is_known(unless_cached) and not (self._remote and unlisted.exists()):
            return
        files = [name for name in names if not name.endswith("/")]
        folders = tuple(name for name in names if name.endswith("/"))
        is_listed = not self._unreachable
        if folders and is_listed:
            try:
                files += [n for n in self._listing(self.folder.name) if n.startswith(folders)]
            except ListingError as error:
                is_listed = False
                warnings.warn(
                    f"{self.name} may lack files in {folders[0]} until it can be listed: {error}",
                    stacklevel=1,
                )
                set_mark(unlisted)
        for name in (*files, unless_cached):
            self.find(name, optional=True)
        if is_listed and not self._unreachable:
            with suppress(OSError):
                unlisted.unlink()

    def version(self) -> object:
        """A Hub model's commit, or the sizes and times of a folder's files."""
        if self._remote:
            return self.folder.name
        paths = [p for p in self.folder.iterdir() if p.suffix in _MODEL_SUFFIXES and p.is_file()]
        if not (self.folder / "tokenizer.json").exists():
            paths += [p for name in VOCABULARY_FILES if (p := self.folder / name).is_file()]
        return [
            (path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted({*paths})
        ]

    def require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise self.missing(name)
        return path

    def missing(self, name: str) -> CheckpointError:
        if name in ("config.json", "model.safetensors"):
            with suppress(ListingError):
                self._refuse_other_format(self._listing(self._revision))
        if self._remote and name == "config.json":
            return CheckpointError(f"{self.name} is neither a folder nor a Hub model with a {name}")
        return CheckpointError(f"{self.name} has no {name}")

    def _refuse_other_format(self, names: list[str]) -> None:
        if UNFINISHED_SAVE in names:
            raise CheckpointError(f"{self.name} is a save that never ended; save the model again")
        if any(name.endswith(".gguf") for name in names):
            raise CheckpointError(f"{self.name} has GGUF files; name one, as in {self.name}:Q4_K_M")
        for ending, what in _OTHER_FORMATS.items():
            if any(name.endswith(ending) for name in names):
                raise CheckpointError(
                    f"echoic reads safetensors and GGUF, and {self.name} is {what}"
                )

    def _is_known(self, name: str) -> bool:
        """Whether the network could tell nothing new about the file."""
        # The Hub's library keeps such marks too, but not for a mirror's plain 404.
        places = self.folder / name, mark_of(self.folder, ".no_exist", name)
        return not self._remote or any(place.exists() for place in places)

    def _download_optional(self, name: str) -> None:
        """A cached model starts without it. After one failure, no further time is spent."""
        if not self._unreachable:
            try:
                if self._download(name) is None:
                    set_mark(mark_of(self.folder, ".no_exist", name))
                return
            except CheckpointError as error:
                if not self._was_cached:
                    raise
                self._unreachable = str(error)
        warnings.warn(
            f"{self.name} has no {name} in the cache, and starts without it: {self._unreachable}",
            stacklevel=1,
        )

    def _listing(self, revision: str | None) -> list[str]:
        return (
            list(repository.list_files(self.name, revision))
            if self._remote
            else os.listdir(self.folder)
        )

    def _download_first(self, needed: Sequence[str]) -> Path:
        for name in needed:
            if path := repository.download(self.name, name, self._revision):
                return path.parent
        raise self.missing(needed[0])

    def _download(self, name: str) -> Path | None:
        return repository.download(self.name, name, self.folder.name)
