"""The options and the arithmetic that the families' processors share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from echoic.errors import ArgumentError
from echoic.graph.weights import Floats
from echoic.settings.identity import stored_as
from echoic.settings.validation import (
    check_flag,
    check_integer,
    check_names,
    check_number,
    check_type,
)

PIXEL_DEFAULTS = {
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "rgba_background_color": (255, 255, 255),
}


def merged_options(defaults: Mapping[str, Any], *layers: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults' keys, each from the last layer that sets it."""
    merged = dict(defaults)
    for layer in layers:
        merged |= {
            key: value for key, value in layer.items() if key in defaults and value is not None
        }
    return merged


def edges(name: str, value: Any, *keys: str) -> dict[str, int]:
    """Reads a size such as `{"longest_edge": 512}`."""
    check_names(name, check_type(name, value, dict, f"a dict with {' and '.join(keys)}"), keys)
    return {key: check_integer(f"{name}.{key}", size, 1, 1 << 40) for key, size in value.items()}


@stored_as("PixelOptions", "resample scale mean deviation background")
@dataclass(frozen=True)
class PixelOptions:
    resample: int
    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    background: tuple[int, int, int]
    """What shows through where a picture is transparent."""

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        def three(name: str) -> list[Any]:
            values = (
                options[name] if isinstance(options[name], list | tuple) else [options[name]] * 3
            )
            if len(values) != 3:
                raise ArgumentError(f"{name} must have 3 values, not {len(values)}")
            return list(values)

        rescales, normalizes = (
            check_flag(name, options[name]) for name in ("do_rescale", "do_normalize")
        )
        mean = tuple(check_number("image_mean", value) for value in three("image_mean"))
        deviation = tuple(check_number("image_std", value, 1e-9) for value in three("image_std"))
        name = "rgba_background_color"
        red, green, blue = (check_integer(name, value, 0, 255) for value in three(name))
        return cls(
            check_integer("resample", options["resample"], 0, 5),
            check_number("rescale_factor", options["rescale_factor"]) if rescales else 1.0,
            mean if normalizes else (0.0,) * 3,
            deviation if normalizes else (1.0,) * 3,
            (red, green, blue),
        )

    def patches(self, frames: NDArray[np.uint8], size: int, group: int) -> Floats:
        """From `[frame, y, x, channel]`, a row `[channel, frame, y, x]` for each patch.

        Patches come in squares of `group` by `group`, which become one token of the prompt.
        """
        count, height, width, _ = frames.shape
        side = size * group
        cut = frames.reshape(count, height // side, group, size, width // side, group, size, 3)
        cut = cut.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(-1, 3, count * size * size)
        levels = (np.arange(256) * self.scale).astype(np.float32)
        rows = np.empty(cut.shape, np.float32)
        for channel, (mean, deviation) in enumerate(zip(self.mean, self.deviation, strict=True)):
            rows[:, channel] = ((levels - np.float32(mean)) / np.float32(deviation))[
                cut[:, channel]
            ]
        return rows.reshape(len(rows), -1)


def patch_places(rows: int, columns: int, group: int) -> NDArray[np.int64]:
    """The row, and the column, of each patch in the order of `PixelOptions.patches`."""
    places = np.indices((rows, columns)).reshape(2, rows // group, group, columns // group, group)
    return places.transpose(0, 1, 3, 2, 4).reshape(2, -1)
