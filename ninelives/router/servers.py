"""The servers behind the router: their addresses, followed through DNS, and how each one is."""

import asyncio
import ipaddress
import math
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, Protocol
from urllib.parse import urlsplit

from ninelives.actors.deadline import Deadline
from ninelives.errors import StartupError
from ninelives.http import wire
from ninelives.observe.log import log
from ninelives.router.upstream import Address, Lost, ReplyHead, Upstream

PROBE_INTERVAL_S = 0.5
UNREADY_PROBE_INTERVAL_S = 0.1
SLOW_PROBE_S = 1.0  # a server whose health probe is older gets new calls only if no other can
DNS_INTERVAL_S = 2.0
MAX_ADDRESSES = 256  # of one name

State = Literal["ready", "unready", "draining", "down"]


class Target(NamedTuple):
    """One URL of the command line."""

    name: str
    port: int
    tls: ssl.SSLContext | None


def read_url(url: str) -> Target:
    """Raises StartupError."""
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_bare = not (parts.path.strip("/") or parts.query or parts.username is not None)
        if parts.scheme in ("http", "https") and parts.hostname and is_bare and parts.port != 0:
            name = parts.hostname.encode("idna").decode()
            if parts.scheme == "https":
                return Target(name, parts.port or 443, ssl.create_default_context())
            return Target(name, parts.port or 80, None)
    shown = url.rpartition("@")[2]  # a password is not repeated
    raise StartupError(f"{shown!r:.200} is not a server's URL; write http://HOST:PORT, with no path or user.")


class OpenCall(Protocol):
    """A call that is open on a server."""

    def on_server_draining(self) -> None: ...

    def on_server_silent(self) -> None: ...


class Server:
    def __init__(self, address: Address, timeout_s: float, on_change: Callable[[], None]) -> None:
        self.address = address
        self.state: State = "down"
        self.fingerprint = ""
        self.calls: set[OpenCall] = set()
        self.picked_at = 0.0
        self.seen_at = -math.inf  # the start of the latest health probe that it answered
        self._others_calls = 0  # from other routers, and from clients of its own
        self._timeout_s = timeout_s
        self._on_change = on_change
        self._clock = asyncio.get_running_loop().time
        self._asked_at = math.inf  # of the health probe in progress
        self._must_probe = asyncio.Event()
        self._is_reported = False

    @property
    def load(self) -> int:
        return len(self.calls) + self._others_calls

    @property
    def is_slow(self) -> bool:
        return self._clock() - self._asked_at > SLOW_PROBE_S

    def note_draining(self) -> None:
        self._move("draining")
        for call in list(self.calls):
            call.on_server_draining()

    def note_lost(self, reason: str) -> None:
        """One connection has failed. A health probe tells at once whether that was all."""
        if self.state != "draining":
            self._move("down", reason)
        self.probe_now()

    def probe_now(self) -> None:
        """Send a health probe now. Its answer wakes the waiting calls, even if the state stays the same."""
        self._must_probe.set()

    async def watch(self) -> None:
        answered_at = self._clock()
        while True:
            is_awaited = self._must_probe.is_set()
            self._must_probe.clear()
            self._asked_at = self._clock()
            try:
                self._take(await self._probe())
                self.seen_at, answered_at = self._asked_at, self._clock()
                if is_awaited:
                    self._on_change()
            except (OSError, Lost) as error:
                self._move("down", str(error) or "it does not answer")
                if self._clock() - answered_at >= self._timeout_s:
                    for call in list(self.calls):
                        call.on_server_silent()
            self._asked_at = math.inf
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    PROBE_INTERVAL_S if self.state == "ready" else UNREADY_PROBE_INTERVAL_S
                ):
                    await self._must_probe.wait()

    async def _probe(self) -> ReplyHead:
        upstream = Upstream()
        deadline = Deadline(lambda: upstream.abort(Lost(f"it has been silent for {self._timeout_s:g} s")))
        deadline.set(self._timeout_s)
        try:
            await upstream.connect(self.address, self._timeout_s)
            headers = f"Host: {self.address.host_header}\r\n{wire.RELAY}: {wire.VERSION}\r\n"
            await upstream.send([f"GET /ready HTTP/1.0\r\n{headers}\r\n".encode()])
            return await upstream.read_head()
        finally:
            deadline.clear()
            upstream.abort()

    def _take(self, head: ReplyHead) -> None:
        if head.headers.get(wire.RELAY) != wire.VERSION:
            raise Lost("it is not a ninelives server of a release that this router knows")
        calls = head.headers.get(wire.CALLS, "")
        self._others_calls = max(0, int(calls) - len(self.calls)) if calls.isdecimal() else 0
        self.fingerprint = head.headers.get(wire.FINGERPRINT, self.fingerprint)
        if wire.DRAINING in head.headers:
            self.note_draining()
        elif head.status == 200:
            self._move("ready")
        else:
            self._move("unready" if head.status == 503 else "down", f"/ready answers {head.status}")

    def _move(self, state: State, reason: str = "") -> None:
        if state == self.state and self._is_reported:
            return
        self.state, self._is_reported = state, True
        details = {"reason": reason} if reason else {"fingerprint": self.fingerprint}
        log.info(f"server {state}", server=str(self.address), calls=len(self.calls), **details)
        self._on_change()


