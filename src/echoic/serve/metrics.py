"""Prometheus metrics."""

from collections.abc import Iterator
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from echoic.llm import client_of
from echoic.outputs import MissReason, RequestOutput
from echoic.serve.models import Models, ServedModel
from echoic.speech.transcription import Transcription

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_HISTOGRAMS = {
    "queue": "From a request's arrival until it first ran",
    "time_to_first_token": "From a request's arrival until its first token",
    "time_per_output_token": "A request's mean, after its first token",
}
_COUNTERS = {
    "prompt_tokens": "Of requests that have ended",
    "cached_tokens": "Prompt tokens that came from the cache",
    "generation_tokens": "Of requests that have ended",
    "audio_seconds": "Transcribed",
}
_MISS_COUNTERS = {
    "cache_misses": "Requests that had to compute some of their prompt",
    "missed_tokens": "The prompt tokens that they computed",
}
_ENGINE_COUNTERS = (
    ("preemptions", "preemptions", "Of sequences"),
    ("drafted", "draft_tokens", "Guesses that were checked"),
    ("accepted", "accepted_draft_tokens", "Guesses that were right"),
)


class Metrics(Collector):
    def __init__(self, models: Models) -> None:
        self._models = models
        self.registry = registry = CollectorRegistry()
        self._times = {
            name: Histogram(
                f"echoic_{name}_seconds", text, ["model"], buckets=_SECONDS, registry=registry
            )
            for name, text in _HISTOGRAMS.items()
        }
        self._counts = {
            name: Counter(f"echoic_{name}", text, ["model"], registry=registry)
            for name, text in _COUNTERS.items()
        }
        self._ended = Counter(
            "echoic_requests", "That have ended", ["model", "finish_reason"], registry=registry
        )
        self._misses = {
            name: Counter(f"echoic_{name}", text, ["model", "reason"], registry=registry)
            for name, text in _MISS_COUNTERS.items()
        }
        for model in models:
            for counter, reason in product(self._misses.values(), get_args(MissReason)):
                counter.labels(model.names[0], reason)
            for metric in (*self._times.values(), *self._counts.values()):
                metric.labels(model.names[0])
        ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, model: ServedModel, output: RequestOutput) -> None:
        name, timings = model.names[0], output.timings
        reason = "error" if output.error else output.outputs[0].finish_reason or "cancelled"
        self._ended.labels(name, reason).inc()
        if timings.started is None:
            return
        prompt, lengths = len(output.prompt_token_ids), [c.length for c in output.outputs]
        self._counts["prompt_tokens"].labels(name).inc(prompt)
        self._counts["cached_tokens"].labels(name).inc(min(prompt, output.cached_tokens))
        self._counts["generation_tokens"].labels(name).inc(sum(lengths))
        if miss := output.cache_miss:
            self._misses["cache_misses"].labels(name, miss.reason).inc()
            self._misses["missed_tokens"].labels(name, miss.reason).inc(
                max(0, prompt - output.cached_tokens)
            )
        self._times["queue"].labels(name).observe(timings.started - timings.arrived)
        if (first := timings.first_token) is not None:
            self._times["time_to_first_token"].labels(name).observe(first - timings.arrived)
            if timings.ended is not None and output.finished and max(lengths) > 1:
                each = (timings.ended - first) / (max(lengths) - 1)
                self._times["time_per_output_token"].labels(name).observe(each)

    def record_audio(self, model: ServedModel, result: Transcription) -> None:
        name = model.names[0]
        self._ended.labels(name, "stop").inc()
        self._counts["audio_seconds"].labels(name).inc(result.duration)
        self._counts["prompt_tokens"].labels(name).inc(result.encoder_tokens)
        self._counts["cached_tokens"].labels(name).inc(result.cached_tokens)

    def collect(self) -> Iterator[Metric]:
        """What the engines count themselves."""
        blocks = GaugeMetricFamily("echoic_kv_blocks", "Pages of all pools", labels=["state"])
        own_blocks = GaugeMetricFamily(
            "echoic_model_kv_blocks", "Pages of one model's pool", labels=["model", "state"]
        )
        sequences = GaugeMetricFamily(
            "echoic_sequences", "Running, and waiting in the queue", labels=["model", "state"]
        )
        totals = {
            field: CounterMetricFamily(f"echoic_{name}", text, labels=["model"])
            for field, name, text in _ENGINE_COUNTERS
        }
        latest = {model.names[0]: client_of(model.llm).stats.latest for model in self._models.bases}
        for state in ("free", "cached", "held"):
            blocks.add_metric([state], sum(getattr(now, state) for now in latest.values()))
            for name, now in latest.items():
                own_blocks.add_metric([name, state], getattr(now, state))
        for name, now in latest.items():
            for state in ("running", "waiting"):
                sequences.add_metric([name, state], getattr(now, state))
            for field, total in totals.items():
                total.add_metric([name], getattr(now, field))
        yield from (blocks, own_blocks, sequences, *totals.values())
