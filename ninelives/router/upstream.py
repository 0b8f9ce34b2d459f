"""One call's connection to a server.

A token's part goes to the client from the socket's own callback. To wake a task for it, under an HTTP
client's parser and queue, would cost several times as much, and a step's tokens all come at once.
"""

import asyncio
import socket
import ssl
import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

from ninelives.actors.memory import Charge
from ninelives.errors import NinelivesError
from ninelives.http.wire import PART_HEADER, Kind
from ninelives.http.writer import WRITE_BYTES

MAX_HEAD_BYTES = 1 << 16
READ_AHEAD_BYTES = 1 << 16  # while nobody waits for more
# A machine may be replaced between two health probes, and the new one would never write to the old socket.
_TCP_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # or each call would keep a port for a minute after its end
_DATA = int(Kind.DATA)

OnData = Callable[[bytes, bytes], bool]
"""Takes a DATA part's entries and data, and returns whether it can take more."""


class Lost(Exception):
    """The connection has ended before the reply did, or the server does not speak as one of ours."""


class Address(NamedTuple):
    ip: str
    port: int
    name: str  # as in the URL
    tls: ssl.SSLContext | None

    def __str__(self) -> str:
        return _authority(self.ip, self.port)

    @property
    def host_header(self) -> str:
        return _authority(self.name, self.port)


class ReplyHead(NamedTuple):
    status: int
    headers: dict[str, str]  # with each word of a name capitalised


class Part(NamedTuple):
    kind: int
    entries: bytes
    data: bytes


class Upstream(asyncio.Protocol):
    """No wait here has a deadline of its own. Whoever watches the server calls `abort`."""

    def __init__(self, charge: Charge | None = None) -> None:
        self._charge = charge  # for what is buffered
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self._waiter: asyncio.Future[None] | None = None
        self._on_data: OnData | None = None
        self._error: Exception | None = None
        self._is_writable = True

    async def connect(self, address: Address, timeout_s: float) -> None:
        """Raises OSError."""
        name = address.name if address.tls else None
        async with asyncio.timeout(timeout_s):
            await asyncio.get_running_loop().create_connection(
                lambda: self, address.ip, address.port, ssl=address.tls, server_hostname=name
            )

    async def send(self, pieces: Iterable[bytes | bytearray]) -> None:
        """Send a request. It stops early if the server has answered already, or has gone."""
        for piece in pieces:
            for start in range(0, len(piece), WRITE_BYTES):
                while not (self._is_writable or self._buffer or self._error):
                    await self._wait()
                if self._buffer or self._error or self._transport is None:
                    return
                self._transport.write(piece[start : start + WRITE_BYTES])

    async def read_head(self) -> ReplyHead:
        while (end := self._buffer.find(b"\r\n\r\n")) < 0:
            if len(self._buffer) > MAX_HEAD_BYTES:
                raise Lost("its reply has no head")
            await self._wait()
        first, *lines = self._take(end + 4)[:-4].decode(errors="surrogateescape").split("\r\n")
        if not first.startswith("HTTP/1.") or not (first[9:12].isascii() and first[9:12].isdigit()):
            raise Lost("its reply is not HTTP")
        fields = (line.partition(":") for line in lines)
        return ReplyHead(int(first[9:12]), {name.title(): value.strip() for name, _, value in fields})

    async def read_body(self, size_bytes: int) -> bytes:
        while len(self._buffer) < size_bytes:
            await self._wait()
        return self._take(size_bytes)

    async def read_part(self, on_data: OnData) -> Part | None:
        """DATA parts go to `on_data`. Returns the next part of another kind, or None if that is full."""
        self._on_data = on_data
        try:
            while not self._pass_data(on_data):
                await self._wait()
                if self._on_data is None:
                    return None
            return self._take_part() if self._on_data is not None else None
        finally:
            self._on_data = None

    def abort(self, error: Exception | None = None) -> None:
        """Whoever reads gets the error, and nothing that has been buffered."""
        self._error = error or self._error or Lost("it was closed")
        self._buffer.clear()
        if self._transport:
            self._transport.abort()
        self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        own = transport.get_extra_info("socket")
        own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_KEEP_ALIVE.items():
            if hasattr(socket, name):
                own.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport, self._error = None, self._error or Lost("it closed the connection")
        self._wake()

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        self._wake()

    def data_received(self, data: bytes) -> None:
        try:
            if (on_data := self._on_data) and not self._buffer and len(data) >= PART_HEADER.size:
                kind, entries_bytes, data_bytes = PART_HEADER.unpack_from(data)
                if kind == _DATA and (middle := PART_HEADER.size + entries_bytes) + data_bytes == len(data):
                    if not on_data(data[PART_HEADER.size : middle], data[middle:]):
                        self._on_data = None
                        self._wake()
                    return
            self._buffer += data
            if on_data is None or self._pass_data(on_data):
                if self._waiter is None and len(self._buffer) > READ_AHEAD_BYTES and self._transport:
                    self._transport.pause_reading()
                self._wake()
            self._recharge()
        except NinelivesError as error:
            self.abort(type(error)(*error.args))

    def _pass_data(self, on_data: OnData) -> bool:
        """Pass on the DATA parts that are buffered, and return whether the reader has something to do."""
        while self._has_part():
            if self._buffer[0] != _DATA:
                return True
            _, entries, data = self._take_part()
            if not on_data(entries, data):
                self._on_data = None
                return True
        return False

    def _has_part(self) -> bool:
        buffer, least = self._buffer, PART_HEADER.size
        return len(buffer) >= least and len(buffer) >= least + sum(PART_HEADER.unpack_from(buffer)[1:])

    def _take_part(self) -> Part:
        kind, entries_bytes, data_bytes = PART_HEADER.unpack(self._take(PART_HEADER.size))
        return Part(kind, self._take(entries_bytes), self._take(data_bytes))

    def _take(self, size_bytes: int) -> bytes:
        taken = bytes(self._buffer[:size_bytes])
        del self._buffer[:size_bytes]
        return taken

    def _recharge(self) -> None:
        if self._charge:
            self._charge.resize(3 * len(self._buffer))  # with the copies that taking a part makes

    async def _wait(self) -> None:
        if self._error:
            raise type(self._error)(*self._error.args)
        self._recharge()
        if self._transport:
            self._transport.resume_reading()
        self._waiter = asyncio.get_running_loop().create_future()
        try:
            await self._waiter
        finally:
            self._waiter = None

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
