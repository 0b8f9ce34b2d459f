"""Keeps the figures behind the metrics, one set for each replica."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from functools import cache

from ninelives.config.resolve import Deployment
from ninelives.messages.reports import CAUSES, Ended, Incident, Progress, SpansEncoded
from ninelives.observe import families
from ninelives.observe.exposition import Histogram, labels
from ninelives.observe.families import BUCKETS, LENGTH_BUCKETS, OLD_NAMES, REPLICA_FAMILIES
from ninelives.observe.status import ReplicaStatus, Status, TokenCounts

MAX_TENANTS = 1024  # with series of their own; a library's callers may name any number
OTHER_TENANTS = "(others)"

Value = float | tuple[str, Mapping[str, float]]  # one series, or a label and a series for each of its values


class ReplicaMetrics:
    """What one replica has done since the start."""

    def __init__(self, deployment: Deployment, replica: int) -> None:
        self.prompt_tokens = self.cached_tokens = self.output_tokens = self.prefilled_tokens = 0
        self.drafts = self.draft_tokens = self.preempted = self.resumed = 0
        self.spans_encoded = self.encoder_cache_hits = 0
        worker, settings = deployment.worker, deployment.settings
        positions = range(worker.speculation.drafts if worker.speculation else 0)
        self.accepted = Counter(dict.fromkeys(map(str, positions), 0))
        self.finish_reasons = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self.faults = Counter(dict.fromkeys(CAUSES, 0))  # `increase` misses a series that is born at 1

        own = {"model_name": deployment.names[0], "engine": replica}
        lengths = [edge for edge in LENGTH_BUCKETS if edge <= worker.max_length]
        self.histograms = {
            name: Histogram(lengths if edges is LENGTH_BUCKETS else edges, **own)
            for name, edges in BUCKETS.items()
        }
        self._is_caching = settings.enable_prefix_caching
        self._labels = cache(lambda **more: labels(**own, **more))
        self._cache_config = labels(
            **own,
            block_size=worker.page_size,
            num_gpu_blocks=deployment.capacity.full_pages or worker.num_window_pages,
            num_window_blocks=worker.num_window_pages,
            cache_dtype=settings.kv_cache_dtype,
            enable_prefix_caching=settings.enable_prefix_caching,
            gpu_memory_utilization=settings.gpu_memory_utilization,
        )

    @property
    def tokens(self) -> TokenCounts:
        return TokenCounts(self.prompt_tokens, self.cached_tokens, self.output_tokens)

    @property
    def quarantined(self) -> int:
        return self.faults["request quarantined"]

    def observe(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.histograms[f"vllm:{name}"].observe(value)

    def render(self, status: ReplicaStatus, engine: Status) -> dict[str, str]:
        """Each family's lines."""
        values, texts = self._gauges(status, engine) | self._counters(status), {}
        for name, _, _ in REPLICA_FAMILIES:
            source = OLD_NAMES.get(name, name)
            if source in self.histograms:
                texts[name] = self.histograms[source].render(name)
            elif source == "vllm:cache_config_info":
                texts[name] = f"{name}{self._cache_config} 1.0\n"
            elif isinstance(value := values[source], tuple):
                series = ((self._labels(**{value[0]: key}), count) for key, count in value[1].items())
                texts[name] = "".join(f"{name}{labelled} {float(count)}\n" for labelled, count in series)
            else:
                texts[name] = f"{name}{self._labels()} {float(value)}\n"
        return texts

    def _gauges(self, status: ReplicaStatus, engine: Status) -> dict[str, Value]:
        level = engine.sleep_level
        deferred = 0 if status.state == engine.state == "serving" else status.waiting
        reasons = {"capacity": status.waiting - deferred, "deferred": deferred}
        return {
            "vllm:num_requests_running": status.running,
            "vllm:num_requests_waiting": status.waiting,
            "vllm:num_requests_waiting_by_reason": ("reason", reasons),
            "vllm:kv_cache_usage_perc": status.cache_usage,
            "vllm:engine_sleep_state": (
                "sleep_state",
                {"awake": level is None, "weights_offloaded": level == 1, "discard_all": level == 2},
            ),
            "ninelives:replica_up": status.state == "serving",
        }

    def _counters(self, status: ReplicaStatus) -> dict[str, Value]:
        sources = {
            "local_compute": self.prompt_tokens - self.cached_tokens,
            "local_cache_hit": self.cached_tokens,
            "external_kv_transfer": 0,
        }
        return {
            "vllm:prompt_tokens_total": self.prompt_tokens,
            "vllm:prompt_tokens_by_source_total": ("source", sources),
            "vllm:prompt_tokens_cached_total": self.cached_tokens,
            "vllm:generation_tokens_total": self.output_tokens,
            "vllm:request_success_total": ("finished_reason", self.finish_reasons),
            "vllm:num_preemptions_total": self.preempted,
            "vllm:prefix_cache_queries_total": self.prompt_tokens if self._is_caching else 0,
            "vllm:prefix_cache_hits_total": self.cached_tokens,
            "vllm:spec_decode_num_drafts_total": self.drafts,
            "vllm:spec_decode_num_draft_tokens_total": self.draft_tokens,
            "vllm:spec_decode_num_accepted_tokens_total": self.accepted.total(),
            "vllm:spec_decode_num_accepted_tokens_per_pos_total": ("position", self.accepted),
            "ninelives:spans_encoded_total": self.spans_encoded,
            "ninelives:encoder_cache_hits_total": self.encoder_cache_hits,
            "ninelives:faults_total": ("cause", self.faults),
            "ninelives:worker_restarts_total": status.worker_restarts,
            "ninelives:core_restarts_total": status.core_restarts,
            "ninelives:requests_resumed_total": self.resumed,
            "ninelives:requests_quarantined_total": self.quarantined,
        }


