"""Videos, as lists of frames or as files."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from PIL import Image

from echoic.errors import RequestError
from echoic.inputs.containers import open_stream
from echoic.inputs.locations import read_bytes
from echoic.inputs.vision.images import DECODERS, Colour, InputImage, check_pixels


class Video(Protocol):
    digest: bytes
    width: int
    height: int
    frame_count: int
    frame_rate: float | None
    """None if the frames are already those that the model is to see."""

    def decode(self, indices: Sequence[int], background: Colour) -> Iterator[Image.Image]:
        """The frames with these ascending numbers, upright and in RGB."""


def open_video(source: Any, name: str) -> Video:
    if isinstance(source, list | tuple) or (isinstance(source, np.ndarray) and source.ndim):
        return _Frames(source, name)
    return _VideoFile(read_bytes(source, name), name)


class _Frames:
    frame_rate: float | None = None

    def __init__(self, frames: Any, name: str) -> None:
        self._frames = [InputImage(frame, f"frame {n} of {name}") for n, frame in enumerate(frames)]
        sizes = {(frame.width, frame.height) for frame in self._frames}
        if len(sizes) != 1:
            raise RequestError(
                f"{name} needs frames of one size, and has {sorted(sizes) or 'none'}"
            )
        self.width, self.height = sizes.pop()
        self.frame_count = len(self._frames)
        self.digest = hashlib.sha256(b"".join(frame.digest for frame in self._frames)).digest()

    def decode(self, indices: Sequence[int], background: Colour) -> Iterator[Image.Image]:
        return (self._frames[index].decode(background) for index in indices)


class _VideoFile:
    def __init__(self, data: bytes, name: str) -> None:
        import av

        self._data, self._name = data, name
        with open_stream(io.BytesIO(data), "video", name) as stream:
            check_pixels(name, stream.width, stream.height)
            self.frame_rate: float | None = float(stream.average_rate or stream.guessed_rate or 1)
            # Headers often leave the count out. Counting packets decodes nothing.
            packets = stream.container.demux(stream)
            self.frame_count = sum(p.size > 0 and not p.is_discard for p in packets)
        (first,) = self.decode([0], (0, 0, 0))  # Only a frame says how it is rotated.
        self.width, self.height = first.size
        digest = hashlib.sha256(f"{DECODERS}, {av.library_versions}, ".encode())
        digest.update(data)
        self.digest = digest.digest()

    def decode(self, indices: Sequence[int], background: Colour) -> Iterator[Image.Image]:
        with open_stream(io.BytesIO(self._data), "video", self._name) as stream:
            frames, frame, reached = stream.container.decode(stream), None, -1
            for index in indices:
                for _ in range(index - reached):
                    frame = next(frames, frame)  # A file may have fewer frames than packets.
                reached = index
                if frame is None:
                    raise RequestError(f"{self._name} has no frames")
                check_pixels(self._name, frame.width, frame.height)  # It may change on the way.
                image = frame.to_image(interpolation=_exact_scaling())
                yield image.rotate(frame.rotation, expand=True) if frame.rotation else image


def _exact_scaling() -> Any:
    """Without these flags, FFmpeg's colour conversion differs between processors."""
    from av.video.reformatter import Interpolation

    return Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
