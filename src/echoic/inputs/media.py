"""Putting pictures and videos into a prompt.

A family's processor works in two steps. The layout needs only a picture's size and the options. The
pixels are made when a tile misses every cache, which may be much later or never.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echoic.errors import RequestError
from echoic.graph.batch import EncoderInput
from echoic.inputs.tokenizer import Tokenizer
from echoic.settings.validation import check_type

MMPROJ_HINT = "a vision model in GGUF needs its own mmproj file (mmproj*.gguf) in the same folder"

Positions = NDArray[np.int64]
"""Time, height and width, each for every token."""


@dataclass(frozen=True, eq=False)
class MediaItem:
    """One picture or video, laid out."""

    digest: bytes
    """Of all that its embeddings and positions depend on."""
    tokens: list[int]
    """What its placeholder becomes. Each placeholder among them takes an embedding."""
    tile_size: int
    """Embeddings in each tile."""
    load_tile: Callable[[int], EncoderInput]
    """Slow. Only one thread at a time may call it."""
    grid: Positions | None = None
    """Its tokens' positions from its own start, if they do not simply count on."""
    slot: int | None = None
    """The token that takes the embeddings, if the placeholder does not."""
    two_way: bool = False
    """In some layers a tile's rows see each other both ways, so they are computed together."""


class Processor(ABC):
    placeholders: Mapping[str, int]
    """The token that stands for each kind of item, such as `image`."""
    frugal_options: Mapping[str, Any]
    """Options under which a small picture makes few tiles."""
    needs_items = True
    """If not, placeholders are plain tokens in a prompt that comes with no item."""

    def rewrite(self, text: str) -> str:
        """The text of a prompt that comes with items, as it is to be tokenized."""
        return text

    @abstractmethod
    def check_options(self, options: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def lay_out(
        self,
        kind: str,
        source: Any,
        name: str,
        options: Mapping[str, Any],
        tokenizer: Tokenizer | None,
    ) -> MediaItem: ...


@dataclass(frozen=True, eq=False)
class Tile:
    """What the encoder runs at once, and where in the prompt its output goes."""

    start: int
    end: int
    digest: bytes
    item: MediaItem
    index: int


@dataclass
class MediaPrompt:
    tokens: list[int] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    """What the cache compares: a text token's id, or a tile's digest and the place within it."""
    tiles: list[Tile] = field(default_factory=list)
    positions: Positions | None = None

    @property
    def spans(self) -> list[range]:
        """The runs of positions that no chunk may cut."""
        return [range(tile.start, tile.end) for tile in self.tiles if tile.item.two_way]

    @property
    def longest_span(self) -> int:
        return max(map(len, self.spans), default=0)


def lay_out_prompt(
    tokens: list[int],
    data: Any,
    options: Any,
    processor: Processor | None,
    tokenizer: Tokenizer | None,
    check_length: Callable[[int], None],
) -> MediaPrompt | None:
    """None for a prompt of text alone. `tokens` has a placeholder for each item, or all of them."""
    sources = _sources(data or {}, processor)
    options = check_type("mm_processor_kwargs", options or {}, dict, "a dict")
    if processor is None:
        if options:
            raise RequestError("mm_processor_kwargs were given, but the model takes only text")
        return None
    processor.check_options(options)
    if not (processor.needs_items or any(sources.values())):
        return None
    places: dict[int, tuple[int, MediaItem]] = {}  # By where each starts: where it ends, and it.
    for kind, placeholder in processor.placeholders.items():
        given = sources.get(kind, [])
        found = [place for place, token in enumerate(tokens) if token == placeholder]
        items = [
            processor.lay_out(kind, source, f"{kind} {number}", options, tokenizer)
            for number, source in enumerate(given)
        ]
        places |= _locate(tokens, found, items, kind, placeholder)
    if not places:
        return None
    check_length(
        len(tokens) + sum(len(item.tokens) - end + start for start, (end, item) in places.items())
    )
    return _assemble(tokens, places, set(processor.placeholders.values()))


def _sources(data: Any, processor: Processor | None) -> dict[str, list[Any]]:
    sources = {}
    for kind, given in check_type("multi_modal_data", data, dict, "a dict").items():
        sources[kind] = list(given) if isinstance(given, list | tuple) else [given]
        if sources[kind] and (processor is None or kind not in processor.placeholders):
            taken = " and ".join(["text", *(processor.placeholders if processor else ())])
            hint = f"; {MMPROJ_HINT}" * (processor is None and kind in ("image", "video"))
            raise RequestError(
                f"multi_modal_data has {kind!r}, but this model takes only {taken}{hint}"
            )
    return sources


def _locate(
    tokens: list[int], found: list[int], items: list[MediaItem], kind: str, placeholder: int
) -> dict[int, tuple[int, MediaItem]]:
    """`found` has the place of every placeholder."""
    if len(found) == sum(item.tokens.count(placeholder) for item in items):
        places, used = {}, 0
        for item in items:
            start = found[used] - item.tokens.index(placeholder)
            used += item.tokens.count(placeholder)
            if start >= 0 and tokens[start : start + len(item.tokens)] == item.tokens:
                places[start] = start + len(item.tokens), item
        if len(places) == len(items) and all(places[a][0] <= b for a, b in pairwise(places)):
            return places
    if len(found) != len(items):
        raise RequestError(
            f"the prompt has {len(found)} {kind} placeholders (token {placeholder}) "
            f"for {len(items)} {kind}s"
        )
    return {place: (place + 1, item) for place, item in zip(found, items, strict=True)}


def _assemble(
    tokens: list[int], places: dict[int, tuple[int, MediaItem]], placeholders: set[int]
) -> MediaPrompt:
    prompt, copied = MediaPrompt(), 0
    grids: list[tuple[int, Positions]] = []
    for start, (end, item) in sorted(places.items()):
        prompt.tokens += tokens[copied:start]
        first, copied = len(prompt.tokens), end
        prompt.tokens += item.tokens
        taking = placeholders if item.slot is None else {item.slot}
        slots = [first + place for place, token in enumerate(item.tokens) if token in taking]
        for index, slot in enumerate(slots[:: item.tile_size]):
            digest = hashlib.sha256(item.digest + index.to_bytes(4)).digest()
            prompt.tiles.append(Tile(slot, slot + item.tile_size, digest, item, index))
        if item.grid is not None:
            grids.append((first, item.grid))
    prompt.tokens += tokens[copied:]

    prompt.keys = prompt.tokens.copy()
    for tile in prompt.tiles:
        key = 1 << 320 | int.from_bytes(tile.digest) << 32  # Larger than any token id.
        prompt.keys[tile.start : tile.end] = range(key, key + tile.end - tile.start)
    if grids:
        prompt.positions = positions = np.tile(np.arange(len(prompt.tokens)), (3, 1))
        for first, grid in grids:
            end = first + grid.shape[1]
            positions[:, first:end] = positions[0, first] + grid
            positions[:, end:] += grid.max() + 1 - grid.shape[1]  # Text goes on from the highest.
    return prompt
