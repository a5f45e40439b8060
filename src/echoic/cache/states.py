"""A sequence's recurrent state, and the snapshots of it that later sequences start from.

A state cannot be rewound, so a hit ends where a snapshot is. Snapshots are taken at the ends of
blocks, and are ordinary entries of those blocks' nodes.
"""

from collections.abc import Iterator

from echoic.cache.pool import BEHIND_WINDOW, DISPOSABLE, PagePool
from echoic.cache.tree import Entry, Node
from echoic.graph.batch import StateTable
from echoic.graph.storage import PageLayout
from echoic.retention import DEFAULT_PRIORITY, Retention

_ROOMY_STATES = 8  # In a tighter pool, a snapshot of every block would evict better ones.
_LASTING_SNAPSHOTS = 3  # Those of one prompt's last message.


class SequenceState:
    """Holds the live state, and while reuse is on, a trailing copy from the end of the last whole
    block. Neither is in the tree. All other snapshots are taken only if there are pages for them.

    A step is planned, run, and then settled. If it is not, the state is of no further use.
    """

    def __init__(
        self, pool: PagePool, layout: PageLayout, marks: set[int], retention: Retention
    ) -> None:
        self._pool, self._layout, self._block = pool, layout, layout.block
        self._retention = retention
        self.marks = marks
        """Positions at which a later sequence is likely to part from this one."""
        self.continues = False
        """It goes on from where another sequence stopped, as a step of a tool loop does. A template
        that rewrites the loop parts at its first step, so only that one's snapshots last."""
        self.live = self._allocate()
        self.trailing: Entry | None = None
        self._trailing_at = 0
        self._is_written = False  # Pages that wait for a copy or a step must not be published.
        self._saves: list[tuple[int, Entry]] = []
        self._snapshots: dict[int, Entry] = {}
        self._guessed: dict[int, Entry] = {}
        self._start = self._known = 0

    @property
    def entries(self) -> list[Entry]:
        held = self.live, self.trailing, *self._snapshots.values(), *self._guessed.values()
        return [entry for entry in held if entry]

    def trail(self, position: int) -> Entry:
        """The caller has the state of that position copied to it."""
        self.trailing, self._trailing_at = self._allocate(), position
        return self.trailing

    def plan(self, start: int, known: int, end: int) -> None:
        """For a step from `start` to `end`. From `known` on, its tokens are guesses."""
        self._start, self._known, self._is_written = start, known, False
        self._saves = [(known, self.live)]
        if end > known:
            crossed = self._floor(end)
            positions = sorted({crossed, end}) if self.trailing and crossed > known else [end]
            self._guessed = self._optional(positions)
        if self.trailing:
            if start < self._floor(known):
                self._trailing_at = self._floor(known)
                self._saves.append((self._trailing_at, self.trailing))
            ends = range(self._floor(start) + self._block, end + 1, self._block)
            # A reply often comes back without its last tokens, so the end before the last counts.
            is_roomy = self._pool.available >= _ROOMY_STATES * self._layout.state_pages
            rolls = is_roomy and known - start < self._block
            self._snapshots = self._optional([at for at in ends if rolls or self.is_wanted(at)])

    def table(self) -> StateTable:
        saves = *self._saves, *self._guessed.items(), *self._snapshots.items()
        return StateTable(self.live.pages, sorted((at - self._start, e.pages) for at, e in saves))

    def settle(self, accepted: int, copies: list[tuple[int, int]]) -> int:
        """Moves to the last saved position up to `accepted`, and returns it."""
        position, self._is_written = self._known, True
        for at, entry in self._guessed.items():
            if at <= accepted and self.trailing and at % self._block == 0:
                position, self._trailing_at = at, at
                entry, self.trailing = self.trailing, entry
                if not any(at < later <= accepted for later in self._guessed):
                    copies += zip(self.trailing.pages, self.live.pages, strict=True)
            elif at <= accepted:
                position, entry, self.live = at, self.live, entry
            self._pool.release(entry)
        self._guessed = {}
        return position

    def publish(self, node: Node | None, depth: int) -> None:
        """Gives the step's snapshots to the tree. `node` is the last whole block, at `depth`."""
        if self._snapshots:
            first = max(self._block, min(self._snapshots) - 2 * self._block)
            for position, own in self._path(node, depth, first):
                if entry := self._snapshots.get(position):
                    self._offer(own, entry, position)
                if position < (depth - 1) * self._block:
                    self._demote(own, position, DISPOSABLE)
            self._release_snapshots()

    def stop_trailing(self, node: Node | None, depth: int) -> None:
        """Publishes the trailing copy, and takes no more snapshots."""
        if not self.trailing:
            return
        if self._is_written and node and self._trailing_at == depth * self._block > 0:
            self._offer(node, self.trailing, self._trailing_at)
        lasting = 0
        for position, own in self._path(node, depth, self._block):
            if (entry := own.entries[self.live.kind]) is None or entry.holders:
                continue
            is_recent = position >= (depth - 1) * self._block
            lasting += not (entry.passing or self.is_wanted(position))
            if (
                is_recent
                or self.is_wanted(position)
                or (not entry.passing and lasting <= _LASTING_SNAPSHOTS)
            ):
                self._pool.requeue(entry, entry.priority)  # It ages with its blocks.
            else:
                self._demote(own, position, BEHIND_WINDOW)
        self._pool.release(self.trailing)
        self.trailing = None

    def close(self) -> None:
        for entry in self.entries:
            self._pool.release(entry)

    def is_wanted(self, position: int) -> bool:
        """Whether the end of a block is worth a snapshot."""
        is_due = position // self._block % self._layout.snapshot_interval == 0
        return is_due or not self.marks.isdisjoint(range(position, position + self._block))

    def _floor(self, position: int) -> int:
        return position - position % self._block

    def _allocate(self) -> Entry:
        return self._pool.allocate(self._layout.state_pages, len(self._layout.kinds))

    def _optional(self, positions: list[int]) -> dict[int, Entry]:
        found = {}
        for position in positions:
            keep = self._retention.at(position - self._block)
            room = self._pool.available_to(keep.priority if keep else DEFAULT_PRIORITY)
            if room >= self._layout.state_pages:
                found[position] = self._allocate()
        return found

    def _path(self, node: Node | None, depth: int, first: int) -> Iterator[tuple[int, Node]]:
        """The ends of blocks with their nodes, back to position `first`."""
        for position in range(depth * self._block, first - 1, -self._block):
            assert node is not None
            yield position, node
            node = node.parent

    def _offer(self, node: Node, entry: Entry, position: int) -> None:
        known = node.entries[entry.kind]
        entry.passing = self.continues or not self.is_wanted(position)
        if keep := self._retention.at(position - self._block):
            self._pool.retain(known or entry, keep)
        if known is None:
            self._pool.tree.attach(node, entry)
            return
        known.passing &= entry.passing
        if not known.holders:
            self._pool.requeue(known, known.priority)

    def _demote(self, node: Node, position: int, rank: int) -> None:
        """Makes a passing snapshot the first to go, unless sequences part there."""
        entry = node.entries[self.live.kind]
        if not entry or not entry.passing or entry.holders or entry.priority > DEFAULT_PRIORITY:
            return
        if len(node.children) < 2 and not self.is_wanted(position):
            self._pool.requeue(entry, min(rank, entry.rank))

    def _release_snapshots(self) -> None:
        for entry in self._snapshots.values():
            self._pool.release(entry)
        self._snapshots = {}
