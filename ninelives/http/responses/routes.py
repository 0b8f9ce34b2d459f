"""POST /v1/responses, and the routes for a stored response."""

import re
from collections.abc import AsyncGenerator
from functools import partial

import msgspec
from aiohttp import web

from ninelives import InvalidRequest, Stream
from ninelives.actors.memory import Charge
from ninelives.http.access import ACCESS
from ninelives.http.endpoint import Answer, Call, endpoint
from ninelives.http.errors import HttpError
from ninelives.http.fields import Json
from ninelives.http.headers import request_id
from ninelives.http.outcome import Outcome, outcome_of
from ninelives.http.relay import STORED_ID, is_handed_over
from ninelives.http.replies import encode, send_events, send_json
from ninelives.http.responses import routed, running
from ninelives.http.responses.images import inline_images
from ninelives.http.responses.output import Response
from ninelives.http.responses.references import with_references
from ninelives.http.responses.request import Item, ResponsesBody, image_bytes
from ninelives.http.responses.running import ECHO_COPIES, Feed
from ninelives.http.responses.store import STORE, BackgroundCall, Entry, Stored
from ninelives.http.responses.tools import Target
from ninelives.http.responses.truncation import truncate_to_fit
from ninelives.http.service import ACCOUNT

PLAIN_SAVE_S = 10.0  # how long a reply that is not streamed waits to be stored


@endpoint(ResponsesBody)
async def create(call: Call, body: ResponsesBody, passed: Json) -> Answer:
    """Answer a conversation in the form of OpenAI's Responses API."""
    store = call.request.app[STORE]
    with call.account.charge() as history, call.account.charge() as chat:
        items = await routed.conversation(call, body, history, partial(_conversation, call, body, history))
        items_bytes = history.size_bytes
        messages, options, targets = await _chat(call, body, passed, items, items_bytes, chat)
        await call.hold(running.targets_bytes(targets))
        call.held.callback(targets.clear)  # a stored response has no more calls to name
        await history.reserve(3 * (items_bytes + call.body_bytes))  # both are encoded again
        response = Response(call.model, body.echoed(passed), targets, call.ids, call.account.tenant)
        conversation = bytes(memoryview(encode(items))) if body.store else b""  # msgspec's has spare room
        history.resize(items_bytes + len(conversation) + response.echoed_bytes)
        try:
            stream = await call.enter(call.engine.stream_chat(messages, **options))
        except InvalidRequest as error:
            if not body.stream or error.param != "input_tokens":
                raise
            await call.hold((1 + ECHO_COPIES) * response.echoed_bytes)
            return partial(
                send_events, call.request, _refusal(response, outcome_of(call.request).fail(error))
            )
    response.note_weights(stream.weight_version)
    entry = Entry(response, body.store, conversation, call.account.charge(), is_background=body.background)
    entry.image_bytes = image_bytes(items) if body.store else 0
    feed = await running.add(store, entry, stream, call.held, is_streamed=body.stream)
    if body.store:
        call.request[STORED_ID] = response.id
    if not body.background:
        routed.attach(call, entry)
        return partial(_send_events if body.stream else _send_whole, call.request, entry, stream, feed)
    return await _start_in_background(call, body, passed, entry, stream, feed)


async def _start_in_background(
    call: Call, body: ResponsesBody, passed: Json, entry: Entry, stream: Stream, feed: Feed
) -> Answer:
    """Store the call, and hand its stream and its charges over to a task that outlives it."""
    app, response, call_id = call.request.app, entry.response, request_id(call.request)
    call.stream = None  # the store keeps its record, so a router need not
    await app[STORE].begin(entry, BackgroundCall.of(body, passed, call_id, stream.record))
    reply = call.answer(response.json()) if entry.frames is None else None
    outcome = outcome_of(call.request)
    own = Outcome(timings=outcome.timings, requests=outcome.requests)
    outcome.timings = None  # they are known only once the response has ended
    # The task must not keep the request, whose headers are charged only while their connection lasts.
    log = partial(app[ACCESS].record_background, call.account.tenant, call_id)
    running.start(entry, stream, feed, call.held.pop_all(), own, log)
    return reply or partial(routed.follow, call.request, response.id, entry, 0)


@endpoint(ResponsesBody)
async def count_tokens(call: Call, body: ResponsesBody, passed: Json) -> Answer:
    """Count the input tokens of a response, and make none."""
    charge = await call.hold(0)
    items = await _conversation(call, body, charge)
    messages, options, _ = await _chat(call, body, passed, items, charge.size_bytes, charge)
    count = len(await call.engine.tokenize_chat(messages, **options))
    return call.answer({"object": "response.input_tokens", "input_tokens": count})


