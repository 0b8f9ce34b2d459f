"""Writes replies, plain or as server-sent events, to clients that may stop reading."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, closing, suppress
from functools import partial

import msgspec
from aiohttp import web

from ninelives.http.errors import HttpError
from ninelives.http.outcome import outcome_of
from ninelives.http.relay import RelayWriter, open_writer
from ninelives.http.service import ACCOUNT, SERVICE
from ninelives.http.writer import WRITE_BYTES as WRITE_BYTES

KEEP_ALIVE = b": keep-alive\n\n"
DONE = b"data: [DONE]\n\n"
GATHERED_BYTES = 1 << 20

EVENT_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_JSON = {"Content-Type": "application/json"}

encode = msgspec.json.Encoder().encode


def frame(event: object) -> bytes:
    return b"data: " + encode(event) + b"\n\n"


def named_frame(name: str, /, **fields: object) -> bytes:
    """Anthropic's and the Responses API's form, which gives the type both in the event and before it."""
    return f"event: {name}\n".encode() + frame({"type": name, **fields})


def _error_frames(error: HttpError) -> bytes:
    return b"data: " + error.body() + b"\n\n" + DONE


async def send_json(request: web.Request, body: bytes) -> web.StreamResponse:
    if len(body) <= WRITE_BYTES or request.method == "HEAD":
        return web.Response(body=body, content_type="application/json")
    with closing(open_writer(request)) as writer, suppress(ConnectionError):
        writer.charge.grow(len(body))
        await writer.start(_JSON | {"Content-Length": str(len(body))})
        await writer.write_body(body)
        await writer.finish()
    return writer.response


async def send_json_parts(
    request: web.Request, parts: Iterator[bytes], part_bytes: int
) -> web.StreamResponse:
    """For a body that is costly to make, or too large to hold. Threads make it as the client reads it.

    To make one part takes up to `part_bytes`.
    """
    size_bytes = part_bytes + 2 * GATHERED_BYTES
    gather = partial(request.app[SERVICE].threads.run, partial(_gather, parts), request[ACCOUNT], size_bytes)

    async def next_data() -> bytes:
        writer.charge.resize(0)
        async with request[ACCOUNT].interruptible():
            data = await gather()
        writer.charge.grow(2 * len(data))  # its last part lives on in `parts`
        return data

    with closing(open_writer(request)) as writer, suppress(ConnectionError):
        data = await next_data()  # while an error can still have its own status
        await writer.start(_JSON)
        try:
            while data:
                await writer.write_body(data)
                del data
                data = await next_data()
        except ConnectionError:
            raise
        except Exception as error:
            outcome_of(request).fail(error)
            writer.abort()  # the body must not look whole
        else:
            await writer.finish()
    return writer.response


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
    rest_at: Callable[[], str] | None = None,
) -> web.StreamResponse:
    """From here on the status is 200. Silence is filled with `heartbeat`, and an error ends in `failure`.

    `rest_at` gives the path at which a router can GET the frames after those that have been yielded.
    """
    if request.method == "HEAD":  # aiohttp leaves out the body only of a reply that is not streamed
        return web.StreamResponse(headers=EVENT_HEADERS)
    interval_s = request.app[SERVICE].settings.sse_keep_alive_interval
    with closing(open_writer(request)) as writer, suppress(ConnectionError):
        if isinstance(writer, RelayWriter):
            writer.rest_at = rest_at
        await writer.start(EVENT_HEADERS)
        keep_alive = asyncio.create_task(writer.keep_alive(interval_s, heartbeat))
        try:
            async with aclosing(frames):
                async for data in frames:
                    if len(data) > WRITE_BYTES or writer.charge.size_bytes:
                        writer.charge.resize(2 * len(data))  # its maker may still hold its parts
                    if (wrapped := writer.wrap_frames(data)) and not writer.try_write(wrapped):
                        await writer.write(wrapped)
        except ConnectionError:
            raise
        except Exception as error:
            await writer.write_failure(error, failure)
        finally:
            keep_alive.cancel()
        await writer.finish()
    return writer.response
