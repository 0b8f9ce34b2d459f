"""The table of routes, and which of them need no API key."""

from aiohttp import web

from ninelives.http import operations
from ninelives.http.headers import add_request_id
from ninelives.http.openai.chat import ChatCall
from ninelives.http.openai.completions import CompletionCall

ROUTES = [
    web.post("/v1/chat/completions", ChatCall.handle),
    web.post("/v1/completions", CompletionCall.handle),
    *operations.ROUTES,
]

OPEN_PATHS = frozenset(
    {"/health", "/ready", "/ping", "/metrics", "/version", "/load", "/get_load", "/openapi.json", "/docs"}
)


def install(app: web.Application) -> None:
    app.add_routes(ROUTES)
    app.on_response_prepare.append(add_request_id)
