"""The address, the key, CORS and TLS. No model is loaded here, so a call that gets through is a 503."""

import asyncio
import logging
import re
import ssl
import subprocess
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp.test_utils import TestClient, TestServer, make_mocked_request

from ninelives import StartupError
from ninelives.config.server_settings import ServerSettings
from ninelives.http.addresses import warn_if_exposed, with_environment
from ninelives.http.app import make_app
from ninelives.http.keys import Keys
from ninelives.http.service import Service
from ninelives.http.tls import make_context
from tests.http.certificates import make_certificate

# Spelled out, so that opening a route takes a change here too.
TRAINING = (
    "/update_weights",
    "/pause",
    "/resume",
    "/is_paused",
    "/sleep",
    "/wake_up",
    "/is_sleeping",
    "/reset_",
)
OPEN = {"/health", "/ready", "/ping", "/metrics", "/version", "/load", "/get_load"}
OPEN |= {"/openapi.json", "/docs", "/status"}
ORIGIN = "https://app.example"


@asynccontextmanager
async def client_of(**flags):
    settings = ServerSettings(**flags)
    server = TestServer(make_app(Service(settings)))
    await server.start_server(ssl=make_context(settings))
    async with TestClient(server) as client:
        yield client


async def status_of(client, method="GET", path="/v1/models", **options):
    async with client.request(method, path, **options) as reply:
        return reply.status


@pytest.mark.parametrize("root", ["", "/llm"])
async def test_the_key_guards_every_route_of_the_router_but_the_open_ones(root):
    async with client_of(api_key=("one", "two"), root_path=root) as client:
        routes = [(route.method, route.resource.canonical) for route in client.app.router.routes()]
        assert {("POST", "/v1/chat/completions"), ("POST", f"{root}/v1/chat/completions")} <= set(routes)
        for method, pattern in routes:
            path = re.sub(r"\{.*?\}", "x", pattern)
            own = path.removeprefix(root) if path.startswith(f"{root}/") else path
            if own.startswith(
                (*TRAINING, "/admin/", "/scale_elastic_ep", "/v1/load_lora", "/v1/unload_lora")
            ):
                async with client.request(method, path, headers={"x-api-key": "one"}) as reply:
                    assert reply.status == 403 and (method == "HEAD" or "--admin-key" in await reply.text())
                continue
            is_open = own in OPEN
            assert (await status_of(client, method, path) != 401) == is_open, (method, path)
            for headers in ({"Authorization": "bearer one"}, {"x-api-key": "two"}):
                assert await status_of(client, method, path, headers=headers) != 401, (method, path)


async def test_nothing_but_the_whole_key_gets_through():
    wrong = [{"Authorization": value} for value in ("key", "Bearer", "Bearer ke", "Bearer keys", "Basic key")]
    async with client_of(api_key=("key",)) as client:
        for headers in (*wrong, {"x-api-key": ""}, {"x-api-key": "KEY"}, {"x-api-key": "clé"}):
            async with client.get("/v1/models?api_key=key", headers=headers) as reply:
                assert (reply.status, await reply.json()) == (401, {"error": "Unauthorized"})
        for path in ("/unknown", "/health/", "/health%2F..%2Fengine", "/docs/x"):
            assert await status_of(client, path=path) == 401
        assert await status_of(client, "OPTIONS") == 401


