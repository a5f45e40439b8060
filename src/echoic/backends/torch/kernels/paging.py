"""How the attention kernels find a layer's keys and values."""

from typing import NamedTuple

import torch


class KindInputs(NamedTuple):
    """What the layers of one attention kind share in a step. All are int32."""

    keys: torch.Tensor
    """Each row's `KeyRange`."""
    entries: torch.Tensor
    """Where in `tables` the pages of each row's own block start; -1 for a row of padding."""
    tiles: torch.Tensor
    """For each run of one sequence's rows: the first, their count, where its table starts in
    `tables`, the first block that the table leaves out, how many it does, and the first slot."""
    tables: torch.Tensor
    pages_per_block: int


class LayerPages(NamedTuple):
    pool: torch.Tensor
    """Page, layer within it, keys or values, head, position within the block, element."""
    kind: KindInputs
    layer: int
    """Among those of its kind."""

    @property
    def column(self) -> int:
        """Which of a block's pages holds the layer."""
        return int(self.layer // self.pool.shape[1])

    @property
    def view(self) -> torch.Tensor:
        """The pool, without the other layers of each page."""
        return self.pool[:, self.layer % self.pool.shape[1]]
