"""What a response needs beside its record, so that a router can take its call to another server."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

import msgspec
from aiohttp import web

from ninelives import InvalidRequest
from ninelives.actors.memory import Charge
from ninelives.errors import record_mismatch
from ninelives.http.body import SLICE_BYTES, JsonLimits
from ninelives.http.endpoint import Call
from ninelives.http.relay import is_relayed
from ninelives.http.replies import encode, send_events
from ninelives.http.responses.request import Item, ResponsesBody
from ninelives.http.responses.store import Entry, Stored, read_items
from ninelives.http.service import ACCOUNT


async def conversation(
    call: Call, body: ResponsesBody, charge: Charge, from_store: Callable[[], Awaitable[list[Item]]]
) -> list[Item]:
    """The call's items.

    Those from a store or a URL go into the record, since the next server may not get the same ones.
    """
    if call.record and body.background:
        raise record_mismatch("a background response has none")
    if call.history:
        return await _read_history(call, charge)
    items = await from_store()
    if charge.size_bytes and is_relayed(call.request) and not body.background:
        held = await call.hold(charge.size_bytes + call.body_bytes)
        call.history = encode(items)
        held.resize(2 * len(call.history))
    return items


async def _read_history(call: Call, charge: Charge) -> list[Item]:
    """Decode a record's history under the limits of a body, in which the client could have sent it."""
    history, limits = call.history, JsonLimits()

    def measure() -> None:
        for start in range(0, len(history), SLICE_BYTES):
            limits.feed(history[start : start + SLICE_BYTES])

    try:
        await call.compute(measure, 32 * SLICE_BYTES)
        return await read_items(history, charge, limits.decoded_bytes(len(history)))
    except (InvalidRequest, msgspec.DecodeError, UnicodeError):
        raise InvalidRequest(
            "The record cannot be read: its history is damaged or too large.", "record"
        ) from None


def attach(call: Call, entry: Entry) -> None:
    """Prepare a foreground response for a router.

    If it is left unfinished here it is not stored, as another server may finish it.
    """

    def drop_if_unfinished() -> None:
        entry.is_kept &= entry.is_over

    entry.response.skip_events(call.heartbeats)
    if is_relayed(call.request):
        call.held.callback(drop_if_unfinished)


async def follow(request: web.Request, response_id: str, stored: Stored, cursor: int) -> web.StreamResponse:
    """Send a background response's events. A router learns with each write where to get the rest."""

    async def frames() -> AsyncGenerator[bytes]:
        nonlocal cursor
        async with aclosing(stored.follow(request[ACCOUNT], cursor)) as batches:
            async for batch in batches:
                cursor += batch.count(b"\n\n")
                yield batch

    def rest_at() -> str:
        return f"/v1/responses/{response_id}?stream=true&starting_after={cursor - 1}"

    return await send_events(request, frames(), rest_at=rest_at)
