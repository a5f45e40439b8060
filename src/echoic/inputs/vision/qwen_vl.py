"""Pictures and videos for Qwen2-VL and Qwen2.5-VL. A tile is a picture, or a pair of frames."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from echoic.errors import ConfigError, RequestError
from echoic.graph.attention import KeyRange
from echoic.graph.batch import MAX_ENCODER_ROWS, EncoderInput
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
from echoic.inputs.vision.video import Video, open_video
from echoic.settings.identity import digest, stored_as
from echoic.settings.validation import check_flag, check_integer, check_names, check_number

_DEFAULTS = PIXEL_DEFAULTS | {
    "do_resize": True,
    "min_pixels": 56 * 56,
    "max_pixels": 28 * 28 * 1280,
    "size": None,
    "resample": Image.Resampling.BICUBIC,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "fps": 2.0,
    "num_frames": None,
    "min_frames": 4,
    "max_frames": 768,
}
_MOST_PIXELS_IN_A_FRAME = 28 * 28 * 768
_MAX_ASPECT = 200


@stored_as("Geometry", "patch group frames window positions_per_second")
@dataclass(frozen=True)
class Geometry:
    patch: int
    group: int
    """So many patches squared become one token."""
    frames: int
    """In a patch."""
    window: int | None
    """The side of an attention window, in tokens."""
    positions_per_second: float | None
    """None if a video's time just counts its tiles."""


@stored_as("_Options", "pixel_range pixels fps frame_range frames")
@dataclass(frozen=True)
class Options:
    pixel_range: tuple[int, int] | None
    pixels: PixelOptions
    fps: float
    frame_range: tuple[int, int]
    frames: int | None


