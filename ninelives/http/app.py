"""The routes, and what stands before them all: the error boundary and the API key."""

import hmac

from aiohttp import web
from aiohttp.typedefs import Handler

from ninelives.http.errors import translate
from ninelives.http.routes import OPEN_PATHS, ROUTES
from ninelives.http.service import SERVICE, Service


def make_app(service: Service) -> web.Application:
    app = web.Application(middlewares=[_contain_errors, _require_key])
    app[SERVICE] = service
    app.add_routes(ROUTES)
    return app


@web.middleware
async def _contain_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ConnectionError:
        return web.Response(status=499)  # the client has gone, and will not see this
    except Exception as error:
        return translate(error).response()


@web.middleware
async def _require_key(request: web.Request, handler: Handler) -> web.StreamResponse:
    keys = request.app[SERVICE].settings.api_key
    if keys and request.path not in OPEN_PATHS:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        if not sum(hmac.compare_digest(_raw(one), _raw(key)) for one in offered for key in keys):
            return web.json_response({"error": "Unauthorized"}, status=401)
    return await handler(request)


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
