"""POST /v1/responses, and the routes for a stored response."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack
from functools import partial

import msgspec
from aiohttp import web

from ninelives import Delta, InvalidRequest, NinelivesError, Stream
from ninelives.actors.memory import Charge
from ninelives.http.access import ACCESS
from ninelives.http.endpoint import Answer, Call, endpoint
from ninelives.http.errors import HttpError
from ninelives.http.fields import Json
from ninelives.http.headers import request_id
from ninelives.http.outcome import CLIENT_GONE, Outcome, outcome_of
from ninelives.http.replies import WRITE_BYTES, encode, send_events, send_json
from ninelives.http.responses.output import Response
from ninelives.http.responses.references import with_references
from ninelives.http.responses.request import Item, ResponsesBody, to_messages
from ninelives.http.responses.store import STORE, Entry, Store
from ninelives.http.responses.tools import Target
from ninelives.http.responses.truncation import truncate_to_fit
from ninelives.http.service import ACCOUNT

Feed = Callable[[Delta], None]

ECHO_COPIES = 5  # of the fields that a response repeats, as its first two events are made and sent
FRAME_BYTES = 64  # beside its text
LOGPROB_BYTES = 600  # one value as JSON, in the response and in its last events
TOOL_BYTES = 8 << 10  # as a function, with a few copies of its namespace's name
TARGET_BYTES = 320  # beside its names


@endpoint(ResponsesBody)
async def create(call: Call, body: ResponsesBody, passed: Json) -> Answer:
    """Answer a conversation in the form of OpenAI's Responses API."""
    store = call.request.app[STORE]
    with call.account.charge() as history, call.account.charge() as chat:
        items = await _conversation(call, body, history)
        items_bytes = history.size_bytes
        messages, options, targets = await _chat(call, body, passed, items, items_bytes, chat)
        await call.hold(sum(TARGET_BYTES + 8 * len(name) for name in targets))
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
    entry = Entry(response, body.store, conversation, await call.hold(0), is_background=body.background)
    store.add(entry)
    call.held.callback(_end, store, entry)
    copies = await call.hold((ECHO_COPIES if body.stream else 2) * response.echoed_bytes)
    feed = partial(_feed, response, stream, copies)
    if not body.background:
        return partial(_send_events if body.stream else _send_whole, call.request, response, stream, feed)
    if body.stream:
        entry.frames = []
        response.emit = partial(_record, entry, entry.frames)
    response.create()
    outcome = outcome_of(call.request)
    own = Outcome(timings=outcome.timings, requests=outcome.requests)
    outcome.timings = None  # they are known only once the response has ended
    # It must not keep the request, whose headers are charged only while their connection lasts.
    log = partial(call.request.app[ACCESS].record_background, call.account.tenant, request_id(call.request))
    entry.task = asyncio.create_task(
        _run_in_background(log, call.held.pop_all(), response, stream, feed, own)
    )
    if entry.frames is None:
        return call.answer(response.json())
    return partial(send_events, call.request, _follow(call.request, entry, entry.frames, 0))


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
    entry = _stored(request)
    if request.query.get("stream", "").lower() not in ("true", "1"):
        body = await _encoded(request, entry)
        del entry  # it may be evicted while the client reads
        return await send_json(request, body)
    if entry.frames is None:
        raise InvalidRequest("stream needs a response that was made with background and stream.", "stream")
    after = request.query.get("starting_after", "-1")
    if not re.fullmatch(r"-1|[0-9]{1,18}", after):
        raise InvalidRequest("starting_after must be a sequence number.", "starting_after")
    return await send_events(request, _follow(request, entry, entry.frames, int(after) + 1))


async def cancel(request: web.Request) -> web.StreamResponse:
    """Cancel a background response. One that has ended stays as it is."""
    entry = _stored(request)
    if not entry.is_background:
        raise InvalidRequest(
            "Only a background response can be cancelled; to end another, disconnect.", "response_id"
        )
    if entry.task:
        entry.task.cancel()
        await asyncio.wait([entry.task])
    body = await _encoded(request, entry)
    del entry
    return await send_json(request, body)


async def delete(request: web.Request) -> web.StreamResponse:
    """Forget a stored response, and cancel it if it runs in the background."""
    entry = _stored(request)
    request.app[STORE].remove(entry)
    if entry.task:
        entry.task.cancel()
    return web.json_response({"id": entry.response.id, "object": "response", "deleted": True})


def _stored(request: web.Request) -> Entry:
    return request.app[STORE].get(request.match_info["response_id"], request[ACCOUNT].tenant, "response_id")


async def _encoded(request: web.Request, entry: Entry) -> bytes:
    with request[ACCOUNT].charge() as charge:
        await charge.reserve(2 * entry.response.echoed_bytes + entry.output_bytes)
        return encode(entry.response.json())


