"""The application, and what stands before every route: the access log, the error boundary, CORS, the key."""

import re

from aiohttp import web
from aiohttp.typedefs import Handler

from ninelives import StartupError
from ninelives.http import access, cors
from ninelives.http.errors import translate
from ninelives.http.keys import TENANT
from ninelives.http.routes import OPEN_PATHS, install
from ninelives.http.service import SERVICE, Service, route_of


def make_app(service: Service) -> web.Application:
    """Raises StartupError for settings that cannot work."""
    app = web.Application()
    app[SERVICE] = service
    access.install(app)
    app.middlewares.append(_close_when_draining)
    app.middlewares.append(_handle_errors)
    cors.install(app)  # before the key, which a preflight never carries
    app.middlewares.append(_require_key)
    app.middlewares.append(_limit_arrivals)
    install(app)
    if root := service.root_path:
        _mount_again(app, root)
    return app


def _mount_again(app: web.Application, root: str) -> None:
    """Some proxies strip their prefix and some pass it on."""
    routes = [
        (one.method, one.resource.canonical, one.handler) for one in app.router.routes() if one.resource
    ]
    paths = {path for _, path, _ in routes}
    if not re.fullmatch(r"(/[\w~-][\w.~-]*)+", root, re.ASCII) or any(root + path in paths for path in paths):
        raise StartupError(f"--root-path cannot be {root!r}; use a plain path of its own, such as /llm.")
    for method, path, handler in routes:
        resource = app.router.add_route(method, root + path, handler).resource
        app[SERVICE].mounted[resource] = path


@web.middleware
async def _close_when_draining(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A balancer picks a server for each connection, so a retry on this one would only be refused again."""
    response = await handler(request)
    if request.app[SERVICE].is_draining:
        response.force_close()
    return response


@web.middleware
async def _handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ConnectionError:
        return web.Response(status=access.CLIENT_GONE)
    except Exception as error:
        return translate(error).response()


@web.middleware
async def _require_key(request: web.Request, handler: Handler) -> web.StreamResponse:
    tenant = request.app[SERVICE].keys.tenant_of(request)
    if tenant is not None:
        request[TENANT] = tenant
    elif route_of(request) not in OPEN_PATHS:
        challenge = {"WWW-Authenticate": "Bearer"}
        return web.json_response({"error": "Unauthorized"}, status=401, headers=challenge)
    return await handler(request)


@web.middleware
async def _limit_arrivals(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.method == "POST":  # health probes do not queue
        await request.app[SERVICE].arrivals.wait()
    return await handler(request)
