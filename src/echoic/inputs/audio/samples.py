"""Audio at any rate and in any container, as one channel at the model's rate."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from echoic.errors import ArgumentError, RequestError
from echoic.graph.weights import Floats
from echoic.inputs.audio.headers import understates_length, without_leading_tag
from echoic.inputs.containers import open_stream
from echoic.inputs.locations import open_bytes
from echoic.settings.validation import check_integer

RATE = 16_000
_LOWEST_RATE, _HIGHEST_RATE = 1_000, 768_000
_MOST_CHANNELS = 64
_PIECE = 1 << 16
_MOST_DAMAGED_IN_A_ROW = 16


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
    rate = check_integer(f"the rate of {name}", whole, _LOWEST_RATE, _HIGHEST_RATE)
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
    _check_signal(name, rate, len(array))
    length = array.shape[1] if array.size else 0
    on_duration(length / rate)
    return _resampled(
        (_mixed(array[:, start : start + _PIECE].astype(np.float32) / full_scale), rate)
        for start in range(0, length, _PIECE)
    )


def _from_file(source: Any, name: str, on_duration: Callable[[float], None]) -> Iterator[Floats]:
    with open_bytes(source, name) as whole:
        try:
            file = without_leading_tag(whole)
            options = {"ignore_length": "1"} if understates_length(file, name) else {}
        except OSError as error:
            raise RequestError(f"cannot read {name}: {error.strerror}") from None
        with open_stream(file, "audio", name, **options) as stream:
            if stream.container.duration:
                on_duration(stream.container.duration / 1e6)
            yield from _resampled(_as_floats(_frames(stream, name), name))


def _check_signal(name: str, rate: int, channels: int) -> None:
    """At a very low rate, a few kilobytes would be resampled into gigabytes."""
    if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        raise RequestError(
            f"{name} has a rate of {rate:,} Hz, outside {_LOWEST_RATE:,} to {_HIGHEST_RATE:,}"
        )
    if channels > _MOST_CHANNELS:
        raise RequestError(f"{name} has {channels} channels, past the limit of {_MOST_CHANNELS}")


def _frames(stream: Any, name: str) -> Iterator[Any]:
    import av

    damaged = in_a_row = 0
    last = None
    for packet in stream.container.demux(stream):
        try:
            for last in packet.decode():
                in_a_row = 0
                yield last
        except av.InvalidDataError:
            damaged, in_a_row = damaged + 1, in_a_row + 1
            if in_a_row > _MOST_DAMAGED_IN_A_ROW:
                raise
    stated = _stated_end(stream)
    reached = 0.0
    if last:
        reached = stated if last.time is None else last.time + last.samples / last.sample_rate
    if reached < stated - 0.25 - stated / 1000:
        raise RequestError(f"{name} is truncated: it has {reached:.1f} s of {stated:.1f} s")
    if damaged > 1 or damaged > in_a_row:  # One at the end is only a tag.
        warnings.warn(f"{name} has {damaged} damaged frames, which were left out", stacklevel=1)


def _stated_end(stream: Any) -> float:
    """In seconds. 0 where a header does not state it, and FFmpeg could only guess."""
    container = stream.container
    format = container.format.name.partition(",")[0]
    # An MP3 file starts late if it has the header that also counts its frames.
    if format in ("flac", "mov", "aiff") or (format == "mp3" and stream.start_time):
        return float((stream.duration or 0) * stream.time_base)
    if format == "matroska" and len(container.streams) == 1:
        return float((container.duration or 0) / 1e6)
    return 0.0


def _as_floats(frames: Iterator[Any], name: str) -> Iterator[tuple[Floats, int]]:
    import av

    # Joined recordings may change their rate or channels.
    runs = groupby(
        frames, lambda f: (f.sample_rate, f.layout.nb_channels, f.layout.name, f.format.name)
    )
    for (rate, channels, _, _), run in runs:
        _check_signal(name, rate, channels)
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
