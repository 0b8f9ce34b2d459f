"""The aiohttp application and its middleware: log, error boundary, account, Host, CORS and API key."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from aiohttp import web
from aiohttp.typedefs import Handler

from ninelives import StartupError
from ninelives.actors.memory import Account
from ninelives.http import access, admin, cors
from ninelives.http.addresses import is_own_host
from ninelives.http.connections import Connection
from ninelives.http.errors import HttpError
from ninelives.http.keys import TENANT
from ninelives.http.outcome import CLIENT_GONE, outcome_of
from ninelives.http.routes import OPEN_PATHS, install
from ninelives.http.service import ACCOUNT, ANONYMOUS, SERVICE, Service, route_of

CALL_BYTES = 24 << 10  # a call's task, frames and stream


def make_app(
    service: Service, add_routes: Callable[[web.Application], Sequence[web.RouteDef]] = install
) -> web.Application:
    """Raises StartupError for settings that cannot work."""
    app = web.Application()
    app[SERVICE] = service
    access.install(app)
    app.middlewares.append(_close_when_draining)
    app.middlewares.append(_handle_errors)
    app.middlewares.append(_open_account)
    app.middlewares.append(_check_host)
    cors.install(app)  # before the key, which a preflight never carries
    app.middlewares.append(_require_key)
    app.middlewares.append(_limit_arrivals)
    routes = add_routes(app)
    if root := service.root_path:
        _mount_under_root(app, routes, root)
    return app


def _mount_under_root(app: web.Application, routes: Sequence[web.RouteDef], root: str) -> None:
    """Serve the routes under --root-path too, as some proxies strip their prefix and some pass it on."""
    paths = {route.path for route in routes}
    if not re.fullmatch(r"(/[\w~-][\w.~-]*)+", root, re.ASCII) or any(root + path in paths for path in paths):
        raise StartupError(f"--root-path cannot be {root!r}; use a plain path of its own, such as /llm.")
    for added in app.add_routes(web.route(one.method, root + one.path, one.handler) for one in routes):
        if added.resource:
            app[SERVICE].mounted[added.resource] = added.resource.canonical.removeprefix(root)


@web.middleware
async def _close_when_draining(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Close the connection while draining.

    A balancer picks a server for each connection, so a retry on this one would be refused again.
    """
    response = await handler(request)
    if request.app[SERVICE].is_draining:
        response.force_close()
    return response


@web.middleware
async def _handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ConnectionError:
        return web.Response(status=CLIENT_GONE)
    except Exception as error:
        return outcome_of(request).fail(error).response()


@web.middleware
async def _open_account(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Give the call its account. A health probe is charged to no tenant, so that none can crowd it out."""
    service, route = request.app[SERVICE], route_of(request)
    needs_tenant = route not in OPEN_PATHS and route not in admin.PATHS
    if needs_tenant and (tenant := service.keys.tenant_of(request)) is not None:
        request[TENANT] = tenant
    account = request[ACCOUNT] = Account(service.budget, request.get(TENANT, ANONYMOUS))
    with ExitStack() as held:
        if isinstance(request.protocol, Connection):
            held.enter_context(request.protocol.serving(request, account))
        if TENANT in request:
            held.enter_context(account.charge(CALL_BYTES))
        return await handler(request)


@web.middleware
async def _check_host(request: web.Request, handler: Handler) -> web.StreamResponse:
    service, host = request.app[SERVICE], request.headers.get("Host")
    if service.checks_host and host and not is_own_host(host, service.settings):
        message = "This server has no key, so its Host must be localhost; name others in --allowed-hosts."
        raise HttpError(403, "PermissionDeniedError", message, "Host")
    return await handler(request)


@web.middleware
async def _require_key(request: web.Request, handler: Handler) -> web.StreamResponse:
    service, route = request.app[SERVICE], route_of(request)
    if route in admin.PATHS:
        service.require_admin_key(request)
    elif TENANT not in request and route not in OPEN_PATHS:
        outcome_of(request).end(401, "The call has no API key, or a wrong one.")
        challenge = {"WWW-Authenticate": "Bearer"}
        return web.json_response({"error": "Unauthorized"}, status=401, headers=challenge)
    return await handler(request)


@web.middleware
async def _limit_arrivals(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Let only a few calls begin in each pass of the loop. A health probe waits only if it is pipelined."""
    if TENANT in request:
        await request.app[SERVICE].arrivals.wait()
    elif isinstance(request.protocol, Connection) and request.protocol.is_pipelining:
        await request.app[SERVICE].pipelined.wait()
    return await handler(request)
