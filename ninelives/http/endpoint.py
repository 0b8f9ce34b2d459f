"""What every protocol does with a call: read its body, open its stream, drop the body, then answer."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from aiohttp import web

from ninelives import Engine, InvalidRequest, Stream
from ninelives.actors.threads import Threads
from ninelives.config.settings import ServerSettings
from ninelives.http.body import json_body
from ninelives.http.errors import HttpError, translate
from ninelives.http.fields import Body, Json, renamed
from ninelives.http.headers import INTEGER_HEADERS, adopt_id, header_options, request_id
from ninelives.http.keys import TENANT
from ninelives.http.replies import encode, send_json
from ninelives.http.service import SERVICE

B = TypeVar("B", bound=Body)
Answer = Callable[[], Awaitable[web.StreamResponse]]
"""Writes the reply. It runs once the body has been dropped."""


@dataclass(slots=True)
class Call:
    """One HTTP request, less its body."""

    request: web.Request
    engine: Engine
    settings: ServerSettings
    held: AsyncExitStack  # the stream, and the place among the calls that a drain waits for
    label: str = ""  # the client's own id for the call

    @property
    def model(self) -> str:
        return self.engine.served_model_names[0]

    @property
    def threads(self) -> Threads:
        return self.request.app[SERVICE].threads

    async def enter(self, stream: Stream) -> Stream:
        return await self.held.enter_async_context(stream)

    def reply_id(self, prefix: str, stream: Stream) -> str:
        """An id that the client did not choose ends with the engine's, as incidents name it."""
        return prefix + (self.label or f"{request_id(self.request)}-{stream.request_ids[0]}")

    def answer(self, reply: object) -> Answer:
        return partial(send_json, self.request, encode(reply))


@dataclass(frozen=True)
class Endpoint(Generic[B]):
    """One POST route. Make one by decorating its `begin` with `endpoint`.

    `begin` gets the body, and the options that pass to the engine as they came: the body's `passed` fields
    and the headers. Its answer keeps neither, as it may wait for long.
    """

    body_type: type[B]
    error_body: Callable[[HttpError], bytes]
    begin: Callable[[Call, B, Json], Awaitable[Answer]]

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            return await serve(request, self.open)
        except ConnectionError:
            raise
        except Exception as error:
            return translate(error).response(self.error_body)

    async def open(self, call: Call, fields: Json) -> Answer:
        body = self.body_type.read(fields)
        if body.model and body.model not in call.engine.served_model_names:
            raise HttpError(404, "NotFoundError", f"The model `{body.model:.200}` does not exist.", "model")
        headers = header_options(call.request)
        options = {name: fields[name] for name in body.passed if name in fields} | headers
        if options.get("request_id", "") == "":
            options["request_id"] = request_id(call.request)
        else:
            call.label = options["request_id"]
            adopt_id(call.request, call.label)
        try:
            return await self.begin(call, body, options)
        except InvalidRequest as error:
            from_headers = {option: name for option, name in INTEGER_HEADERS.items() if option in headers}
            raise renamed(error, body.client_field_names() | from_headers) from None


def endpoint(
    body_type: type[B], error_body: Callable[[HttpError], bytes] = HttpError.body
) -> Callable[[Callable[[Call, B, Json], Awaitable[Answer]]], Endpoint[B]]:
    return partial(Endpoint, body_type, error_body)


async def serve(request: web.Request, begin: Callable[[Call, Json], Awaitable[Answer]]) -> web.StreamResponse:
    service = request.app[SERVICE]
    async with AsyncExitStack() as held:
        engine = held.enter_context(service.call()).for_tenant(request[TENANT])
        call = Call(request, engine, service.settings, held)
        async with json_body(request) as fields:
            answer = await begin(call, fields)
        return await answer()
