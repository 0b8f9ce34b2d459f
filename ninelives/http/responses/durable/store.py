"""The store that writes its responses to disk, and holds them in memory only while they run.

A response is *acknowledged* when its client has its final form with `store: true`, and a background one when
its client has its id. Only those moments wait for a commit, and never a token.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ninelives.actors.memory import Account
from ninelives.actors.report import describe
from ninelives.http.replies import encode
from ninelives.http.responses.durable.database import PART_BYTES, Database, Part, Progress, Row
from ninelives.http.responses.durable.disk import CLOSE_TIMEOUT_S, FAULTS, TIMEOUT_S, Disk
from ninelives.http.responses.durable.saved import POLL_S, Saved
from ninelives.http.responses.store import (
    STREAM_SAVE_S,
    BackgroundCall,
    Entry,
    Store,
    Stored,
    conflict,
    not_stored,
)
from ninelives.http.service import Service
from ninelives.observe.log import log

SWEEP_S = 1.0  # between checkpoints, and between looks for what has expired or has lost its server
RESPONSES_PER_COMMIT = 32  # of those that run, so that a client who waits for its own commit comes between


@dataclass(slots=True)
class _Written:
    """How much of a background response is on disk."""

    number: int
    deltas: int = 0
    events: int = 0


async def repeat(work: Callable[[], Awaitable[None]], interval_s: float) -> None:
    """Run the work at this interval for ever.

    The disk logs its own faults, and the next round tries again.
    """
    while True:
        try:
            await work()
        except FAULTS:
            pass
        except Exception as error:
            log.error("the response store raised", error=describe(error))
        await asyncio.sleep(interval_s)


class DurableStore(Store):
    def __init__(self, disk: Disk, service: Service) -> None:
        super().__init__()
        self.owners = service.keys.owners(disk.salt)
        self._disk = disk
        self._written: dict[Entry, _Written] = {}  # the background responses that are this server's to end
        self._room_bytes: dict[str, int] = {}  # of each tenant, as last measured

    def add(self, entry: Entry) -> None:
        """Add a response. One that is sure not to fit is marked as unstored before its first event."""
        super().add(entry)
        if entry.is_kept and not entry.is_background:
            least_bytes = 2 * PART_BYTES + len(entry.conversation) + entry.response.echoed_bytes
            room_bytes = self._room_bytes.get(entry.key[0], least_bytes)
            if least_bytes > room_bytes:
                self._disk.log_full(entry.key[0])
            if least_bytes > room_bytes or self._disk.is_damaged:
                entry.is_kept = False
                entry.response.mark_unstored()

    async def begin(self, entry: Entry, call: BackgroundCall) -> None:
        account, response = entry.charge.account, entry.response

        def insert(database: Database) -> int:
            owners, server = self.owners[account.tenant], self._disk.folder.server
            if database.find_all(response.id, owners):
                raise conflict(response.id)
            parts = [
                Part("conversation", entry.conversation),
                Part("response", encode(response.json() | {"status": "in_progress"})),
                Part("call", encode(call)),
            ]
            facts = {"server": server, "fingerprint": call.record.fingerprint}
            number = database.insert(response.id, owners, parts, is_streamed=entry.is_streamed, **facts)
            database.append(Progress(number, 0, (), 0, entry.frames or ()), server)
            return number

        size_bytes = len(entry.conversation) + 2 * response.echoed_bytes
        self.attach(entry, await self._disk.insert(insert, account, size_bytes, TIMEOUT_S))

    def attach(self, entry: Entry, number: int, deltas: int = 0, events: int = 0) -> None:
        """From now on, what this background response adds is written to that row."""
        self._written[entry] = _Written(number, deltas, events)
        entry.deltas = []

    def holds(self, tenant: str, response_id: str) -> bool:
        return (tenant, response_id) in self._entries

    async def save(self, entry: Entry, timeout_s: float = STREAM_SAVE_S) -> None:
        if saving := self._start_saving(entry, timeout_s):
            await asyncio.wait([saving])

    def end(self, entry: Entry) -> None:
        """End a response. It stays in memory, and charged, until its write has succeeded or failed."""
        is_known = (entry in self._written) if entry.is_background else (entry.saving or entry.response.emit)
        if not is_known:  # no client has its id, so none could ever fetch it or delete it
            entry.is_kept = False
        saving = self._start_saving(entry, STREAM_SAVE_S)
        if saving and not saving.done():
            saving.add_done_callback(lambda _: Store.end(self, entry))
        else:
            super().end(entry)

    async def get(self, response_id: str, account: Account, param: str) -> Stored:
        if (entry := self._find(response_id, account.tenant)) and entry.is_over:
            await self.save(entry)
        if entry := self._find(response_id, account.tenant):
            return entry
        find = partial(Database.find, response_id=response_id, owners=self.owners[account.tenant])
        if not response_id.isascii() or not (row := await self._disk.read(find, account)):
            raise not_stored(response_id, param)
        saved = Saved(self._disk, row, account, param)
        await saved.fail_if_abandoned()
        return saved

    async def delete(self, response_id: str, account: Account) -> None:
        def delete(database: Database) -> None:
            for row in database.find_all(response_id, self.owners[account.tenant]):
                database.delete(row.number)

        await self.get(response_id, account, "response_id")
        entry = self._find(response_id, account.tenant)
        if entry and not entry.is_background:
            self.remove(entry)  # first, or it could end and be written meanwhile
        await self._disk.write(delete, account)
        self._discard(response_id, account.tenant)
        await self._disk.erase(account)
        await self._measure_room()

    async def maintain(self) -> None:
        """Write progress, expire responses and sync the disk, until it is cancelled."""
        await asyncio.gather(
            repeat(self._write_progress, POLL_S),
            repeat(self._apply_cancellations, POLL_S),
            repeat(self._measure_room, SWEEP_S),
            repeat(self._delete_expired, SWEEP_S),
            repeat(self._disk.sync, SWEEP_S),
        )

    async def close(self) -> None:
        """What still runs in the background is left to the next server."""
        running = [entry for entry in self._written if entry.task]
        for entry in running:
            entry.is_suspended = True
        with suppress(TimeoutError, *FAULTS):
            async with asyncio.timeout(CLOSE_TIMEOUT_S):
                await asyncio.gather(*(entry.cancel() for entry in running))
                await asyncio.gather(*(one.saving for one in self._entries.values() if one.saving))
                await self._write_progress()
                release = partial(Database.release, server=self._disk.folder.server)
                await self._disk.write(release, self._disk.account())
                await self._disk.sync()
        await super().close()
        await self._disk.close()

    def _start_saving(self, entry: Entry, timeout_s: float) -> asyncio.Task[None] | None:
        if not entry.saving and entry.is_kept:
            save = self._save_background if entry.is_background else self._save_foreground
            entry.saving = asyncio.create_task(save(entry, timeout_s))
        elif not entry.saving:
            entry.response.mark_unstored()
        return entry.saving

    async def _save_foreground(self, entry: Entry, timeout_s: float) -> None:
        response, account = entry.response, self._disk.account(entry.key[0])

        def insert(database: Database) -> int:
            """A call that a router has moved ends on two servers, and the one that finished it counts."""
            owners = self.owners[account.tenant]
            for row in database.find_all(response.id, owners):
                if row.is_background or response.status in ("failed", "cancelled"):
                    raise conflict(response.id)
                database.delete(row.number)
            parts = [Part("conversation", entry.conversation), Part("response", encode(response.json()))]
            return database.insert(response.id, owners, parts)

        try:
            size_bytes = max(len(entry.conversation), response.size_bytes)
            await self._disk.insert(insert, account, size_bytes, timeout_s)
        except FAULTS:
            response.mark_unstored()
        finally:
            self.remove(entry)

    async def _save_background(self, entry: Entry, timeout_s: float) -> None:
        """Write a background response's end.

        If that fails it still counts as stored, as memory has the result and the disk has the call.
        """
        response, progress = entry.response, self._progress(entry)
        if entry.is_over and not response.emit:
            progress = progress._replace(events=progress.events[:-1])  # `finish` writes the last

        def finish(database: Database) -> None:
            if (row := database.append(progress, self._disk.folder.server)) and response.is_over:
                database.finish(row, encode(response.json()), response.status)

        with suppress(*FAULTS):
            size_bytes = 2 * response.size_bytes  # its last event holds it too
            await self._disk.write(finish, self._disk.account(entry.key[0]), size_bytes, timeout_s)
            self.remove(entry)

    def _forget(self, entry: Entry, size_bytes: int) -> None:
        """Drop a response.

        If its end is not on disk, it is continued from there, as if its server had died.
        """
        self._written.pop(entry, None)
        entry.is_kept = False
        super()._forget(entry, size_bytes)

    def _progress(self, entry: Entry) -> Progress:
        written = self._written[entry]
        deltas, events = list(entry.deltas or ()), (entry.frames or [])[written.events :]
        return Progress(written.number, written.deltas, deltas, written.events, events)

    async def _write_progress(self) -> None:
        by_tenant: dict[str, list[Entry]] = {}
        for entry, written in list(self._written.items()):
            if entry.task and (entry.deltas or len(entry.frames or ()) > written.events):
                by_tenant.setdefault(entry.key[0], []).append(entry)
        for tenant, entries in by_tenant.items():
            for start in range(0, len(entries), RESPONSES_PER_COMMIT):
                with suppress(*FAULTS):
                    await self._append(tenant, entries[start : start + RESPONSES_PER_COMMIT])
        for entry in [one for one in self._written if one.charge.account.is_idle]:
            if entry in self._written:  # its end could not be written in time
                await self._save_background(entry, TIMEOUT_S)

    async def _append(self, tenant: str, entries: Sequence[Entry]) -> None:
        tails = {entry: self._progress(entry) for entry in entries if entry.task}

        def append(database: Database) -> None:
            for progress in tails.values():
                database.append(progress, self._disk.folder.server)

        size_bytes = max((len(event) for one in tails.values() for event in one.events), default=0)
        await self._disk.write(append, self._disk.account(tenant), size_bytes)
        for entry, progress in tails.items():
            if (written := self._written.get(entry)) and entry.deltas is not None:
                del entry.deltas[: len(progress.deltas)]
                written.deltas += len(progress.deltas)
                written.events += len(progress.events)

    async def _apply_cancellations(self) -> None:
        """Stop the responses that other servers have cancelled or deleted on disk."""
        if not (running := {entry: one.number for entry, one in self._written.items() if entry.task}):
            return
        rows: list[Row] = await self._disk.read(Database.running, self._disk.account())
        own = {row.number: row for row in rows if row.server == self._disk.folder.server}
        for entry, number in running.items():
            if entry.task and (number not in own or own[number].is_cancelled):
                entry.task.cancel()

    async def _measure_room(self) -> None:
        measure = partial(Database.room_bytes, owners=self.owners)
        self._room_bytes = await self._disk.read(measure, self._disk.account())

    async def _delete_expired(self) -> None:
        def delete(database: Database) -> None:
            for row in database.expired():
                database.delete(row.number)

        account, due = self._disk.account(), time.monotonic() + SWEEP_S
        while time.monotonic() < due and len(await self._disk.read(Database.expired, account)):
            await self._disk.write(delete, account)
