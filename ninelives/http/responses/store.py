"""Keeps each tenant's responses in memory. An ended one stays until the memory budget needs its room."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web

from ninelives import InvalidRequest, NinelivesError
from ninelives.actors.memory import Account, Charge
from ninelives.http.body import MAX_VALUES
from ninelives.http.errors import HttpError
from ninelives.http.responses.output import Response

MAX_CONVERSATION_BYTES = 16 << 20
ENTRY_BYTES = 12 << 10  # a response's objects, less their text
VALUE_BYTES = 128  # an object, an array or a value of a conversation, once decoded


def decoded_bytes(text: bytes) -> int:
    """The most that this JSON takes as objects."""
    return len(text) * (1 if text.isascii() else 4) + VALUE_BYTES * sum(map(text.count, b"{[,"))


@dataclass(eq=False, slots=True)
class Entry:
    response: Response
    is_kept: bool  # if not, it is only charged while it runs, and nobody can fetch it
    conversation: bytes  # the items before its output, whole, so that it needs no other entry
    charge: Charge  # its call's while it runs, and then one of its own
    decoded_bytes: int = 0  # the most that `conversation` takes as objects
    output_bytes: int = 0  # once it has ended
    uncharged_bytes: int = 0  # of the last frames of one that was refused more room
    is_background: bool = False
    task: asyncio.Task[None] | None = None  # while it runs in the background
    frames: list[bytes] | None = None  # of a background response that is streamed, by sequence number
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    readers: list[Charge] = field(default_factory=list)  # of those who follow its frames

    @contextmanager
    def reading(self, account: Account) -> Iterator[None]:
        with account.charge() as charge:
            self.readers.append(charge)
            try:
                yield
            finally:
                self.readers.remove(charge)


class Store:
    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}

    def add(self, entry: Entry) -> None:
        size = len(entry.conversation) + entry.response.echoed_bytes
        if size > MAX_CONVERSATION_BYTES:
            raise InvalidRequest(
                f"input, instructions and tools come to {size} bytes, with those of earlier responses; the "
                f"limit is {MAX_CONVERSATION_BYTES}.",
                "input",
            )
        if (marks := sum(map(entry.conversation.count, b"{[,"))) > MAX_VALUES:
            raise InvalidRequest(
                f"input has {marks} brackets and commas, with earlier responses; the limit is {MAX_VALUES}.",
                "input",
            )
        entry.charge.grow(ENTRY_BYTES + size)
        entry.decoded_bytes = decoded_bytes(entry.conversation)
        self._entries[entry.response.id] = entry

    def end(self, entry: Entry) -> None:
        """It is forgotten at once if its tenant is the largest holder, and has no older one to give way."""
        running = entry.charge
        size_bytes = running.size_bytes + entry.output_bytes + entry.uncharged_bytes
        running.release()
        if entry.is_kept:
            account = Account(running.account.budget, running.account.tenant, is_idle=True)
            with suppress(NinelivesError):
                entry.charge = account.charge(size_bytes, partial(self.remove, entry))
                return
        self._forget(entry, size_bytes)

    def get(self, response_id: str, tenant: str, param: str) -> Entry:
        entry = self._entries.get(response_id)
        if entry and entry.is_kept and entry.charge.account.tenant == tenant:
            if entry.charge.account.is_idle:
                entry.charge.account.touch()
            return entry
        raise HttpError(
            404,
            "NotFoundError",
            f"The response is not stored here: `{response_id:.100}` was made by another server, with another "
            "key or with store set to false, or has given way to newer ones; send the whole conversation as "
            "input.",
            param,
        )

    def remove(self, entry: Entry) -> None:
        """A running response goes when it ends."""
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

    def _forget(self, entry: Entry, size_bytes: int) -> None:
        """Its readers keep it in memory, so they take on its charge, or are evicted with it."""
        del self._entries[entry.response.id]
        for reader in entry.readers:
            try:
                entry.charge.account.check()
                reader.grow(size_bytes)
            except NinelivesError as error:
                reader.account.evict(error)


STORE = web.AppKey("store", Store)
