"""Lets the pages of the allowed origins call the server. With none allowed, none of this is installed."""

import re

from aiohttp import web
from aiohttp.typedefs import Handler

from ninelives import StartupError
from ninelives.http.errors import HttpError
from ninelives.http.service import SERVICE

PREFLIGHT_KEPT_S = 600

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+|null", re.ASCII | re.IGNORECASE)
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_ALWAYS_ALLOWED_HEADERS = ("accept", "accept-language", "content-language", "content-type")


def install(app: web.Application) -> None:
    settings = app[SERVICE].settings
    for origin in settings.allowed_origins:
        if origin != "*" and not _ORIGIN.fullmatch(origin.rstrip("/")):
            raise StartupError(f"--allowed-origins cannot hold {origin!r}; write https://example.com, or *.")
    if settings.allowed_origins:
        app.middlewares.append(_answer_preflight)
        app.on_response_prepare.append(_add_headers)


def _allowed_origin(request: web.Request) -> str | None:
    origin, listed = request.headers.get("Origin", ""), request.app[SERVICE].settings.allowed_origins
    is_listed = _permits(tuple(one.rstrip("/") for one in listed), origin)
    return origin if is_listed and _ORIGIN.fullmatch(origin) else None


def _permits(listed: tuple[str, ...], value: str) -> bool:
    return not listed or "*" in listed or value.lower() in map(str.lower, listed)


@web.middleware
async def _answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
    method = request.headers.get("Access-Control-Request-Method")
    if request.method != "OPTIONS" or method is None:
        return await handler(request)
    settings = request.app[SERVICE].settings
    names = request.headers.get("Access-Control-Request-Headers", "").replace(",", " ").split()
    headers = settings.allowed_headers and settings.allowed_headers + _ALWAYS_ALLOWED_HEADERS
    for what, is_allowed in (
        ("origins", _allowed_origin(request)),
        ("methods", _TOKEN.fullmatch(method) and _permits(settings.allowed_methods, method)),
        ("headers", all(_TOKEN.fullmatch(name) and _permits(headers, name) for name in names)),
    ):
        if not is_allowed:
            raise HttpError(
                400, "BadRequestError", f"The server's --allowed-{what} does not allow this call."
            )
    granted = {
        "Access-Control-Allow-Methods": method,
        "Access-Control-Allow-Headers": ", ".join(names),
        "Access-Control-Max-Age": str(PREFLIGHT_KEPT_S),
    }
    return web.Response(headers=granted)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.add("Vary", "Origin")
    if origin := _allowed_origin(request):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After, x-should-retry"
        if request.app[SERVICE].settings.allow_credentials:
            response.headers["Access-Control-Allow-Credentials"] = "true"
