"""Runs work off the event loop, so much at a time."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Threads:
    """A thread cannot be stopped, so its place stays taken when its caller is cancelled."""

    def __init__(self, count: int) -> None:
        self._places = asyncio.Semaphore(count)

    async def run(self, work: Callable[[], T]) -> T:
        await self._places.acquire()
        job = asyncio.get_running_loop().run_in_executor(None, work)
        job.add_done_callback(self._release)
        await asyncio.wait([job])  # which, unlike awaiting it, never cancels it
        return job.result()

    def _release(self, job: asyncio.Future[Any]) -> None:
        self._places.release()
        job.exception()  # or asyncio logs it, with a user's text, if the caller has gone
