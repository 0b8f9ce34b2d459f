"""POST /v1/responses, and the routes for a stored response."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from functools import partial

import msgspec
from aiohttp import web

from ninelives import InvalidRequest, Stream
from ninelives.http.endpoint import Answer, Call, endpoint
from ninelives.http.errors import HttpError, translate
from ninelives.http.fields import Json
from ninelives.http.replies import encode, send_events, send_json
from ninelives.http.responses.output import Response
from ninelives.http.responses.request import Item, ResponsesBody, to_messages
from ninelives.http.responses.store import STORE, Entry, Store
from ninelives.http.responses.truncation import truncate_to_fit

REPLAYED_FRAMES = 256  # in one write


@endpoint(ResponsesBody)
async def create(call: Call, body: ResponsesBody, passed: Json) -> Answer:
    """Answer a conversation in the form of OpenAI's Responses API."""
    store = call.request.app[STORE]
    options, targets = body.options(passed)
    items = _items_through(store, body.previous_response_id) + body.items
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    messages = system + to_messages(items)
    if body.truncation == "auto":
        messages, options = await truncate_to_fit(call.engine, messages, options)
    response = Response(call.model, body.echoed(passed), targets)
    try:
        stream = await call.enter(call.engine.stream_chat(messages, **options))
    except InvalidRequest as error:
        if not body.stream or error.param != "input_tokens":
            raise
        return partial(send_events, call.request, _refusal(response, translate(error)))
    entry = Entry(response, body.store, encode(items) if body.store else b"", is_background=body.background)
    store.add(entry)
    call.held.callback(_end, store, entry)
    if not body.background:
        return partial(_send_events if body.stream else _send_whole, call.request, response, stream)
    if body.stream:
        entry.frames = []
        response.emit = partial(_record, store, entry, entry.frames)
    response.create()
    entry.task = asyncio.create_task(_run_in_background(call.held.pop_all(), store, response, stream))
    if entry.frames is None:
        return call.answer(response.json())
    return partial(send_events, call.request, _follow(entry, entry.frames, 0))


async def retrieve(request: web.Request) -> web.StreamResponse:
    """A stored response. With `stream=true`, the events of a background one, past `starting_after`."""
    entry = _stored(request)
    if request.query.get("stream", "").lower() not in ("true", "1"):
        return await send_json(request, encode(entry.response.json()))
    if entry.frames is None:
        raise InvalidRequest("stream needs a response that was made with background and stream.", "stream")
    after = request.query.get("starting_after", "-1")
    if not re.fullmatch(r"-1|[0-9]{1,18}", after):
        raise InvalidRequest("starting_after must be a sequence number.", "starting_after")
    return await send_events(request, _follow(entry, entry.frames, int(after) + 1))


async def cancel(request: web.Request) -> web.StreamResponse:
    """Cancel a background response. One that has ended stays as it is."""
    entry = _stored(request)
    if not entry.is_background:
        raise InvalidRequest(
            "Only a background response can be cancelled; to end another, disconnect.", "response_id"
        )
    if task := entry.task:
        task.cancel()
        await asyncio.wait([task])
    return await send_json(request, encode(entry.response.json()))


async def delete(request: web.Request) -> web.StreamResponse:
    """Forget a stored response, and cancel it if it runs in the background."""
    entry = _stored(request)
    request.app[STORE].remove(entry)
    if entry.task:
        entry.task.cancel()
    return web.json_response({"id": entry.response.id, "object": "response", "deleted": True})


def _stored(request: web.Request) -> Entry:
    return request.app[STORE].get(request.match_info["response_id"], "response_id")


def _items_through(store: Store, response_id: str | None) -> list[Item]:
    if not response_id:
        return []
    entry = store.get(response_id, "previous_response_id")
    if not entry.response.is_over:
        raise InvalidRequest(
            "previous_response_id names a response that is still running.", "previous_response_id"
        )
    earlier = msgspec.json.decode(entry.conversation, type=list[Item])
    return earlier + msgspec.convert(entry.response.output(), list[Item])


def _end(store: Store, entry: Entry) -> None:
    entry.response.cancel()  # if nothing else has ended it
    entry.response.emit = entry.task = None  # a cancelled task would keep its stream, and so the prompt
    store.end(entry, len(encode(entry.response.output())) if entry.is_kept else 0)


async def _send_whole(request: web.Request, response: Response, stream: Stream) -> web.StreamResponse:
    response.begin()
    try:
        async for delta in stream:
            response.feed(delta, stream.usage)
    except Exception as error:
        failure = translate(error)
        response.fail(failure)
        raise failure from None
    return await send_json(request, encode(response.json()))


async def _send_events(request: web.Request, response: Response, stream: Stream) -> web.StreamResponse:
    unsent: list[bytes] = []
    response.emit = unsent.append

    def take() -> bytes:
        data = b"".join(unsent)
        unsent.clear()
        return data

    async def frames() -> AsyncGenerator[bytes]:
        response.create()
        response.begin()
        yield take()
        async for delta in stream:
            response.feed(delta, stream.usage)
            yield take()

    def heartbeat() -> bytes:
        response.heartbeat()  # Codex's idle timer waits for an event, and not for a comment
        return take()

    def failure(error: HttpError) -> bytes:
        response.fail(error)
        return take()

    return await send_events(request, frames(), heartbeat=heartbeat, failure=failure)


async def _refusal(response: Response, error: HttpError) -> AsyncGenerator[bytes]:
    frames: list[bytes] = []
    response.emit = frames.append
    response.create()
    response.fail(error)
    yield b"".join(frames)


async def _run_in_background(held: AsyncExitStack, store: Store, response: Response, stream: Stream) -> None:
    async with held:
        try:
            response.begin()
            async for delta in stream:
                store.make_room()
                response.feed(delta, stream.usage)
        except Exception as error:
            response.fail(translate(error))


def _record(store: Store, entry: Entry, frames: list[bytes], frame: bytes) -> None:
    frames.append(frame)
    store.charge(entry, len(frame))
    entry.changed.set()


async def _follow(entry: Entry, frames: list[bytes], cursor: int) -> AsyncGenerator[bytes]:
    while cursor < len(frames) or not entry.response.is_over:
        if batch := frames[cursor : cursor + REPLAYED_FRAMES]:
            cursor += len(batch)
            yield b"".join(batch)
        else:
            entry.changed.clear()
            await entry.changed.wait()
