"""The table of routes, and which of them need no API key."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from aiohttp import web

from ninelives import InvalidRequest
from ninelives.http import admin, openapi, operations, relay
from ninelives.http.anthropic import messages
from ninelives.http.endpoint import Answer, Call, Endpoint, serve
from ninelives.http.errors import HttpError
from ninelives.http.fields import Json
from ninelives.http.headers import add_request_id
from ninelives.http.openai import chat, completions, generate, models, pooling, tokens
from ninelives.http.replies import send_json
from ninelives.http.responses import routes as responses
from ninelives.http.responses.lifetime import keep_store
from ninelives.http.service import SERVICE

OPEN_PATHS = frozenset(
    {"/health", "/ready", "/ping", "/metrics", "/version", "/load", "/get_load"}
    | {"/openapi.json", "/docs", "/status"}
)
ENDPOINTS: Mapping[str, Endpoint[Any]] = {
    "/v1/chat/completions": chat.chat,
    "/v1/completions": completions.complete,
    "/v1/responses": responses.create,
    "/v1/responses/input_tokens": responses.count_tokens,
    "/v1/messages": messages.create,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/v1/embeddings": pooling.embed,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), pooling.rerank),
    **dict.fromkeys(("/v1/score", "/score"), pooling.score),
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
    "/v1/chat/completions/render": generate.render_chat,
    "/v1/completions/render": generate.render_completion,
    "/inference/v1/generate": generate.generate,
}
INVOKED: Mapping[str, Endpoint[Any]] = {  # by the field that marks a body as theirs
    "messages": chat.chat,
    "prompt": completions.complete,
    "input": responses.create,
    "token_ids": generate.generate,
}


async def invoke(request: web.Request) -> web.StreamResponse:
    """SageMaker's one route: a chat, a completion, a response or token ids, by the body's shape."""

    async def begin(call: Call, fields: Json) -> Answer:
        for field, endpoint in INVOKED.items():
            if field in fields:
                return await endpoint.open(call, fields)
        raise InvalidRequest(f"The body needs one of the fields {', '.join(INVOKED)}.", "body")

    return await serve(request, begin)


async def schema(request: web.Request) -> web.StreamResponse:
    """This API in OpenAPI 3.1."""
    return await send_json(request, _api_docs().json)


async def docs(request: web.Request) -> web.Response:
    """A page to read and try this API. It loads nothing from elsewhere."""
    return _api_docs().page.response()


async def oauth2_redirect(request: web.Request) -> web.Response:
    raise HttpError(501, "NotImplementedError", "There is no OAuth2 here; /docs takes the API key itself.")


DOCS_ROUTES = [
    web.get("/openapi.json", schema),
    web.get("/docs", docs),
    web.get("/redoc", docs),
    web.get("/docs/oauth2-redirect", oauth2_redirect),
]
ROUTES = [
    *(web.post(path, endpoint.handle) for path, endpoint in ENDPOINTS.items()),
    web.post("/invocations", invoke),
    web.get("/v1/responses/{response_id}", responses.retrieve),
    web.delete("/v1/responses/{response_id}", responses.delete),
    web.post("/v1/responses/{response_id}/cancel", responses.cancel),
    web.get("/v1/models", models.list_models),
    web.get("/v1/models/{model:.+}", models.retrieve_model),  # a hub id holds a slash
    *operations.ROUTES,
    *admin.ROUTES,
    *DOCS_ROUTES,
]
REFUSED_PATHS = frozenset({"/docs/oauth2-redirect"})  # it answers 501


def install(app: web.Application) -> list[web.RouteDef]:
    left_out = DOCS_ROUTES if app[SERVICE].settings.disable_fastapi_docs else []
    routes = [route for route in ROUTES if route not in left_out]
    app.add_routes(routes)
    app.on_response_prepare.append(add_request_id)
    app.cleanup_ctx.append(keep_store)
    app.on_response_prepare.append(relay.add_headers)
    return routes


@cache
def _api_docs() -> openapi.ApiDocs:
    bodies = {path: [endpoint] for path, endpoint in ENDPOINTS.items()}
    served = [route for route in ROUTES if route.path not in REFUSED_PATHS]
    return openapi.ApiDocs(served, bodies | {"/invocations": [*INVOKED.values()]}, OPEN_PATHS)
