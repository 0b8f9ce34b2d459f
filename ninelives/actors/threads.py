"""Runs work off the event loop, so much at a time."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ninelives.actors.memory import MIB, Account

T = TypeVar("T")

LANES = ((8 * MIB, 2), (48 * MIB, 2), (float("inf"), 1))  # the most memory that its work takes; its threads


class Threads:
    """A thread cannot be stopped, so its place and its charge stay taken when its caller is cancelled.

    The threads are its own, and end with it. The loop's may all be waiting for this very work.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._pool = ThreadPoolExecutor(count)
        self._places = asyncio.Semaphore(count)  # the pool's own queue would keep cancelled work
        self._tenants = WeakValueDictionary[str, asyncio.Semaphore]()

    async def run(self, work: Callable[[], T], account: Account, size_bytes: int) -> T:
        """`size_bytes` is charged while the work runs. Tenants take turns, as few of each wait in line."""
        async with self._tenants.setdefault(account.tenant, asyncio.Semaphore(self._count)):
            with ExitStack() as held:
                await self._places.acquire()
                held.callback(self._places.release)
                held.enter_context(await account.pin(size_bytes))
                job = asyncio.get_running_loop().run_in_executor(self._pool, work)
                job.add_done_callback(partial(_release, held.pop_all()))
            try:
                await asyncio.wait([job])  # which, unlike awaiting it, never cancels it
                return job.result()
            finally:
                del job  # with its error's traceback it makes a cycle, which would keep the input


class Lanes:
    """Threads by the size of the work, so that large work never holds up small work."""

    def __init__(self) -> None:
        self._lanes = [(most_bytes, Threads(count)) for most_bytes, count in LANES]

    async def run(self, work: Callable[[], T], account: Account, size_bytes: int) -> T:
        threads = next(threads for most_bytes, threads in self._lanes if size_bytes <= most_bytes)
        return await threads.run(work, account, size_bytes)


def _release(held: ExitStack, job: asyncio.Future[Any]) -> None:
    held.close()
    job.exception()  # or asyncio logs it, with a user's text, if the caller has gone
