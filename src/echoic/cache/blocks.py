"""An attention kind's rule, restated in blocks."""

from echoic.graph.storage import Kind


def blocks_for(positions: int, block: int) -> int:
    return -(-positions // block)


class BlockRule:
    def __init__(self, own: Kind, block: int) -> None:
        self.pages, kind = own.pages, own.rule
        self.lead = blocks_for(kind.sinks, block)
        """Leading blocks that are always needed."""
        self.most: int | None = None
        """The most blocks that one position needs."""
        if kind.reach is not None:
            self.most = self.lead + blocks_for(kind.reach - kind.sinks - 1, block) + 1
        self._keys = kind.keys
        self._block = block

    def hidden(self, position: int) -> int:
        """How many blocks after the leading ones neither `position` nor any later one sees."""
        return max(0, self._keys(position)[1] // self._block - self.lead)

    def needed(self, position: int) -> list[int]:
        """The whole blocks before `position` that it or a later one sees."""
        end = position // self._block
        return [*range(min(self.lead, end)), *range(self.lead + self.hidden(position), end)]

    def peak(self, blocks: int) -> int:
        """The most blocks held at once by a sequence of `blocks` that advances token by token."""
        return blocks if self.most is None else min(blocks, self.most)
