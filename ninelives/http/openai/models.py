"""OpenAI's list of models, and each one alone."""

import secrets
import time

from aiohttp import web

from ninelives import Engine
from ninelives.http.errors import unknown_model
from ninelives.http.fields import Json
from ninelives.http.service import SERVICE

_STARTED = int(time.time())
_PERMISSION = {
    "id": f"modelperm-{secrets.token_hex(8)}",
    "object": "model_permission",
    "created": _STARTED,
    "allow_create_engine": False,
    "allow_sampling": True,
    "allow_logprobs": True,
    "allow_search_indices": False,
    "allow_view": True,
    "allow_fine_tuning": False,
    "organization": "*",
    "group": None,
    "is_blocking": False,
}


async def list_models(request: web.Request) -> web.Response:
    """The served model, under each of its names."""
    engine = request.app[SERVICE].engine
    cards = [_model_card(engine, name) for name in engine.served_model_names]
    return web.json_response({"object": "list", "data": cards})


async def retrieve_model(request: web.Request) -> web.Response:
    """The served model, by one of its names."""
    engine, name = request.app[SERVICE].engine, request.match_info["model"]
    if name not in engine.served_model_names:
        raise unknown_model(name)
    return web.json_response(_model_card(engine, name))


def _model_card(engine: Engine, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "ninelives",
        "root": engine.model,
        "parent": None,
        "max_model_len": engine.max_model_len,
        "permission": [_PERMISSION],
    }
