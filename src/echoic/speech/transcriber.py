"""Takes recordings through their windows. Windows that need not wait run side by side."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from echoic.errors import ConfigError, PromptTooLongError, RequestError
from echoic.graph.weights import Floats
from echoic.inputs.audio.samples import RATE, read_audio
from echoic.speech.decoding import Requests, WindowDecoder
from echoic.speech.listener import Listener
from echoic.speech.options import TranscribeOptions
from echoic.speech.transcription import Segment, Transcription
from echoic.speech.windows import Window, cut_windows, speech_seconds

T = TypeVar("T")
Progress = Callable[[float, float], None]

_DETECTING_WINDOWS, _MOST_HELD_FOR_DETECTION = 3, 8
_SURE_MARGIN = 2.0  # Between the logits of the two likeliest languages.
_SPEECH_LEFT_OUT, _SPEECH_BROKEN_OFF = 2.0, 0.2  # Seconds that are worth another window.
_HIGHEST_TRUSTED_TEMPERATURE = 0.5


class TranscriptionJob(Future[Transcription]):
    def __init__(self, requests: Requests) -> None:
        super().__init__()
        self._requests = requests

    def abort(self) -> None:
        """Stops the work. `result()` then raises `CancelledError`."""
        self._requests.cancel()


class Transcriber:
    def __init__(self, listener: Listener, options: TranscribeOptions) -> None:
        self._listener, self._options = listener, options
        self._language = listener.vocabulary.check_language(options.language, options.task)
        self._prompt = listener.vocabulary.encode(options.prompt)
        if len(self._prompt) > (room := _room_for_earlier_text(listener)):
            raise PromptTooLongError(
                f"the prompt has {len(self._prompt)} tokens, and the model takes {room}"
            )

    def start(self, audio: Any, on_progress: Progress | None) -> TranscriptionJob:
        requests = Requests(self._listener, self._options)
        recording = _Recording(requests, audio, self._prompt, on_progress)
        job = TranscriptionJob(requests)
        work = self._listener.client.one_version()(recording.transcribe)
        _in_thread(job, partial(work, self._language))
        return job

    def run_all(self, recordings: Sequence[Any], show_progress: bool) -> list[Transcription]:
        results = dict(self.as_finished(recordings, show_progress))
        return [results[number] for number in range(len(recordings))]

    def as_finished(
        self, recordings: Sequence[Any], show_progress: bool
    ) -> Iterator[tuple[int, Transcription]]:
        """Each recording's number and result. That of a bad recording holds its error."""
        done: SimpleQueue[Future[Transcription]] = SimpleQueue()
        running: dict[Any, int] = {}
        bar = _Bar(len(recordings), show_progress and os.isatty(2))

        def collect(leave: int) -> Iterator[tuple[int, Transcription]]:
            while len(running) > leave:
                number = running.pop(job := done.get())
                bar.move(number, 1, 1)
                try:
                    result = job.result()
                except RequestError as error:
                    result = Transcription(error=error)
                except ConfigError as error:
                    result = Transcription(error=RequestError(error))
                yield number, result

        try:
            for number, audio in enumerate(recordings):
                yield from collect(self._listener.most_windows - 1)
                job = self.start(audio, partial(bar.move, number))
                running[job] = number
                job.add_done_callback(done.put)
            yield from collect(0)
        finally:
            for job in running:
                job.abort()
            bar.close()


