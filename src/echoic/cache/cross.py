"""The pages of encoders' outputs. Each input's hang on its root, and come and go as a whole."""

from echoic.cache.blocks import blocks_for
from echoic.cache.pool import PagePool
from echoic.cache.tree import Entry, Node
from echoic.graph.storage import PageLayout


class CrossPages:
    def __init__(self, pool: PagePool, layout: PageLayout, fraction: float) -> None:
        self.limit = int(pool.total * fraction)
        """The most pages that they may take, held and cached."""
        self._pool = pool
        self._layout = layout
        self._held = 0
        self._cached: dict[Entry, None] = {}  # Oldest first. Only kept under a limit.

    def pages_for(self, length: int) -> int:
        return blocks_for(length, self._layout.block) * self._layout.all_kinds[-1].pages

    def pages_to_hold(self, root: Node | None, length: int) -> int:
        entry = root and root.entries[0]
        return 0 if entry and entry.holders else self.pages_for(length)

    def may_hold(self, pages: int) -> bool:
        return self._held + pages <= self.limit

    def acquire(self, root: Node | None, length: int) -> tuple[Entry, bool]:
        """The held entry, and whether it was there. Another sequence may still be filling it."""
        self._held += self.pages_to_hold(root, length)
        if entry := root and root.entries[0]:
            self._cached.pop(entry, None)
            self._pool.hold(entry)
            return entry, True
        self._trim()
        entry = self._pool.allocate(self.pages_for(length), 0)
        if root:
            self._pool.tree.attach(root, entry)
        return entry, False

    def release(self, entry: Entry) -> None:
        if entry.holders == 1:
            self._held -= len(entry.pages)
            if not entry.filled:
                self._pool.forget(entry)
            elif entry.node and self.limit < self._pool.total:
                self._cached[entry] = None
        self._pool.release(entry)

    def _trim(self) -> None:
        """Evicts the oldest, until those that are cached fit under the limit too."""
        room = self.limit - self._held
        for entry in reversed(list(self._cached)):
            if entry.node and (room := room - len(entry.pages)) < 0:
                self._pool.forget(entry)
            if entry.node is None:
                del self._cached[entry]
