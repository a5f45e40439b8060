"""The prefix tree. It compares the blocks' contents, so it has no collisions."""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import Any

from sortedcontainers import SortedKeyList

from echoic.retention import DEFAULT_PRIORITY
from echoic.settings.identity import spell

Block = tuple[int, ...]

# How many siblings on either side a partial match looks at, when the nearest have lost pages.
_NEIGHBOURS = 16
_MOST_IN_A_LIST = 1000  # Inserting into a longer one takes too long.
_tokens_of = attrgetter("tokens")


def root_digest(key: Hashable) -> bytes:
    return hashlib.sha256(spell(key).encode()).digest()


def chained_digest(parent: bytes, tokens: Block) -> bytes:
    """`repr` of a tuple of integers is what `spell` gives, many times faster."""
    return hashlib.sha256(parent + repr(tokens).encode()).digest()


class Entry:
    """The pages of one block in one attention kind, or of all of an encoder's output."""

    __slots__ = (
        "expiry",
        "filled",
        "holders",
        "kind",
        "node",
        "pages",
        "passing",
        "priority",
        "rank",
        "saved",
        "seconds",
    )

    def __init__(self, pages: list[int], kind: int) -> None:
        self.pages = pages
        self.kind = kind
        self.holders = 1
        self.priority = self.rank = DEFAULT_PRIORITY
        """Its rank is the queue in which it waits for eviction. That may be below its priority."""
        self.seconds: float | None = None
        self.expiry: float | None = None
        self.filled = False
        """For an encoder's output: whether it has been written."""
        self.saved = False
        """Whether a slower tier has had it."""
        self.passing = False
        """For a snapshot: whether it is of little use once a sequence has gone on past it."""
        self.node: Node | None = None


class Observer:
    """It is told of each change to the tree, in the engine's thread."""

    def stored(self, entry: Entry) -> None:
        pass

    def removing(self, entry: Entry) -> None:
        """Its pages are still as they were."""

    def reprioritized(self, entry: Entry, before: int) -> None:
        pass

    def left_behind(self, entries: list[Entry]) -> None:
        """By a sequence that has stopped: all that a later one needs to hit what it computed."""


class Node:
    """A block of tokens behind its ancestors' blocks. Only a leaf can be shorter than a block.

    A node outlives its pages: it stays for as long as it has an entry, a child or a user.
    """

    __slots__ = ("_digest", "children", "entries", "parent", "tokens", "users")

    def __init__(self, parent: "Node | None", tokens: Block, kinds: int) -> None:
        self.parent = parent
        self.tokens = tokens
        self.entries: list[Entry | None] = [None] * kinds
        self.children: Any = []  # Sorted, so that like blocks are neighbours.
        self.users = 0
        self._digest: bytes | None = None

    @property
    def digest(self) -> bytes:
        """A SHA-256 chain from the root. The tree itself never relies on it."""
        unknown, node = [], self
        while node._digest is None and node.parent:
            unknown.append(node)
            node = node.parent
        if node._digest is None:
            assert isinstance(node, Root)
            node._digest = root_digest(node.key)
        digest = node._digest
        for node in reversed(unknown):
            node._digest = digest = chained_digest(digest, node.tokens)
        return digest

    def child(self, tokens: Block) -> "Node | None":
        return next((node for node in self._from(tokens, 1) if node.tokens == tokens), None)

    def add_child(self, tokens: Block, kinds: int) -> "Node":
        node = self.child(tokens)
        if node is None:
            node = Node(self, tokens, kinds)
            if len(self.children) == _MOST_IN_A_LIST and type(self.children) is list:
                self.children = SortedKeyList(self.children, _tokens_of)
            if type(self.children) is list:
                insort(self.children, node, key=_tokens_of)
            else:
                self.children.add(node)
        return node

    def shorter_child(self, tokens: Block) -> "Node | None":
        """The neighbouring child whose tokens are a proper prefix of these, if there is one."""
        return next(
            (n for n in self._before(tokens, 1) if tokens[: len(n.tokens)] == n.tokens), None
        )

    def nearest_child(self, tokens: Block, *, with_pages: bool = True) -> tuple["Node | None", int]:
        """The child that shares the most leading tokens, and how many."""
        best, most = None, 0
        for side in (self._from(tokens, _NEIGHBOURS), self._before(tokens, _NEIGHBOURS)):
            node = next((node for node in side if not with_pages or None not in node.entries), None)
            if node and (shared := common_length(node.tokens, tokens)) > most:
                best, most = node, shared
        return best, most

    def _from(self, tokens: Block, count: int) -> Iterable["Node"]:
        if type(self.children) is not list:
            return islice(self.children.irange_key(tokens), count)
        place = bisect_left(self.children, tokens, key=_tokens_of)
        return self.children[place : place + count]

    def _before(self, tokens: Block, count: int) -> Iterable["Node"]:
        """The nearest first."""
        if type(self.children) is not list:
            return islice(self.children.irange_key(None, tokens, (True, False), True), count)
        place = bisect_left(self.children, tokens, key=_tokens_of)
        return self.children[max(0, place - count) : place][::-1]


class Root(Node):
    """It has no block. Its one entry is for the pages of an encoder's output."""

    __slots__ = ("key",)

    def __init__(self, key: Hashable) -> None:
        super().__init__(None, (), 1)
        self.key = key


class PrefixTree:
    """One root for each value of whatever else the KV depends on, such as the cache salt."""

    def __init__(self) -> None:
        self.roots: dict[Hashable, Root] = {}
        self.observers: list[Observer] = []

    def root(self, key: Hashable) -> Root:
        if key not in self.roots:
            self.roots[key] = Root(key)
        return self.roots[key]

    def attach(self, node: Node, entry: Entry) -> None:
        node.entries[entry.kind], entry.node = entry, node
        for observer in self.observers:
            observer.stored(entry)

    def announce_priority(self, entry: Entry, before: int) -> None:
        for observer in self.observers:
            observer.reprioritized(entry, before)

    def detach(self, entry: Entry) -> None:
        """Makes an entry impossible to find."""
        if node := entry.node:
            for observer in self.observers:
                observer.removing(entry)
            node.entries[entry.kind] = entry.node = None
            self.prune(node)

    def prune(self, node: Node) -> None:
        while not (node.children or node.users or any(node.entries)):
            if node.parent is None:
                assert isinstance(node, Root)
                del self.roots[node.key]
                return
            node.parent.children.remove(node)
            node = node.parent

    def __iter__(self) -> Iterator[Node]:
        return self.below(*self.roots.values())

    @staticmethod
    def below(*nodes: Node) -> Iterator[Node]:
        """These nodes and all their descendants, each after its parent."""
        unvisited = list(nodes)
        while unvisited:
            node = unvisited.pop()
            unvisited += node.children
            yield node


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the common prefix of two lists, or of two tuples."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
