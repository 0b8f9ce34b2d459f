"""Calls an endpoint from within the process. It takes the server's own path, with no socket at either end."""

import asyncio
import sys
from typing import Any, cast

from aiohttp import HttpVersion11, StreamReader, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import RawRequestMessage
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from ninelives.actors.memory import Account
from ninelives.http.endpoint import Begin, serve
from ninelives.http.errors import HttpError
from ninelives.http.headers import REQUEST_ID
from ninelives.http.outcome import outcome_of
from ninelives.http.service import ACCOUNT


async def call_locally(
    app: web.Application, begin: Begin, body: bytes, account: Account, request_id: str
) -> bytes:
    """Return the body of the reply if its status is 200, and otherwise raise the error behind it."""
    request = _Request(app, body, request_id, written := _Written())
    request[ACCOUNT] = account
    reply = await serve(request, begin)
    if (outcome := outcome_of(request)).status >= 400:  # a long reply failed after it had begun
        account.check()
        raise HttpError(outcome.status, "InternalServerError", outcome.reason)
    return cast(bytes, reply.body) if isinstance(reply, web.Response) else bytes(written.data)


class _NoConnection:
    """What a request and its body ask of the connection that they came by."""

    transport = ssl_context = peername = sockname = None

    def resume_reading(self, *_: object, **__: object) -> None:
        pass


class _Written(AbstractStreamWriter):
    """Collects a reply that is sent in parts."""

    def __init__(self) -> None:
        self.data = bytearray()

    async def write(self, chunk: bytes | bytearray | memoryview) -> None:
        self.data += chunk

    async def write_eof(self, chunk: bytes = b"") -> None:
        self.data += chunk

    async def write_headers(self, status_line: str, headers: CIMultiDict[str]) -> None:
        pass

    async def drain(self) -> None:
        pass

    def enable_compression(self, encoding: str = "deflate", strategy: int | None = None) -> None:
        pass

    def enable_chunking(self) -> None:
        pass


class _Request(web.Request):
    ATTRS = web.Request.ATTRS | {"_own_app"}

    def __init__(self, app: web.Application, body: bytes, request_id: str, written: _Written) -> None:
        loop, connection = asyncio.get_running_loop(), cast(Any, _NoConnection())
        headers = CIMultiDictProxy(CIMultiDict({"Content-Type": "application/json", REQUEST_ID: request_id}))
        message = RawRequestMessage(
            "POST", "/", HttpVersion11, headers, (), False, None, False, False, URL("/")
        )
        payload = StreamReader(connection, sys.maxsize, loop=loop)
        payload.feed_data(body)
        payload.feed_eof()
        super().__init__(message, payload, connection, written, cast(Any, asyncio.current_task()), loop)
        self._own_app = app

    @property
    def app(self) -> web.Application:
        return self._own_app
