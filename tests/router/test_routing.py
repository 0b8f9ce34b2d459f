"""Where the router sends a call, and the rules that it shares with a server."""

import asyncio
import gzip
import json
import socket
from functools import partial

import aiohttp
import pytest

from ninelives import StartupError
from ninelives.router import servers
from ninelives.router.servers import read_url
from tests.faults.harness import frozen
from tests.http.certificates import make_certificate
from tests.http.local import NAMED_KEYS, meanwhile, open_site
from tests.router.asking import open_sdks
from tests.router.local import SHORT, open_fleet, open_router
from tests.support.engines import open_engine, until
from tests.support.servers import free_ports


def counts(front):
    return sorted(len(wire.calls) for wire in front.wires)


async def test_calls_follow_their_prefix_or_session_until_that_server_is_much_busier(tiny):
    async with open_engine(tiny) as engine, open_fleet([engine] * 2) as front:
        for turn in range(4):
            await front.ask("", "/v1/completions", SHORT | {"prompt": "the cat " * 20 + str(turn)})
        assert counts(front) == [0, 4]
        for other in range(4):
            await front.ask("", "/v1/completions", SHORT | {"prompt": str(other) + "the cat " * 20})
        assert counts(front) == [2, 6]
        for _ in range(4):
            async with front.session.post(
                "/v1/completions", json=SHORT, headers={"X-Session-ID": "a"}
            ) as reply:
                assert reply.status == 200
        assert counts(front) in ([6, 6], [2, 10])

        for wire in front.wires:
            wire.calls.clear()
        body = SHORT | {"prompt": "the time " * 20}
        await asyncio.gather(
            *(
                front.ask("", "/v1/completions", body | {"min_tokens": 50, "max_tokens": 50})
                for _ in range(24)
            )
        )
        assert counts(front)[0] >= 6


async def test_a_server_that_others_keep_busy_gets_no_new_calls(tiny):
    async with open_engine(tiny) as engine, open_fleet([engine] * 2) as front:
        with front.wires[0].site.service.work():
            await until(lambda: front.service.servers.listed[0].load == 1)
            for _ in range(3):
                await front.ask("", "/v1/completions", SHORT)
        assert not front.wires[0].calls


async def test_any_router_finds_a_stored_response_and_waits_for_a_server_that_may_have_it(tiny):
    async with open_engine(tiny, served_model_name="m") as engine, open_fleet([engine] * 3) as front:
        urls = [str(server.address) for server in front.service.servers.listed]
        async with open_router(urls) as other, open_sdks(other.url) as sdks:
            _, first = await front.ask("", "/v1/responses", {"input": "Hello", "max_output_tokens": 3})
            for _ in range(3):
                assert await front.ask("", f"/v1/responses/{first['id']}") == (200, first)
            assert counts(front) == [0, 0, 4]
            (home,) = (wire for wire in front.wires if wire.calls)

            responses = sdks.openai.responses
            for _ in range(3):
                assert (await responses.retrieve(first["id"])).id == first["id"]
                await responses.create(
                    model="m", input="More", previous_response_id=first["id"], max_output_tokens=1
                )
            assert (await other.ask("", "/v1/responses/resp_none"))[0] == 404

            home.is_down = True
            await until(lambda: len(other.service.servers.ready) == 2)
            async with meanwhile(responses.retrieve(first["id"])) as waiting:
                await until(lambda: other.service.waiting)
                home.is_down = False
                assert (await waiting).id == first["id"]


@pytest.mark.parametrize("count", [1, 2])
async def test_a_background_response_can_be_cancelled_on_a_server_that_it_keeps_draining(tiny, count):
    async with open_engine(tiny) as engine, open_fleet([engine] * count, wait_timeout_s=5) as front:
        with frozen(engine.status().workers[0].pid):
            _, begun = await front.ask("", "/v1/responses", {"input": "Hello", "background": True})
            (home,) = (wire.site.service for wire in front.wires if wire.calls)
            home.draining.set()
            await until(lambda: len(front.service.servers.ready) == count - 1)
            path = f"/v1/responses/{begun['id']}"
            assert (await front.ask("", path))[0] == 200
            assert (await front.ask("", f"{path}/cancel", {}))[1]["status"] == "cancelled"


