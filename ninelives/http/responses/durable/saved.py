"""A response on disk. It has ended, or another server runs it, or it waits for one."""

import asyncio
import time
from collections.abc import AsyncGenerator
from functools import partial

import msgspec

from ninelives.actors.memory import Account, Charge
from ninelives.http.errors import HttpError
from ninelives.http.replies import encode
from ninelives.http.responses.durable.database import Database, Kind, Row
from ninelives.http.responses.durable.disk import Disk
from ninelives.http.responses.output import Status, error_json
from ninelives.http.responses.request import Item
from ninelives.http.responses.store import VALUE_BYTES, decoded_bytes, not_stored, read_items

POLL_S = 0.25  # how often a server writes what its responses have added, and others look for it
CANCEL_WAIT_S = 3.0  # for the server that runs it, which alone has its output so far
ORPHAN_WAIT_S = 900.0  # for a server of its model to come back

_OTHER_MODEL = HttpError(
    500, "InternalServerError", "Its server stopped, and none with the same model has come; send it again."
)


class _Output(msgspec.Struct):
    output: list[msgspec.Raw]


class Saved:
    """A stored response that is read from disk. Its methods raise a 404 if it has been deleted meanwhile."""

    def __init__(self, disk: Disk, row: Row, account: Account, param: str = "response_id") -> None:
        self._disk = disk
        self._row = row
        self._account = account
        self._param = param

    @property
    def is_over(self) -> bool:
        return bool(self._row.is_over)

    @property
    def is_background(self) -> bool:
        return bool(self._row.is_background)

    @property
    def is_streamed(self) -> bool:
        return bool(self._row.is_streamed)

    async def json(self, charge: Charge) -> bytes:
        return await self.read("response", charge)

    async def input(self, charge: Charge) -> list[Item]:
        with self._account.charge() as encoded:
            conversation = await self.read("conversation", encoded)
            return await read_items(conversation, charge, decoded_bytes(conversation))

    async def output(self, charge: Charge) -> list[msgspec.Raw]:
        with self._account.charge() as encoded:
            output = msgspec.json.decode(await self.json(encoded), type=_Output).output
            await charge.reserve(sum(VALUE_BYTES + len(item) for item in output))
            return [item.copy() for item in output]

    async def follow(self, account: Account, cursor: int) -> AsyncGenerator[bytes]:
        while cursor < self._row.events or not self.is_over:
            if cursor >= self._row.events:
                await asyncio.sleep(POLL_S)
                await self._refresh()
                await self.fail_if_abandoned()
                continue
            with account.charge() as charge:
                parts = await self._disk.read_parts(self._row.number, "events", cursor, charge)
                if not parts:
                    raise not_stored(self._row.id, self._param)
                first = parts[0]
                sent = first.data.count(b"\n\n") - (first.stop - cursor)  # no event has an empty line within
                cursor = parts[-1].stop
                await charge.reserve(charge.size_bytes)
                yield b"".join([first.data.split(b"\n\n", sent)[-1], *(part.data for part in parts[1:])])

    async def cancel(self) -> None:
        """Ask the response's server to cancel it. If that server has gone or is frozen, cancel it here."""
        if self.is_over:
            return
        await self._disk.write(partial(Database.mark_cancelled, number=self._row.number), self._account)
        due = time.monotonic() + CANCEL_WAIT_S
        while not self.is_over and self._row.server and time.monotonic() < due:
            await asyncio.sleep(POLL_S / 4)
            await self._refresh()
        await self.end()

    async def fail_if_abandoned(self) -> None:
        """Fail a response whose model has not come back, so that no client waits for ever."""
        row, engine = self._row, self._disk.service.loaded
        is_late = row.orphaned_at is not None and time.time() - row.orphaned_at > ORPHAN_WAIT_S
        if is_late and engine and engine.fingerprint != row.fingerprint:
            await self.end(_OTHER_MODEL)

    async def end(self, error: HttpError | None = None) -> None:
        """Fail or cancel it with no engine, and so with no output. Its server can write no more."""
        if self.is_over:
            return
        status: Status = "failed" if error else "cancelled"
        with self._account.charge() as charge:
            fields = msgspec.json.decode(await self.json(charge), type=dict[str, msgspec.Raw])
            await charge.reserve(size_bytes := 2 * charge.size_bytes)
            response = encode(fields | {"status": status, "error": error and error_json(error)})

            def finish(database: Database) -> None:
                if (row := database.row(self._row.number)) and not row.is_over:
                    database.finish(row, response, status)

            await self._disk.write(finish, self._account, size_bytes)
        await self._refresh()

    async def read(self, kind: Kind, charge: Charge) -> bytes:
        for part in await self._disk.read_parts(self._row.number, kind, 0, charge):
            return part.data
        raise not_stored(self._row.id, self._param)

    async def _refresh(self) -> None:
        row = await self._disk.read(partial(Database.row, number=self._row.number), self._account)
        if row is None:
            raise not_stored(self._row.id, self._param)
        self._row = row
