"""Pictures and videos for Qwen3-VL and Qwen3.5. A video's tiles follow their times, as text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echoic.errors import RequestError
from echoic.graph.batch import EncoderInput
from echoic.inputs.media import MediaItem
from echoic.inputs.tokenizer import Tokenizer
from echoic.inputs.vision.pixels import PixelOptions
from echoic.inputs.vision.qwen_vl import Geometry, Options, QwenProcessor
from echoic.inputs.vision.video import Video
from echoic.settings.identity import stored_as

_START, _VIDEO, _END = "<|vision_start|>", "<|video_pad|>", "<|vision_end|>"
_DEFAULTS: dict[str, dict[str, Any]] = {
    "image": {"size": {"shortest_edge": 65536, "longest_edge": 16777216}},
    "video": {"size": {"shortest_edge": 4096, "longest_edge": 25165824}},
}
_DEFAULTS["image"] |= {"image_mean": 0.5, "image_std": 0.5}


@stored_as("Qwen3Processor", "=_defaults =_geometry")
class Qwen3Processor(QwenProcessor):
    def __init__(
        self,
        saved: Mapping[str, Mapping[str, Any]],
        placeholders: Mapping[str, int],
        geometry: Geometry,
        table_side: int,
    ) -> None:
        """The tower's table of positions is a square of `table_side`."""
        whole = {kind: own | dict(saved[kind]) for kind, own in _DEFAULTS.items()}
        super().__init__(whole, placeholders, geometry)
        self._table_side = table_side

    def rewrite(self, text: str) -> str:
        return text.replace(_START + _VIDEO + _END, _VIDEO)  # Each tile brings its own pair.

    def _sample_frames(self, video: Video, options: Options, name: str) -> tuple[list[int], float]:
        count = self._count_frames(video, options, name, multiple=1)
        indices = np.linspace(0, video.frame_count - 1, count).round().astype(int)
        return indices.tolist(), options.fps

    def _fit_video(self, video: Video, tiles: int, options: Options, name: str) -> tuple[int, int]:
        """The range of pixels is for all frames together."""
        side = self._geometry.patch * self._geometry.group
        growth = max(1, side / video.width, side / video.height)
        size = int(video.width * growth), int(video.height * growth)
        return self._fit(*size, options, name, tiles * self._geometry.frames)

    def _with_times(
        self, item: MediaItem, times: Sequence[float], tokenizer: Tokenizer | None
    ) -> MediaItem:
        if tokenizer is None:
            raise RequestError("videos need this model's tokenizer, and none was loaded")
        assert item.grid is not None
        size, frames, tile = item.tile_size, self._geometry.frames, item.grid[:, : item.tile_size]
        tokens, grid, end = [], [np.empty((3, 0), int)], tokenizer.encode(_END, False)
        for first in range(0, len(times), frames):
            middle = (times[first] + times[first : first + frames][-1]) / 2
            stamp = tokenizer.encode(f"<{middle:.1f} seconds>{_START}", False)
            tokens += stamp + item.tokens[:size] + end
            for part in (_counting(len(stamp)), tile, _counting(len(end))):
                grid.append(part + grid[-1].max(initial=-1) + 1)
        return replace(item, tokens=tokens, grid=np.hstack(grid))

    def _encoder_input(self, frames: NDArray[np.uint8], pixels: PixelOptions) -> EncoderInput:
        """A patch's token is the table's cell above and left of it. Its last four features are
        the shares of that cell, and of those to its right, below it, and both."""
        plain, last = super()._encoder_input(frames, pixels), self._table_side - 1
        assert plain.features is not None
        places = np.reshape(plain.positions, (3, -1))[1:]
        cells, rests = np.divmod(places * last, spans := places.max(1, keepdims=True).clip(1))
        down, right = rests / spans
        shares = [a * b for a in (1 - down, down) for b in (1 - right, right)]
        return plain._replace(
            features=np.hstack([plain.features, np.transpose(shares)], dtype=np.float32),
            tokens=(cells[0] * self._table_side + cells[1]).tolist(),
        )


def _counting(count: int) -> NDArray[np.int64]:
    return np.tile(np.arange(count), (3, 1))
