"""Resolves each `item_reference` of an input into the output item of a stored response."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

import msgspec

from ninelives import InvalidRequest
from ninelives.actors.memory import Charge
from ninelives.http.errors import HttpError
from ninelives.http.responses.output import place_of_item
from ninelives.http.responses.request import Item
from ninelives.http.responses.store import NOT_STORED, Stored, decoded_bytes, not_stored

MAX_REFERENCED_BYTES = 16 << 20  # over one input, where a short reference may stand for a long item
ITEMS_PER_PASS = 1024  # of the event loop


async def with_references(
    items: list[Item], stored: Callable[[str], Awaitable[Stored]], charge: Charge
) -> list[Item]:
    """`stored` gives the client's response of an id, or raises HttpError."""
    resolved, size_bytes = [], 0
    outputs: dict[str, list[msgspec.Raw]] = {}  # so that each is read once
    for item in items:
        if item.type == "item_reference" or (item.id and not item.type and not item.role):
            item_id = item.id or ""
            response_id, index = place_of_item(item_id) or ("", 0)
            if response_id not in outputs:
                outputs[response_id] = await _output(response_id, stored, charge)
            if index >= len(outputs[response_id]):
                raise _not_stored(item_id)
            data = bytes(outputs[response_id][index])
            if (size_bytes := size_bytes + len(data)) > MAX_REFERENCED_BYTES:
                raise InvalidRequest(
                    f"The items that input refers to come to over {MAX_REFERENCED_BYTES} bytes, which is the "
                    "limit; refer to fewer.",
                    "input",
                )
            charge.grow(decoded_bytes(data))
            item = msgspec.json.decode(data, type=Item)
            if item.id != item_id:
                raise _not_stored(item_id)
        resolved.append(item)
        if not len(resolved) % ITEMS_PER_PASS:
            await asyncio.sleep(0)
    return resolved


async def _output(
    response_id: str, stored: Callable[[str], Awaitable[Stored]], charge: Charge
) -> list[msgspec.Raw]:
    try:
        return await (await stored(response_id)).output(charge)
    except HttpError as error:
        if error.status != 404:
            raise
    return []


def _not_stored(item_id: str) -> HttpError:
    message = (
        f"input refers to the item `{item_id:.100}`, which is not stored here. Its response {NOT_STORED}; "
        "send the item whole."
    )
    return replace(not_stored("", "input"), message=message)