@stored_as("QwenProcessor", "=_defaults =_geometry")
class QwenProcessor(Processor):
    def __init__(
        self,
        saved: Mapping[str, Mapping[str, Any]],
        placeholders: Mapping[str, int],
        geometry: Geometry,
    ) -> None:
        """`saved` has the checkpoint's options for each kind of item."""
        self.placeholders = placeholders
        self.frugal_options = {"min_pixels": 1}
        self._geometry = geometry
        image = merged_options(_DEFAULTS, _flat(saved["image"]))
        most = check_integer("max_pixels", image["max_pixels"], 1)
        video = image | {"max_pixels": min(most, _MOST_PIXELS_IN_A_FRAME)}
        self._saved = {"image": image, "video": merged_options(video, _flat(saved["video"]))}
        own = {
            "patch_size": geometry.patch,
            "merge_size": geometry.group,
            "temporal_patch_size": geometry.frames,
        }
        for name, value in own.items():
            if any(options.get(name, value) != value for options in saved.values()):
                raise ConfigError(f"the processor's {name} is not the vision tower's, {value}")
        self._defaults = [self._options(kind, {}) for kind in placeholders]

    def check_options(self, options: Mapping[str, Any]) -> None:
        if options:
            self._options("image", options)

    def lay_out(
        self,
        kind: str,
        source: Any,
        name: str,
        options: Mapping[str, Any],
        tokenizer: Tokenizer | None,
    ) -> MediaItem:
        chosen, geometry = self._options(kind, options), self._geometry
        background = chosen.pixels.background
        medium: InputImage | Video
        decode: Callable[[], Iterable[Image.Image]]
        if kind == "image":
            medium = picture = InputImage(source, name)
            decode, tiles, step = lambda: [picture.decode(background)], 1, 1.0
            (width, height), times = self._fit(picture.width, picture.height, chosen, name), []
        else:
            medium = video = open_video(source, name)
            indices, fps = self._sample_frames(video, chosen, name)
            decode, tiles = (
                lambda: video.decode(indices, background),
                -(-len(indices) // geometry.frames),
            )
            step = (geometry.positions_per_second or 0) * (geometry.frames / fps) or 1.0
            width, height = self._fit_video(video, tiles, chosen, name)
            times = [index / (video.frame_rate or chosen.fps) for index in indices]

        @cache
        def resized() -> list[NDArray[np.uint8]]:
            return [np.asarray(f.resize((width, height), chosen.pixels.resample)) for f in decode()]

        def load_tile(index: int) -> EncoderInput:
            frames = resized()[index * geometry.frames :][: geometry.frames]
            if index == tiles - 1:
                resized.cache_clear()
            frames += frames[-1:] * (geometry.frames - len(frames))
            return self._encoder_input(np.stack(frames), chosen.pixels)

        side = geometry.patch * geometry.group
        grid = np.indices((tiles, height // side, width // side)).reshape(3, -1)
        grid[0] = grid[0].astype(np.float32) * np.float32(step)
        count = grid.shape[1]
        key = digest(kind, chosen, prefix=medium.digest)
        item = MediaItem(key, [self.placeholders[kind]] * count, count // tiles, load_tile, grid)
        return self._with_times(item, times, tokenizer) if times else item

    def _with_times(
        self, item: MediaItem, times: Sequence[float], tokenizer: Tokenizer | None
    ) -> MediaItem:
        """`times` are the frames' seconds. Here they are in the positions already."""
        return item

    def _fit_video(self, video: Video, tiles: int, options: Options, name: str) -> tuple[int, int]:
        return self._fit(video.width, video.height, options, name)

    def _options(self, kind: str, given: Mapping[str, Any]) -> Options:
        check_names("mm_processor_kwargs", given, _DEFAULTS)
        options = merged_options(self._saved[kind], _flat(given))
        least, most, fewest, longest = (
            check_integer(name, options[name], 1, 1 << 40)
            for name in ("min_pixels", "max_pixels", "min_frames", "max_frames")
        )
        frames = options["num_frames"]
        return Options(
            (least, most) if check_flag("do_resize", options["do_resize"]) else None,
            PixelOptions.parse(options),
            check_number("fps", options["fps"], 1e-3, 1e3),
            (fewest, longest),
            None if frames is None else check_integer("num_frames", frames, 1),
        )

    def _fit(
        self, width: int, height: int, options: Options, name: str, frames: int = 1
    ) -> tuple[int, int]:
        """The nearest size of whole tokens whose area, over so many frames, is within the range."""
        side = self._geometry.patch * self._geometry.group
        if max(width, height) > _MAX_ASPECT * min(width, height):
            raise RequestError(
                f"{name} is {width}x{height}, past the aspect ratio of {_MAX_ASPECT}"
            )
        counts = [round(length / side) for length in (width, height)]
        if options.pixel_range is None:
            if width % side or height % side:
                raise RequestError(
                    f"with do_resize off, the sides of {name} must be multiples of {side}"
                )
        elif frames * math.prod(counts) * side**2 > options.pixel_range[1]:
            excess = math.sqrt(frames * width * height / options.pixel_range[1])
            counts = [max(1, math.floor(length / excess / side)) for length in (width, height)]
        elif frames * math.prod(counts) * side**2 < options.pixel_range[0]:
            growth = math.sqrt(options.pixel_range[0] / (frames * width * height))
            counts = [math.ceil(length * growth / side) for length in (width, height)]
        if (patches := math.prod(counts) * self._geometry.group**2) > MAX_ENCODER_ROWS:
            raise RequestError(
                f"{name} would have {patches} patches, past the limit of {MAX_ENCODER_ROWS}; "
                "lower min_pixels and max_pixels"
            )
        return counts[0] * side, counts[1] * side

    def _count_frames(self, video: Video, options: Options, name: str, multiple: int) -> int:
        """A count that follows from the rate is rounded down to a `multiple`."""
        total, count = video.frame_count, options.frames
        if count is not None and count > total:
            raise RequestError(f"num_frames={count} exceeds the {total} frames of {name}")
        if count is None and video.frame_rate:
            fewest, most = options.frame_range
            count = int(min(max(total / video.frame_rate * options.fps, fewest), most, total))
            count = count - count % multiple or count
        return count or total

    def _sample_frames(self, video: Video, options: Options, name: str) -> tuple[list[int], float]:
        """The frames that the model sees, evenly spread, and how many that is in a second."""
        total = video.frame_count
        count = self._count_frames(video, options, name, self._geometry.frames)
        rate = (video.frame_rate or options.fps) * count / total
        return [number * total // count for number in range(count)], rate

    def _encoder_input(self, frames: NDArray[np.uint8], pixels: PixelOptions) -> EncoderInput:
        """Tokens are put in order window by window, so that each window is one range of keys."""
        geometry, per_token = self._geometry, self._geometry.group**2
        rows, columns = (length // geometry.patch for length in frames.shape[1:3])
        places = patch_places(rows, columns, geometry.group)
        y, x = places[:, ::per_token] // geometry.group // (geometry.window or rows * columns)
        windows = y * columns + x
        order = np.argsort(windows, kind="stable")
        patches = (order[:, None] * per_token + np.arange(per_token)).reshape(-1)
        in_window: list[KeyRange] = []
        for size in (np.unique(windows, return_counts=True)[1] * per_token).tolist():
            in_window += [KeyRange(0, len(in_window), len(in_window) + size, 0)] * size
        count = len(patches)
        return EncoderInput(
            features=pixels.patches(frames, geometry.patch, geometry.group)[patches],
            tokens=[0] * count,
            positions=[0] * count + places[:, patches].reshape(-1).tolist(),
            key_ranges=[[KeyRange(0, 0, count, 0)] * count, in_window],
            output_order=np.argsort(order),
        )


def _flat(options: Mapping[str, Any]) -> dict[str, Any]:
    """`size` is another spelling of `min_pixels` and `max_pixels`, which win over it."""
    names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    size = edges("size", options.get("size") or {}, *names, *names.values())
    flat = {names.get(key, key): value for key, value in size.items()}
    return flat | {key: value for key, value in options.items() if value is not None}
