"""The pool of pages. A page is free, cached (findable, held by no one) or held."""

import heapq
import time
from collections import Counter, OrderedDict
from itertools import count as count_up

from echoic.cache.misses import EvictionLog
from echoic.cache.tree import Entry, PrefixTree
from echoic.retention import DEFAULT_PRIORITY, Priority

DISPOSABLE = -2
"""Such pages are recycled before the pool commits more memory."""
BEHIND_WINDOW = -1


class PagePool:
    """Owns every page, each in one entry at most. It evicts only what no one holds."""

    def __init__(self, total: int, tree: PrefixTree) -> None:
        self.total = total
        self.held = 0
        self.cached = 0
        self.tree = tree
        self.evicted = EvictionLog()
        self._untouched = 0  # Pages from here on have never been used, and cost no memory.
        self._returned: list[int] = []
        self._evictable: dict[int, OrderedDict[Entry, None]] = {}
        self._cached_by_rank = Counter[int]()
        self._expiries: list[tuple[float, int, Entry]] = []  # A heap. Some may be outdated.
        self._tie_breakers = count_up()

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

    def available_to(self, priority: int) -> int:
        """The pages that can be had without evicting anything of a higher priority."""
        self.expire()
        return self.free + sum(n for rank, n in self._cached_by_rank.items() if rank <= priority)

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

    def release(self, entry: Entry, *, behind_window: bool = False) -> None:
        entry.holders -= 1
        if entry.holders:
            return
        self.held -= len(entry.pages)
        if entry.node is None:
            self._returned += entry.pages
            return
        unwanted = behind_window and entry.priority <= DEFAULT_PRIORITY
        self._join_queue(entry, BEHIND_WINDOW if unwanted else entry.priority)
        self._start_clock(entry)

    def retain(self, entry: Entry, keep: Priority) -> None:
        """Gives an entry a priority, which it has until that expires or it gets another."""
        before = entry.priority
        (entry.priority, entry.seconds), entry.expiry = keep, None
        if entry.holders == 0:
            self.requeue(entry, entry.priority)
            self._start_clock(entry)
        if entry.node and entry.priority != before:
            self.tree.announce_priority(entry, before)

    def expire(self) -> None:
        while self._expiries and self._expiries[0][0] <= time.monotonic():
            moment, _, entry = heapq.heappop(self._expiries)
            if entry.node and entry.expiry == moment:
                self.retain(entry, Priority(DEFAULT_PRIORITY))

    def requeue(self, entry: Entry, rank: int) -> None:
        """For an entry that no one holds."""
        self._leave_queue(entry)
        self._join_queue(entry, rank)

    def forget(self, entry: Entry) -> None:
        """Takes an entry out of the tree. Its pages are free as soon as no one holds them."""
        self.tree.detach(entry)
        if entry.holders == 0:
            self._leave_queue(entry)
            self._returned += entry.pages

    def evict_one(self) -> None:
        """Forgets the least recently used entry of the lowest priority."""
        self.expire()
        node = (entry := next(iter(self._evictable[min(self._evictable)]))).node
        if node and sum(map(bool, node.entries)) == 1:  # Until then the tree knows the block.
            self.evicted.add(node)
        self.forget(entry)

    def _start_clock(self, entry: Entry) -> None:
        if entry.seconds is not None and entry.expiry is None:
            if len(self._expiries) > 2 * self.committed:
                self._expiries = sorted(
                    e for e in self._expiries if e[2].node and e[2].expiry == e[0]
                )
            entry.expiry = time.monotonic() + entry.seconds
            heapq.heappush(self._expiries, (entry.expiry, next(self._tie_breakers), entry))

    def _join_queue(self, entry: Entry, rank: int) -> None:
        entry.rank = rank
        if rank not in self._evictable:
            self._evictable[rank] = OrderedDict()
        self._evictable[rank][entry] = None
        self.cached += len(entry.pages)
        self._cached_by_rank[rank] += len(entry.pages)

    def _leave_queue(self, entry: Entry) -> None:
        queue = self._evictable[entry.rank]
        del queue[entry]
        if not queue:
            del self._evictable[entry.rank]
        self.cached -= len(entry.pages)
        self._cached_by_rank[entry.rank] -= len(entry.pages)
