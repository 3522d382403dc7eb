"""Prometheus metrics. Counts that an engine keeps are read from it at each scrape."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ssmrt.runtime import Generator

# From a tenth of a millisecond to minutes: a small model on a GPU to a long prompt on a CPU.
_SECONDS = [float(f"{step}e{power}") for power in range(-4, 3) for step in (1, 2.5, 5)]

_ENGINE_GAUGES = (
    ("slots", "slots", "Slots in the state pool."),
    ("slots_used", "running", "Sequences that hold a slot."),
    ("requests_waiting", "waiting", "Requests that wait for a slot."),
    ("pages", "pages", "Pages in the key/value pool."),
    ("pages_used", "pages_used", "Pages that sequences hold."),
    ("cache_bytes", "cache_bytes", "Size of the prefix cache."),
    ("cache_entries", "cache_entries", "Snapshots in the prefix cache."),
    ("draft_acceptance_rate", "draft_acceptance_rate", "Share of all drafts that were accepted."),
)
_ENGINE_COUNTERS = (
    ("steps", "steps", "Runs of the packed graph."),
    ("prompt_tokens", "prompt_tokens", "Prompt tokens, cached ones included."),
    ("cached_tokens", "cached_tokens", "Prompt tokens that the prefix cache skipped."),
    ("generated_tokens", "generated_tokens", "Tokens drawn."),
    ("cache_lookups", "cache_lookups", "Prompts looked up in the prefix cache."),
    ("cache_hits", "cache_hits", "Lookups that found a prefix."),
    ("preemptions", "preemptions", "Sequences set aside because pages ran out."),
    ("draft_tokens", "draft_tokens", "Tokens drafted for speculative decoding."),
    ("accepted_draft_tokens", "accepted_draft_tokens", "Drafted tokens that the model accepted."),
)


class Metrics:
    """One app's registry."""

    def __init__(self, generators: Mapping[str, Generator]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.engines = _Engines(generators)
        self.registry.register(self.engines)
        self._requests = Counter(
            "ssmrt_requests", "Finished requests.", ["route", "status"], registry=self.registry
        )
        self._duration = self._histogram("request_seconds", "A request, start to end.", "route")
        self.first_token = self._histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", "model"
        )
        self.token_latency = self._histogram(
            "token_latency_seconds", "Between one token of a reply and the next.", "model"
        )

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._duration.labels(route).observe(seconds)

    def _histogram(self, name: str, meaning: str, label: str) -> Histogram:
        return Histogram(
            f"ssmrt_{name}", meaning, [label], registry=self.registry, buckets=_SECONDS
        )


class _Engines(Collector):
    def __init__(self, generators: Mapping[str, Generator]) -> None:
        self.generators = generators

    def collect(self) -> Iterator[Metric]:
        now = {model: generator.statistics() for model, generator in self.generators.items()}
        for kind, rows in (
            (GaugeMetricFamily, _ENGINE_GAUGES),
            (CounterMetricFamily, _ENGINE_COUNTERS),
        ):
            for name, field, meaning in rows:
                family = kind(f"ssmrt_{name}", meaning, labels=["model"])
                for model, statistics in now.items():
                    family.add_metric([model], getattr(statistics, field))
                yield family
