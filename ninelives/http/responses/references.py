"""Resolves each `item_reference` of an input into the output item of a stored response."""

import asyncio
from collections.abc import Callable

import msgspec

from ninelives import InvalidRequest
from ninelives.actors.memory import Charge
from ninelives.http.errors import HttpError
from ninelives.http.replies import encode
from ninelives.http.responses.output import Response, place_of_item
from ninelives.http.responses.request import Item
from ninelives.http.responses.store import decoded_bytes

MAX_REFERENCED_BYTES = 16 << 20  # over one input, where a short reference may stand for a long item
ITEMS_PER_PASS = 1024  # of the event loop


async def with_references(items: list[Item], stored: Callable[[str], Response], charge: Charge) -> list[Item]:
    """`stored` gives the client's response of an id, or raises HttpError."""
    resolved, size_bytes = [], 0
    for item in items:
        if item.type == "item_reference" or (item.id and not item.type and not item.role):
            data = _stored_item(item.id or "", stored)
            if (size_bytes := size_bytes + len(data)) > MAX_REFERENCED_BYTES:
                raise InvalidRequest(
                    f"The items that input refers to come to over {MAX_REFERENCED_BYTES} bytes, which is the "
                    "limit; refer to fewer.",
                    "input",
                )
            charge.grow(decoded_bytes(data))
            item = msgspec.json.decode(data, type=Item)
        resolved.append(item)
        if not len(resolved) % ITEMS_PER_PASS:
            await asyncio.sleep(0)
    return resolved


def _stored_item(item_id: str, stored: Callable[[str], Response]) -> bytes:
    place = place_of_item(item_id)
    try:
        item = stored(place[0]).item(place[1]) if place else None
    except HttpError:
        item = None
    if item is None or item["id"] != item_id:
        raise HttpError(
            404,
            "NotFoundError",
            f"input refers to the item `{item_id:.100}`, which is not stored here. Its response was made by "
            "another server, with another key or with store set to false, or has given way to newer ones; "
            "send the item whole.",
            "input",
        )
    return encode(item)
