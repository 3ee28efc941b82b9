"""What `GET /metrics` reports."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from ..engine.params import Params
from ..engine.results import RankResult, Stats, Timing
from .errors import STATUS

_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_ROWS = tuple(2**power for power in range(14))
_RANK_ROWS = tuple(2**power for power in range(21))
_GAUGES = {
    "requests_running": "Requests in the batch.",
    "requests_waiting": "Requests in the queue.",
    "cache_tokens": "Size of the key/value cache.",
    "cache_tokens_used": "Cache slots held by live requests.",
    "cache_tokens_peak": "The most cache slots ever held by live requests.",
    "baseline_bytes": "Memory of the baselines that are kept.",
    "catalog_stale_seconds": "Time since the catalogs were last known to match their storage.",
}
COUNTERS = {
    "forward_passes": "Forward passes of the model.",
    "preemptions": "Requests set aside for lack of cache.",
    "prompt_tokens": "Prompt tokens received.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Draft tokens proposed.",
    "accepted_tokens": "Draft tokens accepted.",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.responses = self._counter("responses", "HTTP responses.", "status")
        self.errors = self._counter("errors", "Errors, those in mid-stream included.", "code")
        for code in STATUS:  # Start each series at 0, or rate() would miss its first error.
            self.errors.labels(code)
        self.failed_reloads = self._counter("failed_reloads", "Reloads that left the old release.")
        self.batch_rows = self._histogram("batch_rows", "Logit rows in a forward pass.", _ROWS)
        self._width = self._histogram("beam_width", "A request's greatest width.", _ROWS)
        self._queued = self._histogram("queue_seconds", "Wait before the first pass.", _SECONDS)
        self._first = self._histogram("first_token_seconds", "Time to the first token.", _SECONDS)
        self._total = self._histogram("request_seconds", "Time to the last token.", _SECONDS)
        self._rank_rows = self._histogram("rank_rows", "Logit rows of a ranking.", _RANK_ROWS)
        self._unproven = self._counter("rank_unproven", "Rankings that ran out of rows or cache.")

    def watch(self, stats: Callable[[], Stats], version: Callable[[], str]) -> None:
        self.registry.register(_StatsCollector(stats, version))

    def observe(self, params: Params, timing: Timing) -> None:
        self._width.observe(max(params.widths))
        self._observe_timing(timing)

    def observe_ranking(self, result: RankResult) -> None:
        self._rank_rows.observe(result.usage.rows)
        if result.warning or result.proven < len(result.results):
            self._unproven.inc()
        self._observe_timing(result.timing)

    def _observe_timing(self, timing: Timing) -> None:
        self._queued.observe(timing.queued)
        self._first.observe(timing.first_token)
        self._total.observe(timing.total)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"hornbeam_{name}", text, labels, registry=self.registry)

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"hornbeam_{name}", text, buckets=buckets, registry=self.registry)


class _StatsCollector(Collector):
    """Reads the engine's own counts when scraped, so that a step pays nothing for them."""

    def __init__(self, stats: Callable[[], Stats], version: Callable[[], str]) -> None:
        self._stats, self._version = stats, version

    def collect(self) -> Iterator[Metric]:
        stats, version = self._stats(), {"model_version": self._version()}
        yield InfoMetricFamily("hornbeam_release", "The release that serves.", version)
        for name, text in _GAUGES.items():
            yield GaugeMetricFamily(f"hornbeam_{name}", text, getattr(stats, name))
        for name, text in COUNTERS.items():
            yield CounterMetricFamily(f"hornbeam_{name}", text, getattr(stats, name))
