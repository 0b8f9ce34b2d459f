"""Accepts connections up to a cap, charges what each holds, and drops those that stop reading."""

import asyncio
import socket
import ssl
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import cast

from aiohttp import hdrs, web
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from ninelives import EngineBusy, NinelivesError
from ninelives.actors.deadline import Deadline, weakly
from ninelives.actors.memory import MIB, Account, Charge
from ninelives.http.service import ANONYMOUS, Service
from ninelives.http.uploads import FREE_BYTES, READ_BYTES, Uploads

IDLE_CONNECTION_S = 75.0  # also for a call's headers to arrive
HANDSHAKE_S = 10.0
READ_BUFFER_BYTES = 1 << 16
MAX_BUFFERED_BODY_BYTES = 2 * READ_BUFFER_BYTES + (1 << 18)  # aiohttp's high-water mark, and one more read
CONNECTION_BYTES = 12 << 10
TLS_BYTES = 320 << 10  # asyncio's buffers and OpenSSL's, which grow by as much again with what passes
# Connections with much unread or unsent data are charged to this name, so that they are evicted first.
BACKLOGGED = "(backlogged)"
PROBE_CONNECTIONS = 32  # no call with a key may take these
ACCEPTS_PER_PASS = 128
MIN_ACCEPTS_AT_CAP = 2
# At the cap, a new connection has this many passes of the loop to send its call before it is the oldest.
PASSES_TO_CALL = 12
ACCEPT_PAUSE_S = 0.1

_LINE_BYTES = 1 << 10  # a parsed header, and its share of a pipelined call
_MAX_LINES_BYTES = 2 * MIB  # aiohttp parses only so many calls ahead
_NO_CONNECTION = "The server is at its limit of connections, and this tenant has the most; try again shortly."


