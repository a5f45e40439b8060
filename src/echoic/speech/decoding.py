"""The requests about one window. They share its encoder pass through the ordinary cache."""

import math
import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from functools import cached_property
from typing import Any

from echoic.engine.multimodal.attention_capture import AttentionCapture
from echoic.engine.request import RequestSpec
from echoic.errors import EngineError
from echoic.graph.weights import Floats
from echoic.inputs.audio.clips import SAMPLES_PER_POSITION
from echoic.inputs.audio.samples import RATE
from echoic.outputs import RequestOutput
from echoic.retention import Retention
from echoic.sampling_params import SamplingParams
from echoic.speech.alignment import split_words, token_starts
from echoic.speech.listener import Listener
from echoic.speech.options import TranscribeOptions
from echoic.speech.timestamps import Span, TimestampRules, split_spans
from echoic.speech.transcription import Segment, Word
from echoic.speech.windows import Window, leading_pause


class Requests:
    """Runs one transcription's requests, from any thread, until it is cancelled."""

    def __init__(self, listener: Listener, options: TranscribeOptions) -> None:
        self.listener = listener
        self.options = options
        self.cancelled = False
        self.is_long = False
        """The recording has several windows, whose pages are not worth keeping."""
        self.first_hits: dict[bytes, int] = {}
        """For each window, the cached tokens of its first request."""
        self._running: set[RequestOutput] = set()
        self._lock = threading.Lock()

    def run(self, spec: RequestSpec) -> RequestOutput:
        spec = replace(spec, retention=Retention(transient=self.is_long))
        request = self.listener.client.make_request(None, spec)
        with self._lock:
            self.check()
            self.listener.client.submit([request])
            self._running.add(request.output)
        try:
            output = request.output.result()
        finally:
            with self._lock:
                self._running.remove(request.output)
        assert spec.source is not None
        self.first_hits.setdefault(spec.source.digest, output.cached_tokens)
        self.check()
        if output.outputs[0].finish_reason == "cancelled":
            raise EngineError("the engine has been shut down")
        return output

    def check(self) -> None:
        if self.cancelled:
            raise CancelledError

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            for output in self._running:
                output.abort()


@dataclass(frozen=True)
class _Attempt:
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float


