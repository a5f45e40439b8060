"""Pictures for Idefics3 and SmolVLM: square tiles, and then the whole picture as one more."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from echoic.errors import ConfigError, RequestError
from echoic.graph.attention import KeyRange
from echoic.graph.batch import EncoderInput
from echoic.inputs.media import MediaItem, Processor
from echoic.inputs.tokenizer import Tokenizer
from echoic.inputs.vision.images import InputImage
from echoic.inputs.vision.pixels import (
    PIXEL_DEFAULTS,
    PixelOptions,
    edges,
    merged_options,
    patch_places,
)
from echoic.settings.identity import digest, stored_as
from echoic.settings.validation import check_flag, check_names

_DEFAULTS = PIXEL_DEFAULTS | {
    "do_resize": True,
    "do_image_splitting": True,
    "size": {"longest_edge": 1456},
    "max_image_size": None,
    "resample": Image.Resampling.LANCZOS,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_LONGEST_EDGE = 4096
_BORDER, _WHOLE = "<fake_token_around_image>", "<global-img>"

Size = tuple[int, int]
"""Width and height."""


@stored_as("_Options", "longest_edge splits pixels")
@dataclass(frozen=True)
class _Options:
    longest_edge: int | None
    splits: bool
    pixels: PixelOptions


@stored_as("Idefics3Processor", "=_defaults")
class Idefics3Processor(Processor):
    def __init__(
        self, saved: Mapping[str, Any], token: int, side: int, patch: int, group: int
    ) -> None:
        """A tile is `side` pixels wide, and `group` by `group` patches become one token."""
        self.placeholders = {"image": token}
        self.frugal_options = {"size": {"longest_edge": side}}
        self._saved, self._side, self._patch, self._group = saved, side, patch, group
        self._defaults = self._options({})

    def check_options(self, options: Mapping[str, Any]) -> None:
        if options:
            self._options(options)

    def lay_out(
        self,
        kind: str,
        source: Any,
        name: str,
        options: Mapping[str, Any],
        tokenizer: Tokenizer | None,
    ) -> MediaItem:
        if tokenizer is None:
            raise RequestError("pictures need this model's tokenizer, and none was loaded")
        picture, chosen, side = InputImage(source, name), self._options(options), self._side
        sizes = self._resizes((picture.width, picture.height), chosen)
        columns, rows = (length // side for length in sizes[-1])
        cells = [(row, column) for row in range(rows) for column in range(columns)]
        cells = cells if len(cells) > 1 else []

        @cache
        def resized() -> Image.Image:
            image = picture.decode(chosen.pixels.background)
            for size in sizes:
                image = image.resize(size, chosen.pixels.resample)
            return image

        def load_tile(index: int) -> EncoderInput:
            if index < len(cells):
                top, left = (side * number for number in cells[index])
                return self._encoder_input(
                    resized().crop((left, top, left + side, top + side)), chosen
                )
            tile = resized().resize((side, side), chosen.pixels.resample)
            resized.cache_clear()  # That was the last tile.
            return self._encoder_input(tile, chosen)

        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

        slots = [self.placeholders["image"]] * (side // self._patch // self._group) ** 2
        tokens, line_end = [], ""
        for row, column in cells:
            tokens += encode(f"{line_end}{_BORDER}<row_{row + 1}_col_{column + 1}>") + slots
            line_end = "\n" * (column + 1 == columns)
        tokens += encode(f"{line_end * 2}{_BORDER}{_WHOLE}") + slots + encode(_BORDER)
        return MediaItem(digest(chosen, prefix=picture.digest), tokens, len(slots), load_tile)

    def _options(self, given: Mapping[str, Any]) -> _Options:
        check_names("mm_processor_kwargs", given, _DEFAULTS)
        options = merged_options(_DEFAULTS, self._saved, given)
        if options["max_image_size"] not in (None, {"longest_edge": self._side}):
            raise ConfigError(
                f"max_image_size must be the vision tower's, {{'longest_edge': {self._side}}}"
            )
        longest = edges("size", options["size"], "longest_edge").get("longest_edge")
        if longest is None:
            raise ConfigError("size needs a longest_edge")
        return _Options(
            longest if check_flag("do_resize", options["do_resize"]) else None,
            check_flag("do_image_splitting", options["do_image_splitting"]),
            PixelOptions.parse(options),
        )

    def _resizes(self, size: Size, options: _Options) -> list[Size]:
        """The sizes that the picture passes through. The last is a whole number of tiles."""
        side, sizes = self._side, []
        if options.longest_edge:
            size = _with_longest_edge(size, options.longest_edge, multiple=2)
            if max(size) > _LONGEST_EDGE:
                size = _with_longest_edge(size, _LONGEST_EDGE)
            sizes.append(size)
        if not options.splits:
            return [*sizes, (side, side)]
        width, height = _with_longest_edge(size, _round_up(max(size), side))
        return [*sizes, (_round_up(width, side), _round_up(height, side))]

    def _encoder_input(self, tile: Image.Image, options: _Options) -> EncoderInput:
        across = self._side // self._patch
        rows, columns = patch_places(across, across, self._group)
        used = np.asarray(tile)[None, : across * self._patch, : across * self._patch]
        return EncoderInput(
            features=options.pixels.patches(used, self._patch, self._group),
            tokens=(rows * across + columns).tolist(),
            positions=[0] * len(rows),
            key_ranges=[[KeyRange(0, 0, len(rows), 0)] * len(rows)],
            output_order=np.arange(len(rows) // self._group**2),
        )


def _with_longest_edge(size: Size, length: int, multiple: int = 1) -> Size:
    """The other edge keeps the proportion, and is then rounded up to the multiple."""
    aspect = size[0] / size[1]
    other = max(1, _round_up(int(length / aspect if aspect >= 1 else length * aspect), multiple))
    return (length, other) if aspect >= 1 else (other, length)


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
