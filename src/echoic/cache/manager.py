"""Sequences' page tables: opening them on a hit, growing, publishing and releasing them."""

from bisect import bisect_right
from collections.abc import Hashable, Sequence

from echoic.cache.blocks import BlockRule, block_rules, blocks_for
from echoic.cache.cross import CrossPages
from echoic.cache.matching import Hit, find_hit
from echoic.cache.misses import explain_miss
from echoic.cache.pool import DISPOSABLE, PagePool
from echoic.cache.states import SequenceState
from echoic.cache.tree import Block, Entry, Node, PrefixTree, Root
from echoic.config import MAX_POSITIONS
from echoic.graph.storage import PageLayout
from echoic.outputs import CacheMiss
from echoic.retention import DEFAULT_PRIORITY, DEFAULT_RETENTION, Priority, Retention


class KindTable:
    """The blocks that a sequence holds in one kind: the leading ones, a gap, and the rest."""

    __slots__ = ("entries", "gap", "pages", "rule")

    def __init__(self, rule: BlockRule, entries: list[Entry], gap: int) -> None:
        self.rule = rule
        self.entries = entries
        self.gap = gap
        self.pages = [page for entry in entries for page in entry.pages]

    def index(self, block: int) -> int:
        return block if block < self.rule.lead else block - self.gap

    def replace(self, start: int, end: int, entries: list[Entry]) -> None:
        self.entries[start:end] = entries
        size = self.rule.pages
        self.pages[start * size : end * size] = [page for entry in entries for page in entry.pages]


class BlockTable:
    """All the pages that one sequence holds."""

    __slots__ = ("blocks", "cross", "kinds", "node", "published", "retention", "span", "state")

    def __init__(self, kinds: list[KindTable], blocks: int, node: Node | None) -> None:
        self.kinds = kinds
        self.cross: Entry | None = None
        self.state: SequenceState | None = None
        self.retention = DEFAULT_RETENTION
        self.span = 0
        """The most positions that it must be able to compute at once."""
        self.blocks = blocks
        """Blocks allocated so far, those in gaps included."""
        self.published = blocks
        """Whole blocks in the tree."""
        self.node = node
        """The last of those. None when reuse is off."""


