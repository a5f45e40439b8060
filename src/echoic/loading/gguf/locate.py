"""Which GGUF files a name stands for: a file, a folder, or `owner/repo:TAG`."""

import os
import re
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

from echoic.errors import CheckpointError, ConfigError
from echoic.loading import repository
from echoic.loading.repository import HUB_ID, ListingError, mark_of, set_mark
from echoic.settings.machine import gigabytes, memory_with_swap

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(r"(?:UD-)?(?:[IT]?Q\d|B?F(?:16|32)|[MN][XV]FP4)\w*(?=[-./])", re.IGNORECASE)
# What macOS leaves beside a copy, a quantizer's statistics, a draft head by itself, and the
# converter's names for an adapter and a vocabulary, which have the word after the tag.
_NO_MODEL = re.compile(
    rf"\.|imatrix[^-]*$|mtp-|.*{_TAG.pattern}-(?:LoRA|vocab)\.gguf$", re.IGNORECASE
)
_WIDENED = re.compile(r"(?<![a-z0-9])[IT]Q([123])_", re.IGNORECASE)
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_TOWER_TAGS = ("F16", "BF16", "F32", "Q8_0")
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json", "packed.safetensors")


class GgufFiles:
    """A model's parts, which are on the disk, and the towers that lie beside them."""

    def __init__(
        self,
        first: Path,
        hub_id: str = "",
        snapshot: Path | None = None,
        listed: Collection[str] = (),
    ) -> None:
        """`listed` has the repository's files, if the Hub has just named them."""
        self.parts = [first.with_name(name) for name in part_names(first.name)]
        self._hub_id, self._folder, self._listed = hub_id, snapshot or first.parent, listed
        for path in self.parts:
            if not path.exists():
                raise CheckpointError(f"{path} is missing; it is a part of {first.name}")

    def towers(self) -> list[Path]:
        """The `mmproj` files, the likeliest first. A Hub model's is downloaded."""
        if self._hub_id:
            try:
                self._download_tower()
            except (ListingError, CheckpointError) as error:
                warnings.warn(f"{self._hub_id} starts without its mmproj: {error}", stacklevel=1)
        names = cached_names(self._folder) if self._hub_id else os.listdir(self._folder)
        return [self._folder / name for name in self._rank_towers(names)]

    def _download_tower(self) -> None:
        """Once the Hub has answered, a start needs no network."""
        commit, has_none = self._folder.name, mark_of(self._folder, ".no_exist", "mmproj")
        cached = self._rank_towers(cached_names(self._folder))
        if not self._listed and (cached or has_none.exists()):
            return
        listed = self._listed or repository.list_files(self._hub_id, commit)
        if not (towers := self._rank_towers(listed)):
            if listed:  # A mirror may list nothing.
                set_mark(has_none)
        elif towers[0] not in cached:
            repository.download(self._hub_id, towers[0], commit)

    def _rank_towers(self, names: Collection[str]) -> list[str]:
        """Without those that are named after another model, which may well have the same width."""
        own, models = self.parts[0].name, list_models(names)

        def is_own(name: str) -> bool:
            return all(_likeness(own, name) >= _likeness(other, name) for other in models)

        def rank(name: str) -> tuple[object, ...]:
            return -_likeness(own, name), [not _has_tag(name, t) for t in _TOWER_TAGS], name

        shown = (name for name in names if not Path(name).name.startswith("."))
        return sorted((n for n in shown if is_gguf(n) and is_tower(n) and is_own(n)), key=rank)


def find_gguf(model: str | os.PathLike[str], revision: str | None) -> GgufFiles | None:
    """None if it names no GGUF model. Safetensors win, unless a tag is given."""
    name, tag = os.fspath(model), ""
    if not os.path.exists(os.path.expanduser(name)) and ":" in name:
        name, _, tag = name.rpartition(":")
    path = Path(os.path.expanduser(name))
    if name and os.path.exists(path):
        if os.path.isdir(path):
            names = os.listdir(path)
            if not tag and ("config.json" in names and set(names) & set(_SAFETENSORS)):
                return None
            if not (tag or list_models(names)):
                return None
            path /= _choose(name, names, tag)
        elif tag or not (is_gguf(name) or _begins_as_gguf(path)):
            return None
        if revision is not None:
            raise ConfigError(f"revision applies to Hub models, and {name} is on the disk")
        return GgufFiles(path)
    if is_gguf(name) and not tag:
        raise CheckpointError(f"there is no file {name}")
    if isinstance(model, str) and HUB_ID.fullmatch(name) and (tag or "gguf" in name.lower()):
        return _from_hub(name, tag, revision)
    return None


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_tower(name: str) -> bool:
    return "mmproj" in Path(name).name.lower()