async def test_a_response_that_two_servers_have_stored_is_deleted_on_both(tiny):
    """The first is lost between its commit and its reply."""
    async with open_engine(tiny) as engine, open_fleet([engine] * 2) as front:
        first, second = front.wires
        first.cut_before, first.on_cut = b'{"id"', partial(setattr, first, "is_down", True)
        _, stored = await front.ask("", "/v1/responses", {"input": "Hello", "max_output_tokens": 1})
        first.is_down, path = False, f"/v1/responses/{stored['id']}"
        await until(lambda: len(front.service.servers.ready) == 2)
        assert [(await wire.site.ask("", path))[0] for wire in (first, second)] == [200, 200]
        assert (await front.ask("", path, method="DELETE"))[1]["deleted"]
        assert (await front.ask("", path))[0] == (await front.ask("", path, method="DELETE"))[0] == 404


@pytest.mark.parametrize("value", ["true", "True", "1"])
async def test_a_stream_that_is_fetched_again_waits_under_keep_alives(value):
    urls = [f"127.0.0.1:{free_ports(1)[0]}"]
    async with (
        open_router(urls, ready=0, sse_keep_alive_interval=0.01) as front,
        front.session.get(f"/v1/responses/resp_1?stream={value}") as reply,
    ):
        assert await reply.content.readexactly(14) == b": keep-alive\n\n"


