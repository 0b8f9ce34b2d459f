"""Finds the background responses whose server has gone, and continues those that this one can."""

import time
from contextlib import AsyncExitStack
from functools import partial

import msgspec

from ninelives import DeltaRecord, EngineBusy, EngineFailed, RequestRecord
from ninelives.actors.memory import Account, Charge
from ninelives.http.access import AccessLog
from ninelives.http.errors import HttpError, translate
from ninelives.http.ids import CallIds
from ninelives.http.outcome import Outcome
from ninelives.http.responses import running
from ninelives.http.responses.durable.database import Database, Row
from ninelives.http.responses.durable.disk import FAULTS, Disk
from ninelives.http.responses.durable.saved import Saved
from ninelives.http.responses.durable.store import DurableStore, repeat
from ninelives.http.responses.output import Response
from ninelives.http.responses.request import image_bytes
from ninelives.http.responses.store import BackgroundCall, Entry, decoded_bytes, read_items
from ninelives.http.responses.truncation import truncate_to_fit
from ninelives.http.service import Service
from ninelives.observe.log import log

SEARCH_S = 0.5
# A response whose servers die before its next token may be what kills them, or they may die young anyway.
# So a suspect waits for a server that has stayed up, and only the deaths of such servers can fail it.
SUSPECT_DEATHS = 3
SUSPECT_WAIT_S = 20.0
MAX_DEATHS = 8
RECORD_FACTOR = 64  # the most that a record grows as it is decoded

_TOO_MANY_DEATHS = HttpError(
    500, "InternalServerError", f"{MAX_DEATHS} servers in a row died before it made a token; send it again."
)


class _Head(msgspec.Struct):
    """What is kept from the stored response, since a server may know the same model by another name."""

    model: str
    created_at: int


class Takeover:
    def __init__(self, store: DurableStore, disk: Disk, service: Service, access: AccessLog) -> None:
        self._store = store
        self._disk = disk
        self._service = service
        self._access = access
        self._unready_at = time.monotonic()  # when this server last had no model loaded
        self._tenants = {owner: tenant for tenant, owners in store.owners.items() for owner in owners}

    async def run(self) -> None:
        """Look for orphaned responses, until it is cancelled."""
        await repeat(self._take_over, SEARCH_S)

    async def _take_over(self) -> None:
        if self._service.loaded is None:
            self._unready_at = time.monotonic()
        refused = set()  # a tenant that has no room now waits for the next round
        for row in await self._disk.read(self._orphans, self._disk.account()):
            tenant = self._tenants.get(row.owner)
            if tenant not in refused and (tenant is None or not self._store.holds(tenant, row.id)):
                try:
                    await self._adopt(row, tenant)
                except EngineBusy:
                    refused.add(tenant)
                except FAULTS:
                    continue

    def _orphans(self, database: Database) -> list[Row]:
        """The running responses that have no other live server.

        That includes this server's own, as it may have had to drop some.
        """
        rows, folder = database.running(), self._disk.folder
        others = {row.server for row in rows if row.server not in (None, folder.server)}
        alive = {server for server in others if server and folder.is_alive(server)}
        return [row for row in rows if row.server not in alive]

    async def _adopt(self, seen: Row, tenant: str | None) -> None:
        engine, disk = self._service.loaded, self._disk
        if engine is None or self._service.is_draining:
            return
        account = disk.account() if tenant is None else disk.account(tenant)
        if seen.is_cancelled:
            await Saved(disk, seen, account).end()
        elif tenant is None or seen.fingerprint != engine.fingerprint:
            if seen.orphaned_at is None:
                await disk.write(partial(Database.assign, seen=seen, server=None), account)
        elif self._service.is_halted or self._must_wait(seen):
            return
        elif row := await disk.write(partial(Database.assign, seen=seen, server=disk.folder.server), account):
            error = (
                _TOO_MANY_DEATHS if row.deaths >= MAX_DEATHS else await self._try_to_continue(row, account)
            )
            if error:
                await Saved(disk, row, disk.account(tenant)).end(error)

    def _must_wait(self, row: Row) -> bool:
        deaths = row.deaths + (row.server not in (None, self._disk.folder.server))
        return deaths >= SUSPECT_DEATHS and time.monotonic() - self._unready_at < SUSPECT_WAIT_S

    async def _try_to_continue(self, row: Row, account: Account) -> HttpError | None:
        """Continue a response, or return why it never can be. An error that may pass is raised."""
        try:
            await self._continue(row, account)
        except (EngineBusy, EngineFailed):
            raise
        except Exception as error:
            if self._service.engine.fingerprint != row.fingerprint:
                raise EngineBusy("The weights have changed; another server may have its own.") from None
            if (failure := translate(error)).status == 507:
                raise
            return failure
        return None

    async def _continue(self, row: Row, account: Account) -> None:
        async with AsyncExitStack() as held:
            engine = held.enter_context(self._service.call()).on_account(account)
            with account.charge() as charge:
                head, call, conversation = await self._read(row, charge)
                body, record = call.body, await self._record(row, call.record, charge)
                items = await read_items(conversation, charge, decoded_bytes(conversation))
                await charge.reserve(size_bytes := charge.size_bytes + running.tools_bytes(body, items))
                work = partial(body.chat, call.passed, items)
                messages, options, targets = await self._service.threads.run(work, account, 2 * size_bytes)
                if body.truncation == "auto":
                    messages, options = await truncate_to_fit(engine, messages, options)
                held.enter_context(account.charge(running.targets_bytes(targets)))
                held.callback(targets.clear)
                ids = CallIds(created_at=head.created_at)
                response = Response(
                    head.model, body.echoed(call.passed), targets, ids, account.tenant, row.id
                )
                stream = await held.enter_async_context(
                    engine.stream_chat(messages, **options).resume(record)
                )
                response.note_weights(stream.weight_version)
                held.enter_context(account.charge(running.DELTA_BYTES * len(record.deltas)))
            entry = Entry(
                response, True, conversation, account.charge(), image_bytes(items), is_background=True
            )
            feed = await running.add(self._store, entry, stream, held, is_streamed=body.stream)
            self._store.attach(entry, row.number, row.deltas, row.events)
            outcome = Outcome(timings=stream.timings, requests=stream.request_ids[0])
            log_end = partial(self._access.record_background, account.tenant, call.call_id)
            running.start(entry, stream, feed, held.pop_all(), outcome, log_end)
        tokens = sum(len(delta.token_ids) for delta in record.deltas)
        log.info(
            "background response continued", tenant=account.tenant, request_id=call.call_id, tokens=tokens
        )

    async def _read(self, row: Row, charge: Charge) -> tuple[_Head, BackgroundCall, bytes]:
        """Read the response's head, its call and its conversation. `charge` grows by their size."""
        saved = Saved(self._disk, row, charge.account)
        head = msgspec.json.decode(await saved.json(charge), type=_Head)
        call, conversation = await saved.read("call", charge), await saved.read("conversation", charge)
        await charge.reserve(decoded_bytes(call))
        return head, msgspec.json.decode(call, type=BackgroundCall), conversation

    async def _record(self, row: Row, record: RequestRecord, charge: Charge) -> RequestRecord:
        deltas: list[DeltaRecord] = []
        while parts := await self._disk.read_parts(row.number, "deltas", len(deltas), charge):
            for part in parts:
                await charge.reserve(RECORD_FACTOR * len(part.data))
                deltas += msgspec.msgpack.decode(part.data, type=list[DeltaRecord])
        return msgspec.structs.replace(record, deltas=tuple(deltas))
