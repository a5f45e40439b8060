"""Audio at any rate and in any container, as one channel at the model's rate."""

import hashlib
import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from echoic.errors import ArgumentError, RequestError
from echoic.inputs.locations import read_bytes
from echoic.inputs.prompts import Prompt, read_prompt, split_prompt
from echoic.inputs.source import Source, whole_input
from echoic.inputs.tokenizer import Tokenizer
from echoic.ops import Floats
from echoic.sampling_params import SamplingParams
from echoic.validation import check_integer, check_type

RATE = 16_000
SAMPLES_PER_POSITION = 320
# Others, such as playlists, can make FFmpeg open further files or addresses.
_CONTAINERS = (
    "wav,w64,flac,mp3,ogg,mov,mp4,matroska,webm,aac,aiff,caf,au,amr,asf,avi,mpegts,mpeg,flv,ac3"
)
_MOST_CHANNELS = 64


def read_audio(source: Any, name: str) -> Iterator[Floats]:
    """Piece by piece, from a path, bytes, `(samples, rate)` or `{"array", "sampling_rate"}`."""
    if isinstance(source, Mapping):
        source = source.get("array"), source.get("sampling_rate")
    if isinstance(source, np.ndarray):
        raise ArgumentError(f"{name} needs its rate: give (samples, rate)")
    pieces = (
        _from_samples(source[0], source[1], name)
        if _is_pair(source)
        else _from_file(read_bytes(source, name), name)
    )
    for piece in pieces:
        if not np.isfinite(piece).all():
            raise RequestError(f"{name} holds NaN or infinite samples")
        yield piece


def _is_pair(source: Any) -> bool:
    return isinstance(source, tuple) and len(source) == 2


def _from_samples(samples: Any, rate: Any, name: str) -> Iterator[Floats]:
    rate = check_integer(f"the rate of {name}", rate, 1_000, 768_000)
    array = np.asarray(samples)
    if array.dtype.kind not in "fi" or array.ndim not in (1, 2):
        raise ArgumentError(f"{name} must be floats or signed integers, in one or two dimensions")
    full_scale = -np.iinfo(array.dtype).min if array.dtype.kind == "i" else 1
    array = np.atleast_2d(array.astype(np.float32) / np.float32(full_scale))
    if len(array) > array.shape[1]:  # Channels last, as most libraries have them.
        array = array.T
    if len(array) > _MOST_CHANNELS:
        raise RequestError(f"{name} has {len(array)} channels")
    return _resampled([(_mixed(array), rate)] if array.size else [])


def _from_file(data: bytes, name: str) -> Iterator[Floats]:
    import av

    def decode() -> Iterator[tuple[Floats, int]]:
        options = {"format_whitelist": _CONTAINERS}
        with av.open(io.BytesIO(data), "r", container_options=options) as container:
            if not container.streams.audio:
                raise RequestError(f"{name} has no audio stream")
            to_floats = av.AudioResampler("flt")
            for frame in container.decode(audio=0):
                for floats in to_floats.resample(frame):
                    samples = floats.to_ndarray().reshape(floats.samples, -1)
                    yield _mixed(samples.T), floats.sample_rate

    try:
        yield from _resampled(decode())
    except RequestError:
        raise
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise RequestError(f"{name} is not audio that can be read: {reason}") from None


def _mixed(channels: Any) -> Floats:
    total = channels[0].astype(np.float32)
    for channel in channels[1:]:
        total += channel
    return np.asarray(total / np.float32(len(channels)))


def _resampled(pieces: Iterable[tuple[Floats, int]]) -> Iterator[Floats]:
    resampler = None
    for samples, rate in pieces:
        if rate == RATE:
            yield samples
            continue
        import av

        resampler = resampler or av.AudioResampler("flt", "mono", RATE)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), "flt", "mono")
        frame.sample_rate = rate
        yield from (_samples_of(part) for part in resampler.resample(frame))
    if resampler:
        yield from (_samples_of(part) for part in resampler.resample(None))


def _samples_of(frame: Any) -> Floats:
    return np.asarray(frame.to_ndarray()[0], np.float32)


@dataclass(frozen=True)
class ClipReader:
    """The encoder's input is one clip, and the prompt is the decoder's prefix."""

    vocabulary: int
    context: int
    positions: int
    default_prefix: tuple[int, ...]

    def read(
        self, prompt: Prompt, params: SamplingParams, tokenizer: Tokenizer | None
    ) -> tuple[str | None, list[int], Source]:
        text, tokens = split_prompt(prompt)[0], list(self.default_prefix)
        if text != "":  # The prefix spells out its own special tokens.
            plain = params.replace(add_special_tokens=False)
            text, tokens = read_prompt(prompt, plain, tokenizer, self.vocabulary, self.context)
        samples = self._read_clip(prompt if isinstance(prompt, Mapping) else {})
        rows = samples.reshape(self.positions, SAMPLES_PER_POSITION)
        digest = hashlib.sha256(samples.data).digest()
        return (
            text,
            tokens,
            Source(digest, self.positions, lambda: whole_input([0] * len(rows), rows)),
        )

    def _read_clip(self, prompt: Mapping[str, Any]) -> Floats:
        """Padded with silence to the encoder's length."""
        data = check_type("multi_modal_data", prompt.get("multi_modal_data") or {}, dict, "a dict")
        clips = data.get("audio", [])
        clips = clips if isinstance(clips, list) else [clips]
        if len(clips) != 1 or len(data) != 1:
            raise RequestError('this model needs one clip, as multi_modal_data={"audio": [clip]}')
        if prompt.get("mm_processor_kwargs"):
            raise RequestError("this model takes no mm_processor_kwargs")
        samples, length = np.zeros(self.positions * SAMPLES_PER_POSITION, np.float32), 0
        for piece in read_audio(clips[0], "the clip"):
            if length + len(piece) > len(samples):
                raise RequestError(
                    f"the clip is longer than the {len(samples) / RATE:g} s that a request takes"
                )
            samples[length : length + len(piece)] = piece
            length += len(piece)
        if length == 0:
            raise RequestError("the clip is empty")
        return samples
