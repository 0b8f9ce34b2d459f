"""One OTLP span for each request. A thread exports them from a bounded queue, so no request waits for it."""

import asyncio
import os
import threading
import time
from collections.abc import Sequence

from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ninelives.errors import StartupError
from ninelives.messages.reports import Ended

FLUSH_TIMEOUT_S = 1.0  # the most that a shutdown waits, and only for a collector that has not failed


class Tracer:
    def __init__(self, endpoint: str) -> None:
        self._exporter = _MonitoredExporter(_make_exporter(endpoint))
        named = Resource.create({SERVICE_NAME: "ninelives"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=named, shutdown_on_exit=False)
        try:
            self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        except ValueError as error:
            raise StartupError(f"The OTEL_BSP_ variables cannot be used: {error}") from None
        self._tracer = self._provider.get_tracer("ninelives")

    def record(self, choices: Sequence[Ended]) -> None:
        """All the choices of one prompt, the last of which has just ended."""
        last, now_ns = choices[-1], time.time_ns()
        e2e_s = last.queued_s + last.prefill_s + last.decode_s
        headers = {name.lower(): value for name, value in last.arrived.trace_headers}
        span = self._tracer.start_span(
            "llm_request",
            context=TraceContextTextMapPropagator().extract(headers, Context()),
            kind=SpanKind.SERVER,
            attributes=_attributes(choices, e2e_s),
            start_time=now_ns - int(e2e_s * 1e9),
        )
        if any(choice.reason == "error" for choice in choices):
            span.set_status(StatusCode.ERROR)
        span.end(now_ns)

    async def close(self) -> None:
        """The library's shutdown can block for as long as the collector hangs, so it is left to a daemon."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        due = time.monotonic() + FLUSH_TIMEOUT_S
        while flush.is_alive() and not self._exporter.is_failing and time.monotonic() < due:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        threading.Thread(target=self._exporter.shutdown, daemon=True).start()  # which ends its retries


def _attributes(choices: Sequence[Ended], e2e_s: float) -> dict[str, str | float | list[str]]:
    arrived, queued_s = choices[0].arrived, min(choice.queued_s for choice in choices)
    attributes: dict[str, str | float | list[str]] = {
        # A lone surrogate would fail the whole batch.
        "gen_ai.request.id": arrived.label.encode(errors="replace").decode() or str(arrived.request),
        "gen_ai.request.max_tokens": arrived.max_tokens,
        "gen_ai.request.n": len(choices),
        "gen_ai.request.temperature": float(arrived.temperature),
        "gen_ai.request.top_p": float(arrived.top_p),
        "gen_ai.response.finish_reasons": [choice.reason for choice in choices],
        "gen_ai.usage.prompt_tokens": arrived.prompt_tokens,
        "gen_ai.usage.completion_tokens": sum(choice.output_tokens for choice in choices),
        "gen_ai.latency.e2e": e2e_s,
        "gen_ai.latency.time_in_queue": queued_s,
        "gen_ai.latency.time_in_model_inference": e2e_s - queued_s,
    }
    if ttfts_s := [choice.queued_s + choice.prefill_s for choice in choices if choice.output_tokens]:
        attributes["gen_ai.latency.time_to_first_token"] = min(ttfts_s)
        attributes["gen_ai.latency.time_in_model_prefill"] = min(ttfts_s) - queued_s
        attributes["gen_ai.latency.time_in_model_decode"] = e2e_s - min(ttfts_s)
    return attributes


def _make_exporter(endpoint: str) -> SpanExporter:
    protocol = _variable("PROTOCOL") or "grpc"
    try:
        if protocol == "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            wants_tls = endpoint.startswith("https://") or _variable("INSECURE").lower() == "false"
            return over_grpc.OTLPSpanExporter(endpoint, insecure=not wants_tls)
        if protocol == "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            if not endpoint.startswith(("http://", "https://")):
                raise ValueError("http/protobuf needs a whole URL, such as http://collector:4318/v1/traces")
            return over_http.OTLPSpanExporter(endpoint)
    except ValueError as error:
        raise StartupError(f"--otlp-traces-endpoint cannot be used: {error}.") from None
    raise StartupError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL is {protocol!r}; use grpc or http/protobuf.")


def _variable(name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return (os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general).strip()


class _MonitoredExporter(SpanExporter):
    """Knows whether the collector is worth waiting for."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        self._has_failed = False
        self._busy_since: float | None = None
        self._shut = threading.Lock()

    @property
    def is_failing(self) -> bool:
        since = self._busy_since
        return self._has_failed or (since is not None and time.monotonic() - since > FLUSH_TIMEOUT_S)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result, self._busy_since = SpanExportResult.FAILURE, time.monotonic()
        try:
            if not self._shut.locked():
                result = self._exporter.export(spans)
        finally:
            self._has_failed, self._busy_since = result is not SpanExportResult.SUCCESS, None
        return result

    def shutdown(self) -> None:
        if self._shut.acquire(blocking=False):
            self._exporter.shutdown()
