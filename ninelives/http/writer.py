"""Writes one reply to a client that may stop reading."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

from aiohttp import HttpVersion11, web

from ninelives.actors.deadline import Deadline, weakly
from ninelives.http.errors import HttpError
from ninelives.http.outcome import CLIENT_GONE, outcome_of
from ninelives.http.service import ACCOUNT, SERVICE

WRITE_BYTES = 1 << 16


class Writer:
    """Waits for the client when the socket's buffer is full, and drops it after the write timeout."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse()
        self._request = request
        self._transport, self._protocol = request.transport, request.protocol
        self._is_chunked = False
        self._timeout_s = request.app[SERVICE].settings.write_timeout
        self._deadline = Deadline(weakly(self._check))
        self._writes = 0  # in progress
        self._in_slices = asyncio.Lock()
        self._clock = asyncio.get_running_loop().time
        self._last_write_at = self._clock()
        self._outcome = outcome_of(request)
        self.charge = request[ACCOUNT].charge(0, self._on_evict)  # for what is being written

    async def start(self, headers: Mapping[str, str], status: int = 200) -> None:
        self.response.set_status(status)
        self.response.headers.update(headers)
        await self.response.prepare(self._request)
        self._is_chunked = self.response.content_length is None and self._request.version >= HttpVersion11

    def try_write(self, data: bytes) -> bool:
        """It costs no coroutine and no deadline. False, with nothing written, if it may have to wait."""
        if self._writes or len(data) > WRITE_BYTES or self._protocol.writing_paused:
            return False
        self._last_write_at = self._clock()
        return self._send(data)

    async def write(self, data: bytes) -> None:
        """One write waits for the end of another, so that a frame and a heartbeat never mix."""
        self._deadline.set(self._timeout_s)
        self._writes += 1
        try:
            if len(data) <= WRITE_BYTES and self._writes == 1:
                await self.response.write(data)
                return
            async with self._in_slices:
                for start in range(0, len(data), WRITE_BYTES):
                    await self.response.write(data[start : start + WRITE_BYTES])
                    await asyncio.sleep(0)  # a client that keeps up would otherwise never let the loop run
                    if self._timeout_s:
                        self._deadline.set(self._timeout_s)
        finally:
            self._writes -= 1
            self._last_write_at = self._clock()

    async def write_body(self, data: bytes) -> None:
        await self.write(data)

    def wrap_frames(self, data: bytes) -> bytes:
        """What to write for a stream's next frames. Call it also where there are none."""
        return data

    def wrap_heartbeat(self, heartbeat: Callable[[], bytes]) -> bytes:
        return heartbeat()

    async def write_failure(self, error: Exception, failure: Callable[[HttpError], bytes]) -> None:
        await self.write(failure(self._outcome.fail(error)))

    async def keep_alive(self, interval_s: float, heartbeat: Callable[[], bytes]) -> None:
        with suppress(ConnectionError):
            while interval_s:
                await asyncio.sleep(interval_s - (self._clock() - self._last_write_at) % interval_s)
                if not self._writes and self._clock() - self._last_write_at >= interval_s:
                    await self.write(self.wrap_heartbeat(heartbeat))

    async def finish(self) -> None:
        """aiohttp would end the reply itself, but would then wait for the client with no deadline."""
        self._outcome.end(self.response.status)  # a client may leave as soon as it has the last event
        self._deadline.set(self._timeout_s)
        self._writes += 1
        await self.response.write_eof()

    def close(self) -> None:
        self._deadline.clear()
        self.charge.release()

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def _send(self, data: bytes) -> bool:
        """False if the client has gone."""
        if self._transport is None or self._transport.is_closing():
            return False
        self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
        return True

    def _check(self) -> None:
        if self._writes:
            if not self.charge.account.error:
                self._outcome.end(CLIENT_GONE, f"The client read nothing for {self._timeout_s:g} s.")
            self.abort()

    def _on_evict(self) -> None:
        """Its memory is needed, so it can wait for its client no longer."""
        self._timeout_s = 0
        self._deadline.set(0)