class Connection(web.RequestHandler):
    """One client's socket.

    Its memory is charged to the tenant of the call in progress, and between calls to no tenant.
    """

    def __init__(self, listener: "Listener", accepted: socket.socket, *, is_tls: bool) -> None:
        super().__init__(
            listener.server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=IDLE_CONNECTION_S,
            read_bufsize=READ_BUFFER_BYTES,
        )
        self._listener = listener
        self._accepted = accepted
        self._is_tls = is_tls
        self._channel: asyncio.Transport | None = None  # aiohttp forgets its own before that has closed
        self._write_deadline = Deadline(weakly(self.drop))
        self._charge: Charge | None = None
        self._body: StreamReader = EMPTY_PAYLOAD  # of the latest call
        # This leaves out the headers of all the calls so far, and the bodies of all but the latest.
        self._received_bytes = 0
        self._lines = 0  # of headers that no call has taken yet
        self._call_bytes = 0
        self._is_discarding = False
        self._uploaded_bytes = 0  # since the last call ended
        self._awaits_turn = False
        self._tls_bytes = TLS_BYTES if is_tls else 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._channel = cast(asyncio.Transport, transport)
        self._read_at_most(FREE_BYTES)
        # Whatever the socket does not take at once pauses the writing. TLS would pause for ever at 0.
        self._channel.set_write_buffer_limits(int(self._is_tls), 0)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.forget()

    def data_received(self, data: bytes) -> None:
        if self._is_discarding:
            return
        self._received_bytes += len(data)
        if self._is_tls:
            self._tls_bytes = min(self._tls_bytes + len(data), 2 * TLS_BYTES)
        if self._body.is_eof():
            self._lines += data.count(b"\n")
        super().data_received(data)
        self._recharge()
        self._uploaded_bytes += len(data)
        if data and self._uploaded_bytes >= FREE_BYTES and self._charge and not self._awaits_turn:
            self._awaits_turn = True
            self._read_at_most(READ_BYTES)
            self._pause_transport_reading()
            self._listener.uploads.wait_for_turn(self._charge.account.tenant, self._take_turn)

    def _read_at_most(self, size_bytes: int) -> None:
        if self._channel:
            self._channel.max_size = size_bytes  # type: ignore[attr-defined]

    @property
    def is_pipelining(self) -> bool:
        """Whether further calls were sent ahead of their turn."""
        return bool(self._messages)

    def _take_turn(self) -> None:
        self._awaits_turn = False
        if not (self._reading_paused or self._buffer_paused):
            self._resume_transport_reading()

    def _resume_transport_reading(self) -> None:
        if not self._awaits_turn:
            super()._resume_transport_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_deadline.set(self._listener.service.settings.write_timeout)
        self._recharge()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_deadline.clear()
        self._recharge()

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        if hdrs.CONTENT_ENCODING in request.headers and not request.content.is_eof():
            # aiohttp would inflate the rest only to skip it, for any stranger, and never let the loop run.
            self._is_discarding = True
            resp.force_close()
        sent, is_reset = await super().finish_response(request, resp, start_time)
        if isinstance(sent, web.Response):
            sent.body = None  # aiohttp keeps the latest reply for as long as the connection
        return sent, is_reset

    def charge_to(self, account: Account | str) -> None:
        """Move the connection's charge to a call's account, or between calls to an idle one of this name."""
        if self._charge:
            self._charge.release()
        if isinstance(account, str):
            account = Account(self._listener.service.budget, account, is_idle=True)
        self._charge = account.charge(0, self.drop if account.is_idle else self._drop_if_stalled)
        self._recharge()

    @contextmanager
    def serving(self, request: web.BaseRequest, account: Account) -> Iterator[None]:
        """Charge the connection to a call until that ends.

        At the cap it raises EngineBusy if the call's tenant has the most connections.
        """
        head_bytes = sum(len(name) + len(value) + 4 for name, value in request.raw_headers)
        head_bytes += len(request.method) + len(request.raw_path) + len("  HTTP/1.1\r\n\r\n")
        self._received_bytes = max(0, self._unread_bytes() - head_bytes)
        self._body = request.content
        self._lines = min(max(0, self._lines - len(request.raw_headers)), self._unread_bytes())
        self._call_bytes = 3 * head_bytes + 256 * len(request.raw_headers)  # aiohttp keeps the latest call
        self._listener.begin_call(self, account)
        try:
            self.charge_to(account)
            yield
        finally:
            if not self.is_pipelining:
                self._uploaded_bytes = 0
                self._read_at_most(FREE_BYTES)
            if self._listener.end_call(self, account):
                self.charge_to(ANONYMOUS)
            else:
                self.forget()

    def drop(self) -> None:
        if self._channel:
            self._channel.abort()
        else:
            with suppress(OSError):
                self._accepted.shutdown(socket.SHUT_RDWR)  # its handshake fails, or it reads its end at once

    def forget(self) -> None:
        self._write_deadline.clear()
        self._listener.forget(self)
        if self._charge:
            self._charge.release()
        self._charge = self._channel = None

    def _drop_if_stalled(self) -> None:
        """Drop an evicted call only if it cannot write, as otherwise it can tell its client why it ends."""
        if self.writing_paused:
            self.drop()

    def _unread_bytes(self) -> int:
        """The bytes of unfinished headers, and of calls that were sent ahead of their turn."""
        body_bytes = 0 if self._body is EMPTY_PAYLOAD else self._body.total_raw_bytes
        return max(0, self._received_bytes - body_bytes)

    def _recharge(self) -> None:
        if self._charge is None:
            return
        account, size_bytes = self._charge.account, self._call_bytes
        size_bytes += 3 * self._unread_bytes() + min(self._lines * _LINE_BYTES, _MAX_LINES_BYTES)
        size_bytes += 0 if self._body.at_eof() else min(self._body.total_bytes, MAX_BUFFERED_BODY_BYTES)
        size_bytes += 2 * self._channel.get_write_buffer_size() if self._channel else 0
        is_between_calls = account.is_idle and account.tenant == ANONYMOUS
        if is_between_calls and size_bytes > READ_BUFFER_BYTES and not account.error:
            self.charge_to(BACKLOGGED)
            return
        try:
            self._charge.resize(CONNECTION_BYTES + self._tls_bytes + size_bytes)
        except NinelivesError as error:
            if account.is_idle or self._unread_bytes() > READ_BUFFER_BYTES:
                self.drop()
            account.evict(error)


