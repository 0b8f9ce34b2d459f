"""What every protocol does with a call: read its body, open its stream, drop the body, then answer."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from aiohttp import web

from ninelives import Engine, EngineFailed, InvalidRequest, RequestRecord, Stream
from ninelives.actors.memory import MIB, Account, Charge
from ninelives.config.server_settings import ServerSettings
from ninelives.http.body import CHAR_BYTES, read_body
from ninelives.http.errors import HttpError, unknown_model
from ninelives.http.fields import Body, Json, renamed
from ninelives.http.headers import INTEGER_HEADERS, adopt_id, header_options, request_id
from ninelives.http.ids import CallIds
from ninelives.http.outcome import outcome_of
from ninelives.http.record import Progress, read_record
from ninelives.http.relay import RELAY_WRITER, RelayWriter, hang_up, is_relayed
from ninelives.http.replies import encode, send_json
from ninelives.http.service import ACCOUNT, SERVICE

INLINE_BYTES = MIB  # a larger body is translated in a thread

B = TypeVar("B", bound=Body)
T = TypeVar("T")
Answer = Callable[[], Awaitable[web.StreamResponse]]
"""Writes the reply. It runs once the body has been dropped."""


@dataclass(slots=True)
class Call:
    """One HTTP request, without its body."""

    request: web.Request
    engine: Engine
    settings: ServerSettings
    held: AsyncExitStack  # the stream, and the place among the calls that a drain waits for
    body_charge: Charge
    label: str = ""  # the client's own id for the call
    adapter: str = ""  # the LoRA adapter that its `model` names
    body_bytes: int = 0  # the size of the body once it is decoded
    image_bytes: int = 0  # the part of `body_bytes` that is images
    keeps_body: bool = False  # its reply repeats some of it
    ids: CallIds = field(default_factory=CallIds)
    record: RequestRecord | None = None  # if the call was begun elsewhere, and until its stream has it
    progress: Progress | None = None  # of such a call's reply
    history: bytes = b""  # what it took from a store, which a router keeps for it
    stream: Stream | None = None  # the stream that its reply is made from

    @property
    def model(self) -> str:
        return self.adapter or self.engine.served_model_names[0]

    @property
    def account(self) -> Account:
        return self.request[ACCOUNT]

    @property
    def heartbeats(self) -> int:
        """How many heartbeats the client has had from other servers."""
        return self.progress.heartbeats if self.progress else 0

    def note_images(self, size_bytes: int) -> None:
        """Lower the body's charge for its images.

        They were charged as text that may be wide, but take one byte for each character.
        """
        self.image_bytes = size_bytes
        self.body_bytes -= size_bytes * (self.request[CHAR_BYTES] - 1)
        self.body_charge.resize(self.body_bytes)

    async def hold(self, size_bytes: int) -> Charge:
        """Charge this much until the call ends."""
        charge = self.held.enter_context(self.account.charge())
        await charge.reserve(size_bytes)
        return charge

    async def compute(self, work: Callable[[], T], size_bytes: int) -> T:
        """Run the work in a thread, with this much charged meanwhile."""
        async with self.account.interruptible():
            return await self.request.app[SERVICE].threads.run(work, self.account, size_bytes)

    async def translate(self, work: Callable[[], T], charge: Charge, size_bytes: int) -> T:
        """Turn a protocol's conversation into the engine's. `charge` grows by the size of the result."""
        await charge.reserve(size_bytes)
        return work() if size_bytes <= INLINE_BYTES else await self.compute(work, 2 * size_bytes)

    async def enter(self, stream: Stream) -> Stream:
        record, self.record = self.record, None
        try:
            self.stream = await self.held.enter_async_context(stream.resume(record))
            return stream
        finally:
            if ids := stream.request_ids:
                outcome = outcome_of(self.request)
                outcome.timings, outcome.requests = stream.timings, ids[0]

    def reply_id(self, prefix: str, stream: Stream) -> str:
        """The id of the reply.

        Unless the client chose it, it ends with the engine's request id, by which incidents name the call.
        """
        self.ids.label = self.ids.label or self.label or f"{request_id(self.request)}-{stream.request_ids[0]}"
        return prefix + self.ids.label

    def derive_id(self, name: str) -> str:
        """An id for a part of the reply, such as a tool call."""
        return self.ids.derive(self.account.tenant, name)

    def answer(self, reply: object) -> Answer:
        return partial(send_json, self.request, encode(reply))


Begin = Callable[[Call, Json], Awaitable[Answer]]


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
            return await serve(request, self.open, self.error_body)
        except ConnectionError:
            raise
        except Exception as error:
            return outcome_of(request).fail(error).response(self.error_body)

    async def open(self, call: Call, fields: Json) -> Answer:
        if call.settings.return_tokens_as_token_ids:
            fields.setdefault("return_tokens_as_token_ids", True)
        body = self.body_type.read(fields)
        if image_bytes := body.image_bytes():
            call.note_images(image_bytes)
        if body.model and body.model not in call.engine.served_model_names:
            if body.model not in call.engine.lora_adapters:
                raise unknown_model(body.model, may_be_elsewhere=call.engine.takes_adapters)
            call.adapter = body.model
        if fields.get("adapter"):
            raise InvalidRequest("adapter is not a field; give the adapter's name as model.", "adapter")
        headers = header_options(call.request)
        options = {name: fields[name] for name in body.passed if name in fields} | headers
        if call.adapter:
            options["adapter"] = call.adapter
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


async def serve(
    request: web.Request,
    begin: Begin,
    error_body: Callable[[HttpError], bytes] = HttpError.body,
) -> web.StreamResponse:
    """Read a call's body, let `begin` start it, and answer it. A drain waits for all of this."""
    service = request.app[SERVICE]
    async with AsyncExitStack() as held:
        engine = held.enter_context(service.call()).on_account(request[ACCOUNT])
        body = held.enter_context(request[ACCOUNT].charge())
        call = Call(request, engine, service.settings, held, body)
        if resumed := await read_record(request, held.enter_context(call.account.charge())):
            call.record, call.ids, call.progress, call.history = resumed
        del resumed
        fields = await read_body(request, body)
        call.body_bytes = body.size_bytes
        try:
            answer = await begin(call, fields)
        except EngineFailed as error:
            if is_relayed(request):
                hang_up(request, error)
            raise
        fields.clear()
        if not call.keeps_body:
            body.release()  # a full queue of requests could not each keep a large body
        if call.stream and is_relayed(request):
            return await _relay(call, call.stream, answer, error_body)
        return await answer()


async def _relay(
    call: Call, stream: Stream, answer: Answer, error_body: Callable[[HttpError], bytes]
) -> web.StreamResponse:
    """Answer through a router.

    The reply to it begins now, so that it has the record long before a plain reply has a status.
    """
    request = call.request
    with closing(RelayWriter(request, call.progress)) as writer, suppress(ConnectionError):
        request[RELAY_WRITER] = writer
        try:
            await writer.follow(stream, call.ids, call.history)
            call.history = b""
            reply = await answer()
        except ConnectionError:
            raise
        except Exception as error:
            writer.leave_if_lost(error)
            reply = outcome_of(request).fail(error).response(error_body)
        finally:
            del request[RELAY_WRITER]
        if isinstance(reply, web.Response) and isinstance(reply.body, bytes) and not writer.has_started:
            await writer.start({**reply.headers, "Content-Length": str(len(reply.body))}, reply.status)
            await writer.write_body(reply.body)
            await writer.finish()
    return writer.response
