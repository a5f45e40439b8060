"""Finding the recordings in folders, and the places for their results."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_SUFFIXES = (
    ".3gp .aac .ac3 .aif .aifc .aiff .amr .asf .au .avi .caf .eac3 .flac .flv .m2ts .m4a .m4b .m4v "
    ".mka .mkv .mov .mp2 .mp3 .mp4 .mpeg .mpg .mpga .mts .oga .ogg .ogv .opus .spx .ts .w64 .wav "
    ".wave .weba .webm .wma .wmv .wv"
)


@dataclass(frozen=True)
class Recording:
    path: Path
    stem: Path
    """Where its results go below the output folder, without a format's suffix."""

    def result(self, folder: Path, format: str) -> Path:
        return folder / f"{self.stem}.{format}"


class Archive:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.passed_over: Counter[str] = Counter()
        """The folders' other files, by suffix."""
        self.unreadable: list[OSError] = []
        found: dict[str, tuple[Path, Path]] = {}
        for given in paths:
            is_folder = os.path.isdir(given)
            for path in self._walk(given) if is_folder else [given]:
                inside = path.relative_to(given) if is_folder else Path(path.name)
                found.setdefault(os.path.abspath(path), (path, inside))
        stems = _distinct_stems({Path(whole): inside for whole, (_, inside) in found.items()})
        self.recordings = [
            Recording(path, stem) for (path, _), stem in zip(found.values(), stems, strict=True)
        ]

    def _walk(self, root: Path) -> Iterator[Path]:
        visited = set()
        for parent, folders, files in os.walk(root, True, self.unreadable.append, True):
            is_new = (real := os.path.realpath(parent)) not in visited
            visited.add(real)
            folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
            for name in sorted(name for name in files if is_new and not name.startswith(".")):
                if (suffix := Path(name).suffix.lower()) in _SUFFIXES.split():
                    yield Path(parent, name)
                else:
                    self.passed_over[suffix or "no suffix"] += 1


def _distinct_stems(inside: dict[Path, Path]) -> list[Path]:
    """Those that would share a name keep their suffix, and then their folders too."""
    common = os.path.commonpath([whole.parent for whole in inside] or [Path("/")])
    choices = [
        [path.parent / path.stem, path, whole.relative_to(common)] for whole, path in inside.items()
    ]
    while True:
        counts = Counter(str(names[0]).casefold() for names in choices)
        clashing = [n for n in choices if counts[str(n[0]).casefold()] > 1 and len(n) > 1]
        if not clashing:
            return [names[0] for names in choices]
        for names in clashing:
            del names[0]
