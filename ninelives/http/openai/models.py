"""OpenAI's list of models."""

import secrets
import time

from aiohttp import web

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
    model_card = {
        "object": "model",
        "created": _STARTED,
        "owned_by": "ninelives",
        "root": engine.model,
        "parent": None,
        "max_model_len": engine.max_model_len,
        "permission": [_PERMISSION],
    }
    return web.json_response(
        {"object": "list", "data": [{"id": name} | model_card for name in engine.served_model_names]}
    )
