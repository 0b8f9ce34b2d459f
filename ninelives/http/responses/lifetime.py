"""Opens the store that --state-dir asks for, for as long as the application runs."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web

from ninelives import StartupError
from ninelives.http.access import ACCESS
from ninelives.http.responses.durable.disk import Disk
from ninelives.http.responses.durable.folder import default_state_dir
from ninelives.http.responses.durable.store import DurableStore
from ninelives.http.responses.durable.takeover import Takeover
from ninelives.http.responses.store import STORE, Store
from ninelives.http.service import SERVICE, Service
from ninelives.observe.log import log


async def keep_store(app: web.Application) -> AsyncIterator[None]:
    """Open the store, run its tasks, and close it with the application. Raises StartupError."""
    service, tasks = app[SERVICE], []
    if disk := _open_disk(service):
        store = app[STORE] = DurableStore(disk, service)
        takeover = Takeover(store, disk, service, app[ACCESS])
        tasks = [asyncio.create_task(work) for work in (store.maintain(), takeover.run())]
    else:
        app[STORE] = Store()
    yield
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await app[STORE].close()


def _open_disk(service: Service) -> Disk | None:
    given, state_dir = service.settings.state_dir, None
    if given == "none":
        return None
    try:
        state_dir = Path(given).expanduser() if given else default_state_dir()
        return Disk(state_dir, service)
    except (OSError, RuntimeError, ValueError, sqlite3.Error) as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        problem = f"Responses cannot be stored in {state_dir or given or 'the home folder'} ({reason})"
    if given:
        raise StartupError(f"{problem}; use another --state-dir, or none.")
    log.warning(f"{problem}, so they stay in memory and end with the server; --state-dir names a folder.")
    return None
