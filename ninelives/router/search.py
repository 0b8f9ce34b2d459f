"""One call's search for a server: which it may ask next, how long it waits, and which refusal is final."""

import asyncio
import math
from contextlib import suppress
from typing import NamedTuple

from ninelives.http import wire
from ninelives.router.affinity import AffinityKeys
from ninelives.router.servers import Server
from ninelives.router.service import Router

RETRY_S = 1.0  # before the servers that have refused a waiting call are asked again
# After a loss the other servers get this long to answer, or the first to do so would get every call.
PROBE_WAIT_S = 0.25

_BUSY = (429, 503)


class Reply(NamedTuple):
    """A server's reply that came whole."""

    status: int
    headers: dict[str, str]
    body: bytes


class Search:
    """A search lasts until a server takes the call."""

    def __init__(self, router: Router, keys: AffinityKeys, *, follows_loss: bool = False) -> None:
        self._router = router
        self._keys = keys
        self._clock = asyncio.get_running_loop().time
        self._due = self._clock() + router.routing.wait_timeout_s
        self._lost_at = self._clock() if follows_loss else -math.inf
        self._asked: set[Server] = set()
        self._refusal: Reply | None = None

    @property
    def is_overdue(self) -> bool:
        return self._clock() >= self._due

    @property
    def unasked(self) -> list[Server]:
        """The ready servers that have not been asked yet."""
        return [server for server in self._router.servers.ready if server not in self._asked]

    def pick(self, servers: list[Server]) -> Server | None:
        """Pick among the servers that have answered a health probe since the call's last server was lost.

        Any other may have gone too, and would count as a second loss against the call.
        """
        answered = [server for server in servers if server.seen_at >= self._lost_at]
        if len(answered) < len(servers) and self._clock() < self._lost_at + PROBE_WAIT_S:
            return None
        return self._router.affinity.pick(answered, self._keys) if answered else None

    def pick_unready(self, *, of_all: bool) -> Server | None:
        """Pick a server that loads, recovers or drains.

        It takes no new call, but still answers for what it has stored.
        """
        servers = [one for one in self._router.servers.unready if one not in self._asked]
        if not (of_all or self._lacks_stored):
            servers = self._router.affinity.holders_among(servers, self._keys)
        return next((server for server in servers if server.seen_at >= self._lost_at), None)

    def note_asked(self, server: Server, refusal: Reply | None = None) -> None:
        """A server that is busy may yet take the call, so its refusal counts before any other."""
        self._asked.add(server)
        if refusal and not (self._refusal and self._refusal.status in _BUSY):
            self._refusal = refusal

    def final_refusal(self, *, has_begun: bool) -> Reply | None:
        """The refusal to send to the client, or None if the call should wait.

        A call that has begun waits for room and for a lost server to return, and a call for a stored response
        waits for the latter.
        """
        refusal, router = self._refusal, self._router
        if refusal is None or self.is_overdue:
            return refusal
        if self._awaits_answers or (has_begun and refusal.status in _BUSY):
            return None
        may_return = router.servers.has_lost_one_since(self._clock() - router.routing.wait_timeout_s)
        return None if may_return and (has_begun or self._lacks_stored) else refusal

    async def wait(self, until: float) -> None:
        """Wait for a change among the servers, or for the time to try them again."""
        router, now = self._router, self._clock()
        times = [until, self._due]
        if self._asked:
            times.append(now + RETRY_S)
        if self._lost_at + PROBE_WAIT_S > now:
            times.append(self._lost_at + PROBE_WAIT_S)
        router.waiting += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(min(times)):
                    await router.servers.changed.wait()
        finally:
            router.waiting -= 1
        self._asked.clear()

    @property
    def _lacks_stored(self) -> bool:
        return self._refusal is not None and wire.TRY_ANOTHER in self._refusal.headers

    @property
    def _awaits_answers(self) -> bool:
        return any(server.seen_at < self._lost_at for server in self.unasked)
