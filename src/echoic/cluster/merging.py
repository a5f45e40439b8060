"""Adds up the replicas' metrics."""

from collections.abc import Collection, Iterator

from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

_MOMENTS = ("_created", "_start_time_seconds")


class MergedMetrics(Collector):
    """The counts of a replica that is gone stay in the sums, which would else seem to reset."""

    def __init__(self) -> None:
        self._latest: dict[str, list[Metric]] = {}
        self._answering: Collection[str] = ()

    def update(self, texts: dict[str, bytes]) -> None:
        self._answering = set(texts)
        for name, text in texts.items():
            self._latest[name] = list(text_string_to_metric_families(text.decode()))

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        values: dict[tuple[str, str, tuple[tuple[str, str], ...]], list[float]] = {}
        for replica, families in self._latest.items():
            for family in families:
                if family.type == "gauge" and replica not in self._answering:
                    continue
                merged.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                for sample in family.samples:
                    key = family.name, sample.name, tuple(sample.labels.items())
                    values.setdefault(key, []).append(sample.value)
        for (family_name, name, labels), found in values.items():
            total = min(found) if name.endswith(_MOMENTS) else sum(found)
            merged[family_name].add_sample(name, dict(labels), total)
        yield from merged.values()
        count = Metric("echoic_replicas", "That answered", "gauge")
        count.add_sample("echoic_replicas", {}, len(self._answering))
        yield count
