"""One routed call, from server to server until it has been answered."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

import msgspec
from aiohttp import web

from ninelives.actors.memory import Charge
from ninelives.http import wire
from ninelives.http.errors import DO_NOT_RETRY, RETRY_SOON, HttpError
from ninelives.http.outcome import outcome_of
from ninelives.http.service import ACCOUNT
from ninelives.http.wire import Kind
from ninelives.observe.log import log
from ninelives.router.affinity import Traits
from ninelives.router.client import Client
from ninelives.router.headers import for_client, request_head
from ninelives.router.servers import Server
from ninelives.router.service import ROUTER, caller_of
from ninelives.router.upstream import Lost, Part, ReplyHead, Upstream

MAX_LOST_SERVERS = 2  # the call itself may be what kills them
RETRY_S = 1.0  # before the servers that have refused a waiting call are asked again
RECORD_STEP_BYTES = 1 << 12  # a record is charged so much at a time


class HandedOver(Exception):
    """The call has left a server that drains."""


class Next(Enum):
    DONE = auto()
    ANOTHER_SERVER = auto()


class Refusal(NamedTuple):
    """One server's, which another may not share."""

    status: int
    headers: dict[str, str]
    body: bytes


class RoutedCall:
    def __init__(
        self, request: web.Request, client: Client, body: bytearray, traits: Traits, *, wants_stream: bool
    ) -> None:
        self._request = request
        self._router = request.app[ROUTER]
        self._account = request[ACCOUNT]
        self._client = client
        self._body = body
        self._traits = traits
        self._wants_stream = wants_stream
        self._clock = asyncio.get_running_loop().time

        self._record = bytearray()
        self._record_charge = self._account.charge()
        self._has_lost_record = False  # it outgrew its limit
        self._fingerprint = ""  # of the server that began the record
        self._rest_at = (
            ""  # the path of the rest of a stream, which takes the place of the body and the record
        )

        self._upstream: Upstream | None = None
        self._lost_servers = 0
        self._refused_by: set[Server] = set()
        self._refusal: Refusal | None = None
        self._due = self._keep_alive_at = 0.0

    async def run(self) -> None:
        """Raises HttpError, what the budget raises, or ConnectionError if the client has gone."""
        with self._record_charge, self._account.charge() as buffered:
            self._restart_wait()
            while True:
                if server := self._pick():
                    if await self._try(server, buffered) is Next.DONE:
                        return
                elif self._refusal and (self._clock() >= self._due or not self._may_outlast(self._refusal)):
                    status, headers, body = self._refusal
                    await self._client.send_whole(status, for_client(headers), body)
                    return
                else:
                    await self._wait()

    def on_server_draining(self) -> None:
        """It stays only if it has no record, or if all that could take it now have another model."""
        fingerprints = {server.fingerprint for server in self._router.servers.ready}
        if self._upstream and self._record and (not fingerprints or self._fingerprint in fingerprints):
            self._upstream.abort(HandedOver())

    def on_server_silent(self) -> None:
        if self._upstream:
            self._upstream.abort(Lost("it has fallen silent"))

    def _pick(self) -> Server | None:
        servers = [one for one in self._router.servers.ready if one not in self._refused_by]
        if self._record:
            same = [one for one in servers if one.fingerprint == self._fingerprint]
            if servers and not same and not self._client.has_data:
                self._record.clear()  # the client has had none of it, so another model may begin anew
            else:
                servers = same
        return self._router.affinity.pick(servers, self._traits) if servers else None

    def _may_outlast(self, refusal: Refusal) -> bool:
        """A call that has begun waits for room. A stored response may be on a server that is restarting."""
        if self._record or self._rest_at:
            return True
        since = self._clock() - self._router.own.wait_timeout_s
        return wire.TRY_ANOTHER in refusal.headers and self._router.servers.has_lost_one_since(since)

    def _restart_wait(self) -> None:
        now, router = self._clock(), self._router
        self._due = now + router.own.wait_timeout_s
        self._keep_alive_at = now + (
            0 if self._client.has_started else router.settings.sse_keep_alive_interval
        )
        self._refused_by.clear()
        self._refusal = None

    async def _wait(self) -> None:
        router, client = self._router, self._client
        changed, interval_s = router.servers.changed, router.settings.sse_keep_alive_interval
        if self._clock() >= self._due:
            router.given_up["no server"] += 1
            kind = "with this call's model " if self._record else ""
            message = f"No server {kind}has been ready for {router.own.wait_timeout_s:g} s; try again later."
            raise HttpError(503, "ServiceUnavailableError", message, headers=RETRY_SOON)
        until = min(self._due, self._clock() + RETRY_S) if self._refused_by else self._due
        if interval_s and (client.is_stream if client.has_started else self._wants_stream):
            if self._clock() >= self._keep_alive_at:
                self._keep_alive_at = self._clock() + interval_s
                await client.write_keep_alive()
            until = min(until, self._keep_alive_at)
        router.waiting += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    await changed.wait()
        finally:
            router.waiting -= 1
        self._refused_by.clear()

    async def _try(self, server: Server, buffered: Charge) -> Next:
        upstream = Upstream(buffered)
        server.calls.add(self)
        try:
            try:
                await upstream.connect(server.address, self._router.own.server_timeout_s)
            except OSError as error:
                server.note_lost(error.strerror or "it takes no connection")
                self._refused_by.add(server)
                return Next.ANOTHER_SERVER
            self._upstream = upstream
            await upstream.send(self._pieces(server))
            return await self._receive(server, upstream, await upstream.read_head())
        except HandedOver:
            self._note_move(server, "draining")
        except Lost as error:
            was_draining = server.state == "draining"
            server.note_lost(str(error))
            self._lost_servers += not was_draining
            self._check_may_go_on()
            self._note_move(server, "draining" if was_draining else "lost")
        finally:
            server.calls.discard(self)
            self._upstream = None
            upstream.abort()
            buffered.resize(0)
        self._restart_wait()
        return Next.ANOTHER_SERVER

    def _pieces(self, server: Server) -> Iterator[bytes | bytearray]:
        if self._rest_at:
            yield request_head(self._request, server.address, 0, 0, get=self._rest_at)
            return
        yield request_head(self._request, server.address, len(self._record), len(self._body))
        yield self._record
        yield self._body

    def _check_may_go_on(self) -> None:
        if self._lost_servers >= MAX_LOST_SERVERS:
            cause, reason = (
                "two servers lost",
                "Two servers were lost while they had this call, so no third gets it.",
            )
        elif self._client.has_data and not (self._record or self._rest_at):
            cause, reason = "no record", "The server was lost, and this reply has no record to go on from."
        else:
            return
        self._router.given_up[cause] += 1
        raise HttpError(502, "BadGatewayError", reason, headers=DO_NOT_RETRY)

    def _note_move(self, server: Server, cause: str) -> None:
        self._router.moves[cause] += 1
        log.debug(
            "call left a server", server=str(server.address), cause=cause, record_bytes=len(self._record)
        )

    async def _receive(self, server: Server, upstream: Upstream, head: ReplyHead) -> Next:
        status, headers = head
        if (tenant := headers.get(wire.TENANT)) is not None:
            self._router.keys.learn(self._request, tenant)
        if stored_id := headers.get(wire.STORED):
            self._router.affinity.note_stored(caller_of(self._request), stored_id, server)
        if headers.get("Content-Type") == wire.CONTENT_TYPE:
            if not self._record:
                self._fingerprint, self._has_lost_record = headers.get(wire.FINGERPRINT, ""), False
            await self._relay(server, upstream, headers)
            return Next.DONE
        length = "0" if self._request.method == "HEAD" else headers.get("Content-Length", "")
        if not length.isdecimal():
            raise Lost("its reply has no length")
        body = await upstream.read_body(int(length))
        if status != 503 and wire.TRY_ANOTHER not in headers:
            await self._client.send_whole(status, for_client(headers), body)
            return Next.DONE
        self._refused_by.add(server)
        if wire.DRAINING in headers:
            server.calls.discard(self)
            server.note_draining()
        elif wire.FINGERPRINT in headers and (
            status == 503 or not self._refusal or self._refusal.status != 503
        ):
            self._refusal = Refusal(status, headers, body)
        return Next.ANOTHER_SERVER

    async def _relay(self, server: Server, upstream: Upstream, outer: dict[str, str]) -> None:
        client = self._client
        while True:
            match await upstream.read_part(self._on_data):
                case None:
                    await client.drain()
                case Part(Kind.HEAD, _, data):
                    head = msgspec.json.decode(data, type=wire.Head)
                    if not client.has_started:
                        await client.start(for_client(outer, head.headers), head.status)
                    elif not client.fits(head.status, head.headers):
                        await client.send_whole(head.status, {}, await _first_data(upstream))
                        return
                case Part(Kind.FOLLOW, path, data):
                    self._rest_at = path.decode()
                    if not self._on_data(b"", data):
                        await client.drain()
                case Part(Kind.DRAINING, entries, _):
                    self._on_data(entries, b"")
                    server.note_draining()
                case Part(Kind.END, _, data):
                    outcome_of(self._request).end(int(data))
                    await client.finish()
                    return
                case _:
                    raise Lost("its reply has a part of an unknown kind")

    def _on_data(self, entries: bytes, data: bytes) -> bool:
        if not self._has_lost_record:
            record = self._record
            record += entries
            if len(record) > wire.MAX_RECORD_BYTES:
                self._has_lost_record = True
                record.clear()
            if 2 * len(record) > self._record_charge.size_bytes:  # a bytearray is copied as it grows
                self._record_charge.resize(2 * len(record) + RECORD_STEP_BYTES)
        return self._client.pass_on(data) if data else True


async def _first_data(upstream: Upstream) -> bytes:
    """An error's body fits one part."""
    found = bytearray()

    def take(entries: bytes, data: bytes) -> bool:
        found.extend(data)
        return not data

    await upstream.read_part(take)
    return bytes(found)