async def test_the_addresses_of_a_name_are_followed(tiny, monkeypatch):
    (port,), found, resolve = free_ports(1), ["127.0.0.2"], socket.getaddrinfo

    def getaddrinfo(name, *arguments, **options):
        if name != "servers.test":
            return resolve(name, *arguments, **options)
        if isinstance(found[0], int):
            raise socket.gaierror(found[0], "no answer")
        return [one for ip in found for one in resolve(ip, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(servers, "DNS_INTERVAL_S", 0.01)
    async with (
        open_engine(tiny) as engine,
        open_site(engine, host="127.0.0.2", port=port),
        open_site(engine, host="127.0.0.3", port=port),
        open_router([f"http://servers.test:{port}"]) as front,
    ):
        for found[:], wanted in (
            (["127.0.0.2", "127.0.0.3"], ["127.0.0.2", "127.0.0.3"]),
            (["127.0.0.3"], ["127.0.0.3"]),
            ([socket.EAI_AGAIN], ["127.0.0.3"]),
            ([socket.EAI_NONAME], []),
            (["127.0.0.2"], ["127.0.0.2"]),
        ):
            await asyncio.sleep(0.05)
            await until(
                lambda wanted=wanted: [one.address.ip for one in front.service.servers.ready] == wanted
            )
            assert not wanted or (await front.ask("ann", "/v1/completions", SHORT))[0] == 200


async def test_keys_pass_through_and_only_those_that_a_server_took_are_tenants(tiny):
    async with open_engine(tiny) as engine, open_fleet([engine], {"named_api_key": NAMED_KEYS}) as front:
        for name, status in (("ann", 200), ("wrong", 401), ("", 401)):
            assert (await front.ask(name, "/v1/completions", SHORT))[0] == status
        _, stored = await front.ask("ann", "/v1/responses", {"input": "Hello", "max_output_tokens": 1})
        assert (await front.ask("bob", f"/v1/responses/{stored['id']}"))[0] == 404

        front.wires[0].site.service.loaded = None
        await until(lambda: not front.service.servers.ready)
        names = ("ann", "bob", "wrong", "made up")
        async with meanwhile(asyncio.gather(*(front.ask(name, "/v1/completions", SHORT) for name in names))):
            await until(lambda: front.service.waiting == 4)
            assert front.service.budget.by_tenant().keys() - {"(anonymous)"} == {
                "ann",
                "bob",
                "(unknown key)",
            }


async def test_waiting_calls_are_charged_and_the_largest_holder_gives_way():
    urls = [f"127.0.0.1:{free_ports(1)[0]}"]
    flags = {"budget_bytes": 16 << 20, "wait_timeout_s": 2, "named_api_key": NAMED_KEYS}
    async with open_router(urls, ready=0, **flags) as front:
        assert (await front.ask("wrong", "/v1/completions", SHORT))[0] == 401
        assert "each server" in (await front.ask("the admin key", "/pause", {}))[1]["error"]["message"]
        assert (await front.ask("ann", "/v1/completions", {"prompt": "a" * (13 << 20)}))[0] == 413
        large = [front.ask("ann", "/v1/completions", {"prompt": "a" * (2 << 20)}) for _ in range(12)]
        small, *others = await asyncio.gather(front.ask("bob", "/v1/completions", SHORT), *large)
        assert small[0] == 503 and "No server has been ready for 2 s" in small[1]["error"]["message"]
        assert sum("memory budget" in reply["error"]["message"] for _, reply in others) >= 5


async def test_a_client_can_send_no_record_and_reach_no_operators_route(tiny):
    async with open_engine(tiny) as engine, open_fleet([engine]) as front:
        headers = {
            "Ninelives-Record-Bytes": "4",
            "Content-Encoding": "gzip",
            "Content-Type": "application/json",
        }
        data = gzip.compress(json.dumps(SHORT).encode())
        async with front.session.post("/v1/completions", data=data, headers=headers) as reply:
            assert (reply.status, (await reply.json())["usage"]["completion_tokens"]) == (200, 1)
            assert not [name for name in reply.headers if "ninelives" in name.lower()]
        async with front.session.get("/v1/models", headers={"Host": "example.test"}) as reply:
            assert reply.status == 403
        for path in ("/engine", "/admin/requests", "/v1/../engine", "/v1/%2e%2e/engine"):
            assert (await front.ask("", path))[0] == 404
        for path in ("/v1/load_lora_adapter", "/v1/load%5Flora_adapter", "/update_weights", "/sleep?level=2"):
            status, refusal = await front.ask("", path, {"lora_name": "a", "lora_path": "/"})
            assert status == 404 and "each server" in refusal["error"]["message"]
        assert (await front.ask("", "/v1/models"))[0] == 200


async def test_a_client_that_reads_nothing_is_dropped_and_frees_its_request(thinker):
    body = json.dumps(
        {"prompt": "a", "max_tokens": 900, "ignore_eos": True, "logprobs": 20, "n": 64, "stream": True}
    )
    async with open_engine(thinker) as engine, open_fleet([engine], write_timeout=0.2) as front:
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.connect(("127.0.0.1", front.port))
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
            client.sendall(f"{head}Content-Type: application/json\r\n\r\n{body}".encode())
            await until(lambda: engine.status().requests["cancelled"] == 64)
            await until(lambda: not front.service.calls)


async def test_a_server_with_tls_is_used_only_if_its_certificate_is_trusted(
    tiny, tmp_path, monkeypatch, caplog
):
    certificate, key = make_certificate(tmp_path, "server")
    caplog.set_level("INFO", "ninelives")
    async with (
        open_engine(tiny) as engine,
        open_site(engine, ssl_certfile=certificate, ssl_keyfile=key) as site,
    ):
        async with open_router([site.url], ready=0) as front:
            await until(lambda: "certificate verify failed" in caplog.text)
            assert (await front.ask("", "/ready"))[0] == 503
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        async with open_router([site.url], root_path="/llm") as front:
            for path in ("/v1/completions", "/llm/v1/completions"):
                assert (await front.ask("ann", path, SHORT))[0] == 200


async def test_a_router_that_stops_refuses_new_calls_and_ends_the_rest_with_an_error():
    async with aiohttp.ClientSession() as session:
        async with open_router([f"127.0.0.1:{free_ports(1)[0]}"], ready=0) as front:
            waiting = asyncio.ensure_future(session.post(front.url + "/v1/completions", json=SHORT))
            await until(lambda: front.service.waiting)
            front.service.draining.set()
            assert "shutting down" in (await front.ask("", "/v1/completions", SHORT))[1]["error"]["message"]
        async with await waiting as reply:
            assert (reply.status, "has shut down" in await reply.text()) == (503, True)


async def test_a_call_that_one_server_is_too_busy_for_goes_to_another(tiny):
    flags = {"max_num_seqs": 1, "max_num_queued_reqs": 0}
    async with (
        open_engine(tiny, **flags) as first,
        open_engine(tiny, **flags) as second,
        open_fleet([first, second]) as front,
    ):
        with frozen(first.status().workers[0].pid):
            async with first.stream("the"):
                assert [(await front.ask("", "/v1/completions", SHORT))[0] for _ in range(2)] == [200, 200]
                assert front.wires[0].calls
                with frozen(second.status().workers[0].pid):
                    async with second.stream("the"):
                        assert (await front.ask("", "/v1/completions", SHORT))[0] == 503


@pytest.mark.parametrize(
    "url", ["ftp://a", "http://a/v1", "http://a:99999", "http://me:secret@a", "", "a..b"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(StartupError, match="is not a server's URL") as caught:
        read_url(url)
    assert "secret" not in str(caught.value)
