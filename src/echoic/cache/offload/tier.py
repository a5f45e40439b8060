"""What a slower place for blocks must offer."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

Buffers = Sequence[memoryview]


class PageMemory(Protocol):
    """The part of a back end that moves pages."""

    def export_pages(self, pages: Sequence[int]) -> list[memoryview]: ...

    def import_pages(
        self, pages: Sequence[int], fill: Callable[[list[memoryview]], bool]
    ) -> bool: ...

    def copy_to_host(self, pages: Sequence[int], slots: Buffers) -> None: ...

    def copy_from_host(self, pages: Sequence[int], slots: Buffers) -> None: ...


class Tier(Protocol):
    """Keys are opaque. It may lose anything at any time, but never raises or gives wrong bytes."""

    def holding(self, keys: Sequence[bytes]) -> Collection[bytes]:
        """Those of the keys that it has. The engine waits for this."""

    def read(self, key: bytes, into: Buffers) -> bool:
        """Whether it could fill the buffers. For any thread."""

    def touch(self, keys: Sequence[bytes]) -> Collection[bytes]:
        """Marks them as used, in this order. Returns those that it has. For the writing thread."""

    def write(self, items: Sequence[tuple[bytes, bytes]]) -> None:
        """For the writing thread."""

    def close(self) -> None: ...
