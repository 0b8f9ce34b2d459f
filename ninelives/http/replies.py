"""Writes replies, plain or as server-sent events, to clients that may stop reading."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

import msgspec
from aiohttp import web

from ninelives.actors.deadline import Deadline
from ninelives.http.errors import HttpError, translate
from ninelives.http.service import SERVICE

KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"data: [DONE]\n\n"
WRITE_BYTES = 1 << 16

encode = msgspec.json.Encoder().encode


def frame(event: object) -> bytes:
    return b"data: " + encode(event) + b"\n\n"


def named_frame(name: str, /, **fields: object) -> bytes:
    """Anthropic's and the Responses API's form, which gives the type both in the event and before it."""
    return f"event: {name}\n".encode() + frame({"type": name, **fields})


def _error_frames(error: HttpError) -> bytes:
    return b"data: " + error.body() + b"\n\n" + DONE


class _Writer:
    """Waits for the client when the socket's buffer is full, and drops it after the write timeout."""

    def __init__(self, request: web.Request, response: web.StreamResponse) -> None:
        self._response = response
        self._transport = request.transport
        self._timeout_s = request.app[SERVICE].settings.write_timeout
        self._deadline = Deadline(self._check)
        self._writes = 0  # in progress
        self.clock = asyncio.get_running_loop().time
        self.last_write_at = self.clock()

    async def write(self, data: bytes) -> None:
        self._deadline.set(self._timeout_s)
        self._writes += 1
        try:
            await self._response.write(data)
        finally:
            self._writes -= 1
            self.last_write_at = self.clock()

    async def keep_alive(self, interval_s: float, heartbeat: Callable[[], bytes]) -> None:
        with suppress(ConnectionError):
            while interval_s:
                await asyncio.sleep(interval_s - (self.clock() - self.last_write_at) % interval_s)
                if not self._writes and self.clock() - self.last_write_at >= interval_s:
                    await self.write(heartbeat())

    def close(self) -> None:
        self._deadline.clear()

    def _check(self) -> None:
        if self._writes and self._transport is not None:
            self._transport.abort()


async def send_json(request: web.Request, body: bytes) -> web.StreamResponse:
    if len(body) <= WRITE_BYTES:
        return web.Response(body=body, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    response.content_length = len(body)
    writer = _Writer(request, response)
    try:
        with suppress(ConnectionError):
            await response.prepare(request)
            for start in range(0, len(body), WRITE_BYTES):
                await writer.write(body[start : start + WRITE_BYTES])
    finally:
        writer.close()
    return response


async def send_events(
    request: web.Request,
    frames: AsyncGenerator[bytes],
    *,
    heartbeat: Callable[[], bytes] = lambda: KEEP_ALIVE,
    failure: Callable[[HttpError], bytes] = _error_frames,
) -> web.StreamResponse:
    """From here on the status is 200. Silence is filled with `heartbeat`, and an error ends in `failure`."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    writer = _Writer(request, response)
    interval_s = request.app[SERVICE].settings.sse_keep_alive_interval
    with suppress(ConnectionError):
        await response.prepare(request)
        keep_alive = asyncio.create_task(writer.keep_alive(interval_s, heartbeat))
        try:
            async with aclosing(frames):
                async for data in frames:
                    if data:
                        await writer.write(data)
        except ConnectionError:
            raise
        except Exception as error:
            await writer.write(failure(translate(error)))
        finally:
            keep_alive.cancel()
            writer.close()
    return response
