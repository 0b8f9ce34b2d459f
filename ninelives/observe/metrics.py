"""Prometheus metrics, under vLLM's names and with its bucket edges, so that its dashboards keep working."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ninelives.config.resolve import Deployment
from ninelives.messages.reports import Ended, Incident, Progress
from ninelives.observe.status import Status

# fmt: off
FIRST_TOKEN_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
                 80, 160, 640, 2560)
TOKEN_GAP_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
REQUEST_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
RECOVERY_S = (0.01, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 30, 60, 120, 300, 600)
# fmt: on

OLD_NAMES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
    "vllm:prefix_cache_queries": "vllm:gpu_prefix_cache_queries",
    "vllm:prefix_cache_hits": "vllm:gpu_prefix_cache_hits",
}


class Histogram:
    """prometheus_client's own takes locks, and turns to files when PROMETHEUS_MULTIPROC_DIR is set."""

    def __init__(self, documentation: str, edges: Sequence[float]) -> None:
        self.documentation = documentation
        self._edges = edges
        self._counts = [0] * (len(edges) + 1)
        self.total = 0.0

    def observe(self, *values: float) -> None:
        for value in values:
            self._counts[bisect_left(self._edges, value)] += 1
        self.total += sum(values)

    def buckets(self) -> list[tuple[str, float]]:
        bounds = [*(str(float(edge)) for edge in self._edges), "+Inf"]
        return list(zip(bounds, accumulate(self._counts), strict=True))


