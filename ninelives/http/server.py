"""The server's life: listen, load, serve, drain, stop."""

import asyncio
import gc
import ipaddress
import os
import signal
import ssl
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager

import anyio
import msgspec
from aiohttp import web

from ninelives import Engine, EngineFailed, StartupError
from ninelives.config.settings import ServerSettings
from ninelives.http.app import make_app
from ninelives.http.service import Service
from ninelives.http.tls import make_context
from ninelives.observe.log import log, server_log

BACKLOG = 4096
YOUNG_OBJECTS = 10_000  # between collections; a call makes hundreds, and leaves only a few in cycles
IDLE_CONNECTION_S = 75.0
HANDLER_SHUTDOWN_S = 2.0  # for the handlers to send their errors, once the engine has ended


async def serve(opening: AbstractAsyncContextManager[Engine], settings: ServerSettings) -> int | None:
    """Serve until SIGTERM or SIGINT. If that comes before the model is ready, return its number.

    Raises StartupError, or EngineFailed if the engine gives up.
    """
    service = Service(with_environment(settings))
    runner = web.AppRunner(
        make_app(service),
        handler_cancellation=True,  # a disconnect frees its request, streamed or not
        access_log=None,
        keepalive_timeout=IDLE_CONNECTION_S,
        shutdown_timeout=HANDLER_SHUTDOWN_S,
    )
    await runner.setup()
    try:
        url = await _listen(runner, service.settings)  # before loading, so that a taken port is told at once
        with anyio.CancelScope() as scope:
            heard = _stop_on_signals(service, scope)
            async with opening as engine:
                service.loaded = engine
                gc.freeze()  # a full collection over the imported libraries would stall every stream
                gc.set_threshold(YOUNG_OBJECTS)
                server_log.info("Application startup complete.", url=url, max_model_len=engine.max_model_len)
                raise EngineFailed(await engine.wait_failed())
        return None if service.loaded else heard[0]
    finally:
        with anyio.move_on_after(HANDLER_SHUTDOWN_S):
            await service.idle.wait()
        await runner.cleanup()


def with_environment(settings: ServerSettings) -> ServerSettings:
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ  # where loopback would fail every health probe
    key = os.environ.get("VLLM_API_KEY", "").strip()  # a secret made from a file ends in a line break
    return msgspec.structs.replace(
        settings,
        host=settings.host or ("0.0.0.0" if in_pod else "127.0.0.1"),
        api_key=settings.api_key or ((key,) if key else ()),
        named_api_key=settings.named_api_key or tuple(os.environ.get("NINELIVES_NAMED_API_KEY", "").split()),
    )


async def _listen(runner: web.AppRunner, settings: ServerSettings) -> str:
    tls = make_context(settings)
    try:
        await web.TCPSite(runner, settings.host, settings.port, backlog=BACKLOG, ssl_context=tls).start()
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else getattr(error, "strerror", None) or error
        raise StartupError(
            f"Cannot listen on {settings.host} port {settings.port} ({reason}); use another --host or --port."
        ) from None
    host, port = runner.addresses[0][:2]
    warn_if_exposed([address[0] for address in runner.addresses], settings)
    url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    server_log.info("listening", url=url)
    return url


def warn_if_exposed(hosts: Iterable[str], settings: ServerSettings) -> None:
    is_guarded = settings.api_key or settings.named_api_key or settings.ssl_cert_reqs == ssl.CERT_REQUIRED
    for host in hosts:
        if not is_guarded and not ipaddress.ip_address(host).is_loopback:
            log.warning("Anyone who can reach this address can use the server; set --api-key.", host=host)


def _stop_on_signals(service: Service, scope: anyio.CancelScope) -> list[int]:
    """The first signal drains, up to the timeout. A second one, or one during loading, stops at once.

    The list that is returned gets the first signal's number.
    """
    heard: list[int] = []
    loop = asyncio.get_running_loop()
    waiters: list[asyncio.Task[object]] = []  # the loop holds tasks only weakly

    def stop(number: int) -> None:
        heard[:] = heard or [number]
        if service.is_draining or service.loaded is None:
            scope.cancel()
            return
        service.is_draining = True
        log.info("draining", timeout_s=service.settings.shutdown_timeout)
        scope.deadline = loop.time() + service.settings.shutdown_timeout
        waiters.append(loop.create_task(service.idle.wait()))
        waiters[0].add_done_callback(lambda _: scope.cancel())

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop, number)
    return heard
