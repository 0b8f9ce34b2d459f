"""The cap on connections, and the deadline on every write."""

import asyncio
import os
import signal
import socket
import sys

import aiohttp
import pytest

from ninelives import StartupError
from ninelives.chaos.live.hostile_clients import Case, HostileClient, Send, raw_call
from ninelives.config.server_settings import ServerSettings
from ninelives.http.addresses import open_sockets
from ninelives.http.server import listening
from ninelives.http.service import Service
from tests.http.clients import COMPLETIONS, connect, post
from tests.http.local import KEYS, meanwhile, open_site
from tests.support.engines import open_engine, until
from tests.support.servers import run_server


async def test_pipelined_calls_that_are_never_read_are_dropped():
    async with open_site(None, write_timeout=0.05) as site:
        loop = asyncio.get_running_loop()
        with socket.create_connection(("127.0.0.1", site.port)) as client, pytest.raises(ConnectionError):
            client.setblocking(False)
            async with asyncio.timeout(60):
                while True:
                    await loop.sock_sendall(client, raw_call("/status", "") * 500)
                    await asyncio.sleep(0)
        await until(lambda: not site.service.budget.used_bytes)


async def test_a_connection_that_is_kept_is_charged_no_more_for_its_many_calls():
    async with open_site(None) as site, aiohttp.ClientSession(site.url) as session:
        sizes = set()
        for _ in range(50):
            await (await session.post("/ping", json={"pad": "x" * 100})).read()
            sizes.add(site.service.budget.used_bytes)
        assert len(sizes) == 1


async def test_at_the_cap_idle_connections_go_first_and_then_the_largest_tenants(tiny):
    stalled = raw_call(COMPLETIONS, KEYS["bob"], {"prompt": "Hi"})[:-1]
    async with open_engine(tiny) as engine, open_site(engine, max_connections=16) as site:
        client = HostileClient(site.port)
        async with meanwhile(client.run(Case("", [Send(stalled, 12, reads=False)]))):
            await until(lambda: client.endings == {"503": 4})
            async with meanwhile(client.run(Case("", [Send(b"", 50, reads=False)]))):
                await until(lambda: client.endings["closed"] >= 42)
                assert (await site.ask("", "/health"))[0] == 200
                assert (await site.ask("ann", COMPLETIONS, {"prompt": "Hi"}))[0] == 200
                await until(lambda: client.endings["503"] == 5)


@pytest.mark.slow
async def test_idle_sockets_leave_the_files_that_a_worker_needs_and_a_hang_up_drains(tiny, tmp_path):
    (tmp_path / "few_files.py").write_text(
        "import resource, runpy, signal\nresource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"  # the tests may run under nohup
        "runpy.run_module('ninelives', run_name='__main__')\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with run_server(tiny, calm=False, command=("few_files", "serve"), env=environment) as server:
        client = HostileClient(int(server.url.rpartition(":")[2]))
        async with meanwhile(client.run(Case("", [Send(b"", 300, reads=False)]))), connect(server) as http:
            await until(lambda: client.endings["closed"] > 100)
            for _ in range(2):
                os.kill(server.status()["workers"][0]["pid"], signal.SIGKILL)
                assert (await post(http, COMPLETIONS, {"prompt": "Hi"})).status == 200
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait(60) == 0
        told = [event.get("cause") or event.get("signal") for event in server.events()]
        assert list(filter(None, told)) == ["worker killed", "worker killed", "SIGHUP"]
        assert len(server.events()) == len(server.log().splitlines()) < 30


async def test_a_unix_socket_is_served_and_replaced_only_once_it_is_stale(tmp_path_factory):
    settings = ServerSettings(uds=str(tmp_path_factory.mktemp("uds") / "s"))
    for _ in range(2):
        async with (
            listening(Service(settings), 16),
            aiohttp.ClientSession(connector=aiohttp.UnixConnector(settings.uds)) as session,
        ):
            assert (await session.get("http://behind-a-proxy/version")).status == 200
            with pytest.raises(StartupError, match="another --uds"):
                open_sockets(settings)
