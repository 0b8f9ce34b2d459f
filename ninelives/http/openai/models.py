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
    """The served model, under each of its names, and then its adapters."""
    engine = request.app[SERVICE].engine
    cards = [_model_card(engine, name) for name in (*engine.served_model_names, *engine.lora_adapters)]
    return web.json_response({"object": "list", "data": cards})


async def retrieve_model(request: web.Request) -> web.Response:
    """The served model, by one of its names, or an adapter."""
    engine, name = request.app[SERVICE].engine, request.match_info["model"]
    if name not in engine.served_model_names and name not in engine.lora_adapters:
        raise unknown_model(name, may_be_elsewhere=engine.takes_adapters)
    return web.json_response(_model_card(engine, name))


def _model_card(engine: Engine, name: str) -> Json:
    adapter = engine.lora_adapters.get(name)
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "ninelives",
        "root": adapter.path if adapter else engine.model,
        "parent": engine.served_model_names[0] if adapter else None,
        "max_model_len": engine.max_model_len,
        "permission": [_PERMISSION],
    }