class _Recording:
    def __init__(
        self, requests: Requests, audio: Any, prompt: list[int], on_progress: Progress | None
    ) -> None:
        self._requests, self._listener, self._options = (
            requests,
            requests.listener,
            requests.options,
        )
        self._audio = audio
        is_path = isinstance(audio, str | os.PathLike) and not str(audio).startswith("data:")
        self._name = str(audio) if is_path else "the audio"
        self._prompt = prompt
        self._on_progress = on_progress
        self._stated_seconds = 0.0
        self._samples_read = 0

    def transcribe(self, language: str | None) -> Transcription:
        windows = cut_windows(self._read(), self._listener.reader.most_samples)
        decoders: Iterator[WindowDecoder] = (WindowDecoder(self._requests, w) for w in windows)
        try:
            if language is None:
                language, heard = self._detect_language(decoders)
                decoders = chain(heard, decoders)
            segments = self._decode_all(decoders, language) if language else []
        except BaseException:
            self._requests.cancel()
            raise
        text = "".join(segment.text for segment in segments).strip()
        if not segments and self._options.language is None and self._listener.vocabulary.languages:
            language = None
        hits, positions = self._requests.first_hits.values(), self._listener.reader.positions
        counts = len(hits) * positions, sum(hit >= positions for hit in hits) * positions
        return Transcription(text, language, self._samples_read / RATE, segments, None, *counts)

    def _read(self) -> Iterator[Floats]:
        for piece in read_audio(self._audio, self._name, self._expect):
            self._requests.check()
            self._samples_read += len(piece)
            self._requests.is_long = self._samples_read > self._listener.reader.most_samples
            self._check_duration(self._samples_read / RATE)
            yield piece

    def _expect(self, seconds: float) -> None:
        self._stated_seconds = seconds
        self._check_duration(seconds * 0.99)  # A container counts its padding in.

    def _check_duration(self, seconds: float) -> None:
        if (limit := self._options.max_duration) is not None and seconds > limit:
            raise RequestError(f"{self._name} is longer than the limit of {limit:g} s")

    def _detect_language(
        self, decoders: Iterator[WindowDecoder]
    ) -> tuple[str | None, list[WindowDecoder]]:
        """From the first windows with speech. Returns the windows that it took, too."""
        heard: list[WindowDecoder] = []
        votes = []
        for decoder in decoders:
            heard.append(decoder)
            with self._listener.turns:
                logits = decoder.language_logits
            if not decoder.seems_silent:
                votes.append(logits)
                best = np.sort(np.add.reduce(votes))[::-1][:2]
                if best[0] - best[-1] >= _SURE_MARGIN or len(votes) == _DETECTING_WINDOWS:
                    break
            elif len(heard) - len(votes) > _MOST_HELD_FOR_DETECTION:  # A long piece of music.
                heard.pop().dispose()
        if not heard:
            return None, []
        total = np.add.reduce(votes or [decoder.language_logits for decoder in heard])
        return list(self._listener.vocabulary.languages)[int(total.argmax())], heard

    def _decode_all(self, decoders: Iterator[WindowDecoder], language: str) -> list[Segment]:
        segments: list[Segment] = []
        running: deque[tuple[Future[list[Segment]], int]] = deque()
        conditioned = self._options.condition_on_previous_text

        def collect(wait: bool) -> None:
            while running and (wait or running[0][0].done()):
                future, end = running.popleft()
                segments.extend(future.result())
                if self._on_progress:
                    total = max(self._stated_seconds, self._samples_read / RATE)
                    self._on_progress(end / RATE, total)

        for decoder in decoders:
            collect(wait=conditioned)
            future: Future[list[Segment]] = Future()
            running.append((future, decoder.window.end))
            self._listener.turns.acquire()
            future.add_done_callback(lambda _: self._listener.turns.release())
            before = segments[-_room_for_earlier_text(self._listener) :] if conditioned else []
            _in_thread(future, partial(self._decode, decoder, language, before))
        collect(wait=True)
        return segments

    def _decode(
        self, decoder: WindowDecoder, language: str, before: list[Segment]
    ) -> list[Segment]:
        """Where the model stops short of a window's speech, the rest is a window again."""
        segments: list[Segment] = []
        while True:
            try:
                found, covered, broke_off = decoder.decode(
                    language, self._earlier_text(before + segments)
                )
            finally:
                # A clip stays cached, for another task or prompt.
                if self._requests.is_long:
                    decoder.dispose()
            segments += found
            rest = decoder.window.after(covered)
            least = _SPEECH_BROKEN_OFF if broke_off else _SPEECH_LEFT_OUT
            if not covered or not self._has_speech(rest, decoder.window, least):
                return segments
            decoder = WindowDecoder(self._requests, rest)

    @staticmethod
    def _has_speech(rest: Window, whole: Window, seconds: float) -> bool:
        enough = len(rest.samples) >= seconds * RATE
        return enough and speech_seconds(rest.samples, whole.samples) >= seconds

    def _earlier_text(self, segments: list[Segment]) -> list[int]:
        """The user's prompt, and as much as fits of what was said last."""
        said: list[int] = []
        for segment in segments if self._options.condition_on_previous_text else ():
            trusted = segment.temperature <= _HIGHEST_TRUSTED_TEMPERATURE
            said = said + segment.tokens if trusted else []
        room = _room_for_earlier_text(self._listener) - len(self._prompt)
        return self._prompt + said[max(0, len(said) - room) :]


class _Bar:
    """One bar for all recordings, in which each counts alike."""

    def __init__(self, count: int, show: bool) -> None:
        self._shares: dict[int, float] = {}
        self._lock = threading.Lock()
        self._bar: Any = None
        if show:
            from tqdm import tqdm

            layout = "{l_bar}{bar}| {n:.1f}/{total} recordings [{elapsed}<{remaining}]"
            self._bar = tqdm(total=count, bar_format=layout, leave=False, delay=0.5)

    def move(self, number: int, done: float, total: float) -> None:
        with self._lock:
            if self._bar is not None:
                step = done / total - self._shares.get(number, 0)
                self._shares[number] = done / total
                self._bar.update(min(step, self._bar.total - self._bar.n))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _room_for_earlier_text(listener: Listener) -> int:
    return listener.client.info.inputs.max_seq_len // 2 - 1


def _in_thread(future: Future[T], work: Callable[[], T]) -> None:
    """A daemon thread, unlike an executor's, lets the process end in the middle of a recording."""

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="echoic-speech", daemon=True).start()
