"""Moves blocks between the pool and the slower tiers. No step waits for their bytes."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np

from echoic.cache.manager import KvCache
from echoic.cache.matching import Hit, Waiting, is_servable
from echoic.cache.offload.saving import Saver, Source
from echoic.cache.offload.tier import PageMemory, Tier
from echoic.cache.tree import Block, Entry, Node, Observer, chained_digest, root_digest
from echoic.graph.weights import Floats
from echoic.retention import DEFAULT_PRIORITY, Priority

DEFAULT_MIN_PRIORITY = 30
_READING_THREADS = 2

Place = tuple[int, int]
"""A depth in the tree, and a kind."""
_CROSS: Place = (0, 0)


@dataclass(eq=False)
class _Fetch:
    root: Hashable
    tokens: list[int]
    held: list[tuple[Place, Entry]]
    """In the order of the prefix: those that were there, and those that are being filled."""
    missing: dict[bytes, tuple[Place, Entry]]
    reads: list[Future[list[bytes]]] = field(default_factory=list)
    succeeded: bool = False


@dataclass
class _Plan:
    keys: dict[Place, bytes]
    """Of all that a sequence's longest hit needs, in the pool or not."""
    computed: int
    """How far the sequence had got. Once it has run again, it needs another plan."""
    fetch: _Fetch | None = None


