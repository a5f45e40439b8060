"""Which blocks of a kind a position needs."""

from echoic.graph.attention import AttentionRule, Window
from echoic.graph.storage import PageLayout


def blocks_for(positions: int, block: int) -> int:
    return -(-positions // block)


class BlockRule:
    def __init__(self, kind: AttentionRule, pages: int, block: int) -> None:
        self.pages = pages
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

    def peak(self, blocks: int, span: int = 0) -> int:
        """The most blocks held at once by a sequence that advances by a token, or by a `span`."""
        if self.most is None:
            return blocks
        return min(blocks, self.most + blocks_for(span, self._block))


def block_rules(layout: PageLayout) -> list[BlockRule]:
    """Those of the attention kinds, and then that of snapshots, if the model has a state."""
    rules = [BlockRule(kind.rule, kind.pages, layout.block) for kind in layout.kinds]
    if layout.state_pages:  # A position needs only the snapshot of the block that ends at it.
        rules.append(BlockRule(Window(2), layout.state_pages, layout.block))
    return rules
