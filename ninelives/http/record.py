"""A call's record as a router keeps it: entries, each behind its length, that only a server can read.

The first is the history that the call took from its server's store, as JSON, and is mostly empty. The second
is an Opening. The files that the call's URLs gave follow, as they are, and each later entry is a Progress.
"""

import asyncio
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, NamedTuple

import msgspec
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from ninelives import DeltaRecord, InvalidRequest, RequestRecord
from ninelives.actors.memory import ID_BYTES, Charge
from ninelives.actors.threads import checkpoint
from ninelives.errors import OverBudget
from ninelives.http import wire
from ninelives.http.body import READ_TIMEOUT_S
from ninelives.http.ids import CallIds
from ninelives.http.service import SERVICE

MAX_ENTRY_BYTES = 4 << 20  # holds the largest delta, and bounds the time for which decoding holds the GIL
MAX_FILES = 1 << 14

_DECODING_FACTOR = 40  # the most bytes of objects that a byte of an entry can make
_DELTA_BYTES = 160
_SCORE_BYTES = 240
_LENGTH = struct.Struct("<I")
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**48)]


class Opening(msgspec.Struct):
    record: RequestRecord
    ids: CallIds
    files: _Count = 0  # the record's, which are too large to be in this entry


class Progress(msgspec.Struct, array_like=True, gc=False):
    sent: _Count = 0  # of a stream, the times that its protocol has yielded; of a plain reply, its bytes
    heartbeats: _Count = 0
    delta: DeltaRecord | None = None


class Resumed(NamedTuple):
    record: RequestRecord
    ids: CallIds
    progress: Progress
    history: bytes


_encode = msgspec.msgpack.Encoder().encode
_decode_progress = msgspec.msgpack.Decoder(Progress).decode


def opening(record: RequestRecord, ids: CallIds, history: bytes = b"") -> bytes:
    """The entries that a record starts with."""
    head = _encode(Opening(msgspec.structs.replace(record, files=()), ids, len(record.files)))
    entries = (history, head, *record.files)
    return b"".join(piece for one in entries for piece in (_LENGTH.pack(len(one)), one))


def entry(value: Progress) -> bytes:
    encoded = _encode(value)
    return _LENGTH.pack(len(encoded)) + encoded


async def read_record(request: web.Request, charge: Charge) -> Resumed | None:
    """The record at the start of the body, if the call has one. `charge` ends at its size."""
    if (given := request.headers.get(wire.RECORD_BYTES)) is None:
        return None
    if request.headers.get(wire.RELAY) != wire.VERSION:
        raise _refusal(f"it needs the header {wire.RELAY}: {wire.VERSION}")
    if not re.fullmatch(r"[0-9]{1,18}", given) or not 0 < int(given) <= wire.MAX_RECORD_BYTES:
        raise _refusal(f"its size must be from 1 to {wire.MAX_RECORD_BYTES} bytes")
    try:
        async with charge.account.interruptible():
            data = await _read(request, int(given), charge)
            threads = request.app[SERVICE].threads
            entries = _Entries(data)
            history, head = entries.take(len(data)), entries.take(MAX_ENTRY_BYTES)
            size_bytes = 2 * len(data) + _DECODING_FACTOR * len(head)
            first = await threads.run(partial(_decode_opening, head, entries), charge.account, size_bytes)
            size_bytes += _DECODING_FACTOR * entries.left_bytes
            work = partial(_decode, first, history, entries)
            resumed, held_bytes = await threads.run(work, charge.account, size_bytes)
        charge.resize(held_bytes)
    except OverBudget:
        raise _refusal("it is too large for this server's --host-memory-budget") from None
    return resumed


async def _read(request: web.Request, size_bytes: int, charge: Charge) -> bytearray:
    data = bytearray()
    try:
        async with asyncio.timeout(READ_TIMEOUT_S):
            while len(data) < size_bytes and (chunk := await request.content.read(size_bytes - len(data))):
                charge.grow(len(chunk) * 9 // 8)
                data += chunk
    except (TimeoutError, web.RequestPayloadError, HttpProcessingError):
        charge.account.check()
    if len(data) < size_bytes:
        raise _refusal("it is cut short")
    return data


class _Entries:
    def __init__(self, data: bytearray) -> None:
        self._data = memoryview(data)

    @property
    def left_bytes(self) -> int:
        return len(self._data)

    def take(self, max_bytes: int) -> memoryview:
        size_bytes = int.from_bytes(self._data[: _LENGTH.size], "little")
        if size_bytes > max_bytes:
            raise _refusal(f"an entry is over {max_bytes} bytes")
        if (end := _LENGTH.size + size_bytes) > len(self._data):
            raise _refusal("it is cut short")
        taken, self._data = self._data[_LENGTH.size : end], self._data[end:]
        return taken


def _decode_opening(head: memoryview, entries: _Entries) -> Opening:
    """Decode the Opening, and take the files that follow it from `entries`."""
    with _readable():
        first = msgspec.msgpack.decode(head, type=Opening)
    if first.files > MAX_FILES:
        raise _refusal(f"it has more than {MAX_FILES} files")
    files = tuple(bytes(entries.take(wire.MAX_RECORD_BYTES)) for _ in range(first.files))
    return Opening(msgspec.structs.replace(first.record, files=files), first.ids)


def _decode(first: Opening, history: memoryview, entries: _Entries) -> tuple[Resumed, int]:
    """Decode the remaining entries. Return the record, and the size of its objects."""
    progress, deltas = Progress(), list[DeltaRecord]()
    with _readable():
        while entries.left_bytes:
            checkpoint()
            if (progress := _decode_progress(entries.take(MAX_ENTRY_BYTES))).delta:
                deltas.append(progress.delta)
    held_bytes = len(history) + ID_BYTES * len(first.record.seeds) + sum(map(len, first.record.files))
    for delta in deltas:
        held_bytes += _DELTA_BYTES + ID_BYTES * len(delta.token_ids)
        for score in (*delta.scores, *delta.prompt_scores):
            held_bytes += _SCORE_BYTES + ID_BYTES * (len(score.top_ids) + len(score.top_logprobs))
    record = msgspec.structs.replace(first.record, deltas=tuple(deltas))
    last = Progress(progress.sent, progress.heartbeats)
    return Resumed(record, first.ids, last, bytes(history)), held_bytes


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        raise _refusal("an entry is damaged") from None


def _refusal(reason: str) -> InvalidRequest:
    return InvalidRequest(f"The record cannot be read: {reason}.", "record")
