"""The models in the Hub's cache: what they take, and whether they can run here."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import DeleteCacheStrategy, scan_cache_dir

from echoic.backends.choice import place
from echoic.backends.cpu.packing import Packing
from echoic.errors import CheckpointError, ConfigError
from echoic.loading.gguf import locate
from echoic.loading.repository import cache_folder
from echoic.models.loader import Model


class CachedModel(NamedTuple):
    name: str
    """As `LLM` takes it."""
    revision: str
    path: Path
    bytes: int


class Assessment(NamedTuple):
    model: str
    revision: str
    bytes: int
    weights: str | None = None
    runs: bool = False
    fits: bool | None = None
    problem: str | None = None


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


def assess(cached: CachedModel) -> Assessment:
    """On the CPU, with the default settings. It reads the files' headers."""
    name = cached.name if cached.revision == "main" else f"{cached.name} ({cached.revision:.12})"
    found = Assessment(name, cached.revision, cached.bytes)
    try:
        model = Model(cached.path, None, dummy=False)
        graphs, scheme = list(model.graphs().values()), model.checkpoint.scheme
        saved = model.source.saved
        if cached.path.is_file():  # A GGUF file holds its tokenizer.
            model.load_tokenizer(None)
        packing = Packing(model.choose_dtype("auto", None), saved and saved.quantization, scheme)
        weights = packing.quantization or scheme or packing.dtype
        tag = cached.name.partition(":")[2]
        weights = tag.upper() if tag and not locate.is_gguf(tag) else weights
        found = found._replace(weights=weights, runs=True, fits=False)
        packing.check_fit("it", graphs)
    except ConfigError as error:
        problem = " ".join(str(error).replace(str(cached.path), "it").split())
        return found._replace(problem=problem)
    return found._replace(fits=True)


def pull_model(name: str, revision: str | None, quantization: Any) -> None:
    """In the order of a start, so that what cannot run is refused before its weights come."""
    if os.path.exists(os.path.expanduser(name)):
        raise ConfigError(f"{name} is on the disk already; name a model on the Hub")
    model = Model(name, revision, dummy=False)
    model.end_ids(model.load_tokenizer(None))
    model.load_processor()
    if not model.source.is_downloaded:
        place().load.check_fit(name, *model.outline("auto", quantization))
    model.graphs()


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
