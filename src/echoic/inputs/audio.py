"""Audio at any rate and in any container, as one channel at the model's rate."""

import os
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, BinaryIO

import numpy as np

from echoic.errors import ArgumentError, RequestError
from echoic.inputs.locations import open_bytes
from echoic.ops import Floats
from echoic.validation import check_integer

RATE = 16_000
# Others, such as playlists, can make FFmpeg open further files or addresses.
_CONTAINERS = (
    "wav,w64,flac,mp3,ogg,mov,mp4,matroska,webm,aac,aiff,caf,au,amr,asf,avi,mpegts,mpeg,flv,ac3"
)
_USUAL_FORMATS = "wav, flac, mp3, ogg, opus, webm, m4a, mp4, aac and aiff"
_MOST_CHANNELS = 64
_PIECE = 1 << 16
_MOST_DAMAGED_IN_A_ROW = 16
_UNKNOWN_WAV_SIZE = 0x7F00_0000  # What is written to a pipe claims about 2 or 4 GB.


def read_audio(
    source: Any, name: str, on_duration: Callable[[float], None] = lambda seconds: None
) -> Iterator[Floats]:
    """Piece by piece, from a path, bytes, `(samples, rate)` or `{"array", "sampling_rate"}`.

    `on_duration` gets the length at the start, where that is known. It may be an estimate.
    """
    if isinstance(source, Mapping):
        source = source.get("array"), source.get("sampling_rate")
    if isinstance(source, np.ndarray):
        raise ArgumentError(f"{name} needs its rate: give (samples, rate)")
    pieces = (
        _from_samples(source[0], source[1], name, on_duration)
        if is_samples(source)
        else _from_file(source, name, on_duration)
    )
    length = 0
    for piece in pieces:
        if not np.isfinite(piece).all():
            raise RequestError(f"{name} holds NaN or infinite samples")
        length += len(piece)
        yield piece
    if length == 0:
        raise RequestError(f"{name} is empty")


def is_samples(source: Any) -> bool:
    """Whether this is `(samples, rate)`, and not two recordings."""
    return (
        isinstance(source, tuple)
        and len(source) == 2
        and not isinstance(source[0], str | bytes | os.PathLike | Mapping)
        and not isinstance(source[1], bytes | os.PathLike | tuple | Mapping)
    )


def _from_samples(
    samples: Any, rate: Any, name: str, on_duration: Callable[[float], None]
) -> Iterator[Floats]:
    whole = int(rate) if isinstance(rate, float) and rate.is_integer() else rate
    rate = check_integer(f"the rate of {name}", whole, 1_000, 768_000)
    try:
        array = np.asarray(samples)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "fi" or array.ndim not in (1, 2):
        raise ArgumentError(f"{name} must be floats or signed integers, in one or two dimensions")
    full_scale = np.float32(-np.iinfo(array.dtype).min if array.dtype.kind == "i" else 1)
    array = np.atleast_2d(array)
    if len(array) > array.shape[1]:  # Channels last, as most libraries have them.
        array = array.T
    if len(array) > _MOST_CHANNELS:
        raise RequestError(f"{name} has {len(array)} channels")
    length = array.shape[1] if array.size else 0
    on_duration(length / rate)
    return _resampled(
        (_mixed(array[:, start : start + _PIECE].astype(np.float32) / full_scale), rate)
        for start in range(0, length, _PIECE)
    )


def _from_file(source: Any, name: str, on_duration: Callable[[float], None]) -> Iterator[Floats]:
    import av

    try:
        with open_bytes(source, name) as file:
            _check_size(file, name)
            options = {"format_whitelist": _CONTAINERS}
            with av.open(
                file, "r", container_options=options, metadata_errors="ignore"
            ) as container:
                if not container.streams.audio:
                    raise RequestError(f"{name} has no audio stream")
                if container.duration:
                    on_duration(container.duration / av.time_base)
                yield from _resampled(_as_floats(_frames(container, name)))
    except (RequestError, ArgumentError):
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RequestError(
            f"{name} is damaged or is not audio ({reason}); echoic reads {_USUAL_FORMATS}"
        ) from None


def _check_size(file: BinaryIO, name: str) -> None:
    """FFmpeg would read what is left of a WAV file without a word."""
    size, place = file.seek(0, os.SEEK_END), 12
    if size == 0:
        raise RequestError(f"{name} is empty")
    file.seek(0)
    head = file.read(place)
    is_wav = head.startswith(b"RIFF") and head.endswith(b"WAVE")
    while is_wav and place + 8 <= size:
        file.seek(place)
        kind, length = struct.unpack("<4sI", file.read(8))
        place += 8 + length + length % 2
        # Some programs count the header in.
        if kind == b"data" and length < _UNKNOWN_WAV_SIZE and place > size + 128:
            raise RequestError(f"{name} is truncated: {place - size:,} bytes are missing")
        is_wav = kind not in (b"data", b"\0\0\0\0")
    file.seek(0)


def _frames(container: Any, name: str) -> Iterator[Any]:
    import av

    stream = container.streams.audio[0]
    damaged = in_a_row = 0
    last = None
    for packet in container.demux(stream):
        try:
            for last in packet.decode():
                in_a_row = 0
                yield last
        except av.InvalidDataError:
            damaged, in_a_row = damaged + 1, in_a_row + 1
            if in_a_row > _MOST_DAMAGED_IN_A_ROW:
                raise
    stated = _stated_end(container, stream)
    reached = 0.0
    if last:
        reached = stated if last.time is None else last.time + last.samples / last.sample_rate
    if reached < stated - 0.25 - stated / 1000:
        raise RequestError(f"{name} is truncated: it has {reached:.1f} s of {stated:.1f} s")
    if damaged > 1 or damaged > in_a_row:  # One at the end is only a tag.
        warnings.warn(f"{name} has {damaged} damaged frames, which were left out", stacklevel=1)


def _stated_end(container: Any, stream: Any) -> float:
    """In seconds. 0 where a header does not state it, and FFmpeg could only guess."""
    format = container.format.name.partition(",")[0]
    # An MP3 file starts late if it has the header that also counts its frames.
    if format in ("flac", "mov", "aiff") or (format == "mp3" and stream.start_time):
        return float((stream.duration or 0) * stream.time_base)
    if format == "matroska" and len(container.streams) == 1:
        return float((container.duration or 0) / 1e6)
    return 0.0


def _as_floats(frames: Iterator[Any]) -> Iterator[tuple[Floats, int]]:
    import av

    # Joined recordings may change their rate or channels.
    for _, run in groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
        converter = av.AudioResampler("flt", frame_size=_PIECE)
        for frame in chain(run, [None]):
            for floats in converter.resample(frame):
                samples = floats.to_ndarray().reshape(floats.samples, -1)
                yield _mixed(samples.T), floats.sample_rate


def _mixed(channels: Any) -> Floats:
    total = channels[0].astype(np.float32)
    for channel in channels[1:]:
        total += channel
    return np.asarray(total / np.float32(len(channels)))


def _resampled(pieces: Iterable[tuple[Floats, int]]) -> Iterator[Floats]:
    for rate, run in groupby(pieces, itemgetter(1)):
        if rate == RATE:
            yield from map(itemgetter(0), run)
            continue
        import av

        resampler = av.AudioResampler("flt", "mono", RATE)
        for samples, _ in run:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), "flt", "mono")
            frame.sample_rate = rate
            yield from map(_samples_of, resampler.resample(frame))
        yield from map(_samples_of, resampler.resample(None))


def _samples_of(frame: Any) -> Floats:
    return np.asarray(frame.to_ndarray()[0], np.float32)
