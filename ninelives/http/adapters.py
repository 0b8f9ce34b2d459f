"""vLLM's routes that load and unload LoRA adapters. They need --admin-key."""

from typing import Annotated

from aiohttp import web

from ninelives.http.body import read_small_body
from ninelives.http.errors import HttpError
from ninelives.http.fields import Body, doc
from ninelives.http.service import SERVICE
from ninelives.observe.log import log


class UnloadBody(Body, kw_only=True):
    lora_name: Annotated[str, doc("The name that calls give as `model`.")]


class LoadBody(UnloadBody, kw_only=True):
    lora_path: Annotated[str, doc("A folder on the server, or a hub id.")]
    load_inplace: Annotated[bool, doc("Replace the adapter that has this name.")] = False


async def load(request: web.Request) -> web.Response:
    """Load the PEFT adapter at `lora_path` as `lora_name`. With `load_inplace`, it replaces its namesake."""
    body = LoadBody.read(await read_small_body(request))
    name, engine = body.lora_name, request.app[SERVICE].engine
    await engine.load_lora_adapter(name, body.lora_path, load_inplace=body.load_inplace)
    log.info("adapter loaded", adapter=name, digest=engine.lora_adapters[name].digest, client=request.remote)
    return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")


async def unload(request: web.Request) -> web.Response:
    """Forget the adapter `lora_name`. The requests that have it carry on."""
    name = UnloadBody.read(await read_small_body(request)).lora_name
    engine = request.app[SERVICE].engine
    if name not in engine.lora_adapters:
        message = f"No adapter named `{name:.200}` is loaded; GET /v1/models lists them."
        raise HttpError(404, "NotFoundError", message, "lora_name")
    engine.unload_lora_adapter(name)
    log.info("adapter unloaded", adapter=name, client=request.remote)
    return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")


ROUTES = [web.post("/v1/load_lora_adapter", load), web.post("/v1/unload_lora_adapter", unload)]
