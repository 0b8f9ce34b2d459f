"""Reads a JSON body within stated limits, at a cost to the event loop that the client cannot raise."""

import asyncio
import codecs
import json
from typing import Any

import msgspec
import numpy as np
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from ninelives import InvalidRequest
from ninelives.actors.memory import Charge
from ninelives.http import wire
from ninelives.http.errors import HttpError
from ninelives.http.service import ACCOUNT

MAX_BODY_BYTES = 32 << 20
SMALL_BODY_BYTES = 1 << 16
MAX_DEPTH = 64
MAX_OBJECTS = 150_000  # arrays, objects and strings, keys included
MAX_VALUES = 1_100_000  # room for a prompt of a million token ids
MAX_BARE_BYTES = 8 << 20  # outside strings and spaces; long integers are slow to parse
READ_TIMEOUT_S = 120.0

CHAR_BYTES = web.RequestKey("char_bytes", int)  # what each byte of its body was charged as text

_OBJECT_BYTES = 256  # decoded, and copied as its type is checked
_VALUE_BYTES = 64
SLICE_BYTES = 1 << 17
_LENIENT_BYTES = 1 << 19


class JsonLimits:
    """Counts a JSON text's structure as it arrives. Decoding holds the GIL, so it has to be cheap."""

    def __init__(self) -> None:
        self._in_string = False
        self._carry = b""  # a backslash whose partner has yet to come
        self._depth = self._objects = self._values = self._bare_bytes = 0
        self._is_ascii = True

    @property
    def char_bytes(self) -> int:
        """The bytes that each character may take.

        One that is not ASCII widens its whole string, and every string that is joined with it.
        """
        return 1 if self._is_ascii else 4

    def decoded_bytes(self, size_bytes: int) -> int:
        """The most that a text of this size takes as Python's objects."""
        return size_bytes * self.char_bytes + self._objects * _OBJECT_BYTES + self._values * _VALUE_BYTES

    def feed(self, data: bytes) -> None:
        if self._carry or b"\\" in data:
            data = (self._carry + data).replace(b"\\\\", b"").replace(b'\\"', b"")
            self._is_ascii = self._is_ascii and b"\\u" not in data
        self._carry = b"\\" if data.endswith(b"\\") else b""
        self._is_ascii = self._is_ascii and data.isascii()
        if not data or (self._in_string and b'"' not in data):
            return
        text = np.frombuffer(data, np.uint8)
        quoted = np.logical_xor.accumulate(text == ord('"')) ^ self._in_string
        self._in_string = bool(quoted[-1])
        bare = text[~quoted & (text > ord(" "))]
        opens = (bare == ord("[")) | (bare == ord("{"))
        closes = (bare == ord("]")) | (bare == ord("}"))
        depths = self._depth + np.cumsum(opens.astype(np.int32) - closes, dtype=np.int32)
        self._objects += int(opens.sum() + (bare == ord('"')).sum())  # only a closing quote is bare
        self._values += int((bare == ord(",")).sum())
        self._bare_bytes += len(bare)
        for count, limit, what in (
            (int(depths.max(initial=0)), MAX_DEPTH, "levels of nesting"),
            (self._objects, MAX_OBJECTS, "arrays, objects and strings"),
            (self._values, MAX_VALUES, "values"),
            (self._bare_bytes, MAX_BARE_BYTES, "bytes outside strings"),
        ):
            if count > limit:
                raise InvalidRequest(f"The body has more than {limit} {what}.", "body")
        if len(depths):
            self._depth = int(depths[-1])


async def read_body(request: web.Request, charge: Charge) -> dict[str, Any]:
    """The body's fields, without the null ones. `charge` grows as they arrive, and ends at their size."""
    if request.content_type != "application/json":
        raise InvalidRequest("The Content-Type must be application/json.", "Content-Type")
    try:
        async with charge.account.interruptible():
            data, limits = await read_bytes(request, charge)
            decoded_bytes = limits.decoded_bytes(len(data))
            await charge.reserve(decoded_bytes + 2 * len(data))  # a string is unescaped, and may be widened
        body = _decode(data)
    except InvalidRequest:
        raise
    except (ValueError, msgspec.DecodeError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error!s:.200}.", "body") from None
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.", "body")
    charge.resize(decoded_bytes)
    request[CHAR_BYTES] = limits.char_bytes
    return {name: value for name, value in body.items() if value is not None}


async def read_small_body(request: web.Request) -> dict[str, Any]:
    """As `read_body`, for an operator's call. Its fields are charged only while they are read."""
    with request[ACCOUNT].charge() as charge:
        return await read_body(request, charge)


async def read_bytes(request: web.Request, charge: Charge) -> tuple[bytearray, JsonLimits]:
    """Read the rest of the body and check it against the limits on JSON, without decoding it."""
    record_bytes = wire.MAX_RECORD_BYTES if wire.RECORD_BYTES in request.headers else 0
    if (request.content_length or 0) > MAX_BODY_BYTES + record_bytes:
        raise _too_large()
    data, limits = bytearray(), JsonLimits()
    try:
        async with asyncio.timeout(READ_TIMEOUT_S):
            while chunk := await request.content.read(SLICE_BYTES):
                if len(data) + len(chunk) > MAX_BODY_BYTES:
                    raise _too_large()
                charge.grow(len(chunk) * 9 // 8)  # a bytearray keeps an eighth in reserve
                data += chunk
                limits.feed(chunk)
                if len(data) > SMALL_BODY_BYTES:
                    await asyncio.sleep(0)
    except TimeoutError:
        raise HttpError(
            408, "RequestTimeoutError", f"The body took over {READ_TIMEOUT_S:g} s to arrive."
        ) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise InvalidRequest("The body is cut short, or its encoding is damaged.", "body") from None
    return data, limits


def _decode(data: bytearray) -> object:
    try:
        return msgspec.json.decode(memoryview(data)[3:] if data.startswith(codecs.BOM_UTF8) else data)
    except msgspec.DecodeError:
        if len(data) > _LENIENT_BYTES:
            raise
    # This decoder is slower, but lets NaN and lone surrogates through, so that a refusal names their field.
    body = json.loads(data.decode("utf-8-sig"))
    for name, value in body.items() if isinstance(body, dict) else ():
        try:
            msgspec.json.encode(value)
        except UnicodeEncodeError:
            raise InvalidRequest(
                f"{name:.200} holds a lone surrogate, which is not text.", name[:200]
            ) from None
    return body


def _too_large() -> HttpError:
    return HttpError(
        413, "PayloadTooLargeError", f"The body is over the limit of {MAX_BODY_BYTES} bytes.", "body"
    )
