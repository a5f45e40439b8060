"""The pool of pages. A page is free, cached (findable, held by no one) or held."""

from collections import OrderedDict

from echoic.cache.tree import Entry, PrefixTree

DISPOSABLE = -2
"""Such pages are recycled before the pool commits more memory."""
BEHIND_WINDOW = -1
DEFAULT_PRIORITY = 35


class PagePool:
    def __init__(self, total: int, tree: PrefixTree) -> None:
        self.total = total
        self.held = 0
        self.cached = 0
        self._tree = tree
        self._untouched = 0  # Pages from here on have never been used, and cost no memory.
        self._returned: list[int] = []
        self._evictable: dict[int, OrderedDict[Entry, None]] = {}

    @property
    def free(self) -> int:
        return self.total - self._untouched + len(self._returned)

    @property
    def committed(self) -> int:
        """The pages that have ever been used, and so take memory."""
        return self._untouched

    @property
    def available(self) -> int:
        return self.total - self.held

    def allocate(self, count: int, kind: int) -> Entry:
        """A held entry. At least `count` pages must be available."""
        while self.free < count or (len(self._returned) < count and DISPOSABLE in self._evictable):
            self.evict_one()
        pages = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        fresh = count - len(pages)
        pages += range(self._untouched, self._untouched + fresh)
        self._untouched += fresh
        self.held += count
        return Entry(pages, kind)

    def hold(self, entry: Entry) -> None:
        if entry.holders == 0:
            self._leave_queue(entry)
            self.held += len(entry.pages)
        entry.holders += 1

    def release(self, entry: Entry, priority: int = DEFAULT_PRIORITY) -> None:
        entry.holders -= 1
        if entry.holders:
            return
        self.held -= len(entry.pages)
        if entry.node is None:
            self._returned += entry.pages
            return
        self._join_queue(entry, priority)

    def demote(self, entry: Entry, priority: int) -> None:
        """Changes the priority of an entry that no one holds."""
        self._leave_queue(entry)
        self._join_queue(entry, priority)

    def forget(self, entry: Entry) -> None:
        """Takes an entry out of the tree. Its pages are free as soon as no one holds them."""
        self._tree.detach(entry)
        if entry.holders == 0:
            self._leave_queue(entry)
            self._returned += entry.pages

    def evict_one(self) -> None:
        """Forgets the least recently used entry of the lowest priority."""
        self.forget(next(iter(self._evictable[min(self._evictable)])))

    def _join_queue(self, entry: Entry, priority: int) -> None:
        entry.priority = priority
        if priority not in self._evictable:
            self._evictable[priority] = OrderedDict()
        self._evictable[priority][entry] = None
        self.cached += len(entry.pages)

    def _leave_queue(self, entry: Entry) -> None:
        queue = self._evictable[entry.priority]
        del queue[entry]
        if not queue:
            del self._evictable[entry.priority]
        self.cached -= len(entry.pages)
