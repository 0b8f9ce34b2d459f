"""The server's side of a call that comes through a router: its reply goes out in parts, with its record."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NoReturn

import msgspec
from aiohttp import web

from ninelives import DeltaRecord, EngineFailed, Stream
from ninelives.http import wire
from ninelives.http.errors import HttpError
from ninelives.http.ids import CallIds
from ninelives.http.keys import TENANT
from ninelives.http.outcome import outcome_of
from ninelives.http.record import Progress, entry, opening
from ninelives.http.service import SERVICE
from ninelives.http.wire import Kind, part
from ninelives.http.writer import WRITE_BYTES, Writer

REPORT_INTERVAL_S = 0.25  # between the entries of a plain call, which has no frames for them to go with

STORED_ID = web.RequestKey("stored_id", str)


def is_relayed(request: web.Request) -> bool:
    return request.headers.get(wire.RELAY) == wire.VERSION


def is_handed_over(request: web.Request, error: Exception) -> bool:
    """To a router, an engine that has ended is a lost server, and no fault of the call's."""
    return is_relayed(request) and isinstance(error, EngineFailed)


def hang_up(request: web.Request, error: Exception) -> NoReturn:
    """The router then goes on elsewhere."""
    outcome_of(request).fail(error)
    if request.transport:
        request.transport.abort()
    raise ConnectionResetError


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    """Every reply to a router tells it how the server is."""
    if not is_relayed(request):
        return
    service, headers = request.app[SERVICE], response.headers
    headers[wire.RELAY], headers[wire.CALLS] = wire.VERSION, str(service.calls)
    if service.loaded:
        headers[wire.FINGERPRINT] = service.loaded.fingerprint
    if service.is_draining:
        headers[wire.DRAINING] = "1"
    if TENANT in request:
        headers[wire.TENANT] = request[TENANT]
    if STORED_ID in request:
        headers[wire.STORED] = request[STORED_ID]


class RelayWriter(Writer):
    """A resumed call makes its whole reply again. What the client has had of it is left out here."""

    def __init__(self, request: web.Request, before: Progress | None = None) -> None:
        super().__init__(request)
        self.rest_at: Callable[[], str] | None = None  # for a stream that can be fetched again
        self._is_resumed = before is not None
        self._had = before.sent if before else 0
        self._heartbeats = before.heartbeats if before else 0
        self._sent = 0
        self._deltas: list[DeltaRecord] = []  # since the last part; the stream's log is charged for them
        self._status = 0  # of the client's reply, once it has begun
        self._reporter: asyncio.Task[None] | None = None

    @property
    def has_started(self) -> bool:
        return bool(self._status)

    async def follow(self, stream: Stream, ids: CallIds, history: bytes) -> None:
        """Keep the router's record up to date with what is read from the stream.

        A record whose files are already too large for a router to keep is never begun.
        """
        await self._open()
        if not self._is_resumed:
            record = stream.record
            if len(history) + (files_bytes := sum(map(len, record.files))) > wire.MAX_RECORD_BYTES:
                return
            with self.charge.account.charge() as copies:
                await copies.reserve(2 * files_bytes)
                await self.write(part(Kind.DATA, opening(record, ids, history)))
        stream.on_record = self._deltas.append
        self._reporter = asyncio.create_task(self._report())

    async def start(self, headers: Mapping[str, str], status: int = 200) -> None:
        await self._open()
        self._status = self._outcome.sent_status = status
        await self.write(part(Kind.HEAD, data=msgspec.json.encode(wire.Head(status, dict(headers)))))

    async def write_body(self, data: bytes) -> None:
        skipped = min(len(data), max(0, self._had - self._sent)) if self._status == 200 else 0
        self._sent += skipped
        for start in range(skipped, len(data), WRITE_BYTES):
            self._sent += len(some := data[start : start + WRITE_BYTES])
            await self.write(self._part(some))

    def wrap_frames(self, data: bytes) -> bytes:
        self._sent += 1
        return self._part(data) if data and self._sent > self._had else b""

    def wrap_heartbeat(self, heartbeat: Callable[[], bytes]) -> bytes:
        if self._sent < self._had:
            return part(Kind.DATA, data=b": keep-alive\n\n")  # the protocol's own would be out of date
        data = heartbeat()
        self._heartbeats += bool(data)
        return self._part(data)

    async def write_failure(self, error: Exception, failure: Callable[[HttpError], bytes]) -> None:
        self.leave_if_lost(error)
        await self.write(part(Kind.DATA, data=failure(self._outcome.fail(error))) + self._end())

    def leave_if_lost(self, error: Exception) -> None:
        if is_handed_over(self._request, error) or (self.rest_at and self._request.app[SERVICE].is_draining):
            hang_up(self._request, error)

    async def finish(self) -> None:
        await self.write(self._end())
        if self._reporter:
            self._reporter.cancel()
        await super().finish()

    def close(self) -> None:
        if self._reporter:
            self._reporter.cancel()
        self._reporter = self.rest_at = None
        super().close()

    async def _open(self) -> None:
        if not self.response.prepared:
            await super().start({"Content-Type": wire.CONTENT_TYPE})

    def _end(self) -> bytes:
        self._outcome.end(self._status)
        return part(Kind.END, data=b"%d" % self._outcome.status)

    def _part(self, data: bytes, kind: Kind = Kind.DATA) -> bytes:
        if self.rest_at:
            return part(Kind.FOLLOW, self.rest_at().encode(), data)
        if not self._reporter:
            return part(kind, data=data)
        sent, deltas = max(self._sent, self._had), self._deltas
        entries = entry(Progress(sent, self._heartbeats, deltas.pop() if deltas else None))
        if deltas:
            entries = b"".join([entry(Progress(sent, self._heartbeats, one)) for one in deltas]) + entries
            deltas.clear()
        return part(kind, entries, data)

    async def _report(self) -> None:
        service = self._request.app[SERVICE]
        with suppress(ConnectionError):
            while not service.is_draining:
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if self._status else REPORT_INTERVAL_S):
                        await service.draining.wait()
                if self._deltas and not self._status:
                    await self.write(self._part(b""))
            await self.write(self._part(b"", Kind.DRAINING))


RELAY_WRITER = web.RequestKey("relay_writer", RelayWriter)  # of a call that has a record


def open_writer(request: web.Request) -> Writer:
    return request.get(RELAY_WRITER) or (RelayWriter(request) if is_relayed(request) else Writer(request))
