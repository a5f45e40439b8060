"""A sequence's pictures: which of their embeddings it has, and what its rows need of them."""

import numpy as np

from echoic.graph.weights import Floats
from echoic.inputs.media import MediaPrompt, Positions, Tile


class MediaState:
    def __init__(self, prompt: MediaPrompt) -> None:
        self.spans = prompt.spans
        self._tiles = prompt.tiles
        self._positions = prompt.positions
        self._next_position = 0 if prompt.positions is None else int(prompt.positions.max()) + 1
        self.held: dict[Tile, Floats] = {}
        """Embeddings that it is about to use, and that no eviction may take."""

    def missing(self, position: int) -> Tile | None:
        """The first tile that it needs from `position` on, and lacks."""
        return next((t for t in self._tiles if t.end > position and t not in self.held), None)

    def ready_until(self, position: int, end: int) -> int:
        tile = self.missing(position)
        return end if tile is None else min(end, max(position, tile.start))

    def release_before(self, position: int) -> None:
        self.held = {tile: rows for tile, rows in self.held.items() if tile.end > position}

    def features(self, start: int, end: int) -> list[tuple[range, Floats]]:
        """The slots in this range that take embeddings, and those."""
        found = []
        for tile, rows in self.held.items():
            if slots := range(max(start, tile.start), min(end, tile.end)):
                found.append((slots, rows[slots.start - tile.start : slots.stop - tile.start]))
        return found

    def positions(self, start: int, end: int) -> Positions | None:
        """None if they are the slots. Past the prompt, all three count on from its highest."""
        if self._positions is None:
            return None
        length = self._positions.shape[1]
        later = np.arange(max(start, length), end) - length + self._next_position
        return np.concatenate([self._positions[:, start:end], np.tile(later, (3, 1))], axis=1)