class Offloader(Observer):
    """The scheduler's `Prefetcher`. It owns the tiers, a writing thread and reading threads.

    It runs in the engine's thread. Pages that are being filled are held, and not yet in the tree.
    """

    def __init__(
        self,
        tiers: Sequence[Tier],
        namespace: Callable[[], bytes],
        cache: KvCache,
        backend: PageMemory,
        min_priority: int | None,
    ) -> None:
        """`namespace` hashes all that a page's bytes depend on, but its place in the tree."""
        self.wake: Callable[[], None] = lambda: None
        """Called from another thread when `finish_reads` has something to do."""
        self._find_namespace, self._namespace = namespace, namespace()
        self._cache = cache
        self._min_priority = DEFAULT_MIN_PRIORITY if min_priority is None else min_priority
        self._saver = Saver(tiers, backend)
        self._readers = ThreadPoolExecutor(_READING_THREADS, "echoic-reader")
        self._plans: WeakKeyDictionary[Waiting, _Plan] = WeakKeyDictionary()
        self._fetches: list[_Fetch] = []
        self._cache.tree.observers.append(self)

    def left_behind(self, entries: list[Entry]) -> None:
        items: dict[bytes, Source] = {}
        for entry in entries:
            if (
                entry.node
                and entry.priority >= self._min_priority
                and not (entry.saved and entry.holders)
            ):
                items[self._key_of(entry)] = entry.pages
                entry.saved = True
        self._saver.add(items)

    def removing(self, entry: Entry) -> None:
        if entry.saved:
            self._saver.release(self._key_of(entry))

    def save_rows(self, name: Hashable, rows: Floats, keep: Priority | None) -> None:
        """A tile's embeddings, without which a hit that ends inside a picture would gain little."""
        if (keep.priority if keep else DEFAULT_PRIORITY) >= self._min_priority:
            key = self._key(root_digest(("rows", name)), 0)
            self._saver.add({key: rows.data.cast("B")})
            self._saver.release(key)

    def load_rows(self, name: Hashable, shape: tuple[int, int]) -> Floats | None:
        """For any thread."""
        rows, key = np.empty(shape, np.float32), self._key(root_digest(("rows", name)), 0)
        return rows if self._saver.read(key, [rows.data.cast("B")]) else None

    def is_fetching(self, sequence: Waiting, hit: Hit, promised: int) -> bool:
        plan = self._plans.get(sequence)
        if plan is None or plan.computed != sequence.computed:
            plan = self._plans[sequence] = _Plan(
                self._find_places(sequence, hit), sequence.computed
            )
        if not plan.keys or (plan.fetch and not plan.fetch.succeeded):
            return plan.fetch in self._fetches
        plan.fetch = None  # In a tight pool, what came may be evicted before the sequence starts.
        present = self._entries_in_pool(sequence)
        missing = [key for place, key in plan.keys.items() if place not in present]
        if any(key in fetch.missing for fetch in self._fetches for key in missing):
            return True
        if missing and self._fits(sequence, plan, present, promised):
            plan.fetch = self._hold_pages(sequence, plan, present)
            self._fetches.append(plan.fetch)
        return plan.fetch is not None

    def start_reads(self) -> None:
        for fetch in self._fetches:
            if not fetch.reads:
                items = [(key, entry.pages) for key, (_, entry) in fetch.missing.items()]
                shares = [items[first::_READING_THREADS] for first in range(_READING_THREADS)]
                fetch.reads = [self._readers.submit(self._read, share) for share in shares]
                for read in fetch.reads:
                    read.add_done_callback(lambda _: self.wake())

    def finish_reads(self) -> None:
        for fetch in [f for f in self._fetches if f.reads and all(read.done() for read in f.reads)]:
            self._fetches.remove(fetch)
            whole = {key for read in fetch.reads for key in read.result()}
            fetch.succeeded = len(whole) == len(fetch.missing)
            self._publish(fetch, [item for key, item in fetch.missing.items() if key in whole])
            for place, entry in reversed(fetch.held):
                (self._cache.cross if place == _CROSS else self._cache.pool).release(entry)

    def await_reads(self) -> None:
        self.start_reads()
        wait([read for fetch in self._fetches for read in fetch.reads])
        self.finish_reads()

    def rename(self) -> None:
        """Once the weights have changed, and the pool is empty. No earlier key is used again."""
        self._namespace = self._find_namespace()

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._saver.close()
        self._cache.tree.observers.remove(self)

    def _key(self, digest: bytes, kind: int) -> bytes:
        return hashlib.sha256(self._namespace + digest + kind.to_bytes(4)).digest()

    def _key_of(self, entry: Entry) -> bytes:
        assert entry.node is not None
        return self._key(entry.node.digest, entry.kind)

    def _blocks(self, tokens: list[int], end: int) -> Iterator[Block]:
        size = self._cache.block
        return (tuple(tokens[start : start + size]) for start in range(0, end - size + 1, size))

    def _entries_in_pool(self, sequence: Waiting) -> dict[Place, Entry]:
        found: dict[Place, Entry] = {}
        node: Node | None = self._cache.tree.roots.get(sequence.root)
        blocks, depth = self._blocks(sequence.tokens, sequence.logits_from), 0
        while node:
            found |= {(depth, entry.kind): entry for entry in node.entries if entry}
            node, depth = node.child(next(blocks, ())), depth + 1
        return found

    def _find_places(self, sequence: Waiting, hit: Hit) -> dict[Place, bytes]:
        rules, size = self._cache.rules, self._cache.block
        deepest, reached = sequence.logits_from // size, hit.length // size
        if deepest == reached and not sequence.source_length:
            return {}
        digest = root_digest(sequence.root)
        keys = {_CROSS: self._key(digest, 0)} if sequence.source_length else {}
        for depth, block in enumerate(self._blocks(sequence.tokens, sequence.logits_from), 1):
            digest = chained_digest(digest, block)
            keys |= {(depth, kind): self._key(digest, kind) for kind in range(len(rules))}
        present = self._entries_in_pool(sequence)
        stored = self._saver.holding([key for place, key in keys.items() if place not in present])
        usable = {place for place, key in keys.items() if place in present or key in stored}
        holes = [
            [0, *accumulate((depth, kind) not in usable for depth in range(1, deepest + 1))]
            for kind in range(len(rules))
        ]
        depths = range(deepest, reached, -1)
        best = next((d for d in depths if is_servable(d * size, rules, holes, size)), reached)
        needed = {(n + 1, k) for k, rule in enumerate(rules) for n in rule.needed(best * size)}
        return {place: keys[place] for place in sorted((needed | {_CROSS}) & usable)}

    def _fits(
        self, sequence: Waiting, plan: _Plan, present: dict[Place, Entry], promised: int
    ) -> bool:
        pages = sum(
            self._cache.rules[place[1]].pages
            for place in plan.keys
            if place != _CROSS and not (place in present and present[place].holders)
        )
        source = sequence.source_length if _CROSS in plan.keys else 0
        return self._cache.fits(promised + pages, sequence.root, source)

    def _hold_pages(self, sequence: Waiting, plan: _Plan, present: dict[Place, Entry]) -> _Fetch:
        """Those that are there come first, or making room could evict them."""
        cache, held, missing = self._cache, {}, {}
        for place in sorted(plan.keys, key=lambda place: place not in present):
            if place == _CROSS:
                root = present[place].node if place in present else None
                held[place] = cache.cross.acquire(root, sequence.source_length)[0]
            elif place in present:
                held[place] = present[place]
                cache.pool.hold(held[place])
            else:
                held[place] = cache.pool.allocate(cache.rules[place[1]].pages, place[1])
            if place not in present:
                missing[plan.keys[place]] = place, held[place]
        tokens = sequence.tokens[: max(plan.keys)[0] * cache.block]
        return _Fetch(sequence.root, tokens, [(place, held[place]) for place in plan.keys], missing)

    def _read(self, items: list[tuple[bytes, list[int]]]) -> list[bytes]:
        whole = []
        for key, pages in items:
            with suppress(MemoryError, RuntimeError):  # No room to stage it is only a miss.
                if self._saver.read_pages(key, pages):
                    whole.append(key)
        return whole

    def _publish(self, fetch: _Fetch, read: list[tuple[Place, Entry]]) -> None:
        tree = self._cache.tree
        path: list[Node] = [tree.root(fetch.root)]
        for block in self._blocks(fetch.tokens, len(fetch.tokens)):
            path.append(path[-1].add_child(block, len(self._cache.rules)))
        for (depth, kind), entry in read:
            if path[depth].entries[kind] is None:
                entry.saved = entry.filled = True
                tree.attach(path[depth], entry)
        tree.prune(path[-1])
