"""Pictures for Gemma 3 and 4. Each is one tile, between two tokens that mark its ends."""

import math
import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from echoic.errors import RequestError
from echoic.graph.attention import KeyRange
from echoic.graph.batch import EncoderInput
from echoic.graph.weights import Floats
from echoic.inputs.media import MediaItem, Processor
from echoic.inputs.tokenizer import Tokenizer
from echoic.inputs.vision.images import InputImage
from echoic.inputs.vision.pixels import PIXEL_DEFAULTS, PixelOptions, merged_options, patch_places
from echoic.settings.identity import digest, stored_as
from echoic.settings.validation import check_flag, check_integer, check_names

_MOST_TOKENS = 1120
_UNEXPANDED = re.compile("<start_of_image>(?!<image_soft_token>)")


class Tower(NamedTuple):
    identity: bytes
    """Of its config."""
    patch: int
    group: int
    most_patches: int
    """Along one side."""
    tokens: tuple[int, int, int]
    """Before a picture, within it, and after it."""
    two_way: bool


class _GemmaProcessor(Processor):
    defaults: ClassVar[dict[str, Any]]

    def __init__(self, saved: Mapping[str, Any], tower: Tower, placeholder: int) -> None:
        self.placeholders, self._saved, self._tower = {"image": placeholder}, saved, tower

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
        picture, (pixels, chosen) = InputImage(source, name), self._options(options)
        tower, (across, down) = self._tower, self._fit(picture, chosen)
        size = across * tower.group * tower.patch, down * tower.group * tower.patch

        def load_tile(index: int) -> EncoderInput:
            frame = np.asarray(picture.decode(pixels.background).resize(size, pixels.resample))
            places = patch_places(down * tower.group, across * tower.group, tower.group)
            inputs = self._inputs(pixels.patches(frame[None], tower.patch, tower.group), *places)
            keys = [KeyRange(0, 0, places.shape[1], 0)] * places.shape[1]
            return EncoderInput(*inputs, [keys], np.arange(across * down))

        (start, slot, end), count = tower.tokens, across * down
        key = digest(tower.identity, pixels, size, prefix=picture.digest)
        tokens = [start, *[slot] * count, end]
        return MediaItem(key, tokens, count, load_tile, slot=slot, two_way=tower.two_way)

    def _options(self, given: Mapping[str, Any]) -> tuple[PixelOptions, dict[str, Any]]:
        check_names("mm_processor_kwargs", given, self.defaults)
        options = merged_options(self.defaults, self._saved, given)
        return PixelOptions.parse(options), options

    @abstractmethod
    def _fit(self, picture: InputImage, options: Mapping[str, Any]) -> tuple[int, int]:
        """Its width and height, in tokens."""

    @abstractmethod
    def _inputs(
        self, patches: Floats, rows: NDArray[np.int64], columns: NDArray[np.int64]
    ) -> tuple[Floats, list[int], list[int]]:
        """The tower's features, tokens and positions."""


class Gemma3Processor(_GemmaProcessor):
    defaults = PIXEL_DEFAULTS | {"image_mean": 0.5, "image_std": 0.5, "do_pan_and_scan": False}
    defaults["resample"] = Image.Resampling.BILINEAR
    needs_items = False

    def __init__(self, saved: Mapping[str, Any], tower: Tower) -> None:
        super().__init__(saved, tower, tower.tokens[0])
        self.frugal_options = {}

    def rewrite(self, text: str) -> str:
        return _UNEXPANDED.sub("\n\n\\g<0>\n\n", text)

    def _fit(self, picture: InputImage, options: Mapping[str, Any]) -> tuple[int, int]:
        if check_flag("do_pan_and_scan", options["do_pan_and_scan"]):
            raise RequestError("do_pan_and_scan is unsupported; send the crops as pictures")
        return (side := self._tower.most_patches // self._tower.group), side

    def _inputs(
        self, patches: Floats, rows: NDArray[np.int64], columns: NDArray[np.int64]
    ) -> tuple[Floats, list[int], list[int]]:
        return patches, (rows * self._tower.most_patches + columns).tolist(), [0] * len(rows)


@stored_as("Gemma4Processor")
class Gemma4Processor(_GemmaProcessor):
    defaults = PIXEL_DEFAULTS | {"image_mean": 0.0, "image_std": 1.0, "max_soft_tokens": 280}
    defaults |= {"do_normalize": False, "resample": Image.Resampling.BICUBIC}

    def __init__(self, saved: Mapping[str, Any], tower: Tower) -> None:
        super().__init__(saved, tower, tower.tokens[1])
        self.frugal_options = {"max_soft_tokens": 70}
        self._options({})

    def _fit(self, picture: InputImage, options: Mapping[str, Any]) -> tuple[int, int]:
        """The largest size of about its proportions that has no more tokens than allowed."""
        tower, size = self._tower, (picture.width, picture.height)
        most = check_integer("max_soft_tokens", options["max_soft_tokens"], 1, _MOST_TOKENS)
        side = tower.patch * tower.group
        factor = math.sqrt(most * side**2 / math.prod(size))
        across, down = (math.floor(factor * length / side) for length in size)
        if not (across and down):
            across, down = (max(1, min(a // b, most)) for a, b in (size, size[::-1]))
        if max(across, down) * tower.group > tower.most_patches:
            raise RequestError(f"{picture.name} is longer than the tower's table of positions")
        return across, down

    def _inputs(
        self, patches: Floats, rows: NDArray[np.int64], columns: NDArray[np.int64]
    ) -> tuple[Floats, list[int], list[int]]:
        positions = np.concatenate([rows, columns, rows]).tolist()
        return 2 * (patches - np.float32(0.5)), columns.tolist(), positions
