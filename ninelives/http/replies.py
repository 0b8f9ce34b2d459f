"""Writes replies, plain or as server-sent events, to clients that may stop reading."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, closing, suppress
from functools import partial

import msgspec
from aiohttp import web

from ninelives.actors.deadline import Deadline
from ninelives.http.errors import HttpError
from ninelives.http.outcome import CLIENT_GONE, outcome_of
from ninelives.http.service import ACCOUNT, SERVICE

KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"data: [DONE]\n\n"
WRITE_BYTES = 1 << 16
GATHERED_BYTES = 1 << 20

_JSON = {"Content-Type": "application/json"}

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
        self._in_slices = asyncio.Lock()
        self._clock = asyncio.get_running_loop().time
        self._last_write_at = self._clock()
        self._outcome = outcome_of(request)
        self.charge = request[ACCOUNT].charge(0, self._on_evict)  # for what is being written

    async def write(self, data: bytes) -> None:
        """One write waits for the end of another, so that a frame and a heartbeat never mix."""
        self._deadline.set(self._timeout_s)
        self._writes += 1
        try:
            if len(data) <= WRITE_BYTES and self._writes == 1:
                await self._response.write(data)
                return
            async with self._in_slices:
                for start in range(0, len(data), WRITE_BYTES):
                    await self._response.write(data[start : start + WRITE_BYTES])
                    await asyncio.sleep(0)  # a client that keeps up would otherwise never let the loop run
                    if self._timeout_s:
                        self._deadline.set(self._timeout_s)
        finally:
            self._writes -= 1
            self._last_write_at = self._clock()

    async def keep_alive(self, interval_s: float, heartbeat: Callable[[], bytes]) -> None:
        with suppress(ConnectionError):
            while interval_s:
                await asyncio.sleep(interval_s - (self._clock() - self._last_write_at) % interval_s)
                if not self._writes and self._clock() - self._last_write_at >= interval_s:
                    await self.write(heartbeat())

    async def finish(self) -> None:
        """aiohttp would end the reply itself, but would then wait for the client with no deadline."""
        self._outcome.end(self._response.status)  # a client may leave as soon as it has the last event
        self._deadline.set(self._timeout_s)
        self._writes += 1
        await self._response.write_eof()

    def close(self) -> None:
        self._deadline.clear()
        self.charge.release()

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def _check(self) -> None:
        if self._writes:
            if not self.charge.account.error:
                self._outcome.end(CLIENT_GONE, f"The client read nothing for {self._timeout_s:g} s.")
            self.abort()

    def _on_evict(self) -> None:
        """Its memory is needed, so it can wait for its client no longer."""
        self._timeout_s = 0
        self._deadline.set(0)


async def send_json(request: web.Request, body: bytes) -> web.StreamResponse:
    if len(body) <= WRITE_BYTES or request.method == "HEAD":
        return web.Response(body=body, content_type="application/json")
    response = web.StreamResponse(headers=_JSON)
    response.content_length = len(body)
    with suppress(ConnectionError), closing(_Writer(request, response)) as writer:
        writer.charge.grow(len(body))
        await response.prepare(request)
        await writer.write(body)
        await writer.finish()
    return response


async def send_json_parts(
    request: web.Request, parts: Iterator[bytes], part_bytes: int
) -> web.StreamResponse:
    """For a body that is costly to make, or too large to hold. Threads make it as the client reads it.

    To make one part takes up to `part_bytes`.
    """
    response = web.StreamResponse(headers=_JSON)
    size_bytes = part_bytes + 2 * GATHERED_BYTES
    gather = partial(request.app[SERVICE].threads.run, partial(_gather, parts), request[ACCOUNT], size_bytes)

    async def next_data() -> bytes:
        writer.charge.resize(0)
        async with request[ACCOUNT].interruptible():
            data = await gather()
        writer.charge.grow(2 * len(data))  # its last part lives on in `parts`
        return data

    with suppress(ConnectionError), closing(_Writer(request, response)) as writer:
        data = await next_data()  # while an error can still have its own status
        await response.prepare(request)
        try:
            while data:
                await writer.write(data)
                del data
                data = await next_data()
        except ConnectionError:
            raise
        except Exception as error:
            outcome_of(request).fail(error)
            writer.abort()  # the body must not look whole
        else:
            await writer.finish()
    return response


def _gather(parts: Iterator[bytes]) -> bytes:
    """Enough of the next parts to be worth a thread."""
    gathered, size = [], 0
    for part in parts:
        gathered.append(part)
        if (size := size + len(part)) > GATHERED_BYTES:
            break
    return b"".join(gathered)


async def send_events(
    request: web.Request,
    frames: AsyncGenerator[bytes],
    *,
    heartbeat: Callable[[], bytes] = lambda: KEEP_ALIVE,
    failure: Callable[[HttpError], bytes] = _error_frames,
) -> web.StreamResponse:
    """From here on the status is 200. Silence is filled with `heartbeat`, and an error ends in `failure`."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    if request.method == "HEAD":  # aiohttp leaves out the body only of a reply that is not streamed
        return response
    interval_s = request.app[SERVICE].settings.sse_keep_alive_interval
    with suppress(ConnectionError), closing(_Writer(request, response)) as writer:
        await response.prepare(request)
        keep_alive = asyncio.create_task(writer.keep_alive(interval_s, heartbeat))
        try:
            async with aclosing(frames):
                async for data in frames:
                    if len(data) > WRITE_BYTES or writer.charge.size_bytes:
                        writer.charge.resize(2 * len(data))  # its maker may still hold its parts
                    if data:
                        await writer.write(data)
        except ConnectionError:
            raise
        except Exception as error:
            await writer.write(failure(outcome_of(request).fail(error)))
        finally:
            keep_alive.cancel()
        await writer.finish()
    return response
