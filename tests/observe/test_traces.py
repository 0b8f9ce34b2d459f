"""Spans reach a real collector, and a broken one holds up nothing."""

import asyncio
import sys

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from ninelives import Engine, StartupError
from ninelives.messages.reports import Arrived, Ended
from ninelives.observe import traces
from ninelives.observe.traces import Tracer
from tests.observe.collectors import (
    PARENT_ID,
    PROTOCOL,
    TRACE_ID,
    TRACEPARENT,
    attributes,
    dead_endpoint,
    run_collector,
)
from tests.support.engines import open_engine, until

PROTOCOLS = ["grpc", "http/protobuf"]


def ended(label="a", reason="stop", tokens=3, **headers):
    arrived = Arrived(1, label, 0, 1, 5, 9, 1.0, 1.0, 0, tuple(headers.items()))
    return [Ended(arrived, reason, 0, tokens, queued_s=1.0, prefill_s=2.0, decode_s=4.0)]


async def test_a_request_is_one_span_under_its_callers(tiny, monkeypatch):
    monkeypatch.delenv(PROTOCOL, raising=False)
    options = {"n": 2, "max_tokens": 4, "ignore_eos": True, "temperature": 0.5, "top_p": 0.75}
    headers = {"traceparent": TRACEPARENT, "tracestate": "a=b"}
    with run_collector("grpc") as collector:
        async with open_engine(tiny, otlp_traces_endpoint=collector.endpoint) as engine:
            await engine.generate([5, 6, 7], request_id="mine", trace_headers=headers, **options)
        await until(lambda: collector.spans)

    (span,) = collector.spans
    assert (span.name, span.kind, collector.services) == ("llm_request", Span.SPAN_KIND_SERVER, {"ninelives"})
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE_ID, PARENT_ID, "a=b")
    expected = {
        "gen_ai.request.id": "mine",
        "gen_ai.request.max_tokens": 4,
        "gen_ai.request.n": 2,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 0.75,
        "gen_ai.usage.prompt_tokens": 3,
        "gen_ai.usage.completion_tokens": 8,
    }
    assert {name: attributes(span)[name] for name in expected} == expected


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_spans_carry_their_times_and_survive_what_clients_send(protocol, monkeypatch):
    monkeypatch.setenv(PROTOCOL, protocol)
    monkeypatch.setenv("OTEL_SERVICE_NAME", "named")
    with run_collector(protocol) as collector:
        tracer = Tracer(collector.endpoint)
        tracer.record(ended("unsampled", traceparent=TRACEPARENT[:-1] + "0"))
        tracer.record(ended("\ud800", traceparent="garbage"))
        tracer.record(ended("failed", "error", tokens=0))
        await tracer.close()
        await until(lambda: collector.spans)

    whole, failed = collector.spans
    assert collector.services == {"named"}
    assert (whole.parent_span_id, whole.end_time_unix_nano - whole.start_time_unix_nano) == (b"", 7 * 10**9)
    assert {name[15:]: value for name, value in attributes(whole).items() if ".latency." in name} == {
        "e2e": 7,
        "time_in_queue": 1,
        "time_to_first_token": 3,
        "time_in_model_prefill": 2,
        "time_in_model_decode": 4,
        "time_in_model_inference": 6,
    }
    assert (whole.status.code, failed.status.code) == (Status.STATUS_CODE_UNSET, Status.STATUS_CODE_ERROR)
    assert "gen_ai.latency.time_to_first_token" not in attributes(failed)


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_nothing_waits_for_a_collector_that_hangs(protocol, monkeypatch):
    monkeypatch.setenv(PROTOCOL, protocol)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "100")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setattr(traces, "FLUSH_TIMEOUT_S", 0.1)
    with run_collector(protocol) as collector:
        collector.may_answer.clear()
        tracer = Tracer(collector.endpoint)
        tracer.record(ended())
        await until(collector.is_called.is_set)
        for _ in range(3000):  # more than the queue holds
            tracer.record(ended())
        await tracer.close()
        assert not collector.spans  # the first export has still not been answered


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_shutdown_gives_a_dead_collector_no_time_at_all(protocol, monkeypatch):
    monkeypatch.setenv(PROTOCOL, protocol)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.1")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    with dead_endpoint() as endpoint:
        tracer = Tracer(endpoint)
        tracer.record(ended())
        await until(lambda: tracer._exporter.is_failing)
        tracer.record(ended())
        closing = asyncio.create_task(tracer.close())
        await asyncio.sleep(0)
        assert closing.done()


async def test_traces_that_cannot_work_are_refused_before_the_model_is_read(monkeypatch):
    async def refusal():
        with pytest.raises(StartupError) as raised:
            async with Engine.open("./absent", otlp_traces_endpoint="127.0.0.1:1"):
                pass
        return str(raised.value)

    monkeypatch.setenv(PROTOCOL, "http/json")
    assert "use grpc or http/protobuf" in await refusal()
    monkeypatch.setenv(PROTOCOL, "http/protobuf")
    assert "needs a whole URL" in await refusal()
    monkeypatch.setitem(sys.modules, "ninelives.observe.traces", None)
    assert "install ninelives[otlp]" in await refusal()
