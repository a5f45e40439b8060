"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import os
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from echoic.errors import CheckpointError, ConfigError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MODEL_SUFFIXES = (".safetensors", ".json", ".jinja")
_OTHER_FORMATS = {
    ".gguf": "a GGUF file",
    "adapter_config.json": "an adapter (LoRA); merge it into its base model first",
    ".onnx": "an ONNX model",
    ".bin": "a pickled PyTorch checkpoint",
    ".pth": "a pickled PyTorch checkpoint",
}


class ModelFiles:
    """A folder with a model's files. Those of a Hub model are downloaded when first asked for."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None, first: str) -> None:
        """`first` is a file that must exist."""
        self.name = os.fspath(model)
        self._revision = revision
        self._remote = False
        path = Path(os.path.expanduser(self.name))
        if self.name and os.path.isdir(path):
            if revision is not None:
                raise ConfigError(f"revision applies to Hub models, and {self.name} is a folder")
            self.folder = path
        elif os.path.exists(path) or self.name.endswith(".gguf"):
            self._refuse_other_format([self.name])
            raise CheckpointError(f"{self.name!r} is no folder; give the folder that holds {first}")
        elif isinstance(model, str) and _HUB_ID.fullmatch(self.name):
            self._remote = True
            self.folder = self._cached_snapshot(first) or self._download_first(first)
        else:
            raise CheckpointError(f"there is no folder {self.name}")
        self.require(first)

    def find(self, name: str, *, optional: bool = False) -> Path | None:
        """Only an `optional` file is remembered as missing; others are asked for again."""
        path = self.folder / name
        # The Hub's library keeps such marks too, but not for a mirror's plain 404.
        mark = self.folder.parent.parent / ".no_exist" / self.folder.name / name
        unknown = self._remote and not path.exists() and not mark.exists()
        if unknown and optional and _is_offline():
            warnings.warn(f"{self.name} has no {name} in the cache, and is offline", stacklevel=1)
        elif unknown and self._download(name, self.folder.name) is None and optional:
            with suppress(OSError):
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        return path if path.exists() else None

    def fetch_optional(self, names: Iterable[str], *, unless_cached: str) -> None:
        """Downloads those that exist. Once `unless_cached` is there, the network is not needed.

        A name that ends in a slash stands for all that is in that folder.
        """
        if self._remote and not (self.folder / unless_cached).exists():
            for name in (*names, unless_cached):
                for file in self._listing(name) if name.endswith("/") else [name]:
                    self.find(file, optional=True)

    def version(self) -> object:
        """A Hub model's commit, or the sizes and times of a folder's files."""
        if self._remote:
            return self.folder.name
        paths = [p for p in self.folder.iterdir() if p.suffix in _MODEL_SUFFIXES and p.is_file()]
        return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(paths)]

    def require(self, name: str) -> Path:
        path = self.find(name)
        if path is None:
            raise self.missing(name)
        return path

    def missing(self, name: str) -> CheckpointError:
        if name in ("config.json", "model.safetensors"):
            self._refuse_other_format(self._listing())
        if self._remote and name == "config.json":
            return CheckpointError(f"{self.name} is neither a folder nor a Hub model with a {name}")
        return CheckpointError(f"{self.name} has no {name}")

    def _refuse_other_format(self, names: list[str]) -> None:
        for ending, what in _OTHER_FORMATS.items():
            if any(name.endswith(ending) for name in names):
                raise CheckpointError(
                    f"echoic reads safetensors checkpoints, and {self.name} is {what}"
                )

    def _listing(self, prefix: str = "") -> list[str]:
        if not self._remote:
            return os.listdir(self.folder)
        import huggingface_hub

        try:
            names = huggingface_hub.list_repo_files(self.name, revision=self._revision)
        except Exception:  # Mirrors often list nothing.
            return []
        return [name for name in names if name.startswith(prefix)]

    def _cached_snapshot(self, first: str) -> Path | None:
        """Reads the cache's layout, because importing its library takes longer than loading."""
        repository = _cache_folder() / f"models--{self.name.replace('/', '--')}"
        revision = self._revision or "main"
        reference = repository / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        snapshot = repository / "snapshots" / commit
        return snapshot if (snapshot / first).exists() else None

    def _download_first(self, first: str) -> Path:
        path = self._download(first, self._revision)
        if path is None:
            raise self.missing(first)
        return path.parent

    def _download(self, name: str, revision: str | None) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(
                hf_hub_download(self.name, name, revision=revision, cache_dir=_cache_folder())
            )
        except errors.GatedRepoError:
            problem = (
                f"is gated: accept its terms at https://huggingface.co/{self.name}, "
                "then log in with `hf auth login` or set HF_TOKEN"
            )
        except errors.RevisionNotFoundError:
            problem = f"has no revision {revision!r}"
        except errors.RepositoryNotFoundError:
            problem = (
                "is neither a folder nor a model on the Hub; "
                "for a private one, log in with `hf auth login` or set HF_TOKEN"
            )
        except Exception as error:
            if _is_not_found(error) or _is_not_found(error.__cause__):
                return None
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            problem = f"is no folder, and its {name} is neither cached nor downloadable: {reason}"
        raise CheckpointError(f"{self.name} {problem}")


def _cache_folder() -> Path:
    """By the rules of the Hub's library."""
    setting = os.environ.get
    home = setting("HF_HOME") or f"{setting('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    hub = setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(hub)))


def _is_offline() -> bool:
    setting = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return setting.upper() in ("1", "ON", "YES", "TRUE")


def _is_not_found(error: BaseException | None) -> bool:
    return getattr(getattr(error, "response", None), "status_code", None) == 404
