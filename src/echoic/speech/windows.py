"""Cutting a recording at its pauses into windows, and leaving out what cannot be speech.

Speech changes its level all the time. Silence, hiss and hum do not, however loud they are.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from echoic.graph.weights import Floats
from echoic.inputs.audio.samples import RATE

_FRAME = RATE // 10
_STEADY_FRAMES, _STEADY_RATIO = 10, 3.0
_MARGIN_FRAMES = 5  # Kept beside speech.
_GAP_FRAMES = 40  # Whisper tends to stop at a longer pause, so a window ends there.
_PAUSE_FRAMES = 3
_FLOOR = 1e-12


@dataclass(frozen=True)
class Window:
    start: int
    """In samples from the recording's start."""
    samples: Floats

    @property
    def end(self) -> int:
        return self.start + len(self.samples)

    def after(self, count: int) -> "Window":
        return Window(self.start + count, self.samples[count:])


def cut_windows(pieces: Iterable[Floats], size: int) -> Iterator[Window]:
    """The windows of at most `size` samples. It holds little more than one at a time."""
    held: list[Floats] = []
    start = length = 0
    for piece in pieces:
        held.append(piece)
        length += len(piece)
        while length > 2 * size:
            rest = Window(start, np.concatenate(held))
            window, rest = _next_window(rest, size)
            held, start, length = [rest.samples], rest.start, len(rest.samples)
            if window:
                yield window
    rest = Window(start, np.concatenate(held or [np.empty(0, np.float32)]))
    while len(rest.samples):
        window, rest = _next_window(rest, size)
        if window:
            yield window


def speech_seconds(samples: Floats, beside: Floats) -> float:
    """For how long the samples change their level, and are about as loud as those `beside`."""
    levels = _levels(samples)
    loud = levels > np.sort(_levels(beside))[-3:][0] / 100
    return int(np.count_nonzero(_changing(levels) & loud)) * _FRAME / RATE


def leading_pause(word: Floats) -> int:
    """Alignment gives a pause to the word after it. This is where that word really starts."""
    if len(word) < (_PAUSE_FRAMES + 1) * _FRAME:
        return 0
    levels = _levels(word)
    quiet = levels[: levels.argmax()] < levels.max() / 30
    ends = np.flatnonzero(quiet[1:] & quiet[:-1])
    return int(ends[-1] + 1) * _FRAME if len(ends) else 0  # A frame early, for soft consonants.


def _next_window(audio: Window, size: int) -> tuple[Window | None, Window]:
    """The first window, unless the audio begins with something else, and what follows."""
    most = size // _FRAME
    levels = _levels(audio.samples[: size + _STEADY_FRAMES * _FRAME])
    changing = np.flatnonzero(_changing(levels))
    is_last = len(audio.samples) <= size
    if not len(changing):
        return None, audio.after(size if is_last else max(1, most - _STEADY_FRAMES) * _FRAME)
    if changing[0] > 3 * _MARGIN_FRAMES:
        return None, audio.after(int(changing[0] - _MARGIN_FRAMES) * _FRAME)
    gaps = np.diff(changing, append=len(levels) + is_last * (_GAP_FRAMES - 3 * _MARGIN_FRAMES))
    ends = changing[gaps > _GAP_FRAMES] + 1 + _MARGIN_FRAMES
    if len(ends) and ends[0] <= most:
        length = int(ends[0]) * _FRAME
    else:
        length = size if is_last else _last_pause(levels[:most])
    return Window(audio.start, audio.samples[:length].copy()), audio.after(length)


def _last_pause(levels: NDArray[np.float64]) -> int:
    """The middle of the last pause that is about as quiet as any in the last third, in samples."""
    first = len(levels) * 2 // 3
    span = min(_PAUSE_FRAMES, len(levels) - first)
    loudest = sliding_window_view(levels[first:], span).max(axis=1)
    frame = first + int(np.flatnonzero(loudest <= 2 * loudest.min())[-1])
    return frame * _FRAME + span * _FRAME // 2


def _levels(samples: Floats) -> NDArray[np.float64]:
    """Each frame's power from about 300 Hz to 1 kHz, where a voice stands out from noise."""
    frames = -(-len(samples) // _FRAME)
    padded = np.pad(samples, (0, frames * _FRAME - len(samples)), "symmetric")
    sums = padded.astype(np.float64)
    for _ in range(3):
        sums = sums[::2] + sums[1::2]
    steps = np.diff(sums.reshape(frames, -1), axis=1)
    return np.asarray((steps * steps).mean(axis=1) + _FLOOR)


def _changing(levels: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The frames that lie in no steady second. A lone one is a click, or where a noise starts."""
    span = min(_STEADY_FRAMES, len(levels))
    runs = sliding_window_view(levels, span)
    steady = runs.max(axis=1) < _STEADY_RATIO * runs.min(axis=1)
    changing = np.pad(np.convolve(steady.astype(int), np.ones(span, int)) == 0, 1)
    return np.asarray(changing[1:-1] & (changing[:-2] | changing[2:]))
