"""What the router's handlers share: its servers, its budget, its tenants and its counts."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from aiohttp import web

from ninelives.actors.memory import Account, MemoryBudget
from ninelives.config.server_settings import ServerSettings
from ninelives.errors import EngineBusy
from ninelives.http.keys import Keys, offered_digests
from ninelives.http.service import Service
from ninelives.router.affinity import Affinity
from ninelives.router.servers import Servers, Target

MAX_LEARNED_KEYS = 4096
UNKNOWN_KEY = "(unknown key)"


@dataclass(frozen=True, kw_only=True)
class RouterSettings:
    targets: Sequence[Target]
    budget_bytes: int
    wait_timeout_s: float
    server_timeout_s: float


def caller_of(request: web.Request) -> bytes:
    """The digests of the keys that a call shows."""
    return b"".join(offered_digests(request))


class LearnedKeys(Keys):
    """A router with no keys of its own learns from the servers whose each key is.

    Until one has taken a key, its calls share a tenant, or made-up keys would each get a share of the budget.
    """

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._learned = OrderedDict[bytes, str]()

    def tenant_of(self, request: web.Request) -> str | None:
        if (own := super().tenant_of(request)) != "":
            return own
        return self._learned.get(caller_of(request), UNKNOWN_KEY)

    def learn(self, request: web.Request, tenant: str) -> None:
        self._learned[key := caller_of(request)] = tenant
        self._learned.move_to_end(key)
        if len(self._learned) > MAX_LEARNED_KEYS:
            self._learned.popitem(last=False)


class Router(Service):
    """A service with servers in place of an engine."""

    keys: LearnedKeys

    def __init__(self, settings: ServerSettings, router_settings: RouterSettings) -> None:
        super().__init__(settings)
        self.routing = router_settings
        self.keys = LearnedKeys(settings)
        self.servers = Servers(router_settings.targets, router_settings.server_timeout_s)
        self.affinity = Affinity()
        self.waiting = 0  # calls that have no server
        self.moves = Counter({"lost": 0, "draining": 0})  # calls that left a server, by its state
        self.given_up = Counter({"two servers lost": 0, "no server": 0, "no record": 0})
        self.accounts: set[Account] = set()  # of the calls in progress
        self._budget = MemoryBudget(router_settings.budget_bytes)

    @property
    def is_loading(self) -> bool:
        return False

    @property
    def budget(self) -> MemoryBudget:
        return self._budget

    def require_admin_key(self, request: web.Request) -> None:
        """It has none, and refuses the admin routes to everyone."""

    def stop_calls(self) -> None:
        """End the calls that are still open after a drain, with an error."""
        for account in list(self.accounts):
            account.evict(EngineBusy("The router has shut down; try again."))


ROUTER = web.AppKey("router", Router)