async def _chat(
    call: Call, body: ResponsesBody, passed: Json, items: list[Item], items_bytes: int, charge: Charge
) -> tuple[list[Json], Json, dict[str, Target]]:
    """The engine's messages and options, and the tool behind each name. `charge` grows by their size."""

    def translate() -> tuple[list[Json], Json, dict[str, Target]]:
        options, targets = body.options(passed, items)
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        return system + to_messages(items), options, targets

    size_bytes = items_bytes + call.body_bytes + TOOL_BYTES * _count_tools(body, items)
    messages, options, targets = await call.translate(translate, charge, size_bytes)
    if body.truncation == "auto":
        messages, options = await truncate_to_fit(call.engine, messages, options)
    return messages, options, targets


def _count_tools(body: ResponsesBody, items: list[Item]) -> int:
    """With the members of namespaces, and each time that a tool is listed."""
    tools = [*body.tools, *(tool for item in items for tool in item.tools or ())]
    return len(tools) + sum(len(members) for tool in tools if isinstance(members := tool.get("tools"), list))


async def _conversation(call: Call, body: ResponsesBody, charge: Charge) -> list[Item]:
    """The call's items, after those of its previous response. What comes from the store is charged."""
    store, tenant = call.request.app[STORE], call.account.tenant
    earlier = await _items_through(call, body.previous_response_id, charge)
    return earlier + await with_references(
        body.items, lambda id_: store.get(id_, tenant, "input").response, charge
    )


async def _items_through(call: Call, response_id: str | None, charge: Charge) -> list[Item]:
    if not response_id:
        return []
    entry = call.request.app[STORE].get(response_id, call.account.tenant, "previous_response_id")
    if not entry.response.is_over:
        raise InvalidRequest(
            "previous_response_id names a response that is still running.", "previous_response_id"
        )
    await charge.reserve(entry.decoded_bytes + entry.output_bytes)
    earlier = msgspec.json.decode(entry.conversation, type=list[Item])
    return earlier + msgspec.convert(entry.response.output(), list[Item])


def _feed(response: Response, stream: Stream, charge: Charge, delta: Delta) -> None:
    if scores := delta.logprobs:
        charge.grow(LOGPROB_BYTES * len(scores) * (1 + len(scores[0].top)))
    response.feed(delta, stream.usage)


def _end(store: Store, entry: Entry) -> None:
    entry.response.cancel()  # if nothing else has ended it
    entry.response.emit = entry.task = None  # a cancelled task would keep its stream, and so the prompt
    entry.output_bytes = 4 * len(encode(entry.response.output())) if entry.is_kept else 0  # as objects
    store.end(entry)


async def _send_whole(
    request: web.Request, response: Response, stream: Stream, feed: Feed
) -> web.StreamResponse:
    response.begin()
    try:
        async for delta in stream:
            feed(delta)
    except Exception as error:
        response.fail(outcome_of(request).fail(error))
        raise
    return await send_json(request, encode(response.json()))


async def _send_events(
    request: web.Request, response: Response, stream: Stream, feed: Feed
) -> web.StreamResponse:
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
            feed(delta)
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


async def _run_in_background(
    log: Callable[[Outcome], None],
    held: AsyncExitStack,
    response: Response,
    stream: Stream,
    feed: Feed,
    outcome: Outcome,
) -> None:
    try:
        async with held:
            try:
                response.begin()
                async for delta in stream:
                    feed(delta)
                outcome.end(200)
            except Exception as error:
                response.fail(outcome.fail(error))
    finally:
        outcome.end(CLIENT_GONE, "It was cancelled.")
        log(outcome)


def _record(entry: Entry, frames: list[bytes], frame: bytes) -> None:
    """A response that outgrows its room is failed by its own stream."""
    try:
        entry.charge.grow(FRAME_BYTES + len(frame))
    except NinelivesError as error:
        entry.charge.account.evict(error)
        entry.uncharged_bytes += FRAME_BYTES + len(frame)
    frames.append(frame)
    entry.changed.set()


async def _follow(
    request: web.Request, entry: Entry, frames: list[bytes], cursor: int
) -> AsyncGenerator[bytes]:
    with entry.reading(request[ACCOUNT]):
        while cursor < len(frames) or not entry.response.is_over:
            if cursor < len(frames):
                batch = _batch(frames, cursor)
                cursor += len(batch)
                yield b"".join(batch)
            else:
                entry.changed.clear()
                await entry.changed.wait()


def _batch(frames: list[bytes], cursor: int) -> list[bytes]:
    """As many as fit one write, or else one."""
    end, size = cursor + 1, len(frames[cursor])
    while end < len(frames) and (size := size + len(frames[end])) <= WRITE_BYTES:
        end += 1
    return frames[cursor:end]