def test_the_address_is_loopback_unless_it_is_given(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("VLLM_PORT", "tcp://vllm:8000")
    assert (with_environment(ServerSettings()).host, with_environment(ServerSettings()).port) == (
        "127.0.0.1",
        8000,
    )
    assert with_environment(ServerSettings(api_key=("key",))).host == "127.0.0.1"


@pytest.mark.parametrize("variable", ["KUBERNETES_SERVICE_HOST", "NINELIVES_IN_CONTAINER"])
def test_in_a_container_it_takes_a_key_or_an_address_to_start(monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    monkeypatch.setenv("VLLM_API_KEY", "\n")
    for flags in ({}, {"admin_key": "key"}, {"ssl_cert_reqs": 1}):
        with pytest.raises(StartupError, match=r"^[^.]*needs a key.*--host"):
            with_environment(ServerSettings(**flags))
    for flags in ({"api_key": ("key",)}, {"named_api_key": ("ann=key",)}, {"ssl_cert_reqs": 2}):
        assert with_environment(ServerSettings(**flags)).host == "0.0.0.0"
    assert with_environment(ServerSettings(host="::1")).host == "::1"


async def test_a_keyless_loopback_server_answers_only_to_its_own_names():
    own = ("localhost", "LOCALHOST.:80", "app.localhost", "127.0.0.1:1", "[::1]:8000")
    foreign = (
        "page.example",
        "localhost.page.example",
        "127.0.0.1.page.example:80",
        "[::2]",
        "proxy.example",
    )
    for flags, served in (
        ({}, own),
        ({"allowed_hosts": ("Proxy.example",)}, (*own, "proxy.example")),
        ({"allowed_hosts": ("*",)}, own + foreign),
        ({"api_key": ("key",)}, own + foreign),
    ):
        async with client_of(**flags) as client:
            for host in own + foreign:
                status = await status_of(client, path="/version", headers={"Host": host})
                assert status == (200 if host in served else 403), (flags, host)


def test_each_key_is_a_tenant_and_a_bad_one_is_refused_without_being_shown():
    keys = Keys(ServerSettings(api_key=("a=b", "c"), named_api_key=("ann=old==", "ann=new")))
    calls = (
        make_mocked_request("GET", "/", {"x-api-key": key}) for key in ("a=b", "c", "old==", "new", "b", "")
    )
    assert list(map(keys.tenant_of, calls)) == ["key-1", "key-2", "ann", "ann", None, None]
    for flags in (
        {"named_api_key": ("hunter2",)},
        {"named_api_key": ("hunter2==",)},
        {"named_api_key": ("ann=hunter2", "bob=hunter2")},
        {"api_key": ("hunter2",), "admin_key": "hunter2"},
    ):
        with pytest.raises(StartupError) as refusal:
            Keys(ServerSettings(**flags))
        assert "hunter2" not in str(refusal.value)


async def test_the_docs_show_code_as_code():
    async with client_of() as client:
        page = (await (await client.get("/docs")).text()).partition("<script")[0]
    assert "<code>max_tokens</code>." in page and "`" not in page


def test_the_key_comes_from_the_environment_unless_a_flag_gives_it(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key\n")
    assert with_environment(ServerSettings()).api_key == ("key",)
    assert with_environment(ServerSettings(api_key=("own",))).api_key == ("own",)


@pytest.mark.parametrize(
    ("hosts", "flags", "warns"),
    [
        (["127.0.0.1", "::1"], {}, False),
        (["0.0.0.0"], {}, True),
        (["::1", "192.0.2.1"], {}, True),
        (["::"], {"ssl_cert_reqs": 1}, True),
        (["::"], {"ssl_cert_reqs": 2}, False),
        (["0.0.0.0"], {"api_key": ("key",)}, False),
    ],
)
def test_an_exposed_server_with_no_key_warns(hosts, flags, warns, caplog):
    warn_if_exposed(hosts, ServerSettings(**flags))
    assert ("set --api-key" in caplog.text) == warns


async def cors_of(client, method="GET", origin=ORIGIN, **asked):
    headers = {"Origin": origin} | {f"Access-Control-Request-{name}": value for name, value in asked.items()}
    async with client.request(method, "/v1/models", headers=headers) as reply:
        prefix = "Access-Control-Allow-"
        granted = {
            name[len(prefix) :]: value for name, value in reply.headers.items() if name.startswith(prefix)
        }
        return reply.status, granted


async def test_cors_is_off_unless_it_is_asked_for():
    async with client_of() as client:
        assert await cors_of(client) == (503, {})
        assert await cors_of(client, "OPTIONS", Method="GET") == (405, {})


async def test_an_allowed_origin_passes_a_preflight_without_a_key_and_reads_errors():
    flags = {
        "allowed_origins": (ORIGIN + "/",),
        "allowed_methods": ("GET",),
        "allowed_headers": ("Authorization",),
    }
    async with client_of(api_key=("key",), **flags) as client:
        granted = {"Origin": ORIGIN, "Methods": "GET", "Headers": "authorization, content-type"}
        assert await cors_of(client, "OPTIONS", Method="GET", Headers="authorization,content-type") == (
            200,
            granted,
        )
        assert await cors_of(client) == (401, {"Origin": ORIGIN})
        assert await cors_of(client, origin=ORIGIN + ".other.example") == (401, {})
        assert await cors_of(client, "OPTIONS", "https://other.example", Method="GET") == (400, {})
        assert (await cors_of(client, "OPTIONS", Method="POST"))[0] == 400
        assert (await cors_of(client, "OPTIONS", Method="GET", Headers="x-other"))[0] == 400


async def test_any_origin_may_be_allowed_but_only_an_origin_is_echoed():
    async with client_of(allowed_origins=("*",), allow_credentials=True) as client:
        assert await cors_of(client) == (503, {"Origin": ORIGIN, "Credentials": "true"})
        assert await cors_of(client, origin="<b>é</b>") == (503, {})


@pytest.mark.parametrize(
    "flags", [{"allowed_origins": ("app.example",)}, {"root_path": "/{a}"}, {"root_path": "a b"}]
)
def test_an_origin_or_a_root_path_that_cannot_work_is_refused(flags):
    with pytest.raises(StartupError, match=next(iter(flags)).replace("_", "-")):
        make_app(Service(ServerSettings(**flags)))


async def test_a_malformed_call_is_logged_without_what_it_held(caplog):
    caplog.set_level(logging.INFO, "ninelives")
    async with client_of() as client:
        reader, writer = await asyncio.open_connection(client.host, client.port)
        writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\nAuthorization Bearer hunter2\r\n\r\n")
        assert b" 400 " in await reader.read()
        writer.close()
        await writer.wait_closed()
    assert "what is not HTTP" in caplog.text
    assert "hunter2" not in caplog.text


async def test_clients_can_be_made_to_show_a_certificate(tmp_path):
    server, known, stranger = (make_certificate(tmp_path, name) for name in ("server", "known", "stranger"))

    def context(*own):
        made = ssl.create_default_context(cafile=server[0])
        if own:
            made.load_cert_chain(*own)
        return made

    flags = {
        "ssl_certfile": server[0],
        "ssl_keyfile": server[1],
        "ssl_ca_certs": known[0],
        "ssl_cert_reqs": 2,
    }
    async with client_of(**flags) as client:
        assert await status_of(client, path="/version", ssl=context(*known)) == 200
        for refused in (context(), context(*stranger)):
            with pytest.raises(aiohttp.ClientError):
                await status_of(client, path="/version", ssl=refused)


def test_no_tls_flag_is_ignored(tmp_path, caplog):
    (certificate, key), (_, other) = make_certificate(tmp_path, "a"), make_certificate(tmp_path, "b")
    locked = str(tmp_path / "locked.key")
    subprocess.run(
        ["openssl", "pkey", "-in", key, "-out", locked, "-aes128", "-passout", "pass:word"], check=True
    )
    good = {"ssl_certfile": certificate, "ssl_keyfile": key}
    for flags, words in (
        ({"ssl_keyfile": key}, "--ssl-keyfile needs --ssl-certfile"),
        ({"ssl_cert_reqs": 2}, "--ssl-cert-reqs needs --ssl-certfile"),
        ({"ssl_certfile": ""}, "cannot be read"),
        ({"ssl_certfile": certificate}, "missing or damaged"),
        (good | {"ssl_keyfile": other}, "key values mismatch"),
        (good | {"ssl_keyfile": locked}, "encrypted"),
        (good | {"ssl_cert_reqs": 2}, "needs --ssl-ca-certs"),
        (good | {"ssl_ca_certs": key}, "--ssl-ca-certs"),
        (good | {"ssl_ciphers": "none"}, "--ssl-ciphers"),
    ):
        with pytest.raises(StartupError, match=words):
            make_context(ServerSettings(**flags))
    context = make_context(ServerSettings(**good, ssl_ca_certs=certificate, ssl_ciphers="ECDHE+CHACHA20"))
    assert all("CHACHA20" in one["name"] for one in context.get_ciphers() if one["protocol"] == "TLSv1.2")
    assert "checks no client" in caplog.text
