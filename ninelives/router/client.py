"""The client's side of a routed call: one reply, whichever servers it comes from."""

import json
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from aiohttp import web

from ninelives.http.anthropic.messages import error_type
from ninelives.http.errors import HttpError
from ninelives.http.replies import EVENT_HEADERS, KEEP_ALIVE
from ninelives.http.writer import WRITE_BYTES, Writer


def error_body(error: HttpError) -> bytes:
    """An error in a shape that OpenAI's clients and Anthropic's both read."""
    fields = {"message": error.message, "type": error_type(error), "param": error.param, "code": error.status}
    return json.dumps({"type": "error", "error": fields}).encode()


class Client(Writer):
    """The connection's own deadline drops a client that stops reading, and its buffer is charged there."""

    def __init__(self, request: web.Request) -> None:
        super().__init__(request)
        self.has_data = False  # it has had more than a head and the router's own keep-alives

    @property
    def has_started(self) -> bool:
        return self.response.prepared

    @property
    def is_stream(self) -> bool:
        return self.has_started and self.response.content_type == EVENT_HEADERS["Content-Type"]

    def fits(self, headers: Mapping[str, str]) -> bool:
        """Whether a reply with this head is the one that has begun."""
        names = ("Content-Type", "Content-Length")
        return all(headers.get(name) == self.response.headers.get(name) for name in names)

    def pass_on(self, data: bytes) -> bool:
        """Write without waiting. Returns whether the socket has taken it all."""
        self.has_data = True
        return self._send(data) and not self._protocol.writing_paused

    async def drain(self) -> None:
        if self._transport is None or self._transport.is_closing():
            raise ConnectionResetError
        await self._request.writer.drain()

    async def write_keep_alive(self) -> None:
        if not self.has_started:
            await self.start(EVENT_HEADERS)
        await self.write(KEEP_ALIVE)

    async def send_whole(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        """If another reply has begun, this one can only be an error frame, or cut that one short."""
        if not self.has_started:
            self.charge.grow(len(body) if len(body) > WRITE_BYTES else 0)  # an evicted call may still say why
            await self.start({"Content-Length": str(len(body)), **headers}, status)
            await self.write(body)
            await self.finish()
            return
        self._outcome.end(status if status >= 400 else 502, "A server refused to go on with the call.")
        if not self.is_stream:
            self.abort()
            return
        await self.write(b"event: error\ndata: " + _error_line(status, body) + b"\n\n")
        await self.finish()

    async def send_error(self, error: Exception) -> None:
        failure = self._outcome.fail(error)
        headers = failure.headers | {"Content-Type": "application/json"}
        await self.send_whole(failure.status, headers, error_body(failure))


def _error_line(status: int, body: bytes) -> bytes:
    with suppress(msgspec.DecodeError, UnicodeError):
        if status >= 400 and "error" in msgspec.json.decode(body, type=dict[str, msgspec.Raw]):
            return body.replace(b"\n", b" ")
    return error_body(HttpError(502, "BadGatewayError", f"A server answered {status}, and with no stream."))
