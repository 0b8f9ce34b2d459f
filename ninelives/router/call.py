"""One routed call, from server to server until it has been answered."""

import asyncio
import math
from collections.abc import Iterator

import msgspec
from aiohttp import web

from ninelives.actors.memory import Charge
from ninelives.http import wire
from ninelives.http.errors import DO_NOT_RETRY, RETRY_SOON, HttpError
from ninelives.http.outcome import outcome_of
from ninelives.http.replies import EVENT_HEADERS
from ninelives.http.service import ACCOUNT
from ninelives.http.wire import Kind
from ninelives.observe.log import log
from ninelives.router.affinity import AffinityKeys
from ninelives.router.client import Client
from ninelives.router.headers import for_client, request_head
from ninelives.router.search import Reply, Search
from ninelives.router.servers import Server
from ninelives.router.service import ROUTER, caller_of
from ninelives.router.upstream import Lost, Part, ReplyHead, Upstream

MAX_LOST_SERVERS = 2  # the call itself may be what kills them
RECORD_STEP_BYTES = 1 << 12  # a record is charged so much at a time


class HandedOver(Exception):
    """The call has left a server that drains."""


class RoutedCall:
    def __init__(
        self, request: web.Request, client: Client, body: bytearray, keys: AffinityKeys, *, wants_stream: bool
    ) -> None:
        self._request = request
        self._router = request.app[ROUTER]
        self._account = request[ACCOUNT]
        self._client = client
        self._body = body
        self._keys = keys
        self._wants_stream = wants_stream
        self._clock = asyncio.get_running_loop().time

        self._record = bytearray()
        self._record_charge = self._account.charge()
        self._has_lost_record = False  # it outgrew its limit
        self._fingerprint = ""  # of the server that began the record
        self._rest_at = ""  # the path of a stream's rest, which takes the place of the body and the record

        self._upstream: Upstream | None = None
        self._lost_servers = 0
        self._search = Search(self._router, keys)
        self._deleted: Reply | None = None  # the answer to a DELETE, which every other server still gets
        self._keep_alive_at = self._clock() + self._router.settings.sse_keep_alive_interval

    @property
    def _has_begun(self) -> bool:
        return bool(self._record or self._rest_at)

    async def run(self) -> None:
        """Raises HttpError, what the budget raises, or ConnectionError if the client has gone."""
        with self._record_charge, self._account.charge() as buffered:
            while True:
                if server := self._pick():
                    if await self._try(server, buffered):
                        return
                elif reply := self._final_reply():
                    await self._client.send_whole(reply.status, for_client(reply.headers), reply.body)
                    return
                else:
                    await self._wait()

    def on_server_draining(self) -> None:
        """Move the call off a draining server.

        It stays only if it has no record, or if every ready server has another model.
        """
        fingerprints = {server.fingerprint for server in self._router.servers.ready}
        if self._upstream and self._record and (not fingerprints or self._fingerprint in fingerprints):
            self._upstream.abort(HandedOver())

    def on_server_silent(self) -> None:
        if self._upstream:
            self._upstream.abort(Lost("it has fallen silent"))

    def _pick(self) -> Server | None:
        search, servers = self._search, self._search.unasked
        if not self._record:
            return search.pick(servers) if servers else search.pick_unready(of_all=bool(self._deleted))
        same = [one for one in servers if one.fingerprint == self._fingerprint]
        server = search.pick(same if same or self._client.has_data else servers)
        if server and not same:
            self._record.clear()  # the client has had none of it, so another model may begin anew
        return server

    def _final_reply(self) -> Reply | None:
        if self._deleted and (not self._search.unasked or self._search.is_overdue):
            return self._deleted
        return self._search.final_refusal(has_begun=self._has_begun)

    async def _wait(self) -> None:
        router, client = self._router, self._client
        if self._search.is_overdue:
            router.given_up["no server"] += 1
            kind = "with this call's model " if self._record else ""
            message = (
                f"No server {kind}has been ready for {router.routing.wait_timeout_s:g} s; try again later."
            )
            raise HttpError(503, "ServiceUnavailableError", message, headers=RETRY_SOON)
        interval_s = router.settings.sse_keep_alive_interval
        if not (interval_s and (client.is_stream if client.has_started else self._wants_stream)):
            await self._search.wait(math.inf)
        elif self._clock() < self._keep_alive_at:
            await self._search.wait(self._keep_alive_at)
        else:
            await client.write_keep_alive()
            self._keep_alive_at = self._clock() + interval_s

    async def _try(self, server: Server, buffered: Charge) -> bool:
        """Send the call to this server, and return whether the client has had its whole reply."""
        upstream = Upstream(buffered)
        server.calls.add(self)
        try:
            try:
                await upstream.connect(server.address, self._router.routing.server_timeout_s)
            except OSError as error:
                server.note_lost(error.strerror or "it takes no connection")
                self._search.note_asked(server)
                return False
            self._upstream = upstream
            await upstream.send(self._pieces(server))
            return await self._receive(server, upstream, await upstream.read_head())
        except HandedOver:
            self._move(server, "draining")
        except Lost as error:
            was_draining = server.state == "draining"
            server.note_lost(str(error))
            self._lost_servers += not was_draining
            self._check_may_go_on()
            self._move(server, "draining" if was_draining else "lost")
        finally:
            server.calls.discard(self)
            self._upstream = None
            upstream.abort()
            buffered.resize(0)
        return False

    def _pieces(self, server: Server) -> Iterator[bytes | bytearray]:
        if self._rest_at:
            yield request_head(self._request, server.address, 0, 0, get=self._rest_at)
            return
        yield request_head(self._request, server.address, len(self._record), len(self._body))
        yield self._record
        yield self._body

    def _check_may_go_on(self) -> None:
        if self._lost_servers >= MAX_LOST_SERVERS:
            cause = "two servers lost"
            reason = "Two servers were lost while they had this call, so no third gets it."
        elif self._client.has_data and not self._has_begun:
            cause, reason = "no record", "The server was lost, and this reply has no record to go on from."
        else:
            return
        self._router.given_up[cause] += 1
        raise HttpError(502, "BadGatewayError", reason, headers=DO_NOT_RETRY)

    def _move(self, server: Server, cause: str) -> None:
        self._search = Search(self._router, self._keys, follows_loss=cause == "lost")
        if cause == "lost":
            self._router.servers.probe_now()
        else:
            self._search.note_asked(server)
        self._router.moves[cause] += 1
        log.debug(
            "call left a server", server=str(server.address), cause=cause, record_bytes=len(self._record)
        )

    async def _receive(self, server: Server, upstream: Upstream, head: ReplyHead) -> bool:
        """Pass the reply on, or return False if the call must go to another server."""
        status, headers = head
        if (tenant := headers.get(wire.TENANT)) is not None:
            self._router.keys.learn(self._request, tenant)
        if stored_id := headers.get(wire.STORED):
            self._router.affinity.note_stored(caller_of(self._request), stored_id, server)
        if headers.get("Content-Type") == wire.CONTENT_TYPE:
            if not self._record:
                self._fingerprint, self._has_lost_record = headers.get(wire.FINGERPRINT, ""), False
            await self._relay(server, upstream, headers)
            return True
        length = "0" if self._request.method == "HEAD" else headers.get("Content-Length", "")
        if not length.isdecimal():
            raise Lost("its reply has no length")
        reply = Reply(status, headers, await upstream.read_body(int(length)))
        if self._request.method == "DELETE" and status == 200:
            # A server that is lost between its commit and its reply leaves a second copy of a response.
            self._deleted = reply
            self._search.note_asked(server)
        elif (
            status == 503
            or wire.TRY_ANOTHER in headers
            or (status >= 400 and (self._has_begun or self._deleted))
        ):
            self._note_refusal(server, reply)
        else:
            await self._client.send_whole(status, for_client(headers), reply.body)
            return True
        return False

    def _note_refusal(self, server: Server, refusal: Reply) -> None:
        """Note that a server has refused the call.

        A refusal from one that loads or drains says nothing about the call, so it is not kept.
        """
        is_serving = wire.FINGERPRINT in refusal.headers and wire.DRAINING not in refusal.headers
        self._search.note_asked(server, refusal if is_serving else None)
        if wire.DRAINING in refusal.headers:
            server.calls.discard(self)
            server.note_draining()

    async def _relay(self, server: Server, upstream: Upstream, outer: dict[str, str]) -> None:
        client = self._client
        while True:
            match await upstream.read_part(self._on_data):
                case None:
                    await client.drain()
                case Part(Kind.HEAD, _, data):
                    head = msgspec.json.decode(data, type=wire.Head)
                    if head.status != 200 or (client.has_started and not client.fits(head.headers)):
                        _, body = await _first_data(upstream)  # which holds all of an error
                        await client.send_whole(head.status, for_client(outer, head.headers), body)
                        return
                    if not client.has_started:
                        await self._start(upstream, for_client(outer, head.headers))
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

    async def _start(self, upstream: Upstream, headers: dict[str, str]) -> None:
        """A plain reply waits for its body, since another server's may have another length."""
        is_stream = headers.get("Content-Type") == EVENT_HEADERS["Content-Type"]
        entries, data = (b"", b"") if is_stream else await _first_data(upstream)
        await self._client.start(headers)
        if not self._on_data(entries, data):
            await self._client.drain()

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


async def _first_data(upstream: Upstream) -> tuple[bytes, bytes]:
    """The entries up to the first bytes of a plain body, and those bytes."""
    all_entries, found = bytearray(), bytearray()

    def take(entries: bytes, data: bytes) -> bool:
        all_entries.extend(entries)
        found.extend(data)
        return not data

    while part := await upstream.read_part(take):
        if part.kind != Kind.DRAINING:  # a health probe tells that too
            raise Lost("its reply has no body")
        all_entries.extend(part.entries)
    return bytes(all_entries), bytes(found)