class KvCache:
    """Owns the pool and the prefix tree, and lends their pages to tables. For the engine's thread.

    Only computed positions are published, and a published whole block is never written again.
    """

    def __init__(
        self,
        layout: PageLayout,
        pages: int,
        *,
        reuse: bool = True,
        partial_reuse: bool = True,
        cross_fraction: float = 1.0,
    ) -> None:
        self.layout = layout
        self.block = layout.block
        self.tree = PrefixTree()
        self.pool = PagePool(pages, self.tree)
        self.cross = CrossPages(self.pool, layout, cross_fraction)
        self.copies: list[tuple[int, int]] = []
        """Pages to copy, in this order, before the next forward pass."""
        self.reused_blocks = self.new_blocks = self.missed_blocks = 0
        self._reuse = reuse
        self._partial_reuse = partial_reuse and not layout.state_pages
        self.rules = block_rules(layout)
        self._attention = self.rules[: len(layout.kinds)]
        self._state_pages = layout.running_state_pages(reuse)

    def capacity(self, most: int, source: int = 0, span: int = 0) -> int:
        """The most positions, up to `most`, for a lone sequence with such a source and span."""
        if self.cross.pages_for(source) > self.cross.limit:
            return 0
        blocks = bisect_right(
            range(1, blocks_for(most, self.block) + 1),
            self.pool.total - self.cross.pages_for(source) - self._state_pages,
            key=lambda n: sum(rule.peak(n, span) * rule.pages for rule in self._attention),
        )
        return min(most, blocks * self.block)

    def reusable(self, length: int) -> int:
        """How much of a computed prefix of this length another sequence could hit."""
        if not self._reuse:
            return 0
        return length if self._partial_reuse else length - length % self.block

    def match(self, root: Hashable, tokens: Sequence[int], limit: int, source: int = 0) -> Hit:
        """The longest hit of at most `limit` tokens. It changes nothing."""
        node = self.tree.roots.get(root)
        if node is None:
            return Hit()
        hit = find_hit(node, self.rules, self.block, tokens, limit, partial=self._partial_reuse)
        if hit.tail:
            pinned = sum(
                len(entry.pages)
                for entries in (*hit.entries, hit.tail)
                for entry in entries
                if entry.holders == 0
            )
            pinned += self.cross.pages_to_hold(node, source)
            if pinned + self.layout.pages_per_full_block > self.pool.available:
                return find_hit(node, self.rules, self.block, tokens, limit, partial=False)
        return hit

    def explain(
        self, root: Hashable, tokens: Sequence[int], limit: int, source: int, hit: Hit
    ) -> CacheMiss | None:
        """Why `match` found no more than this hit. None if there was no more to find."""
        node, end = self.tree.roots.get(root) or Root(root), len(tokens) - 1
        if not self._reuse:
            return CacheMiss("disabled", 0)
        if source and not node.entries[0]:
            return CacheMiss("evicted" if self.pool.evicted.has(node.digest, ()) else "new", 0)
        if hit.length >= (self.reusable(end) or end):
            return None
        if limit < end and hit.length >= self.reusable(limit):
            return CacheMiss("scoring", limit)
        return explain_miss(node, hit, tokens, self.layout, self.pool.evicted)

    def fits(self, promised: int, root: Hashable, source: int) -> bool:
        """Whether so many more pages fit, with those of an encoder input of `source` positions."""
        pages = self.cross.pages_to_hold(self.tree.roots.get(root), source)
        return promised + pages <= self.pool.available and self.cross.may_hold(pages)

    def open(self, root: Hashable, hit: Hit, span: int = 0) -> BlockTable:
        """A table that holds the hit's whole blocks. `start` or `close` must follow."""
        kinds = []
        for kind, rule in enumerate(self._attention):
            entries = hit.entries[kind] if hit.length else []
            for entry in entries:
                self.pool.hold(entry)
            kinds.append(KindTable(rule, entries, rule.hidden(hit.length)))
        node = (hit.node or self.tree.root(root)) if self._reuse else None
        if node:
            node.users += 1
        table = BlockTable(kinds, hit.length // self.block, node)
        table.span = span
        return table

    def start(
        self,
        table: BlockTable,
        hit: Hit,
        length: int,
        root: Hashable = None,
        source: int = 0,
        retention: Retention = DEFAULT_RETENTION,
        marks: set[int] | None = None,
    ) -> bool:
        """Adds the block of the first position to compute, in a sequence of `length` tokens.

        With an encoder input of `source` positions, returns whether its pages were there already.
        `marks` are the sequence's places for snapshots, which it may add to later.
        """
        for copied in hit.tail:
            self.pool.hold(copied)
        shared = False
        if source:
            table.cross, shared = self.cross.acquire(self.tree.roots.get(root), source)
        table.retention = retention
        if self.layout.state_pages:
            self._start_state(table, hit, set() if marks is None else marks)
        if retention.ranges:
            self._retain_hit(table, hit)
        self.grow(table, hit.length + 1)
        for copied in hit.tail:
            self._copy(copied, table.kinds[copied.kind].entries[-1])
            self.pool.release(copied)
        reused = blocks_for(hit.length, self.block)
        self.reused_blocks += reused
        self.missed_blocks += blocks_for(length, self.block) - reused
        return shared

    def grow(self, table: BlockTable, length: int) -> int:
        """Makes room for `length` positions, or for as many as it can. Returns that number."""
        while table.blocks * self.block < length:
            if self.pool.available < self.layout.pages_per_full_block:
                return table.blocks * self.block
            for index, kind in enumerate(table.kinds):
                entry = self.pool.allocate(kind.rule.pages, index)
                kind.entries.append(entry)
                kind.pages += entry.pages
            table.blocks += 1
            self.new_blocks += 1
        return length

    def shrink(self, table: BlockTable, length: int) -> None:
        """Gives back the blocks past `length` positions, which hold nothing worth keeping."""
        while (table.blocks - 1) * self.block >= length:
            for kind in table.kinds:
                self.pool.release(kind.entries[-1])
                kind.replace(len(kind.entries) - 1, len(kind.entries), [])
            table.blocks -= 1
            self.new_blocks -= 1

    def fork(self, table: BlockTable, length: int) -> BlockTable | None:
        """A twin of a table of `length` positions. It shares all but a partial block."""
        partial = length % self.block > 0
        if self.pool.available < partial * self.layout.pages_per_full_block + self._state_pages:
            return None
        kinds = [
            KindTable(k.rule, k.entries[: len(k.entries) - partial], k.gap) for k in table.kinds
        ]
        twin = BlockTable(kinds, length // self.block, table.node)
        twin.cross, twin.retention = table.cross, table.retention
        for entry in filter(None, (twin.cross, *(e for kind in kinds for e in kind.entries))):
            self.pool.hold(entry)
        if twin.node:
            twin.node.users += 1
        self.grow(twin, length)
        for own, copy in zip(table.kinds, kinds, strict=True) if partial else ():
            self._copy(own.entries[-1], copy.entries[-1])
        if state := table.state:
            twin.state = SequenceState(self.pool, self.layout, state.marks, table.retention)
            self._copy(state.live, twin.state.live)
            if state.trailing:
                trailing = twin.state.trail(length - length % self.block)
                if length >= self.block:
                    self._copy(state.trailing, trailing)
        return twin

    def pages_to_reach(self, table: BlockTable, length: int) -> int:
        """The most by which the held pages can rise while the table advances to `length`."""
        blocks = blocks_for(length, self.block)
        total = 0 if table.state else self._state_pages
        for kind in table.kinds:
            rise, peak = max(0, blocks - table.blocks), kind.rule.peak(blocks, table.span)
            if rise > peak - len(kind.entries):
                # It will give blocks up, but one that it shares would stay held.
                rise = min(rise, peak - sum(entry.holders == 1 for entry in kind.entries))
            total += max(0, rise) * kind.rule.pages
        return total

    def plan(self, table: BlockTable, start: int, known: int, end: int) -> None:
        """Once all of a step's tables have grown. From `known` to `end`, the tokens are guesses."""
        if table.state:
            table.state.plan(start, min(known, end), end)

    def settle(self, table: BlockTable, accepted: int) -> int:
        """After a step, drops what lies past `accepted`. Returns the position to go on from, which
        is an earlier one if no state was saved there."""
        position = table.state.settle(accepted, self.copies) if table.state else accepted
        self.shrink(table, position)
        return position

    def advance(self, table: BlockTable, tokens: Sequence[int], length: int, *, tail: bool) -> None:
        """Records that `length` positions are computed. `tail` publishes a partial block too."""
        if table.node and (tail or length >= (table.published + 1) * self.block):
            self._publish(table, tokens, length, tail)
        if table.state:
            table.state.publish(table.node, table.published)
        for kind in table.kinds:
            rule = kind.rule
            if rule.most is not None and (passed := rule.hidden(length) - kind.gap):
                for entry in kind.entries[rule.lead : rule.lead + passed]:
                    self.pool.release(entry, behind_window=True)
                kind.replace(rule.lead, rule.lead + passed, [])
                kind.gap += passed

    def stop(self, table: BlockTable, tokens: Sequence[int], length: int, prompt: int) -> None:
        """Publishes the `length` positions that a sequence has computed, and closes its table."""
        self.advance(table, tokens, length, tail=True)
        self.stop_snapshots(table)
        left = self._needed_later(table, prompt) if self.tree.observers else []
        self.close(table)
        for observer in self.tree.observers:
            observer.left_behind(left)

    def stop_snapshots(self, table: BlockTable) -> None:
        """Publishes the last one. Whatever the table computes from now on leaves none."""
        if table.state:
            table.state.stop_trailing(table.node, table.published)

    def close(self, table: BlockTable) -> None:
        if table.state:
            table.state.close()
        # The last block goes first, so that a block outlasts those that depend on it.
        for back in range(1, max(len(kind.entries) for kind in table.kinds) + 1):
            for kind in table.kinds:
                if back <= len(kind.entries):
                    self.pool.release(kind.entries[-back])
        if table.cross:
            self.cross.release(table.cross)
        if table.node:
            table.node.users -= 1
            self.tree.prune(table.node)

    def dispose(self, root: Hashable) -> None:
        """Gives the lowest priority to all that is cached under a root."""
        if node := self.tree.roots.get(root):
            for below in self.tree.below(node):
                for entry in below.entries:
                    if entry and not entry.holders:
                        self.pool.requeue(entry, DISPOSABLE)

    def clear(self) -> None:
        """Forgets every block that no sequence holds."""
        while self.pool.cached:
            self.pool.evict_one()

    def _copy(self, source: Entry, destination: Entry) -> None:
        self.copies += zip(source.pages, destination.pages, strict=True)

    def _start_state(self, table: BlockTable, hit: Hit, marks: set[int]) -> None:
        """The snapshot is let go before the trailing copy is made, so that two states suffice."""
        marks.add(hit.shared)  # Where one sequence parts from those before it, so may others.
        marks.update(int(min(end, MAX_POSITIONS)) for _, end, _ in table.retention.ranges)
        snapshots = hit.entries[-1] if hit.length else []
        for snapshot in snapshots:
            self.pool.hold(snapshot)
        table.state = state = SequenceState(self.pool, self.layout, marks, table.retention)
        for snapshot in snapshots:
            self._copy(snapshot, state.live)
            state.continues = snapshot.passing
            if keep := table.retention.at(hit.length - self.block):
                self.pool.retain(snapshot, keep)
            self.pool.release(snapshot)
        if self._reuse:
            trailing = state.trail(hit.length)
            if snapshots:
                self._copy(state.live, trailing)

    def _retain_hit(self, table: BlockTable, hit: Hit) -> None:
        for kind in table.kinds:
            for block, entry in zip(kind.rule.needed(hit.length), kind.entries, strict=True):
                if keep := table.retention.at(block * self.block):
                    self.pool.retain(entry, keep)
        if table.cross and (keep := table.retention.at(0)):
            self.pool.retain(table.cross, keep)

    def _needed_later(self, table: BlockTable, prompt: int) -> list[Entry]:
        """The whole blocks for a hit on the same prompt or on all of the table, the last first."""
        path, node = [], table.node
        while node and node.parent:
            path.append(node)
            node = node.parent
        if node is None or table.retention.transient:
            return []
        depths = {len(path), min(len(path), (prompt - 1) // self.block)}
        if table.state:
            depths |= {min(len(path), mark // self.block) for mark in table.state.marks}
        needed = [{n for d in depths for n in rule.needed(d * self.block)} for rule in self.rules]
        found = [
            entry
            for index, block in zip(range(len(path) - 1, -1, -1), path, strict=True)
            for entry in block.entries
            if entry and (index in needed[entry.kind] or entry.priority > DEFAULT_PRIORITY)
        ]
        return found + [entry for entry in node.entries if entry and entry.filled]

    def _publish(self, table: BlockTable, tokens: Sequence[int], length: int, tail: bool) -> None:
        while (start := table.published * self.block) < length:
            block = tuple(tokens[start : min(length, start + self.block)])
            if len(block) < self.block and not (tail and self._partial_reuse):
                return
            parent = table.node
            assert parent is not None
            for kind in table.kinds:  # Withdraws a shorter version of this block.
                self.tree.detach(kind.entries[kind.index(table.published)])
            if len(block) < self.block:
                longer, shared = parent.nearest_child(block)
                if not longer or shared < len(block):
                    self._adopt(table, parent, block)
                elif keep := table.retention.at(start):
                    for entry in filter(None, longer.entries):
                        self.pool.retain(entry, keep)
                return
            table.node = self._adopt(table, parent, block)
            table.node.users += 1
            parent.users -= 1
            table.published += 1

    def _adopt(self, table: BlockTable, parent: Node, block: Block) -> Node:
        """Gives the table's first unpublished block to its node."""
        keep = table.retention.at(table.published * self.block)
        if shorter := parent.shorter_child(block):
            for entry in filter(None, list(shorter.entries)):
                if entry.priority > DEFAULT_PRIORITY:  # This block takes its place.
                    keep = keep or Priority(entry.priority, entry.seconds)
                self.pool.forget(entry)
        node = parent.add_child(block, len(self.rules))
        for number, kind in enumerate(table.kinds):
            index = kind.index(table.published)
            own, known = kind.entries[index], node.entries[number]
            if keep:
                self.pool.retain(known or own, keep)
            if known is None:
                self.tree.attach(node, own)
            elif len(block) == self.block:  # A partial block is still being written to.
                self.pool.hold(known)
                self.pool.release(own)
                kind.replace(index, index + 1, [known])
        return node
