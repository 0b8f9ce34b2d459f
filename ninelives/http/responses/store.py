"""Keeps each tenant's responses in memory. An ended one stays until the memory budget needs its room."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, Self

import msgspec
from aiohttp import web

from ninelives import DeltaRecord, EngineBusy, InvalidRequest, NinelivesError, RequestRecord
from ninelives.actors.memory import Account, Charge
from ninelives.http.body import MAX_VALUES
from ninelives.http.errors import TRY_ANOTHER, HttpError
from ninelives.http.fields import Json
from ninelives.http.replies import WRITE_BYTES, encode
from ninelives.http.responses.output import Response
from ninelives.http.responses.request import Item, ResponsesBody, image_bytes

MAX_CONVERSATION_BYTES = 16 << 20
# This comes on top of the limit above, and both together fit into a router's record.
MAX_IMAGE_BYTES = 46 << 20
ENTRY_BYTES = 12 << 10  # a response's objects, less their text
VALUE_BYTES = 128  # an object, an array or a value of a conversation, once decoded
STREAM_SAVE_S = 2.0  # how long the last event of a stream waits for its response to be stored

NOT_STORED = (
    "was made by another server, with another key or with store set to false, or has been deleted, has "
    "expired or has given way to newer ones"
)


def decoded_bytes(text: bytes) -> int:
    """The most that this JSON takes as objects."""
    return len(text) * (1 if text.isascii() else 4) + VALUE_BYTES * _count_values(text)


def _count_values(text: bytes) -> int:
    """An upper bound on the values in this JSON, as each follows a bracket or a comma."""
    return sum(map(text.count, b"{[,"))


async def read_items(conversation: bytes, charge: Charge, most_bytes: int) -> list[Item]:
    """Decode a conversation. `charge` grows by `most_bytes`, less what its images turn out not to need."""
    await charge.reserve(most_bytes)
    items = msgspec.json.decode(conversation, type=list[Item])
    if not conversation.isascii():
        charge.grow(-3 * image_bytes(items))
    return items


def not_stored(response_id: str, param: str) -> HttpError:
    return HttpError(
        404,
        "NotFoundError",
        f"The response is not stored here: `{response_id:.100}` {NOT_STORED}; send the whole conversation as "
        "input.",
        param,
        TRY_ANOTHER,
    )


def conflict(response_id: str) -> HttpError:
    return HttpError(409, "ConflictError", f"The response `{response_id}` is stored already; retrieve it.")


def batch_of(frames: Sequence[bytes], cursor: int) -> Sequence[bytes]:
    """The frames from `cursor` on that fit into one write, and at least one."""
    end, size = cursor + 1, len(frames[cursor])
    while end < len(frames) and (size := size + len(frames[end])) <= WRITE_BYTES:
        end += 1
    return frames[cursor:end]


class BackgroundCall(msgspec.Struct):
    """With its conversation and its deltas, all that another server needs to continue a response."""

    body: ResponsesBody
    passed: Json
    call_id: str
    record: RequestRecord

    @classmethod
    def of(cls, body: ResponsesBody, passed: Json, call_id: str, record: RequestRecord) -> Self:
        anywhere = {name: value for name, value in passed.items() if name != "data_parallel_rank"}
        return cls(msgspec.structs.replace(body, input=[]), anywhere, call_id, record)


class Stored(Protocol):
    """A response that a client has named. What is read of it is added to `charge`."""

    @property
    def is_over(self) -> bool: ...

    @property
    def is_background(self) -> bool: ...

    @property
    def is_streamed(self) -> bool:
        """Whether it can be followed."""

    async def json(self, charge: Charge) -> bytes: ...

    async def input(self, charge: Charge) -> list[Item]:
        """The items before its output."""

    async def output(self, charge: Charge) -> list[msgspec.Raw]: ...

    def follow(self, account: Account, cursor: int) -> AsyncGenerator[bytes]:
        """Its events, from this sequence number to the last."""

    async def cancel(self) -> None: ...


@dataclass(eq=False, slots=True)
class Entry:
    """A response in memory."""

    response: Response
    is_kept: bool  # if not, it is only charged while it runs, and nobody can fetch it
    conversation: bytes  # the items before its output, whole, so that it needs no other entry
    charge: Charge  # on its call's account while it runs, and then on one of its own
    image_bytes: int = 0  # of `conversation`
    decoded_bytes: int = 0  # the most that `conversation` takes as objects
    output_bytes: int = 0  # once it has ended
    uncharged_bytes: int = 0  # of the last frames of one that was refused more room
    is_background: bool = False
    task: asyncio.Task[None] | None = None  # while it runs in the background
    frames: list[bytes] | None = None  # of a background response that is streamed, by sequence number
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    readers: list[Charge] = field(default_factory=list)  # of the clients that follow its frames
    saving: asyncio.Task[None] | None = None  # a client learns of its end only once this is done
    deltas: list[DeltaRecord] | None = None  # not yet written, if it is a background response on disk
    is_suspended: bool = False  # it has stopped here, and another server is to continue it

    @property
    def is_over(self) -> bool:
        return self.response.is_over

    @property
    def is_streamed(self) -> bool:
        return self.frames is not None

    @property
    def key(self) -> tuple[str, str]:
        return self.charge.account.tenant, self.response.id

    async def json(self, charge: Charge) -> bytes:
        await charge.reserve(2 * self.response.echoed_bytes + self.output_bytes)
        return encode(self.response.json())

    async def input(self, charge: Charge) -> list[Item]:
        return await read_items(self.conversation, charge, self.decoded_bytes)

    async def output(self, charge: Charge) -> list[msgspec.Raw]:
        with charge.account.charge() as encoding:
            await encoding.reserve(self.output_bytes)
            output = [msgspec.Raw(bytes(memoryview(encode(item)))) for item in self.response.output()]
        charge.grow(sum(VALUE_BYTES + len(item) for item in output))
        return output

    async def follow(self, account: Account, cursor: int) -> AsyncGenerator[bytes]:
        frames = self.frames if self.frames is not None else []
        with account.charge() as charge:
            self.readers.append(charge)
            try:
                while cursor < len(frames) or self.response.emit:
                    if cursor < len(frames):
                        batch = batch_of(frames, cursor)
                        cursor += len(batch)
                        yield b"".join(batch)
                    else:
                        self.changed.clear()
                        await self.changed.wait()
            finally:
                self.readers.remove(charge)
        if not self.is_over:
            raise EngineBusy(
                "The server is stopping, and the next continues the response; use starting_after."
            )

    async def cancel(self) -> None:
        if self.task:
            self.task.cancel()
            await asyncio.wait([self.task])
        if self.saving:
            await asyncio.wait([self.saving])


class Store:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], Entry] = {}

    def add(self, entry: Entry) -> None:
        """Hold a response that has begun. It must be given to `end`, however its call ends."""
        size = len(entry.conversation) + entry.response.echoed_bytes
        if (text_bytes := size - entry.image_bytes) > MAX_CONVERSATION_BYTES:
            raise InvalidRequest(
                f"input, instructions and tools come to {text_bytes} bytes, with those of earlier responses; "
                f"the limit is {MAX_CONVERSATION_BYTES}.",
                "input",
            )
        if entry.image_bytes > MAX_IMAGE_BYTES:
            raise InvalidRequest(
                f"The images in input come to {entry.image_bytes} bytes in base64, with those of earlier "
                f"responses, and a stored one may have {MAX_IMAGE_BYTES}; send fewer, or set store to false.",
                "input",
            )
        if (marks := _count_values(entry.conversation)) > MAX_VALUES:
            raise InvalidRequest(
                f"input has {marks} brackets and commas, with earlier responses; the limit is {MAX_VALUES}.",
                "input",
            )
        if (existing := self._entries.get(entry.key)) and existing.is_background:
            raise conflict(entry.response.id)
        entry.charge.grow(ENTRY_BYTES + size)
        if existing and existing.is_kept:  # a router has brought its call back
            self.remove(existing)
        entry.decoded_bytes = decoded_bytes(entry.conversation)
        self._entries[entry.key] = entry

    async def begin(self, entry: Entry, call: BackgroundCall) -> None:
        """Store a background response before its client learns of it. Raises HttpError if that fails."""

    async def save(self, entry: Entry, timeout_s: float = STREAM_SAVE_S) -> None:
        """Store a response before its client learns that it is over. Its `store` then tells the outcome."""

    def end(self, entry: Entry) -> None:
        """Keep an ended response as idle memory.

        It is forgotten at once if its tenant is the largest holder, and has no older one to give way.
        """
        if entry.is_background and entry.is_over:
            entry.response.close()
        entry.response.emit = None
        entry.changed.set()
        entry.output_bytes = 4 * len(encode(entry.response.output())) if entry.is_kept else 0  # as objects
        running = entry.charge
        size_bytes = running.size_bytes + entry.output_bytes + entry.uncharged_bytes
        running.release()
        if entry.is_kept:
            account = Account(running.account.budget, running.account.tenant, is_idle=True)
            with suppress(NinelivesError):
                entry.charge = account.charge(size_bytes, partial(self.remove, entry))
                return
        self._forget(entry, size_bytes)

    async def get(self, response_id: str, account: Account, param: str) -> Stored:
        if entry := self._find(response_id, account.tenant):
            return entry
        raise not_stored(response_id, param)

    async def delete(self, response_id: str, account: Account) -> None:
        if not self._discard(response_id, account.tenant):
            raise not_stored(response_id, "response_id")

    def remove(self, entry: Entry) -> None:
        """Stop keeping a response. One that is running is forgotten when it ends."""
        entry.is_kept = False
        if entry.charge.account.is_idle:
            size_bytes = entry.charge.size_bytes
            entry.charge.release()
            self._forget(entry, size_bytes)

    async def close(self) -> None:
        tasks = [entry.task for entry in self._entries.values() if entry.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for entry in list(self._entries.values()):
            self.remove(entry)

    def _find(self, response_id: str, tenant: str) -> Entry | None:
        entry = self._entries.get((tenant, response_id))
        if not entry or not entry.is_kept:
            return None
        if entry.charge.account.is_idle:
            entry.charge.account.touch()
        return entry

    def _discard(self, response_id: str, tenant: str) -> bool:
        """Remove it and cancel it. Returns whether it was there."""
        if entry := self._find(response_id, tenant):
            self.remove(entry)
            if entry.task:
                entry.task.cancel()
        return entry is not None

    def _forget(self, entry: Entry, size_bytes: int) -> None:
        """Drop a response.

        Its readers keep it in memory, so they take on its charge or are evicted with it.
        """
        if self._entries.get(entry.key) is entry:  # a call that is continued here may have taken its id
            del self._entries[entry.key]
        for reader in entry.readers:
            try:
                entry.charge.account.check()
                reader.grow(size_bytes)
            except NinelivesError as error:
                reader.account.evict(error)


STORE = web.AppKey("store", Store)
