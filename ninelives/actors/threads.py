"""Runs work off the event loop, so much at a time."""

import asyncio
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import anyio.to_thread

from ninelives.actors.memory import MIB, Account
from ninelives.errors import NoRoom

T = TypeVar("T")

LANES = ((8 * MIB, 2), (48 * MIB, 2), (float("inf"), 1))  # the most memory that its work takes; its threads
REST_FACTOR = 5.0  # while a worker needs the same cores, large work rests so many times as long as it ran
QUEUE_TIMEOUT_S = 600.0  # for a thread and its memory, which a steady flow of smaller work may never leave

_current = threading.local()

# For the operator's own work, which needs no turn and no charge. A cancelled caller leaves it running.
in_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)


class _Job:
    def __init__(self, must_rest: Callable[[], bool]) -> None:
        self.is_abandoned = threading.Event()
        self.owed_rest_s = 0.0
        self._must_rest = must_rest
        self._cpu_s = 0.0

    def run(self, work: Callable[[], T]) -> T:
        _current.job, self._cpu_s = self, time.thread_time()
        try:
            return work()
        except Exception as error:
            _clear_frames(error)
            raise
        finally:
            self.owed_rest_s, _current.job = self.take_rest_s(), None

    def take_rest_s(self) -> float:
        before, self._cpu_s = self._cpu_s, time.thread_time()
        return REST_FACTOR * (self._cpu_s - before) if self._must_rest() else 0.0


def _clear_frames(error: BaseException | None) -> None:
    """An error outlives the charge for its work, and its frames would keep all that the work made."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def checkpoint() -> None:
    """Long work calls this between its parts. It may rest there, and it ends there if its caller has gone."""
    if (job := getattr(_current, "job", None)) and job.is_abandoned.wait(job.take_rest_s()):
        raise TimeoutError("Nobody waits for this work.")


class Threads:
    """A thread cannot be stopped, so its place and its charge stay taken when its caller is cancelled.

    The threads are its own, and end with it. The loop's may all be waiting for this very work.
    """

    def __init__(self, count: int, must_rest: Callable[[], bool] = bool) -> None:
        self._count = count
        self._must_rest = must_rest
        self._pool = ThreadPoolExecutor(count)
        self._places = asyncio.Semaphore(count)  # the pool's own queue would keep cancelled work
        self._tenants = WeakValueDictionary[str, asyncio.Semaphore]()

    async def run(self, work: Callable[[], T], account: Account, size_bytes: int) -> T:
        """`size_bytes` is charged while the work runs. Raises NoRoom if the work cannot start in time."""
        try:
            async with asyncio.timeout(QUEUE_TIMEOUT_S) as waiting:
                return await self._run(work, account, size_bytes, waiting)
        except TimeoutError:
            if not waiting.expired():
                raise
        raise NoRoom(f"The call waited {QUEUE_TIMEOUT_S:g} s for a thread and its memory; try again shortly.")

    async def _run(
        self, work: Callable[[], T], account: Account, size_bytes: int, waiting: asyncio.Timeout
    ) -> T:
        """Tenants take turns, as few of each wait in line."""
        async with self._tenants.setdefault(account.tenant, asyncio.Semaphore(self._count)):
            job = _Job(self._must_rest)
            with ExitStack() as held:
                await self._places.acquire()
                held.callback(self._release_place, job)
                held.enter_context(await account.pin(size_bytes))
                waiting.reschedule(None)
                future = asyncio.get_running_loop().run_in_executor(self._pool, job.run, work)
                future.add_done_callback(partial(_release, held.pop_all()))
            try:
                await asyncio.wait([future])  # which, unlike awaiting it, never cancels it
                return future.result()
            finally:
                job.is_abandoned.set()
                del future  # with its error's traceback it makes a cycle, which would keep the input

    def _release_place(self, job: _Job) -> None:
        if job.owed_rest_s:
            asyncio.get_running_loop().call_later(job.owed_rest_s, self._places.release)
        else:
            self._places.release()


class Lanes:
    """Threads by the size of the work, so that large work never holds up small work."""

    def __init__(self, must_rest: Callable[[], bool] = bool) -> None:
        """Any thread may call `must_rest`. Small work never rests."""
        self._lanes = [
            (most_bytes, Threads(count, must_rest if index else bool))
            for index, (most_bytes, count) in enumerate(LANES)
        ]

    async def run(self, work: Callable[[], T], account: Account, size_bytes: int) -> T:
        threads = next(threads for most_bytes, threads in self._lanes if size_bytes <= most_bytes)
        return await threads.run(work, account, size_bytes)


def _release(held: ExitStack, future: asyncio.Future[Any]) -> None:
    held.close()
    future.exception()  # or asyncio logs it, with a user's text, if the caller has gone
