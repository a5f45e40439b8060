"""Keeps a job's rows and results out of memory."""

import os
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class DiskList(Generic[T]):
    """Its places may be filled in any order. Each takes eight bytes of memory."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q")
        try:
            for place, item in enumerate(items):
                self[place] = item
        except BaseException:
            self._file.close()
            raise

    def __len__(self) -> int:
        return len(self._offsets)

    def has(self, place: int) -> bool:
        return place < len(self) and self._offsets[place] >= 0

    def __setitem__(self, place: int, item: T) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        pickle.dump(item, self._file)
        self._offsets.extend([-1] * (place + 1 - len(self)))
        self._offsets[place] = offset

    def __getitem__(self, place: int) -> T:
        self._file.seek(self._offsets[place])
        item: T = pickle.load(self._file)
        return item

    def __iter__(self) -> Iterator[T]:
        """Over the places that are filled."""
        return (self[place] for place in range(len(self)) if self.has(place))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()
