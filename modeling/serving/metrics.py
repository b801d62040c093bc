"""What /metrics reports, in Prometheus' format."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..runtime.batching.manager import Manager
from .api.writer import Writer

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


def error_counter(registry: CollectorRegistry) -> Counter:
    return Counter("hybridlm_errors", "Requests that were refused or failed.", ["status"], registry=registry)


class Metrics:
    def __init__(self, manager: Manager) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        for name, meaning, read in (
            ("num_requests_running", "Sequences that hold a slot.", lambda: manager.running),
            ("num_requests_waiting", "Sequences that wait for one.", lambda: manager.waiting),
            ("cache_usage_ratio", "The share of the pages in use, by prefixes too.", lambda: manager.cache_usage),
        ):
            Gauge(f"hybridlm_{name}", meaning, registry=self.registry).set_function(read)
        self.errors = error_counter(self.registry)
        self._finished = self._counter("finished", "Sequences that have ended.", "reason")
        self._prompt = self._counter("prompt_tokens", "The prompt tokens of requests that have ended.")
        self._cached = self._counter("cached_tokens", "Those of them that the prefix cache served.")
        self._generated = self._counter("generation_tokens", "The output tokens of requests that have ended.")
        self.first_token = self._histogram("time_to_first_token_seconds", "From a request to its first token.")
        self._duration = self._histogram("request_duration_seconds", "From a request to its end.")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"hybridlm_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"hybridlm_{name}", meaning, buckets=_SECONDS, registry=self.registry)

    def record(self, writer: Writer, seconds: float) -> None:
        usage = writer.usage()
        self._prompt.inc(usage.prompt)
        self._cached.inc(usage.cached)
        self._generated.inc(usage.output)
        self._duration.observe(seconds)
        for choice in writer.choices:
            self._finished.labels(choice.finish_reason or "abort").inc()