class Listener:
    """At the cap, a new connection takes the place of the one that has gone longest without a call."""

    def __init__(self, service: Service, server: web.Server, max_connections: int) -> None:
        self.service = service
        self.server = server
        self.uploads = Uploads(service.is_using_the_cpu)
        self._max_connections = max_connections
        self._max_calls = max_connections - min(PROBE_CONNECTIONS, max_connections // 2)
        self._loop = asyncio.get_running_loop()
        self._sockets: list[socket.socket] = []
        self._open: set[Connection] = set()
        self._idle = OrderedDict[Connection, None]()  # probes and refused calls count as idle
        self._busy: dict[str, dict[Connection, Account]] = {}  # by tenant, oldest first
        self._connecting: set[asyncio.Task[object]] = set()

    def listen(self, listening: socket.socket, tls: ssl.SSLContext | None) -> None:
        """Accept connections on this socket.

        asyncio's own server would accept its whole backlog at once, whatever the limit on files.
        """
        listening.setblocking(False)
        self._sockets.append(listening)
        self._resume(listening, tls)

    def close(self) -> None:
        for listening in self._sockets:
            self._loop.remove_reader(listening)
            listening.close()
        for task in self._connecting:
            task.cancel()

    def begin_call(self, connection: Connection, account: Account) -> None:
        if account.tenant == ANONYMOUS or connection not in self._open:
            return
        if sum(map(len, self._busy.values())) >= self._max_calls:
            largest = max(self._busy.values(), key=len)
            if len(largest) <= len(self._busy.get(account.tenant, ())) + 1:
                raise EngineBusy(_NO_CONNECTION)
            newest, its_account = largest.popitem()
            self._idle[newest] = None
            its_account.evict(EngineBusy(_NO_CONNECTION))
        self._idle.pop(connection, None)
        self._busy.setdefault(account.tenant, {})[connection] = account

    def end_call(self, connection: Connection, account: Account) -> bool:
        """Return whether the connection is still open."""
        self._busy.get(account.tenant, {}).pop(connection, None)
        if is_open := connection in self._open:
            self._idle[connection] = None
            self._idle.move_to_end(connection)
        return is_open

    def forget(self, connection: Connection) -> None:
        self._open.discard(connection)
        self._idle.pop(connection, None)

    def _resume(self, listening: socket.socket, tls: ssl.SSLContext | None) -> None:
        if listening.fileno() >= 0:
            self._loop.add_reader(listening, self._accept, listening, tls)

    def _accept(self, listening: socket.socket, tls: ssl.SSLContext | None) -> None:
        room = self._max_connections - len(self._open)
        replaceable = max(MIN_ACCEPTS_AT_CAP, len(self._idle) // PASSES_TO_CALL)
        for _ in range(min(room if room > 0 else room + replaceable, ACCEPTS_PER_PASS)):
            try:
                accepted, _ = listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # the system has no descriptor or memory for it
                self._loop.remove_reader(listening)
                self._loop.call_later(ACCEPT_PAUSE_S, self._resume, listening, tls)
                return
            if room <= 0 and self._idle:
                self._idle.popitem(last=False)[0].drop()
            self._connect(accepted, tls)

    def _connect(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        connection = Connection(self, accepted, is_tls=tls is not None)
        self._open.add(connection)
        self._idle[connection] = None
        connection.charge_to(ANONYMOUS)
        connecting = self._loop.connect_accepted_socket(
            lambda: connection, accepted, ssl=tls, ssl_handshake_timeout=HANDSHAKE_S if tls else None
        )
        self._connecting.add(task := self._loop.create_task(connecting))
        task.add_done_callback(partial(self._on_connected, connection, accepted))

    def _on_connected(
        self, connection: Connection, accepted: socket.socket, task: asyncio.Task[object]
    ) -> None:
        self._connecting.discard(task)
        if task.cancelled() or task.exception():
            connection.forget()
            self._loop.call_soon(accepted.close)  # after its transport, if it came to have one
