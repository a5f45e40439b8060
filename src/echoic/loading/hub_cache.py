"""The models in the Hub's cache."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import DeleteCacheStrategy, scan_cache_dir

from echoic.errors import CheckpointError
from echoic.loading.gguf import locate
from echoic.loading.repository import cache_folder


class CachedModel(NamedTuple):
    name: str
    """As `LLM` takes it."""
    revision: str
    path: Path
    bytes: int


def cached_models() -> Iterator[CachedModel]:
    """Each GGUF model counts as one, with its parts. A tower counts with each."""
    for repository in sorted(_repositories(), key=lambda own: own.repo_id.lower()):
        for revision in sorted(repository.revisions, key=lambda own: own.commit_hash):
            name, snapshot = repository.repo_id, revision.snapshot_path
            label = "main" if "main" in revision.refs else min(revision.refs or [snapshot.name])
            sizes = {path: own.size_on_disk for path, own in _files(revision).items()}
            towers = sum(size for path, size in sizes.items() if locate.is_tower(path))
            for first in (models := locate.list_models(sizes)):
                size = towers + sum(sizes.get(part, 0) for part in locate.part_names(first))
                tag = locate.tag_of(first, sizes)
                yield CachedModel(f"{name}:{tag}", label, snapshot / first, size)
            others = {path: size for path, size in sizes.items() if not locate.is_gguf(path)}
            if not models or any(path.endswith(".safetensors") for path in others):
                yield CachedModel(
                    name, label, snapshot, sum((others if models else sizes).values())
                )


def plan_removal(model: str) -> DeleteCacheStrategy:
    name, _, tag = model.partition(":")
    repository = next((own for own in _repositories() if own.repo_id == name), None)
    if repository is None:
        raise CheckpointError(f"{name} is not in the cache; see `echoic models list`")
    cache, chosen, has_others = scan_cache_dir(cache_folder()), [], False
    for files in map(_files, repository.revisions if tag else ()):
        if len(found := locate.matches(locate.list_models(files), tag)) > 1:
            raise CheckpointError(f"{name} has several files in {tag}; name one of {found}")
        for first in found:
            chosen += [files.pop(part) for part in locate.part_names(first) if part in files]
        has_others |= not all(map(locate.is_tower, files))
    if tag and not chosen:
        raise CheckpointError(f"{model} is not in the cache; see `echoic models list`")
    if has_others:
        return cache.delete_files(*chosen)
    # A fork has the same commits, and the library would delete whichever it finds first.
    alone = replace(cache, repos=frozenset([repository]))
    return alone.delete_revisions(*(own.commit_hash for own in repository.revisions))


def _repositories() -> list[Any]:
    if not cache_folder().is_dir():
        return []
    return [own for own in scan_cache_dir(cache_folder()).repos if own.repo_type == "model"]


def _files(revision: Any) -> dict[str, Any]:
    return {f.file_path.relative_to(revision.snapshot_path).as_posix(): f for f in revision.files}
