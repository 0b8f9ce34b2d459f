"""Reads a JSON body within stated limits, at a cost to the event loop that the client cannot raise."""

import asyncio
import codecs
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
import numpy as np
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from ninelives import EngineBusy, InvalidRequest
from ninelives.http.errors import HttpError
from ninelives.http.service import SERVICE

MAX_BODY_BYTES = 32 << 20
MAX_BUFFERED_BYTES = 256 << 20  # over all large bodies at once
SMALL_BODY_BYTES = 1 << 16
MAX_DEPTH = 64
MAX_OBJECTS = 150_000  # arrays, objects and strings, keys included
MAX_VALUES = 1_100_000  # room for a prompt of a million token ids
MAX_BARE_BYTES = 8 << 20  # outside strings and spaces; long integers are slow to parse
READ_TIMEOUT_S = 120.0

_TOO_MANY_UPLOADS = "Too many large bodies are arriving at once; try again shortly."
_SLICE_BYTES = 1 << 17
_LENIENT_BYTES = 1 << 19


class JsonLimits:
    """Counts a JSON text's structure as it arrives. Decoding holds the GIL, so it has to be cheap."""

    def __init__(self) -> None:
        self._in_string = False
        self._carry = b""  # a backslash whose partner has yet to come
        self._depth = self._objects = self._values = self._bare_bytes = 0

    def feed(self, data: bytes) -> None:
        data = (self._carry + data).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._carry = b"\\" if data.endswith(b"\\") else b""
        if not data:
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


@asynccontextmanager
async def json_body(request: web.Request) -> AsyncIterator[dict[str, Any]]:
    """The body's fields, less those that are null.

    They count against MAX_BUFFERED_BYTES inside the block and are dropped after it. A full queue of
    requests could not each keep a large body.
    """
    service, data = request.app[SERVICE], bytearray()
    try:
        fields = await _read_fields(request, data)
        yield fields
        fields.clear()
    finally:
        service.body_bytes -= len(data)


async def _read_fields(request: web.Request, data: bytearray) -> dict[str, Any]:
    if request.content_type != "application/json":
        raise InvalidRequest("The Content-Type must be application/json.", "Content-Type")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise _too_large()
    uploads, deadline = request.app[SERVICE].uploads, asyncio.timeout(READ_TIMEOUT_S)
    try:
        async with deadline:
            uploads[deadline] = data
            await _read(request, data)
    except TimeoutError:
        if deadline not in uploads:
            raise EngineBusy(_TOO_MANY_UPLOADS) from None
        raise HttpError(
            408, "RequestTimeoutError", f"The body took over {READ_TIMEOUT_S:g} s to arrive."
        ) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise InvalidRequest("The body is cut short, or its encoding is damaged.", "body") from None
    finally:
        uploads.pop(deadline, None)
    try:
        body = _decode(data)
    except InvalidRequest:
        raise
    except (ValueError, msgspec.DecodeError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error!s:.200}.", "body") from None
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.", "body")
    return {name: value for name, value in body.items() if value is not None}


async def _read(request: web.Request, data: bytearray) -> None:
    service, limits = request.app[SERVICE], JsonLimits()
    while chunk := await request.content.read(_SLICE_BYTES):
        data += chunk
        service.body_bytes += len(chunk)
        if len(data) > MAX_BODY_BYTES:
            raise _too_large()
        limits.feed(chunk)
        if len(data) > SMALL_BODY_BYTES:
            if service.body_bytes > MAX_BUFFERED_BYTES:
                _make_room(service.uploads, data)
            await asyncio.sleep(0)


def _make_room(uploads: dict[asyncio.Timeout, bytearray], mine: bytearray) -> None:
    """The largest upload is dropped, so that a few stalled ones cannot shut out everyone else."""
    largest = max(
        (one for one in uploads if not one.expired()), key=lambda one: len(uploads[one]), default=None
    )
    if largest is None or len(uploads[largest]) <= len(mine):
        raise EngineBusy(_TOO_MANY_UPLOADS)
    del uploads[largest]
    largest.reschedule(0)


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
