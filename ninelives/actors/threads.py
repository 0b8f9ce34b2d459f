"""Runs work off the event loop, so much at a time."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Threads:
    """A thread cannot be stopped, so its place stays taken when its caller is cancelled.

    The threads are its own, and end with it. The loop's may all be waiting for this very work.
    """

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count)
        self._places = asyncio.Semaphore(count)  # the pool's own queue would keep cancelled work

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        await self._places.acquire()
        try:
            job = asyncio.get_running_loop().run_in_executor(self._pool, work, *arguments)
        except RuntimeError:  # the system refused a thread
            self._places.release()
            raise
        job.add_done_callback(self._release)
        await asyncio.wait([job])  # which, unlike awaiting it, never cancels it
        return job.result()

    def _release(self, job: asyncio.Future[Any]) -> None:
        self._places.release()
        job.exception()  # or asyncio logs it, with a user's text, if the caller has gone