class Servers:
    def __init__(self, targets: Sequence[Target], timeout_s: float) -> None:
        self.listed: list[Server] = []  # those that a name stands for now
        self.changed = asyncio.Event()  # it is replaced at each change
        self._addresses: dict[Target, list[Address]] = {target: [] for target in targets}
        self._watched: dict[tuple[str, int], tuple[Server, asyncio.Task[None]]] = {}
        self._timeout_s = timeout_s
        self._ready_count = 0
        self._fell_at: dict[int, float] = {}  # when that count last fell, by what it had been

    @property
    def ready(self) -> list[Server]:
        return [server for server in self.listed if server.state == "ready"]

    @property
    def unready(self) -> list[Server]:
        """The servers that answer, but take no new calls."""
        return [server for server in self.listed if server.state in ("unready", "draining")]

    def probe_now(self) -> None:
        for server in self.listed:
            server.probe_now()

    def has_lost_one_since(self, time: float) -> bool:
        """Whether more have been ready than are now. One that restarts may come back at another address."""
        return any(count > self._ready_count and at > time for count, at in self._fell_at.items())

    async def run(self) -> None:
        """Follow the names and watch the servers, until it is cancelled."""
        async with asyncio.TaskGroup() as group:
            for target in self._addresses:
                group.create_task(self._follow(target, group))

    async def _follow(self, target: Target, group: asyncio.TaskGroup) -> None:
        """Resolve a name again and again.

        A failing resolver, which has its own deadlines, changes nothing.
        """
        is_failing = False
        while True:
            try:
                ips, is_failing = await _resolve(target), False
                self._addresses[target] = [Address(ip, target.port, target.name, target.tls) for ip in ips]
            except OSError as error:
                if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
                    self._addresses[target] = []
                if not is_failing:
                    log.warning(
                        "A server's name cannot be resolved.", name=target.name, reason=error.strerror
                    )
                is_failing = True
            self._update(group)
            await asyncio.sleep(DNS_INTERVAL_S)

    def _update(self, group: asyncio.TaskGroup) -> None:
        """A server that has lost its name gets no new calls, and is watched for as long as it has any."""
        wanted = {(one.ip, one.port): one for found in self._addresses.values() for one in found}
        for key, address in wanted.items():
            if key not in self._watched:
                server = Server(address, self._timeout_s, self._on_change)
                self._watched[key] = server, group.create_task(server.watch())
        for key, (server, watching) in list(self._watched.items()):
            if key not in wanted and not server.calls:
                log.info("server removed", server=str(server.address))
                watching.cancel()
                del self._watched[key]
        listed, self.listed = self.listed, [self._watched[key][0] for key in wanted]
        if listed != self.listed:
            self._on_change()

    def _on_change(self) -> None:
        before, self._ready_count = self._ready_count, len(self.ready)
        if self._ready_count < before:
            self._fell_at[before] = asyncio.get_running_loop().time()
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()


async def _resolve(target: Target) -> list[str]:
    with suppress(ValueError):
        return [str(ipaddress.ip_address(target.name))]
    found = await asyncio.get_running_loop().getaddrinfo(target.name, target.port, type=socket.SOCK_STREAM)
    return sorted({str(one[4][0]) for one in found})[:MAX_ADDRESSES]
