"""Length-prefixed msgpack, as spoken between the host and a worker."""

import struct
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from ninelives.errors import InvariantError
from ninelives.messages.base import Message
from ninelives.messages.workers import FromWorker, ToWorker

MAX_FRAME_BYTES = 1 << 30
READ_BYTES = 1 << 16  # each read allocates so much, and malloc would map a larger buffer anew every time

_HEADER = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode

M = TypeVar("M", bound=Message)


def frame(message: Message) -> bytes:
    body = _encode(message)
    return _HEADER.pack(len(body)) + body


class FrameReader(Generic[M]):
    """Turns bytes, however they are split, back into messages."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[M]) -> None:
        self._decode = decoder.decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[M]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER.size:
            (size,) = _HEADER.unpack_from(buffer)
            if size > MAX_FRAME_BYTES:
                raise InvariantError(f"a frame claims {size} bytes")
            end = _HEADER.size + size
            if len(buffer) < end:
                return
            body = buffer[_HEADER.size : end]
            del buffer[:end]
            yield self._decode(body)


TO_WORKER: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
FROM_WORKER: msgspec.msgpack.Decoder[FromWorker] = msgspec.msgpack.Decoder(FromWorker)
