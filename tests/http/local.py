"""The real listener and routes, over an engine in the test's own process."""

import asyncio
import io
import json
from contextlib import asynccontextmanager, suppress

import aiohttp

from ninelives.config.server_settings import ServerSettings
from ninelives.http.server import listening
from ninelives.http.service import Service

KEYS = {"ann": "ann-secret", "bob": "bob-secret"}
NAMED_KEYS = tuple(f"{name}={key}" for name, key in KEYS.items())


class Site:
    def __init__(self, service, url, session):
        self.service, self.url, self.session = service, url, session
        self.port = int(url.rpartition(":")[2])

    async def ask(self, name, path, body=None, method=None):
        """The status and the JSON of a call with this tenant's key, or with this text for a key."""
        headers = {"x-api-key": KEYS.get(name, name), "Content-Type": "application/json"}
        data = None if body is None else io.BytesIO(json.dumps(body).encode())
        method = method or ("GET" if body is None else "POST")
        async with self.session.request(method, path, data=data, headers=headers) as reply:
            is_json = reply.content_type == "application/json"
            return reply.status, await (reply.json() if is_json else reply.text())


@asynccontextmanager
async def open_site(engine, max_connections=900, **settings):
    service = Service(
        ServerSettings(**{"host": "127.0.0.1", "port": 0, "named_api_key": NAMED_KEYS} | settings)
    )
    service.loaded = engine
    async with (
        listening(service, max_connections) as url,
        aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(force_close=True)) as session,
    ):
        yield Site(service, url, session)


@asynccontextmanager
async def meanwhile(work):
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
