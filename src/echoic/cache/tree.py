"""The prefix tree. It compares the blocks' contents, so it has no collisions."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter

Block = tuple[int, ...]

# How many siblings on either side a partial match looks at, when the nearest have lost pages.
_NEIGHBOURS = 16
_tokens_of = attrgetter("tokens")


class Entry:
    """The pages of one block in one attention kind, or of all of an encoder's output."""

    __slots__ = ("filled", "holders", "kind", "node", "pages", "priority")

    def __init__(self, pages: list[int], kind: int) -> None:
        self.pages = pages
        self.kind = kind
        self.holders = 1
        self.priority = 0
        self.filled = False
        """For an encoder's output: whether it has been written."""
        self.node: Node | None = None


class Node:
    """A block of tokens behind its ancestors' blocks. Only a leaf can be shorter than a block.

    A node outlives its pages: it stays for as long as it has an entry, a child or a user.
    """

    __slots__ = ("children", "entries", "parent", "tokens", "users")

    def __init__(self, parent: "Node | None", tokens: Block, kinds: int) -> None:
        self.parent = parent
        self.tokens = tokens
        self.entries: list[Entry | None] = [None] * kinds
        self.children: list[Node] = []  # Sorted, so that like blocks are neighbours.
        self.users = 0

    def _place(self, tokens: Block) -> int:
        return bisect_left(self.children, tokens, key=_tokens_of)

    def child(self, tokens: Block) -> "Node | None":
        place = self._place(tokens)
        if place < len(self.children) and self.children[place].tokens == tokens:
            return self.children[place]
        return None

    def add_child(self, tokens: Block, kinds: int) -> "Node":
        node = self.child(tokens)
        if node is None:
            node = Node(self, tokens, kinds)
            self.children.insert(self._place(tokens), node)
        return node

    def shorter_child(self, tokens: Block) -> "Node | None":
        """The neighbouring child whose tokens are a proper prefix of these, if there is one."""
        place = self._place(tokens)
        if place == 0:
            return None
        node = self.children[place - 1]
        return node if tokens[: len(node.tokens)] == node.tokens else None

    def nearest_child(self, tokens: Block) -> tuple["Node | None", int]:
        """The child with pages in every kind that shares the most leading tokens, and how many."""
        place = self._place(tokens)
        after = self.children[place : place + _NEIGHBOURS]
        before = self.children[max(0, place - _NEIGHBOURS) : place][::-1]
        best, most = None, 0
        for side in (after, before):
            node = next((node for node in side if None not in node.entries), None)
            if node and (shared := common_length(node.tokens, tokens)) > most:
                best, most = node, shared
        return best, most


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

    def root(self, key: Hashable) -> Root:
        if key not in self.roots:
            self.roots[key] = Root(key)
        return self.roots[key]

    def detach(self, entry: Entry) -> None:
        """Makes an entry impossible to find."""
        if node := entry.node:
            node.entries[entry.kind] = entry.node = None
            self.prune(node)

    def prune(self, node: Node) -> None:
        while not (node.children or node.users or any(node.entries)):
            if node.parent is None:
                assert isinstance(node, Root)
                del self.roots[node.key]
                return
            del node.parent.children[node.parent._place(node.tokens)]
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
