"""The server's life: listen, load, serve, drain, stop."""

import asyncio
import gc
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from typing import cast

import anyio
from aiohttp import web

from ninelives import Engine, EngineFailed
from ninelives.config.server_settings import ServerSettings
from ninelives.http.addresses import is_loopback, open_sockets, warn_if_exposed, with_environment
from ninelives.http.app import make_app
from ninelives.http.connections import Listener
from ninelives.http.heap import return_freed_memory
from ninelives.http.service import Service
from ninelives.http.tls import make_context
from ninelives.observe.log import log, server_log

# The young generations stay small, so that collecting them takes less than a step. The old one is seldom
# collected, since a call makes hundreds of objects and leaves only a few in cycles.
GC_THRESHOLDS = (700, 0, 300)
# Beside a busy thread, the event loop waits this long for the GIL after each system call.
SWITCH_INTERVAL_S = 0.0005
DRAIN_POLL_S = 0.1
HANDLER_SHUTDOWN_S = 2.0  # for the handlers to send their errors, once the engine has ended


async def serve(
    opening: AbstractAsyncContextManager[Engine], settings: ServerSettings, max_connections: int
) -> int | None:
    """Serve until SIGTERM, SIGINT or SIGHUP. If that comes before the model is ready, return its number.

    Raises StartupError, or EngineFailed if the engine gives up.
    """
    service = Service(with_environment(settings))
    async with listening(service, max_connections) as url:  # first, so that a taken port is told at once
        with anyio.CancelScope() as scope:
            received = stop_on_signals(service, scope)
            async with opening as engine:
                service.loaded = engine
                tune_process(engine)
                server_log.info("Application startup complete.", url=url, max_model_len=engine.max_model_len)
                raise EngineFailed(await engine.wait_failed())
        return None if service.loaded else received[0]


def tune_process(engine: Engine) -> None:
    """Tune the garbage collector, the GIL and malloc for a process that only feeds this engine."""
    gc.freeze()  # a full collection over the imported libraries would stall every stream
    gc.set_threshold(*GC_THRESHOLDS)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    return_freed_memory(engine.memory_budget)


def _listen(listener: Listener, service: Service) -> str:
    settings, tls = service.settings, make_context(service.settings)
    sockets = open_sockets(settings)
    for one in sockets:
        listener.listen(one, tls)
    hosts = [] if settings.uds else [one.getsockname()[0] for one in sockets]
    service.checks_host &= bool(hosts) and all(map(is_loopback, hosts))
    warn_if_exposed(hosts, settings)
    url = f"unix:{settings.uds}"
    if hosts:
        host, port = sockets[0].getsockname()[:2]
        scheme, name = "https" if tls else "http", f"[{host}]" if ":" in host else host
        url = f"{scheme}://{name}:{port}"
    server_log.info("listening", url=url)
    return url


@asynccontextmanager
async def listening(
    service: Service, max_connections: int, app: web.Application | None = None
) -> AsyncIterator[str]:
    """Answer calls until the block ends. Yields the URL. Raises StartupError."""
    runner = web.AppRunner(
        make_app(service) if app is None else app,
        handler_cancellation=True,  # a disconnect frees its request, streamed or not
        shutdown_timeout=HANDLER_SHUTDOWN_S,
    )
    await runner.setup()
    try:
        with closing(Listener(service, cast(web.Server, runner.server), max_connections)) as listener:
            try:
                yield _listen(listener, service)
            finally:
                with anyio.move_on_after(HANDLER_SHUTDOWN_S):
                    await service.idle.wait()
    finally:
        await runner.cleanup()


async def _drained(service: Service) -> None:
    """Wait for the open calls, unless the engine is paused, when they would only wait out the timeout."""
    while service.calls and not service.is_halted:
        with anyio.move_on_after(DRAIN_POLL_S):
            await service.idle.wait()


def stop_on_signals(service: Service, scope: anyio.CancelScope) -> list[int]:
    """The first signal drains, up to the timeout. A second one, or one during loading, stops at once.

    The list that is returned gets the first signal's number.
    """
    received: list[int] = []
    loop = asyncio.get_running_loop()
    waiters: list[asyncio.Task[object]] = []  # the loop holds tasks only weakly

    def stop(number: int) -> None:
        if not received:
            received.append(number)
        if service.is_draining and number == signal.SIGHUP:  # a terminal and its shell each send one
            return
        if service.is_draining or service.is_loading:
            scope.cancel()
            return
        service.draining.set()
        log.info("draining", signal=signal.Signals(number).name, timeout_s=service.settings.shutdown_timeout)
        scope.deadline = loop.time() + service.settings.shutdown_timeout
        waiters.append(loop.create_task(_drained(service)))
        waiters[0].add_done_callback(lambda _: scope.cancel())

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop, number)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        loop.add_signal_handler(signal.SIGHUP, stop, signal.SIGHUP)
    return received
