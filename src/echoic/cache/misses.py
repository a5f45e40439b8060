"""Says why a prompt did not hit in full. It looks only under the prompt's own root."""

from collections.abc import Iterator, Sequence

from echoic.cache.matching import Hit
from echoic.cache.tree import Block, Node, chained_digest
from echoic.graph.storage import PageLayout
from echoic.outputs import CacheMiss

_GENERATION = 1 << 17


class EvictionLog:
    """Hashes of the blocks that were evicted last: at least 16,000 of them, in under 20 MB."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older: set[int] = set()

    def clear(self) -> None:
        self._recent, self._older = set(), set()

    def __bool__(self) -> bool:
        return bool(self._recent)

    def add(self, node: Node) -> None:
        """The starts of a block count too, since a prompt may end inside it."""
        if len(self._recent) >= _GENERATION:
            self._recent, self._older = set(), self._recent
        parent, tokens = (node.parent or node).digest, node.tokens
        sizes = len(tokens), *(1 << power for power in range(len(tokens).bit_length()))
        self._recent.update(hash((parent, tokens[:size])) for size in sizes)

    def has(self, parent: bytes, tokens: Block) -> bool:
        """Without tokens, it asks for the encoder's output under that root."""
        key = hash((parent, tokens))
        return key in self._recent or key in self._older

    def length(self, digest: bytes, tokens: Sequence[int], start: int, end: int, block: int) -> int:
        """How far evicted blocks went on from `start`, the end of the block with this digest."""
        for own in _blocks(tokens, start, end, block):
            known = own if len(own) == block else own[: 1 << len(own).bit_length() - 1]
            if not self.has(digest, known):
                break
            digest, start = chained_digest(digest, own), start + len(known)
        return start


def explain_miss(
    root: Node, hit: Hit, tokens: Sequence[int], layout: PageLayout, evicted: EvictionLog
) -> CacheMiss:
    """For a hit that ends early. Of two causes, it names the one that cost more tokens."""
    block, end = layout.block, len(tokens) - 1
    last, start = hit.node or root, hit.length - hit.length % block
    known, has_diverged, has_holes = start, False, False
    for own in _blocks(tokens, start, end, block):
        child, shared = last.nearest_child(own, with_pages=False)
        known += shared
        has_diverged = shared < min(len(own), len(child.tokens)) if child else bool(last.children)
        has_holes |= bool(child and None in child.entries[: len(layout.kinds)])
        if not child or shared < block:
            break
        last, start = child, known
    if evicted and (gone := evicted.length(last.digest, tokens, start, end, block)) > known:
        known, has_diverged, has_holes = gone, False, True
    lost = known - hit.length
    if has_diverged and known and lost <= end - known:
        return CacheMiss("diverged", known)
    if has_holes and lost > 0:
        return CacheMiss("evicted", hit.length)
    if start > hit.length:
        return CacheMiss("no_snapshot" if layout.state_pages else "no_room", hit.length)
    return CacheMiss("diverged" if has_diverged and known else "new", known)


def _blocks(tokens: Sequence[int], start: int, end: int, block: int) -> Iterator[Block]:
    return (tuple(tokens[at : min(end, at + block)]) for at in range(start, end, block))
