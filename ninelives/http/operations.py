"""The routes for health probes, scrapers, balancers and operators. None of them waits for a step."""

import importlib.metadata

import msgspec
from aiohttp import web

from ninelives.http.access import ACCESS
from ninelives.http.pages import Page
from ninelives.http.replies import encode, send_json
from ninelives.http.service import SERVICE

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
VERSION = importlib.metadata.version("ninelives")

_STATUS_PAGE = Page("status")


async def health(request: web.Request) -> web.Response:
    """200 while the engine serves, is paused or asleep, or recovers in time. Otherwise it needs a restart."""
    state = request.app[SERVICE].engine.status().state
    return web.Response(status=503 if state in ("starting", "stuck", "failed") else 200)


async def ready(request: web.Request) -> web.Response:
    """200 if a request would run now, or as soon as the weights have been switched."""
    service = request.app[SERVICE]
    is_ready = service.engine.status().state in ("serving", "updating") and not service.is_draining
    return web.Response(status=200 if is_ready else 503)


async def metrics(request: web.Request) -> web.Response:
    """The metrics, in Prometheus' text format. Those of a tenant need its own key, or the admin key."""
    service = request.app[SERVICE]
    text = (
        service.engine.metrics(tenants=service.keys.visible_tenants(request)) + request.app[ACCESS].render()
    )
    return web.Response(body=text.encode(), headers={"Content-Type": PROMETHEUS_TEXT})


async def status(request: web.Request) -> web.StreamResponse:
    """Replicas, workers, pools, requests and recent incidents."""
    service = request.app[SERVICE]
    snapshot = service.engine.status()
    memory = snapshot.host_memory.of_tenants(service.keys.visible_tenants(request))
    fields = msgspec.structs.asdict(snapshot) | {"host_memory": memory, "is_draining": service.is_draining}
    return await send_json(request, encode(fields))


async def status_page(request: web.Request) -> web.Response:
    """A live page over /engine. It holds no data itself, and asks for the key."""
    return _STATUS_PAGE.response()


async def version(request: web.Request) -> web.Response:
    """The version of ninelives."""
    return web.json_response({"version": VERSION})


async def server_load(request: web.Request) -> web.Response:
    """How many calls are in progress."""
    service = request.app[SERVICE]
    _ = service.engine  # a server that is still loading must not look idle
    return web.json_response({"server_load": service.calls})


async def engine_load(request: web.Request) -> web.Response:
    """How many requests run or wait, one for each choice, as vllm-router asks."""
    requests = request.app[SERVICE].engine.status().requests
    return web.json_response({"load": requests["preparing"] + requests["queued"] + requests["running"]})


async def is_scaling(request: web.Request) -> web.Response:
    """Whether the number of replicas is being changed."""
    return web.json_response({"is_scaling_elastic_ep": request.app[SERVICE].engine.status().is_scaling})


ROUTES = [
    web.get("/health", health),
    web.get("/ready", ready),
    web.get("/ping", health),
    web.post("/ping", health),
    web.get("/metrics", metrics),
    web.get("/engine", status),
    web.get("/status", status_page),
    web.get("/version", version),
    web.get("/load", server_load),
    web.get("/get_load", engine_load),
    web.post("/is_scaling_elastic_ep", is_scaling),
]
