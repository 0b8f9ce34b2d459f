"""One real server, set up as an operator would: a config file, TLS, a key, a prefix, logs and traces."""

import asyncio
import os
import signal
import ssl
from importlib.metadata import version
from types import SimpleNamespace

import aiohttp
import pytest

from tests.http.certificates import make_certificate
from tests.observe.collectors import PROTOCOL, TRACE_ID, TRACEPARENT, attributes, run_collector
from tests.observe.scraping import samples, scrape
from tests.support.engines import until
from tests.support.servers import run_server

KEY = "hunter2"
CALL = {"prompt": "swordfish", "max_tokens": 4, "ignore_eos": True}
CONFIG = """\ufeffserved_model_name: [first, second]\r
root-path: /llm\r
enable-log-requests: true\r
allowed-origins: ["*"]\r
disable-access-log-for-endpoints: /v1/models,/other\r
swap-space: 4\r
"""


@pytest.fixture(scope="module")
def site(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    certificate, key = make_certificate(folder, "server")
    (folder / "serve.yaml").write_bytes(CONFIG.encode())
    (folder / "shared").mkdir()
    environment = {
        "VLLM_API_KEY": KEY,
        "VLLM_PORT": "tcp://vllm:8000",
        "PROMETHEUS_MULTIPROC_DIR": str(folder / "shared"),
        PROTOCOL: "http/protobuf",
        "OTEL_BSP_SCHEDULE_DELAY": "10",
    }
    flags = ["--config", folder / "serve.yaml", "--ssl-certfile", certificate, "--ssl-keyfile", key]
    with run_collector("http/protobuf") as collector:
        flags += ["--no-warm-spare", "--host", "127.0.0.1", "--otlp-traces-endpoint", collector.endpoint]
        with run_server(tiny, *flags, calm=False, wait=False, env=os.environ | environment) as server:
            server.wait_for(lambda: "Application startup complete." in server.log())
            tls = ssl.create_default_context(cafile=certificate)
            yield SimpleNamespace(server=server, collector=collector, tls=tls, folder=folder)


@pytest.fixture
def connect(site):
    def session():
        connector = aiohttp.TCPConnector(ssl=site.tls)
        return aiohttp.ClientSession(site.server.url, connector=connector, headers={"x-api-key": KEY})

    return session


async def fetch(session, path, method="GET", **options):
    async with session.request(method, path, **options) as reply:
        is_json = reply.content_type == "application/json"
        return reply.status, await (reply.json() if is_json else reply.text())


async def test_the_server_speaks_only_tls_and_wants_the_key(site, connect):
    assert site.server.url.startswith("https://127.0.0.1:")
    async with connect() as session:
        assert (await fetch(session, "/engine", headers={"x-api-key": "other"}))[0] == 401
    async with aiohttp.ClientSession() as plain:
        with pytest.raises(aiohttp.ClientError):
            await fetch(plain, site.server.url.replace("https", "http") + "/health")


@pytest.mark.parametrize("root", ["", "/llm"])
async def test_the_operators_routes_answer(connect, tiny, root):
    async with connect() as session:
        assert (
            await fetch(session, f"{root}/ping") == await fetch(session, f"{root}/ping", "POST") == (200, "")
        )
        assert await fetch(session, f"{root}/version") == (200, {"version": version("ninelives")})
        assert await fetch(session, f"{root}/is_scaling_elastic_ep", "POST") == (
            200,
            {"is_scaling_elastic_ep": False},
        )
        status, refusal = await fetch(
            session, f"{root}/scale_elastic_ep", "POST", json={"new_data_parallel_size": 2}
        )
        assert status == 403 and "--admin-key" in refusal["error"]["message"]
        model_cards = (await fetch(session, f"{root}/v1/models"))[1]["data"]
    assert [
        (model_card["id"], model_card["root"], model_card["max_model_len"]) for model_card in model_cards
    ] == [(name, str(tiny), 512) for name in ("first", "second")]
    assert model_cards[0]["permission"][0]["allow_sampling"]


async def test_scrapes_and_loads_are_answered_while_the_worker_is_frozen(connect):
    async with connect() as session:
        pid = (await fetch(session, "/engine"))[1]["workers"][0]["pid"]
        os.kill(pid, signal.SIGSTOP)
        try:
            call = asyncio.create_task(fetch(session, "/v1/completions", "POST", json=CALL | {"n": 3}))
            async with asyncio.timeout(60):
                while await fetch(session, "/get_load") != (200, {"load": 3}):
                    await asyncio.sleep(0.01)
            assert await fetch(session, "/load") == (200, {"server_load": 1})
            scraped = scrape((await fetch(session, "/metrics"))[1])
            assert scraped["vllm:num_requests_running"] + scraped["vllm:num_requests_waiting"] == 3
        finally:
            os.kill(pid, signal.SIGCONT)
        assert (await call)[0] == 200
        assert await fetch(session, "/load") == (200, {"server_load": 0})


async def test_calls_are_counted_by_route_and_never_by_what_a_client_chose(site, connect):
    async def counts():
        series = samples((await fetch(session, "/metrics"))[1])
        return {tuple(one.labels.values()): one.value for one in series if one.name == "http_requests_total"}

    async with connect() as session:
        before = await counts()
        await fetch(session, "/llm/v1/completions", "POST", json=CALL | {"stream": True})
        await fetch(session, "/v1/completions", "POST", json=CALL | {"n": 0})
        await fetch(session, "/engine", headers={"x-api-key": "other"})
        await fetch(session, "/a")
        await fetch(session, "/b")
        await fetch(session, "/health", "PROPFIND")
        after = await counts()
    assert {key: count - before.get(key, 0) for key, count in after.items() if count != before.get(key)} == {
        ("/v1/completions", "POST", "2xx"): 1,
        ("/v1/completions", "POST", "4xx"): 1,
        ("/engine", "GET", "4xx"): 1,
        ("none", "GET", "4xx"): 2,
        ("none", "OTHER", "4xx"): 1,
    }
    assert not list((site.folder / "shared").iterdir())


async def test_one_id_ties_a_call_to_its_log_lines_and_its_span(site, connect):
    mine = 'mine", "event": "forged'
    headers = {"X-Request-Id": mine, "traceparent": TRACEPARENT, "Origin": "https://app.example"}
    headers["tracestate"] = f"Broken={CALL['prompt']}"
    async with connect() as session:
        await fetch(session, "/v1/models")
        await fetch(session, f"/%0A%7B%22event%22:%22forged%22%7D?key={KEY}")
        async with session.post("/v1/completions", json=CALL | {"stream": True}, headers=headers) as reply:
            assert reply.headers["Access-Control-Allow-Origin"] == "https://app.example"
            await reply.read()
        await fetch(session, "/v1/completions", "POST", json=CALL | {"request_id": "in the body"})

    def lines(mine=mine):
        return [event for event in site.server.events() if event.get("request_id") == mine]

    await until(
        lambda: len(lines()) == 3 and any(span.trace_id.hex() == TRACE_ID for span in site.collector.spans)
    )
    assert [event["event"] for event in lines()] == ["request arrived", "request ended", "call"]
    await until(lambda: len(lines("in the body")) == 3)
    assert (lines()[2]["path"], lines()[2]["status"]) == ("/v1/completions", 200)
    assert mine in [attributes(span)["gen_ai.request.id"] for span in site.collector.spans]
    log, events = site.server.log(), site.server.events()
    assert len(events) == len(log.splitlines())
    assert (KEY in log, CALL["prompt"] in log) == (False, False)
    unlogged = ("/v1/models", "/metrics", "/engine")
    assert {event["status"] for event in events if event.get("path") in unlogged} <= {401}
    assert [event["event"].split()[0] for event in events if event["level"] != "info"] == ["--swap-space"]


def test_a_hanging_collector_holds_up_neither_calls_nor_the_exit(tiny):
    environment = {PROTOCOL: "grpc", "OTEL_BSP_SCHEDULE_DELAY": "1", "OTEL_EXPORTER_OTLP_TIMEOUT": "1000"}
    with run_collector("grpc") as collector:
        collector.may_answer.clear()
        flags = ("--otlp-traces-endpoint", collector.endpoint)
        with run_server(tiny, *flags, env=os.environ | environment) as server:

            async def call():
                async with aiohttp.ClientSession(server.url) as session:
                    return (await fetch(session, "/v1/completions", "POST", json=CALL))[0]

            assert asyncio.run(call()) == 200
            server.wait_for(collector.is_called.is_set)
            assert asyncio.run(call()) == 200
            server.process.terminate()
            assert server.process.wait(25) == 0  # the library alone would wait for 30 s
            assert not collector.spans
