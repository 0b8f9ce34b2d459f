"""The router's life: listen, watch the servers, drain, stop."""

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from ninelives.config.server_settings import ServerSettings
from ninelives.http.addresses import with_environment
from ninelives.http.app import make_app
from ninelives.http.heap import return_freed_memory
from ninelives.http.server import listening, stop_on_signals
from ninelives.observe.log import server_log
from ninelives.router.routes import install
from ninelives.router.service import ROUTER, Router, RouterSettings


async def route(settings: ServerSettings, router_settings: RouterSettings, max_connections: int) -> None:
    """Route until SIGTERM, SIGINT or SIGHUP, and then drain as a server does. Raises StartupError."""
    router = Router(with_environment(settings), router_settings)
    async with routing(router, max_connections) as (url, watching):
        with anyio.CancelScope() as scope:
            stop_on_signals(router, scope)
            gc.freeze()  # the rest of the heap is small, so the collector may run as often as usual
            return_freed_memory(router.budget)
            server_log.info("Application startup complete.", url=url)
            await asyncio.shield(watching)  # only a bug ends it


@asynccontextmanager
async def routing(router: Router, max_connections: int) -> AsyncIterator[tuple[str, asyncio.Task[None]]]:
    """Pass calls on until the block ends. Yields the URL, and the task that watches the servers."""
    app = make_app(router, install)
    app[ROUTER] = router
    async with listening(router, max_connections, app) as url:
        watching = asyncio.create_task(router.servers.run())
        try:
            yield url, watching
        finally:
            watching.cancel()
            router.stop_calls()
            await asyncio.wait([watching])