async def retrieve(request: web.Request) -> web.StreamResponse:
    """A stored response. With `stream=true`, the events of a background one, past `starting_after`."""
    stored = await _stored(request)
    if not asks_for_events(request):
        body = await _encoded(request, stored)
        del stored  # it may be evicted while the client reads
        return await send_json(request, body)
    if not stored.is_streamed:
        raise InvalidRequest("stream needs a response that was made with background and stream.", "stream")
    after = request.query.get("starting_after", "-1")
    if not re.fullmatch(r"-1|[0-9]{1,18}", after):
        raise InvalidRequest("starting_after must be a sequence number.", "starting_after")
    return await routed.follow(request, request.match_info["response_id"], stored, int(after) + 1)


def asks_for_events(request: web.Request) -> bool:
    """Whether a GET of a stored response is for its stream."""
    return request.query.get("stream", "").lower() in ("true", "1")


async def cancel(request: web.Request) -> web.StreamResponse:
    """Cancel a background response. One that has ended stays as it is."""
    stored = await _stored(request)
    if not stored.is_background:
        raise InvalidRequest(
            "Only a background response can be cancelled; to end another, disconnect.", "response_id"
        )
    await stored.cancel()
    body = await _encoded(request, stored)
    del stored
    return await send_json(request, body)


async def delete(request: web.Request) -> web.StreamResponse:
    """Delete a stored response, and cancel it if it runs in the background."""
    response_id = request.match_info["response_id"]
    await request.app[STORE].delete(response_id, request[ACCOUNT])
    return web.json_response({"id": response_id, "object": "response", "deleted": True})


async def _stored(request: web.Request) -> Stored:
    return await request.app[STORE].get(request.match_info["response_id"], request[ACCOUNT], "response_id")


async def _encoded(request: web.Request, stored: Stored) -> bytes:
    with request[ACCOUNT].charge() as charge:
        return await stored.json(charge)


async def _chat(
    call: Call, body: ResponsesBody, passed: Json, items: list[Item], items_bytes: int, charge: Charge
) -> tuple[list[Json], Json, dict[str, Target]]:
    """The engine's messages and options, and the tool behind each name. `charge` grows by their size."""
    size_bytes = items_bytes + call.body_bytes + running.tools_bytes(body, items)
    messages, options, targets = await call.translate(partial(body.chat, passed, items), charge, size_bytes)
    if body.truncation == "auto":
        messages, options = await truncate_to_fit(call.engine, messages, options)
    return messages, options, targets


async def _conversation(call: Call, body: ResponsesBody, charge: Charge) -> list[Item]:
    """The call's items, after those of its previous response. What comes from the store is charged."""
    earlier = await _items_through(call, body.previous_response_id, charge)
    stored = partial(call.request.app[STORE].get, account=call.account, param="input")
    items = earlier + await with_references(body.items, stored, charge)
    await inline_images(call, items, charge)
    return items


async def _items_through(call: Call, response_id: str | None, charge: Charge) -> list[Item]:
    if not response_id:
        return []
    stored = await call.request.app[STORE].get(response_id, call.account, "previous_response_id")
    if not stored.is_over:
        raise InvalidRequest(
            "previous_response_id names a response that is still running.", "previous_response_id"
        )
    earlier = await stored.input(charge)
    with call.account.charge() as encoded:
        output = await stored.output(encoded)
        await charge.reserve(4 * encoded.size_bytes)  # as objects
        return earlier + [msgspec.json.decode(item, type=Item) for item in output]


async def _send_whole(request: web.Request, entry: Entry, stream: Stream, feed: Feed) -> web.StreamResponse:
    response = entry.response
    response.begin()
    try:
        async for delta in stream:
            feed(delta)
    except Exception as error:
        if not is_handed_over(request, error):
            response.fail(outcome_of(request).fail(error))
        raise
    await request.app[STORE].save(entry, PLAIN_SAVE_S)
    return await send_json(request, encode(response.json()))


async def _send_events(request: web.Request, entry: Entry, stream: Stream, feed: Feed) -> web.StreamResponse:
    response, unsent = entry.response, list[bytes]()
    response.emit = unsent.append

    def take() -> bytes:
        data = b"".join(unsent)
        unsent.clear()
        return data

    async def frames() -> AsyncGenerator[bytes]:
        response.create()
        response.begin()
        yield take()
        try:
            async for delta in stream:
                feed(delta)
                yield take()
        except Exception as error:
            if is_handed_over(request, error):
                raise
            response.fail(outcome_of(request).fail(error))
        await request.app[STORE].save(entry)
        response.close()
        yield take()

    def heartbeat() -> bytes:
        response.heartbeat()  # Codex's idle timer waits for an event, and not for a comment
        return take()

    def failure(error: HttpError) -> bytes:
        response.fail(error)
        response.close()
        return take()

    return await send_events(request, frames(), heartbeat=heartbeat, failure=failure)


async def _refusal(response: Response, error: HttpError) -> AsyncGenerator[bytes]:
    frames: list[bytes] = []
    response.emit = frames.append
    response.mark_unstored()
    response.create()
    response.fail(error)
    response.close()
    yield b"".join(frames)