class WindowDecoder:
    def __init__(self, requests: Requests, window: Window) -> None:
        self.window = window
        self._requests = requests
        self._options = requests.options
        self._listener = requests.listener
        self._vocabulary = requests.listener.vocabulary
        self._source = requests.listener.reader.source(window.samples)
        self._length = -(-len(window.samples) // SAMPLES_PER_POSITION)

    @property
    def language_logits(self) -> Floats:
        return self._first_impression[0]

    @property
    def seems_silent(self) -> bool:
        threshold = self._options.no_speech_threshold
        return threshold is not None and self._first_impression[1] > threshold

    def decode(self, language: str, earlier: Sequence[int]) -> tuple[list[Segment], int, bool]:
        """The segments, the samples that they cover, and whether the model broke off there."""
        attempt = self._best_attempt(self._vocabulary.prefix(language, self._options.task, earlier))
        if attempt is None:
            return [], len(self.window.samples), False
        spans, broke_off = split_spans(attempt.tokens, self._vocabulary, self._length)
        covered = spans[-1].end * SAMPLES_PER_POSITION if spans else len(self.window.samples)
        spans = [span for span in spans if self._vocabulary.decode(span.tokens).strip()]
        words: Sequence[list[Word] | None] = [None] * len(spans)
        if self._options.word_timestamps and spans:
            words = self._align(spans, language, covered if broke_off else None)
        segments = [self._segment(*pair, attempt) for pair in zip(spans, words, strict=True)]
        return segments, covered, broke_off

    def dispose(self) -> None:
        self._listener.client.dispose(self._source.root(self._options.cache_salt))

    @cached_property
    def _first_impression(self) -> tuple[Floats, float]:
        """What the model expects first: each language's logit, and how likely no speech is."""
        vocabulary = self._vocabulary
        params = SamplingParams(max_tokens=0, prompt_logprobs=0, return_context_logits=True)
        output = self._run([vocabulary.start, vocabulary.no_speech], params)
        assert output.context_logits is not None
        logits = output.context_logits[0, list(vocabulary.languages.values())]
        return logits, _probability(_prompt_logprobs(output)[0])

    def _best_attempt(self, prefix: list[int]) -> _Attempt | None:
        """The first that neither loops nor is unsure, or else the best. None for no speech."""
        options = self._options
        attempts: list[_Attempt] = []
        most_ratio, least_logprob = options.compression_ratio_threshold, options.logprob_threshold

        def loops(attempt: _Attempt) -> bool:
            return most_ratio is not None and attempt.compression_ratio > most_ratio

        for temperature in options.temperatures:
            attempts.append(attempt := self._attempt(prefix, temperature, len(attempts)))
            unsure = least_logprob is not None and attempt.avg_logprob < least_logprob
            if (unsure or least_logprob is None or loops(attempt)) and self.seems_silent:
                return None
            if not unsure and not loops(attempt):
                return attempt
        return max(attempts, key=lambda attempt: (not loops(attempt), attempt.avg_logprob))

    def _attempt(self, prefix: list[int], temperature: float, number: int) -> _Attempt:
        params = SamplingParams(
            # Aligning the text takes two more positions.
            max_tokens=self._listener.client.info.inputs.max_seq_len - len(prefix) - 2,
            temperature=temperature,
            seed=(self._options.seed + number) % 2**64,
            end_id=self._vocabulary.end,
            logprobs=0,
            detokenize=False,
        )
        if temperature == 0 and (beams := self._options.beam_size) > 1:
            params = params.replace(use_beam_search=True, best_of=beams, length_penalty=1.0)
        rules = (TimestampRules(self._vocabulary, len(prefix)),)
        said = self._run(prefix, params, rules=rules).outputs[0]
        text = self._vocabulary.decode(said.token_ids).encode()
        mean = (said.cumulative_logprob or 0.0) / max(1, said.length)
        return _Attempt(said.token_ids, temperature, mean, len(text) / len(zlib.compress(text)))

    def _align(self, spans: list[Span], language: str, samples: int | None) -> list[list[Word]]:
        """Each span's words. The text covers so many `samples`, or else the whole window."""
        vocabulary = self._vocabulary
        lead = [*vocabulary.prefix(language, self._options.task), vocabulary.no_timestamps]
        tokens = lead + [token for span in spans for token in span.tokens]
        heads = self._listener.alignment_heads()
        capture = AttentionCapture(heads, len(lead) - 1, len(tokens), self._source.length)
        params = SamplingParams(max_tokens=0, prompt_logprobs=0, prompt_logprobs_start=len(lead))
        logprobs = _prompt_logprobs(self._run(tokens, params, capture=capture))
        length = max(1, samples // SAMPLES_PER_POSITION) if samples else self._length
        starts = token_starts(capture.probabilities[:, :, :length])

        def word(first: int, whole: range, said: range) -> Word:
            """Its tokens are counted from the `first` of its span."""
            start, end = starts[first + said.start], starts[first + said.stop]
            sound = self.window.samples[start * SAMPLES_PER_POSITION : end * SAMPLES_PER_POSITION]
            start += leading_pause(sound) // SAMPLES_PER_POSITION
            mean = math.fsum(_probability(logprobs[first + place]) for place in said) / len(said)
            text = vocabulary.decode([tokens[len(lead) + first + place] for place in whole])
            return Word(text, self._seconds(start), self._seconds(end), round(mean, 4))

        written = "en" if self._options.task == "translate" else language
        found, first = [], 0
        for span in spans:
            parts = split_words(span.tokens, vocabulary.decode, written)
            found.append([word(first, whole, said) for whole, said in parts])
            first += len(span.tokens)
        return found

    def _segment(self, span: Span, words: list[Word] | None, attempt: _Attempt) -> Segment:
        return Segment(
            words[0].start if words else self._seconds(span.start),
            words[-1].end if words else self._seconds(span.end),
            self._vocabulary.decode(span.tokens),
            span.tokens,
            words,
            attempt.temperature,
            attempt.avg_logprob,
            attempt.compression_ratio,
            self._first_impression[1],
        )

    def _seconds(self, position: int) -> float:
        sample = min(self.window.start + position * SAMPLES_PER_POSITION, self.window.end)
        return sample * 1000 // RATE / 1000

    def _run(self, tokens: list[int], params: SamplingParams, **extras: Any) -> RequestOutput:
        prompt = {"prompt_token_ids": tokens, "multi_modal_data": {"audio": self._source}}
        _, spec = self._listener.client.info.inputs.accept(
            prompt, params, self._options.cache_salt, False
        )
        return self._requests.run(replace(spec, **extras))


def _prompt_logprobs(output: RequestOutput) -> list[float]:
    pairs = zip(output.prompt_token_ids, output.outputs[0].prompt_logprobs or (), strict=True)
    return [scores[token].logprob for token, scores in pairs if scores]


def _probability(logprob: float) -> float:
    return float(Context(prec=6).exp(Decimal(logprob)))  # libm's differs between machines.
