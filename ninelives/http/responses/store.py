"""Keeps responses in memory, within a count and a size. Ended ones are evicted, least recently used first."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field

from aiohttp import web

from ninelives import EngineBusy, InvalidRequest
from ninelives.http.errors import HttpError
from ninelives.http.responses.output import Response

MAX_RESPONSES = 10_000  # that have ended; the engine's queue bounds the others
MAX_STORED_BYTES = 256 << 20
MAX_CONVERSATION_BYTES = 16 << 20


@dataclass(eq=False, slots=True)
class Entry:
    response: Response
    is_kept: bool  # if not, it only counts against the size while it runs, and nobody can fetch it
    conversation: bytes  # the items before its output, whole, so that it needs no other entry
    size_bytes: int = 0
    is_background: bool = False
    task: asyncio.Task[None] | None = None  # while it runs in the background
    frames: list[bytes] | None = None  # of a background response that is streamed, by sequence number
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Store:
    def __init__(self) -> None:
        self.size_bytes = 0
        self._running: dict[str, Entry] = {}
        self._ended: OrderedDict[str, Entry] = OrderedDict()
        self._ended_bytes = 0

    def add(self, entry: Entry) -> None:
        size = len(entry.conversation) + entry.response.echoed_bytes
        if size > MAX_CONVERSATION_BYTES:
            raise InvalidRequest(
                f"input, instructions and tools come to {size} bytes, with those of earlier responses; the "
                f"limit is {MAX_CONVERSATION_BYTES}.",
                "input",
            )
        self.make_room(size)
        self.charge(entry, size)
        self._running[entry.response.id] = entry

    def charge(self, entry: Entry, size_bytes: int) -> None:
        entry.size_bytes += size_bytes
        self.size_bytes += size_bytes

    def make_room(self, size_bytes: int = 0) -> None:
        """Raises EngineBusy if the running responses alone leave none."""
        if self.size_bytes - self._ended_bytes + size_bytes > MAX_STORED_BYTES:
            raise EngineBusy("Running responses fill the store; try again later.")
        self._evict(size_bytes)

    def end(self, entry: Entry, output_bytes: int) -> None:
        del self._running[entry.response.id]
        self.charge(entry, output_bytes)
        if entry.is_kept:
            self._ended[entry.response.id] = entry
            self._ended_bytes += entry.size_bytes
        else:
            self.size_bytes -= entry.size_bytes
        self._evict()

    def get(self, response_id: str, param: str) -> Entry:
        if entry := self._ended.get(response_id):
            self._ended.move_to_end(response_id)
            return entry
        if (entry := self._running.get(response_id)) and entry.is_kept:
            return entry
        raise HttpError(
            404,
            "NotFoundError",
            f"The response `{response_id:.100}` is not stored here. It was made by another server or with "
            "store set to false, or has given way to newer ones; send the whole conversation as input.",
            param,
        )

    def remove(self, entry: Entry) -> None:
        """A running response goes when it ends."""
        entry.is_kept = False
        if self._ended.pop(entry.response.id, None):
            self._ended_bytes -= entry.size_bytes
            self.size_bytes -= entry.size_bytes

    async def close(self) -> None:
        tasks = [entry.task for entry in self._running.values() if entry.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _evict(self, spare_bytes: int = 0) -> None:
        most_bytes = MAX_STORED_BYTES - spare_bytes
        while self._ended and (len(self._ended) > MAX_RESPONSES or self.size_bytes > most_bytes):
            self.remove(next(iter(self._ended.values())))


STORE = web.AppKey("store", Store)
