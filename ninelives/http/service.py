"""What the handlers share: the settings, the engine once it is up, and the calls in progress."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from ninelives import Engine, EngineBusy
from ninelives.actors.memory import Account, MemoryBudget
from ninelives.actors.threads import Lanes
from ninelives.actors.turns import Turns
from ninelives.config.server_settings import ServerSettings
from ninelives.config.settings import MIN_HOST_BUDGET_BYTES
from ninelives.http.addresses import is_guarded
from ninelives.http.errors import HttpError
from ninelives.http.keys import Keys

ARRIVALS_PER_PASS = 1  # each takes as long as some tens of tokens
ANONYMOUS = "(anonymous)"  # holds the connections between calls, and the calls that need or have no key


class Service:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.keys = Keys(settings)
        self.loaded: Engine | None = None
        self.draining = asyncio.Event()
        self.checks_host = not is_guarded(settings)  # turned off if it listens beyond loopback
        self._loading_budget = MemoryBudget(MIN_HOST_BUDGET_BYTES)
        self.arrivals = Turns(ARRIVALS_PER_PASS)
        self.pipelined = Turns(ARRIVALS_PER_PASS)  # for calls that need no key
        self.threads = Lanes(self.is_using_the_cpu)  # for replies that are costly to make
        self.idle = asyncio.Event()
        self.idle.set()
        self.calls = 0  # in progress
        self.root_path = "/" + path if (path := (settings.root_path or "").strip("/")) else ""
        self.mounted: dict[web.AbstractResource | None, str] = {}  # the routes under the root path

    @property
    def is_draining(self) -> bool:
        return self.draining.is_set()

    @property
    def is_loading(self) -> bool:
        return self.loaded is None

    @property
    def is_halted(self) -> bool:
        """The engine is paused or asleep, so no call can finish."""
        return self.loaded is not None and (self.loaded.is_paused or self.loaded.is_sleeping)

    @property
    def engine(self) -> Engine:
        if self.loaded is None:
            raise EngineBusy("The model is still loading; try again shortly.")
        return self.loaded

    @property
    def budget(self) -> MemoryBudget:
        return self.loaded.memory_budget if self.loaded else self._loading_budget

    def require_admin_key(self, request: web.Request) -> None:
        if not self.keys.is_admin(request):
            way_out = "send it as a bearer token" if self.settings.admin_key else "this server has none"
            raise HttpError(403, "PermissionDeniedError", f"This route needs the --admin-key; {way_out}.")

    def is_using_the_cpu(self) -> bool:
        return self.loaded is not None and self.loaded.is_using_the_cpu()

    @contextmanager
    def call(self) -> Iterator[Engine]:
        engine = self.engine
        with self.work():
            yield engine

    @contextmanager
    def work(self) -> Iterator[None]:
        """A piece of work that a drain waits for."""
        if self.is_draining:
            raise EngineBusy("The server is shutting down; try another.")
        self.calls += 1
        self.idle.clear()
        try:
            yield
        finally:
            self.calls -= 1
            if not self.calls:
                self.idle.set()


SERVICE = web.AppKey("service", Service)
ACCOUNT = web.RequestKey("account", Account)


def route_of(request: web.Request) -> str | None:
    """The path of the route as its table has it, with no --root-path. None if no route matched."""
    resource = request.match_info.route.resource
    return None if resource is None else request.app[SERVICE].mounted.get(resource, resource.canonical)
