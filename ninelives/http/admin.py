"""The routes that need --admin-key."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta

from ninelives.http import adapters, training
from ninelives.http.body import read_small_body
from ninelives.http.errors import HttpError
from ninelives.http.fields import Body
from ninelives.http.replies import encode, send_json
from ninelives.http.service import SERVICE
from ninelives.observe.log import log


class ScaleBody(Body, kw_only=True):
    new_data_parallel_size: Annotated[int, Meta(ge=1)]
    drain_timeout: Annotated[float, Meta(gt=0, le=86400)] = 120.0


async def list_requests(request: web.Request) -> web.StreamResponse:
    """The requests that wait or run, without their text."""
    return await send_json(request, encode({"requests": request.app[SERVICE].engine.open_requests()}))


async def abort(request: web.Request) -> web.Response:
    """End the call that a request belongs to. Its client gets an error that says so."""
    given = request.match_info["id"]
    number = int(given) if given.isascii() and given.isdigit() and len(given) < 20 else 0
    if not request.app[SERVICE].engine.abort(number):
        message = f"No open request has the id `{given:.40}`; GET /admin/requests lists them."
        raise HttpError(404, "NotFoundError", message, "id")
    log.info("request aborted", request=number, client=request.remote)
    return web.json_response({"id": number, "aborted": True})


async def scale(request: web.Request) -> web.Response:
    """Change the number of replicas to `new_data_parallel_size`. Streams move off those that leave."""
    body = ScaleBody.read(await read_small_body(request))
    count, engine = body.new_data_parallel_size, request.app[SERVICE].engine
    try:
        await engine.scale(count, drain_timeout=body.drain_timeout)
    except TimeoutError:
        message = f"For {body.drain_timeout:g} s the requests could not move, so no replica was removed."
        raise HttpError(408, "RequestTimeoutError", message, "drain_timeout") from None
    log.info("replicas changed", replicas=count, client=request.remote)
    return web.json_response({"message": f"Scaled to {count} data parallel engines"})


ROUTES = [
    web.get("/admin/requests", list_requests),
    web.post("/admin/requests/{id}/abort", abort),
    web.post("/scale_elastic_ep", scale),
    *adapters.ROUTES,
    *training.ROUTES,
]
PATHS = frozenset(route.path for route in ROUTES)