class Metrics:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._labels = {"model_name": deployment.names[0], "engine": "0"}
        self._prompt_tokens = self._cached_tokens = self._output_tokens = self._preemptions = 0
        self._endings = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self._drafts = self._draft_tokens = 0
        positions = deployment.worker.speculation.drafts if deployment.worker.speculation else 0
        self._accepted = Counter(dict.fromkeys(map(str, range(positions)), 0))
        self._faults: Counter[str] = Counter()
        longest = deployment.worker.max_length
        tokens = [edge for power in range(10) for m in (1, 2, 5) if (edge := m * 10**power) <= longest]
        self._histograms = {
            "vllm:time_to_first_token_seconds": Histogram("Arrival to first token.", FIRST_TOKEN_S),
            "vllm:inter_token_latency_seconds": Histogram("One token to the next.", TOKEN_GAP_S),
            "vllm:request_time_per_output_token_seconds": Histogram("A request's mean gap.", TOKEN_GAP_S),
            "vllm:e2e_request_latency_seconds": Histogram("Arrival to end.", REQUEST_S),
            "vllm:request_queue_time_seconds": Histogram("Arrival to first step.", REQUEST_S),
            "vllm:request_inference_time_seconds": Histogram("First step to end.", REQUEST_S),
            "vllm:request_prefill_time_seconds": Histogram("First step to first token.", REQUEST_S),
            "vllm:request_decode_time_seconds": Histogram("First token to end.", REQUEST_S),
            "vllm:request_prompt_tokens": Histogram("Prompt length.", tokens),
            "vllm:request_generation_tokens": Histogram("Output length.", tokens),
            "vllm:request_params_max_tokens": Histogram("Output limit.", tokens),
            "vllm:request_prefill_kv_computed_tokens": Histogram("Prompt tokens not cached.", tokens),
            "ninelives:recovery_seconds": Histogram("A fault to the next useful step.", RECOVERY_S),
        }

    def record_progress(self, progress: Progress) -> None:
        self._prompt_tokens += progress.prompt_tokens
        self._cached_tokens += progress.cached_tokens
        self._output_tokens += progress.output_tokens
        for drafted, accepted in progress.drafts:
            self._drafts += 1
            self._draft_tokens += drafted
            for position in range(accepted):
                self._accepted[str(position)] += 1
        self._preemptions += progress.preempted
        self._histograms["vllm:time_to_first_token_seconds"].observe(*progress.first_token_waits_s)
        self._histograms["vllm:inter_token_latency_seconds"].observe(*progress.token_gaps_s)

    def record_end(self, ended: Ended) -> None:
        self._endings[ended.reason] += 1
        values = {
            "request_time_per_output_token_seconds": ended.decode_s / max(ended.output_tokens - 1, 1),
            "e2e_request_latency_seconds": ended.queued_s + ended.prefill_s + ended.decode_s,
            "request_queue_time_seconds": ended.queued_s,
            "request_inference_time_seconds": ended.prefill_s + ended.decode_s,
            "request_prefill_time_seconds": ended.prefill_s,
            "request_decode_time_seconds": ended.decode_s,
            "request_prompt_tokens": ended.prompt_tokens,
            "request_generation_tokens": ended.output_tokens,
            "request_params_max_tokens": ended.max_tokens,
            "request_prefill_kv_computed_tokens": ended.prompt_tokens - ended.cached_tokens,
        }
        for name, value in values.items():
            self._histograms[f"vllm:{name}"].observe(value)

    def record_incident(self, incident: Incident) -> None:
        self._faults[incident.cause] += 1
        if incident.recovery_s:
            self._histograms["ninelives:recovery_seconds"].observe(incident.recovery_s)

    def render(self, status: Status) -> str:
        families = [*self._gauges(status), *self._counters(status), *self._distributions()]
        registry = CollectorRegistry()
        registry.register(_Snapshot(families + [_under_old_name(f) for f in families if f.name in OLD_NAMES]))
        return generate_latest(registry).decode()

    def _gauges(self, status: Status) -> Iterator[Metric]:
        pool, worker = status.pool, self._deployment.worker
        for name, documentation, value in (
            ("num_requests_running", "Requests that hold a lease.", status.requests["running"]),
            ("num_requests_waiting", "Requests in the queue.", status.requests["queued"]),
            (
                "kv_cache_usage_perc",
                "Share of pages in use, 0 to 1.",
                (pool.held + pool.draining) / pool.total,
            ),
        ):
            yield self._family(GaugeMetricFamily, f"vllm:{name}", documentation, value)
        config = {
            "block_size": str(worker.page_size),
            "num_gpu_blocks": str(worker.num_pages),
            "enable_prefix_caching": str(self._deployment.settings.enable_prefix_caching),
        }
        info = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's settings.")
        info.add_sample(info.name, self._labels | config, 1)
        yield info

    def _counters(self, status: Status) -> Iterator[Metric]:
        queries = self._prompt_tokens if self._deployment.settings.enable_prefix_caching else 0
        for name, documentation, value in (
            ("vllm:prompt_tokens", "Prompt tokens served.", self._prompt_tokens),
            ("vllm:generation_tokens", "Tokens generated.", self._output_tokens),
            ("vllm:num_preemptions", "Leases dropped for want of pages.", self._preemptions),
            ("vllm:prefix_cache_queries", "Prompt tokens looked up in the cache.", queries),
            ("vllm:prefix_cache_hits", "Prompt tokens found in the cache.", self._cached_tokens),
            ("vllm:prompt_tokens_cached", "Prompt tokens found in the cache.", self._cached_tokens),
            ("vllm:spec_decode_num_drafts", "Rows that verified drafts.", self._drafts),
            ("vllm:spec_decode_num_draft_tokens", "Drafts verified.", self._draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Drafts accepted.", self._accepted.total()),
            ("ninelives:worker_restarts", "Workers replaced.", status.worker_restarts),
            ("ninelives:core_restarts", "Cores rebuilt around a live worker.", status.core_restarts),
            (
                "ninelives:requests_resumed",
                "Running requests replayed after a fault.",
                status.requests_resumed,
            ),
            ("ninelives:requests_quarantined", "Requests convicted of a crash.", status.requests_quarantined),
        ):
            yield self._family(CounterMetricFamily, name, documentation, value)
        for name, documentation, label, counts in (
            ("vllm:request_success", "Requests ended, for any reason.", "finished_reason", self._endings),
            (
                "vllm:spec_decode_num_accepted_tokens_per_pos",
                "Drafts accepted, by their place in the row.",
                "position",
                self._accepted,
            ),
            ("ninelives:faults", "Faults, by cause.", "cause", self._faults),
        ):
            family = CounterMetricFamily(name, documentation, labels=[*self._labels, label])
            for key, count in counts.items():
                family.add_metric([*self._labels.values(), key], count)
            yield family

    def _distributions(self) -> Iterator[Metric]:
        for name, histogram in self._histograms.items():
            family = HistogramMetricFamily(name, histogram.documentation, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), histogram.buckets(), histogram.total)
            yield family

    def _family(
        self, kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, documentation: str, value: float
    ) -> Metric:
        family = kind(name, documentation, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), value)
        return family


class _Snapshot(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _under_old_name(family: Metric) -> Metric:
    twin = Metric(OLD_NAMES[family.name], f"The old name of {family.name}.", family.type)
    twin.samples = [s._replace(name=s.name.replace(family.name, twin.name)) for s in family.samples]
    return twin
