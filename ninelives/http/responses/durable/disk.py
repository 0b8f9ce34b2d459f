"""Runs the database's statements off the event loop, under deadlines, and turns its faults into errors."""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from ninelives import EngineBusy, NinelivesError
from ninelives.actors.budget import RateLimit
from ninelives.actors.memory import Account, Charge
from ninelives.actors.threads import Threads, checkpoint
from ninelives.http.errors import DO_NOT_RETRY, HttpError
from ninelives.http.replies import WRITE_BYTES
from ninelives.http.responses.durable import schema
from ninelives.http.responses.durable.database import BadChecksum, Database, Kind, NoRoom, Part
from ninelives.http.responses.durable.folder import Folder
from ninelives.http.service import ANONYMOUS, Service
from ninelives.observe.log import log

T = TypeVar("T")

TIMEOUT_S = 10.0
CLOSE_TIMEOUT_S = 2.0
LOG_INTERVAL_S = 60.0  # between lines on one kind of trouble
READ_COPIES = 2  # SQLite's, and Python's
WRITE_COPIES = 3  # as encoded, as bound, and as a row

FAULTS = (HttpError, NinelivesError)  # what the methods of `Disk` raise


class _Connection:
    """A connection and its thread, for which tenants take turns."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.threads = Threads(1)


class Disk:
    """Reads, commits and checkpoints each have a thread, so that only the last waits for the device."""

    def __init__(self, state_dir: Path, service: Service) -> None:
        """Raises as `schema.prepare` does."""
        self.folder = Folder(state_dir)
        self.is_damaged = False
        self._must_erase = True  # the files may hold what was deleted, as by a server that was then killed
        self._has_committed = False  # since the last checkpoint
        self.service = service
        self._logged: dict[tuple[str, str], RateLimit] = {}
        path, settings = self.folder.database, service.settings
        connect = partial(Database, path, settings.response_ttl, settings.response_quota)
        with ExitStack() as opened:
            opened.callback(self.folder.close)
            with self.folder.opening():
                schema.prepare(path)
            self._reader = _Connection(opened.enter_context(closing(connect(is_read_only=True))))
            self._writer = _Connection(opened.enter_context(closing(connect())))
            self._checkpointer = _Connection(opened.enter_context(closing(connect())))
            self.salt = self._reader.database.salt()
            opened.pop_all()

    def account(self, tenant: str = ANONYMOUS) -> Account:
        """An account for work that no call waits for, or that outlasts its call."""
        return Account(self.service.budget, tenant)

    async def read(self, work: Callable[[Database], T], account: Account) -> T:
        return await self._run(self._reader, work, account, TIMEOUT_S)

    async def read_parts(self, number: int, kind: Kind, start: int, charge: Charge) -> list[Part]:
        """Read the next few parts that end past `start`. `charge` grows by their size."""
        size_bytes, parts = WRITE_BYTES, list[Part]()
        while size_bytes and not parts:
            with charge.account.charge() as reading:
                await reading.reserve(READ_COPIES * size_bytes)
                work = partial(Database.parts, number=number, kind=kind, start=start, max_bytes=size_bytes)
                async with charge.account.interruptible():
                    parts, size_bytes = await self.read(work, charge.account)
        charge.grow(sum(len(part.data) for part in parts))
        return parts

    async def write(
        self,
        work: Callable[[Database], T],
        account: Account,
        size_bytes: int = 0,
        timeout_s: float = TIMEOUT_S,
    ) -> T:
        """Run the work in one transaction, which may still commit after a timeout.

        `size_bytes` is the size of its largest part.
        """
        return await self._write(partial(self._commit, work), account, size_bytes, timeout_s)

    async def insert(
        self, work: Callable[[Database], int], account: Account, size_bytes: int, timeout_s: float
    ) -> int:
        """As `write`, for work that adds a response and gives its number. If this raises, it is undone."""
        # Whichever takes the lock first, the commit or the deadline, decides whether the response stays.
        decided, numbers = threading.Lock(), []

        def commit_in_time(database: Database) -> int:
            numbers.append(self._commit(work, database))
            if not decided.acquire(blocking=False):
                self._undo(numbers[0], database)
            return numbers[0]

        try:
            return await self._write(commit_in_time, account, size_bytes, timeout_s)
        except BaseException as error:
            if decided.acquire(blocking=False) or not isinstance(error, EngineBusy):
                raise
            return numbers[0]

    async def erase(self, account: Account) -> None:
        """Wait until the files hold nothing of what has been deleted."""
        await self._run(self._checkpointer, self._erase, account, TIMEOUT_S)

    async def sync(self) -> None:
        """Wait until what has been committed would outlive a loss of power. It erases too, if it can."""
        if self._has_committed or self._must_erase:
            await self._run(self._checkpointer, self._sync, self.account(), TIMEOUT_S)

    def log_full(self, tenant: str) -> None:
        self._log("the response store is full", tenant, quota_bytes=self.service.settings.response_quota)

    async def close(self) -> None:
        """The last connection to close copies the log into the file, unless it is read-only."""
        order = [self._reader, self._writer, self._checkpointer]
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT_S):
                for one in reversed(order) if self.is_damaged else order:
                    await one.threads.run(one.database.close, self.account(), 0)
        self.folder.close()

    def _commit(self, work: Callable[[Database], T], database: Database) -> T:
        self._check_whole()
        with database.transaction():
            result = work(database)
        self._has_committed = True
        if database.has_deleted:
            self._must_erase = True
        return result

    def _undo(self, number: int, database: Database) -> None:
        """Delete a response that was committed after its client was told that it is not stored."""
        due = time.monotonic() + TIMEOUT_S
        while time.monotonic() < due:
            with suppress(sqlite3.OperationalError):
                self._commit(partial(Database.delete, number=number), database)
                return
            time.sleep(schema.BUSY_TIMEOUT_S)

    def _erase(self, database: Database) -> None:
        while self._must_erase and not self._sync(database):
            time.sleep(schema.BUSY_TIMEOUT_S)
            checkpoint()

    def _sync(self, database: Database) -> bool:
        self._check_whole()
        must_erase, self._must_erase, self._has_committed = self._must_erase, False, False
        is_done = False
        try:
            is_done = database.truncate_log() if must_erase else database.checkpoint()
        finally:
            if not is_done:
                self._has_committed = True
                if must_erase:
                    self._must_erase = True
        return is_done

    def _check_whole(self) -> None:
        if self.is_damaged:
            raise _damaged()

    async def _write(
        self, work: Callable[[Database], T], account: Account, size_bytes: int, timeout_s: float
    ) -> T:
        with account.charge() as charge:
            await charge.reserve(WRITE_COPIES * size_bytes)
            return await self._run(self._writer, work, account, timeout_s)

    async def _run(
        self, connection: _Connection, work: Callable[[Database], T], account: Account, timeout_s: float
    ) -> T:
        try:
            async with asyncio.timeout(timeout_s):
                return await connection.threads.run(partial(_retry, work, connection.database), account, 0)
        except TimeoutError:
            self._log("the response store is slow", timeout_s=timeout_s)
            raise EngineBusy(
                f"The response store did not answer in {timeout_s:g} s; try again shortly."
            ) from None
        except NoRoom as error:
            self.log_full(account.tenant)
            raise _no_room(str(error)) from None
        except BadChecksum:
            self._log("a stored response is damaged", is_error=True)
            message = "The stored response is damaged; send the whole conversation as input."
            raise HttpError(500, "InternalServerError", message, headers=DO_NOT_RETRY) from None
        except (sqlite3.Error, OSError) as error:
            if isinstance(error, sqlite3.Error) and schema.is_damage(error):
                self.is_damaged = True
                self._log("the response store is damaged, and is no longer written", is_error=True)
                raise _damaged() from None
            if connection is self._writer:
                self._must_erase = True  # what was rolled back may be in the log
            self._log("the response store failed", is_error=True, error=str(error))
            message = f"The response store cannot be used ({error}); its disk may be full."
            raise HttpError(507, "InsufficientStorageError", message) from None

    def _log(self, event: str, tenant: str = "", *, is_error: bool = False, **fields: object) -> None:
        limit = self._logged.setdefault((event, tenant), RateLimit(1, LOG_INTERVAL_S))
        if not limit.is_reached(now := time.monotonic()):
            limit.record(now)
            named = fields | ({"tenant": tenant} if tenant else {})
            (log.error if is_error else log.warning)(event, path=str(self.folder.database), **named)


def _retry(work: Callable[[Database], T], database: Database) -> T:
    """Retry the work while another process has the lock, until the caller's deadline."""
    while True:
        try:
            return work(database)
        except sqlite3.OperationalError as error:
            if schema.primary_code(error) != sqlite3.SQLITE_BUSY:
                raise
        checkpoint()


def _no_room(reason: str) -> HttpError:
    message = (
        f"A background response must be stored, and {reason}; delete stored responses, or leave out "
        "background."
    )
    return HttpError(507, "InsufficientStorageError", message, "background", DO_NOT_RETRY)


def _damaged() -> HttpError:
    message = "The response store is damaged, and is kept as it is; the server's log names the file."
    return HttpError(500, "InternalServerError", message, headers=DO_NOT_RETRY)