class _TenantMetrics:
    def __init__(self, tenant: str) -> None:
        self.requests = self.prompt_tokens = self.output_tokens = 0
        self.labels = labels(tenant=tenant)
        self._kinds = [labels(tenant=tenant, kind=kind) for kind in ("prompt", "output")]

    def token_lines(self, name: str) -> str:
        return (
            f"{name}{self._kinds[0]} {self.prompt_tokens}.0\n{name}{self._kinds[1]} {self.output_tokens}.0\n"
        )


class Metrics:
    def __init__(self, deployment: Deployment) -> None:
        self.replicas: list[ReplicaMetrics] = []
        self._deployment = deployment
        self._tenants: dict[str, _TenantMetrics] = {}
        self.add_replicas(deployment.settings.data_parallel_size)

    def add_replicas(self, count: int) -> None:
        """Have figures for at least so many. Those of one that has left go on if it comes back."""
        self.replicas += (ReplicaMetrics(self._deployment, one) for one in range(len(self.replicas), count))

    def tenant(self, name: str) -> _TenantMetrics:
        """A tenant's figures. Its series begin at 0 with its first use."""
        if name not in self._tenants and len(self._tenants) >= MAX_TENANTS:
            name = OTHER_TENANTS
        return self._tenants.get(name) or self._tenants.setdefault(name, _TenantMetrics(name))

    def record_progress(self, progress: Progress) -> None:
        figures = self.replicas[progress.replica]
        figures.prompt_tokens += progress.prompt_tokens
        figures.cached_tokens += progress.cached_tokens
        figures.output_tokens += progress.output_tokens
        figures.prefilled_tokens += progress.prefilled_tokens
        figures.preempted += progress.preempted
        figures.resumed += progress.resumed
        for drafted, accepted in progress.drafts:
            figures.drafts += 1
            figures.draft_tokens += drafted
            for position in range(accepted):
                figures.accepted[str(position)] += 1
        figures.histograms["vllm:time_to_first_token_seconds"].observe(*progress.ttfts_s)
        figures.histograms["vllm:inter_token_latency_seconds"].observe(*progress.inter_token_latencies_s)
        if tokens := progress.prompt_tokens - progress.cached_tokens + progress.output_tokens:
            figures.histograms["vllm:iteration_tokens_total"].observe(tokens)

    def record_spans(self, spans: SpansEncoded) -> None:
        figures = self.replicas[spans.replica]
        figures.spans_encoded += spans.encoded
        figures.encoder_cache_hits += spans.cache_hits

    def record_end(self, ended: Ended) -> None:
        figures = self.replicas[ended.replica]
        figures.finish_reasons[ended.reason] += 1
        tenant = self.tenant(ended.arrived.tenant)
        tenant.requests += 1
        tenant.prompt_tokens += ended.arrived.prompt_tokens
        tenant.output_tokens += ended.output_tokens
        figures.observe(
            {
                "request_time_per_output_token_seconds": ended.decode_s / max(ended.output_tokens - 1, 1),
                "e2e_request_latency_seconds": ended.queued_s + ended.prefill_s + ended.decode_s,
                "request_queue_time_seconds": ended.queued_s,
                "request_inference_time_seconds": ended.prefill_s + ended.decode_s,
                "request_prefill_time_seconds": ended.prefill_s,
                "request_decode_time_seconds": ended.decode_s,
                "request_prompt_tokens": ended.arrived.prompt_tokens,
                "request_generation_tokens": ended.output_tokens,
                "request_params_max_tokens": ended.arrived.max_tokens,
                "request_prefill_kv_computed_tokens": ended.arrived.prompt_tokens - ended.cached_tokens,
            }
        )

    def record_choices(self, choices: Sequence[Ended]) -> None:
        """All the choices of one prompt have ended."""
        longest = max(choice.output_tokens for choice in choices)
        self.replicas[choices[-1].replica].observe(
            {"request_params_n": len(choices), "request_max_num_generation_tokens": longest}
        )

    def record_incident(self, incident: Incident) -> None:
        figures = self.replicas[incident.replica]
        figures.faults[incident.cause] += 1
        if incident.recovery_s:
            figures.histograms["ninelives:recovery_seconds"].observe(incident.recovery_s)

    def render(self, status: Status, tenants: Container[str] | None) -> str:
        replicas = [self.replicas[one.replica].render(one, status) for one in status.replicas]
        texts = [family.render(texts[family.name] for texts in replicas) for family in REPLICA_FAMILIES]
        return "".join(texts) + _render_weights(status) + self._render_host(status, tenants)

    def _render_host(self, status: Status, shown: Container[str] | None) -> str:
        memory = status.host_memory
        held, requests, tokens = families.TENANT_MEMORY, families.TENANT_REQUESTS, families.TENANT_TOKENS
        sizes = Counter[_TenantMetrics]()
        for name, size_bytes in memory.by_tenant.items():
            sizes[self.tenant(name)] += size_bytes
        tenants = [one for name, one in self._tenants.items() if shown is None or name in shown]
        return (
            families.BUDGET.render_one(memory.budget_bytes)
            + families.USED.render_one(memory.used_bytes)
            + families.REFUSALS.render_one(memory.refusals)
            + held.render(f"{held.name}{one.labels} {sizes[one]}.0\n" for one in tenants)
            + requests.render(f"{requests.name}{one.labels} {one.requests}.0\n" for one in tenants)
            + tokens.render(one.token_lines(tokens.name) for one in tenants)
        )


def _render_weights(status: Status) -> str:
    return (
        families.WEIGHTS.render_by("weight_version", {status.weight_version: 1})
        + families.UPDATES.render_by("outcome", status.weight_updates)
        + families.PAUSED.render_one(int(status.is_paused))
    )
