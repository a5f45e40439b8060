"""A model on the Hugging Face Hub, and the Hub's cache of it."""

import os
import re
from contextlib import suppress
from pathlib import Path

from echoic.errors import CheckpointError

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CANNOT_LIST = (400, 403, 404, 405, 501)  # How mirrors answer that serve only files.


class ListingError(Exception):
    """A listing has failed, and may work later."""


def cached_snapshot(name: str, revision: str | None) -> Path:
    """It need not exist. This reads the cache's layout, since its library is slow to import."""
    repository = cache_folder() / f"models--{name.replace('/', '--')}"
    reference = repository / "refs" / (revision := revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision
    return repository / "snapshots" / commit


def mark_of(snapshot: Path, kind: str, name: str) -> Path:
    """Where the cache notes something about a file, such as `.no_exist`."""
    return snapshot.parent.parent / kind / snapshot.name / name


def set_mark(mark: Path) -> None:
    with suppress(OSError):  # The cache may be read-only.
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def list_files(name: str, revision: str | None) -> dict[str, int]:
    """With their sizes. None at all, if the server does not list them."""
    import huggingface_hub

    try:
        entries = huggingface_hub.list_repo_tree(name, recursive=True, revision=revision)
        return {own.path: own.size for own in entries if hasattr(own, "size")}
    except Exception as error:
        if _status(error) in _CANNOT_LIST:
            return {}
        raise ListingError(_reason(error)) from None


def download(name: str, file: str, revision: str | None) -> Path | None:
    """None if the model has no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision, cache_dir=cache_folder()))
    except errors.GatedRepoError:
        problem = (
            f"is gated: accept its terms at https://huggingface.co/{name}, "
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
        if _status(error) == 404:
            return None
        reason = _reason(error)
        problem = f"is no folder, and its {file} is neither cached nor downloadable: {reason}"
    raise CheckpointError(f"{name} {problem}")


def cache_folder() -> Path:
    """By the rules of the Hub's library."""
    setting = os.environ.get
    home = setting("HF_HOME") or f"{setting('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    hub = setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(hub)))


def is_offline() -> bool:
    setting = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return setting.upper() in ("1", "ON", "YES", "TRUE")


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of the Hub's library."""
    responses = (getattr(e, "response", None) for e in (error, error.__cause__))
    return next((int(r.status_code) for r in responses if r is not None), None)


def _reason(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
