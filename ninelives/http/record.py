"""A call's record as a router keeps it: entries, each behind its length, that only a server can read.

The first is the history that the call took from its server's store, as JSON, and is mostly empty. The second
is an Opening, and each later one a Progress.
"""

import asyncio
import re
import struct
from collections.abc import Iterator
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

_DECODING_FACTOR = 40  # the most bytes of objects that a byte of an entry can make
_DELTA_BYTES = 160
_SCORE_BYTES = 240
_LENGTH = struct.Struct("<I")
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**48)]


class Opening(msgspec.Struct):
    record: RequestRecord
    ids: CallIds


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
    return _LENGTH.pack(len(history)) + history + entry(Opening(record, ids))


def entry(value: Opening | Progress) -> bytes:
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
            size_bytes = 2 * len(data) + _DECODING_FACTOR * (len(data) - _history_end(data))
            resumed, held_bytes = await threads.run(partial(_decode, data), charge.account, size_bytes)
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


def _history_end(data: bytearray) -> int:
    if (end := _LENGTH.size + int.from_bytes(data[: _LENGTH.size], "little")) >= len(data):
        raise _refusal("it is cut short")
    return end


def _decode(data: bytearray) -> tuple[Resumed, int]:
    """With the size of its objects."""
    entries, progress, deltas = _entries(data), Progress(), list[DeltaRecord]()
    try:
        first = msgspec.msgpack.decode(next(entries), type=Opening)
        for one in entries:
            checkpoint()
            if (progress := _decode_progress(one)).delta:
                deltas.append(progress.delta)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        raise _refusal("an entry is damaged") from None
    history = bytes(data[_LENGTH.size : _history_end(data)])
    held_bytes = len(history) + ID_BYTES * len(first.record.seeds)
    for delta in deltas:
        held_bytes += _DELTA_BYTES + ID_BYTES * len(delta.token_ids)
        for score in (*delta.scores, *delta.prompt_scores):
            held_bytes += _SCORE_BYTES + ID_BYTES * (len(score.top_ids) + len(score.top_logprobs))
    record = msgspec.structs.replace(first.record, deltas=tuple(deltas))
    return Resumed(record, first.ids, Progress(progress.sent, progress.heartbeats), history), held_bytes


def _entries(data: bytearray) -> Iterator[bytearray]:
    end = _history_end(data)
    while end < len(data):
        start = end + _LENGTH.size
        end = start + int.from_bytes(data[end:start], "little")
        if end > min(len(data), start + MAX_ENTRY_BYTES):
            raise _refusal(f"an entry is cut short, or is over {MAX_ENTRY_BYTES} bytes")
        yield data[start:end]


def _refusal(reason: str) -> InvalidRequest:
    return InvalidRequest(f"The record cannot be read: {reason}.", "record")
