"""Answers one line of a batch through its HTTP endpoint, and tells its own faults from those that pass."""

import asyncio
from itertools import count
from typing import NamedTuple

from ninelives import Engine, EngineFailed, InvalidRequest
from ninelives.actors.memory import Account
from ninelives.batch.input import Entry
from ninelives.batch.job import Job, line_seed
from ninelives.batch.lines import BadLine, Line, read_line
from ninelives.batch.output import output_line
from ninelives.config.server_settings import ServerSettings
from ninelives.errors import NoRoom
from ninelives.http.app import make_app
from ninelives.http.endpoint import Answer, Call
from ninelives.http.errors import HttpError, translate
from ninelives.http.fields import Json
from ninelives.http.local import call_locally
from ninelives.http.responses.store import STORE, Store
from ninelives.http.routes import ENDPOINTS
from ninelives.http.service import Service

URLS = tuple(
    url
    for url in ENDPOINTS
    if url in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")
    or url.endswith(("/score", "/rerank"))
)
MAX_ATTEMPTS = 4  # of a line that the engine turns away, though it has room
RETRY_S = 0.25


class Answered(NamedTuple):
    line: bytes | None  # None if it is left for another run
    error: HttpError | None = None


class Answerer:
    def __init__(self, engine: Engine, settings: ServerSettings, job: Job, seed: int | None) -> None:
        service = Service(settings)
        service.loaded = engine
        self._app = make_app(service)
        self._app[STORE] = Store()
        self._engine, self._job, self._seed = engine, job, seed

    async def answer(self, entry: Entry, data: bytes) -> Answered:
        """Raises EngineFailed."""
        request_id = f"batch-{self._job.input}-{entry.ordinal}"
        reply: bytes | HttpError
        try:
            reply = await self._reply(_checked(entry, data), request_id)
        except BadLine as bad:
            reply = translate(InvalidRequest(f"Line {entry.number} {bad}", bad.param))
        error = reply if isinstance(reply, HttpError) else None
        if error and error.status in (429, 503):
            return Answered(None, error)
        custom_id = None if entry.is_repeat else entry.custom_id
        return Answered(output_line(self._job.line_id(entry.ordinal), custom_id, request_id, reply), error)

    async def _reply(self, line: Line, request_id: str) -> bytes | HttpError:
        """Call the endpoint, with retries.

        A 500 may come from a passing fault, so it stands only if it comes twice.
        """
        attempts, has_failed = count(1), False
        while True:
            try:
                return await self._call(line, request_id)
            except EngineFailed:
                raise
            except NoRoom:
                pass  # the engine now lets fewer in, until this one fits
            except Exception as raised:
                error = translate(raised)
                if error.status == 500 and not has_failed:
                    has_failed = True
                elif error.status not in (429, 503) or next(attempts) == MAX_ATTEMPTS:
                    return error.with_traceback(None)
            await asyncio.sleep(RETRY_S)

    async def _call(self, line: Line, request_id: str) -> bytes:
        async def begin(call: Call, fields: Json) -> Answer:
            for name in ("stream", "background"):
                if fields.get(name):
                    raise InvalidRequest(f"{name} cannot be used in a batch; leave it out.", name)
            if line.url == "/v1/responses":
                fields["store"] = False
            seed = line_seed(self._seed, line.custom_id)
            call.engine = call.engine.repeatable(seed, self._job.local_time_s)
            call.ids.nonce = request_id
            return await ENDPOINTS[line.url].open(call, fields)

        account = Account(self._engine.memory_budget, "", may_wait=True)
        return await call_locally(self._app, begin, bytes(line.body), account, request_id)


def _checked(entry: Entry, data: bytes) -> Line:
    if entry.is_repeat:
        raise BadLine(
            f"repeats the custom_id {entry.custom_id!r:.200} of line {entry.first_number}.", "custom_id"
        )
    line = read_line(data)
    if line.url not in URLS:
        raise BadLine(f"has the url {line.url!r:.80}; use one of {', '.join(URLS)}.", "url")
    return line
