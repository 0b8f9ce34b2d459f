"""The routes for probes, scrapers and operators. None of them waits for a step."""

import time

from aiohttp import web

from ninelives.http.replies import encode
from ninelives.http.service import SERVICE

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"

_STARTED = int(time.time())


async def health(request: web.Request) -> web.Response:
    """Is a restart of the whole server needed? Not while it serves, or recovers within its deadline."""
    state = request.app[SERVICE].engine.status().state
    return web.Response(status=200 if state in ("serving", "recovering") else 503)


async def ready(request: web.Request) -> web.Response:
    """Would a request run now?"""
    service = request.app[SERVICE]
    is_ready = service.engine.status().state == "serving" and not service.is_draining
    return web.Response(status=200 if is_ready else 503)


async def metrics(request: web.Request) -> web.Response:
    text = request.app[SERVICE].engine.metrics()
    return web.Response(body=text.encode(), headers={"Content-Type": PROMETHEUS_TEXT})


async def status(request: web.Request) -> web.Response:
    return web.Response(body=encode(request.app[SERVICE].engine.status()), content_type="application/json")


async def models(request: web.Request) -> web.Response:
    engine = request.app[SERVICE].engine
    card = {
        "object": "model",
        "created": _STARTED,
        "owned_by": "ninelives",
        "root": engine.model,
        "parent": None,
        "max_model_len": engine.max_model_len,
        "permission": [],
    }
    return web.json_response(
        {"object": "list", "data": [{"id": name} | card for name in engine.served_model_names]}
    )


ROUTES = [
    web.get("/v1/models", models),
    web.get("/health", health),
    web.get("/ready", ready),
    web.get("/metrics", metrics),
    web.get("/engine", status),
]