def list_models(names: Iterable[str]) -> list[str]:
    """The first part of each."""
    own = (n for n in names if is_gguf(n) and not (is_tower(n) or _NO_MODEL.match(Path(n).name)))
    return sorted({_PART.sub(r"-00001-of-\2", name) for name in own})


def part_names(name: str) -> list[str]:
    if not (found := _PART.search(name)):
        return [name]
    return [_PART.sub(rf"-{n:05}-of-\2", name) for n in range(1, max(int(found[2]), 1) + 1)]


def tag_of(name: str, others: Iterable[str]) -> str:
    """The shortest way to name this one among the others."""
    tags = [tag for tag in _TAG.findall(name)[-1:] if matches(list_models(others), tag) == [name]]
    return str(tags[0]) if tags else name


def cached_names(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def _from_hub(name: str, tag: str, revision: str | None) -> GgufFiles | None:
    snapshot = repository.cached_snapshot(name, revision)
    cached = cached_names(snapshot)
    if not tag and set(cached) & set(_SAFETENSORS):
        return None
    whole = [own for own in list_models(cached) if set(part_names(own)) <= set(cached)]
    if len(found := matches(whole, tag or _DEFAULT_TAGS[0])) == 1:
        return GgufFiles(snapshot / found[0], name, snapshot)
    try:
        sizes, failure = (
            repository.list_files(name, revision),
            "the Hub lists no files under that name",
        )
    except ListingError as error:
        sizes, failure = {}, str(error)
    if not sizes and not tag and whole:
        return GgufFiles(snapshot / _choose(name, whole, tag), name, snapshot)
    if not tag and (set(sizes) & set(_SAFETENSORS) or not list_models(sizes)):
        return None
    if not sizes and not is_gguf(tag):
        raise CheckpointError(
            f"{name} has no {tag} in the cache, and {failure}; "
            f"where only listing fails, name the file, as in {name}:NAME.gguf"
        )
    first = _choose(name, sizes, tag) if sizes else part_names(tag)[0]
    _check_fit(name, first, sizes)
    for part in part_names(first):
        if (path := repository.download(name, part, revision)) is None:
            raise CheckpointError(f"{name} has no {part}")
        snapshot = path.parents[len(Path(part).parts) - 1]
        revision = snapshot.name
    return GgufFiles(snapshot / first, name, snapshot, sizes)


def _check_fit(name: str, first: str, sizes: dict[str, int]) -> None:
    def needed(model: str) -> int:
        """Types without kernels take 32 bits in place of about one more than their name says."""
        bits = int(found[1]) + 1 if (found := _WIDENED.search(model)) else 32
        return sum(sizes.get(part, 0) for part in part_names(model)) * 32 // bits

    totals = {model: needed(model) for model in list_models(sizes)}
    if totals.get(first, 0) > (memory := memory_with_swap()):
        fitting = sorted((own for own in totals if totals[own] <= memory), key=totals.__getitem__)
        advice = "none of its files would fit"
        if fitting:
            size = gigabytes(totals[fitting[-1]])
            advice = f"the largest that would fit is {name}:{tag_of(fitting[-1], sizes)}, of {size}"
        raise ConfigError(
            f"{name}:{tag_of(first, sizes)} needs {gigabytes(totals[first])}, "
            f"and this process may use {gigabytes(memory)}; {advice}"
        )


def _choose(place: str, names: Iterable[str], tag: str) -> str:
    models = list_models(names)
    if len(models) == 1 and not tag:
        return models[0]
    for own in [tag] if tag else _DEFAULT_TAGS:
        if len(found := matches(models, own)) == 1:
            return found[0]
        if found:
            raise CheckpointError(f"{place} has several files in {own}; name one of {found}")
    tags = ", ".join(tag_of(own, models) for own in models) or "no GGUF model"
    wanted = tag or " or ".join(_DEFAULT_TAGS)
    raise CheckpointError(f"{place} has no file in {wanted}; for {place}:TAG, it has {tags}")


def matches(models: list[str], tag: str) -> list[str]:
    if is_gguf(tag):
        return [own for own in models if part_names(tag)[0] in (own, Path(own).name)]
    found = [own for own in models if _has_tag(own, tag)]
    return [own for own in found if not _has_tag(own, f"UD-{tag}")] or found


def _has_tag(name: str, tag: str) -> bool:
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(tag)}(?=[-./])", name, re.IGNORECASE))


def _likeness(model: str, tower: str) -> int:
    """The words that their names share, but for tags and for those that any file may have."""
    names = (_TAG.sub("", Path(name).name).lower() for name in (model, tower))
    first, second = (set(re.split(r"[-_.]", name)) for name in names)
    return len(first & second - {"", "model", "gguf"})


def _begins_as_gguf(path: Path) -> bool:
    """Some tools keep such files under their digests."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
