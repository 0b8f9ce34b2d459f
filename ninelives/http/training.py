"""The admin routes that a trainer uses: new weights, pause and sleep. All but the first are vLLM's."""

from typing import Any

import msgspec
from aiohttp import web

from ninelives import InvalidRequest
from ninelives.http.body import read_small_body
from ninelives.http.fields import Body
from ninelives.http.service import SERVICE
from ninelives.http.spelling import refuse_typos
from ninelives.observe.log import log


class UpdateBody(Body, kw_only=True):
    folder: str
    weight_version: str | None = None
    drain_timeout: float | None = None
    load_timeout: float | None = None


async def update_weights(request: web.Request) -> web.Response:
    """Switch to the checkpoint in `folder`, on the server's machine. Calls carry on."""
    fields = msgspec.structs.asdict(UpdateBody.read(await read_small_body(request)))
    given = {name: value for name, value in fields.items() if value is not None and name != "model"}
    weight_version = await request.app[SERVICE].engine.update_weights(**given)
    log.info("weights updated", weight_version=weight_version, client=request.remote)
    return web.json_response({"weight_version": weight_version})


async def pause(request: web.Request) -> web.Response:
    """Run nothing until /resume. `mode` says what becomes of the open calls: abort, wait or keep."""
    options = await _read_parameters(
        request, mode=str, wait_for_inflight_requests=bool, clear_cache=bool, drain_timeout=float
    )
    if options.pop("wait_for_inflight_requests", False):
        options["mode"] = "wait"
    await request.app[SERVICE].engine.pause(**options)
    return web.json_response({"status": "paused"})


async def resume(request: web.Request) -> web.Response:
    """End a pause."""
    await request.app[SERVICE].engine.resume()
    return web.json_response({"status": "resumed"})


async def is_paused(request: web.Request) -> web.Response:
    """Whether the engine is paused."""
    return web.json_response({"is_paused": request.app[SERVICE].engine.is_paused})


async def sleep(request: web.Request) -> web.Response:
    """Stop until /wake_up. `level` 1 frees the cache and the device, and 2 the weights too."""
    engine = request.app[SERVICE].engine
    await engine.sleep(**await _read_parameters(request, level=int, mode=str, drain_timeout=float))
    return web.json_response({"status": "sleeping", "level": engine.status().sleep_level})


async def wake_up(request: web.Request) -> web.Response:
    """Wake the parts that `tags` name, or all of them."""
    engine = request.app[SERVICE].engine
    await engine.wake_up(**await _read_parameters(request, tags=list[str]))
    return web.json_response({"status": "sleeping" if engine.is_sleeping else "awake"})


async def is_sleeping(request: web.Request) -> web.Response:
    """Whether any part of the engine is asleep."""
    return web.json_response({"is_sleeping": request.app[SERVICE].engine.is_sleeping})


async def reset_prefix_cache(request: web.Request) -> web.Response:
    """Empty the prefix cache. That fails while requests run, unless `reset_running_requests` is true."""
    options = await _read_parameters(request, reset_running_requests=bool)
    return web.json_response({"success": request.app[SERVICE].engine.reset_prefix_cache(**options)})


async def _read_parameters(request: web.Request, **kinds: Any) -> dict[str, Any]:
    """Read these parameters from the query or a JSON body.

    Both are read, since an overlooked `mode` would abort the open calls.
    """
    given = await read_small_body(request) if request.can_read_body else {}
    query = request.query
    given |= {name: query.getall(name) if name == "tags" else query[name] for name in query}
    refuse_typos(given, kinds)
    options: dict[str, Any] = {}
    for name in kinds.keys() & given.keys():
        try:
            options[name] = msgspec.convert(given[name], kinds[name], strict=False)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"Invalid {name}: {error}.", name) from None
    return options


ROUTES = [
    web.post("/update_weights", update_weights),
    web.post("/pause", pause),
    web.post("/resume", resume),
    web.get("/is_paused", is_paused),
    web.post("/sleep", sleep),
    web.post("/wake_up", wake_up),
    web.get("/is_sleeping", is_sleeping),
    web.post("/reset_prefix_cache", reset_prefix_cache),
]
