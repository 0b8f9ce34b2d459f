"""The real router and real listeners in the test's own process, with a wire between them that can be cut."""

import asyncio
import re
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from urllib.parse import urlsplit

import aiohttp

from ninelives.config.server_settings import ServerSettings
from ninelives.router.server import routing
from ninelives.router.servers import read_url
from ninelives.router.service import Router, RouterSettings
from tests.http.local import Site, open_site
from tests.support.engines import until

SHORT = {"prompt": "the", "max_tokens": 1}


class Wire:
    """A TCP proxy before a server. `cuts` holds, for each call to come, the bytes of its reply that pass."""

    def __init__(self, site, cuts):
        self.site = site
        self.calls = []  # the bytes that each was sent
        self.reply = b""  # the latest, as far as it has passed
        self.cut_before = None  # a text at which the next reply that has it is cut
        self.on_cut = lambda: None
        self.is_down = False  # it hangs up on whoever calls
        self.answers_probes = asyncio.Event()
        self.answers_probes.set()
        self.held_probes = 0
        self._cuts = cuts
        self._tasks = set()

    async def serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        with suppress(OSError, asyncio.IncompleteReadError):
            try:
                await self._pass(reader, writer, bytearray(await reader.readuntil(b"\r\n\r\n")))
            finally:
                writer.close()
                self._tasks.discard(asyncio.current_task())

    async def _pass(self, reader, writer, call):
        is_probe = call.startswith(b"GET /ready")
        if self.is_down:
            return
        if is_probe and not self.answers_probes.is_set():
            self.held_probes += 1
            await self.answers_probes.wait()
        call += await reader.readexactly(0 if is_probe else int(re.search(rb"Length: (\d+)", call)[1]))
        self.calls += [] if is_probe else [bytes(call)]
        room = self._cuts.pop(0) if self._cuts and not is_probe else 1 << 40
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.site.port)
        hang_up = asyncio.ensure_future(reader.read())
        hang_up.add_done_callback(lambda done: (done.cancelled() or done.exception(), to_server.close()))
        try:
            to_server.write(call)
            passed = bytearray()
            self.reply = self.reply if is_probe else passed
            while data := await from_server.read(room - len(passed)):
                passed += data
                if self.cut_before and (end := passed.find(self.cut_before)) >= 0:
                    writer.write(data[: max(0, end - len(passed) + len(data))])
                    self.cut_before = None
                    self.on_cut()
                    return
                writer.write(data)
                await writer.drain()
        finally:
            hang_up.cancel()
            to_server.close()


class Front(Site):
    """`service` is the router."""

    async def metric(self, name):
        text = (await self.ask("", "/metrics"))[1]
        return sum(map(float, re.findall(rf"(?m)^ninelives:router_{re.escape(name)}\S* (\S+)$", text)))


@asynccontextmanager
async def open_router(urls, *, budget_bytes=256 << 20, wait_timeout_s=60, ready=None, **settings):
    own = RouterSettings(
        targets=[*map(read_url, urls)],
        budget_bytes=budget_bytes,
        wait_timeout_s=wait_timeout_s,
        server_timeout_s=60,
    )
    router = Router(ServerSettings(host="127.0.0.1", port=0, **settings), own)
    async with (
        routing(router, 400) as (url, _),
        aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(force_close=True)) as session,
    ):
        await until(lambda: len(router.servers.ready) == (len(urls) if ready is None else ready))
        yield Front(router, url, session)
    await until(lambda: router.budget.used_bytes == 0)


@asynccontextmanager
async def open_fleet(engines, server=None, **router):
    """A server on each engine. The front has their `wires`, and the `cuts` that those share."""
    async with AsyncExitStack() as stack:
        cuts, wires, urls = [], [], []
        for engine in engines:
            site = await stack.enter_async_context(
                open_site(engine, **{"named_api_key": (), "state_dir": "none"} | (server or {}))
            )
            wires.append(wire := Wire(site, cuts))
            proxy = await stack.enter_async_context(await asyncio.start_server(wire.serve, "127.0.0.1", 0))
            stack.push_async_callback(until, lambda wire=wire: not wire._tasks)
            urls.append(f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        front = await stack.enter_async_context(open_router(urls, **router))
        front.wires, front.cuts = wires, cuts
        try:
            yield front
        finally:
            for wire in wires:
                wire.answers_probes.set()


def port_of(url):
    return urlsplit(url).port
