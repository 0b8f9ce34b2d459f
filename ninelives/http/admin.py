"""The routes that need --admin-key."""

from aiohttp import web

from ninelives.http.errors import HttpError
from ninelives.http.replies import encode, send_json
from ninelives.http.service import SERVICE
from ninelives.observe.log import log


async def list_requests(request: web.Request) -> web.StreamResponse:
    """The requests that wait or run, without their text."""
    return await send_json(request, encode({"requests": request.app[SERVICE].engine.open_requests()}))


async def abort(request: web.Request) -> web.Response:
    """End the call that a request is of. Its client gets an error that says so."""
    given = request.match_info["id"]
    number = int(given) if given.isascii() and given.isdigit() and len(given) < 20 else 0
    if not request.app[SERVICE].engine.abort(number):
        message = f"No open request has the id `{given:.40}`; GET /admin/requests lists them."
        raise HttpError(404, "NotFoundError", message, "id")
    log.info("request aborted", request=number, client=request.remote)
    return web.json_response({"id": number, "aborted": True})


ROUTES = [web.get("/admin/requests", list_requests), web.post("/admin/requests/{id}/abort", abort)]
PATHS = frozenset(route.path for route in ROUTES)
