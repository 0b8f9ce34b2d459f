"""Works through an iterable of any length, so many items at a time."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

import anyio

T = TypeVar("T")
R = TypeVar("R")

MIN_WINDOW = 32
STARTS_PER_PASS = 32  # of the event loop: more keep a worker's result unread, and fewer leave its steps thin


def window_for(max_running: int) -> int:
    """Every running request may end in one step, so as many again must be ready to take their seats."""
    return max(2 * max_running, MIN_WINDOW)


async def as_finished(
    items: Iterable[T] | AsyncIterable[T], work: Callable[[int, T], Coroutine[Any, Any, R]], window: int
) -> AsyncGenerator[R]:
    """Yield what `work` makes of each index and item. At most `window` items are taken and not yet yielded.

    An error of `work` is raised at once, and one of `items` after the results of the items before it.
    However the generator ends, its tasks end first. It uses no task group, as it yields among them.
    """
    room = asyncio.Semaphore(window)
    ended: asyncio.Queue[asyncio.Task[R] | None] = asyncio.Queue()  # None once there are no more items
    tasks: set[asyncio.Task[R]] = set()

    async def feed() -> None:
        index = 0
        await room.acquire()
        async for item in _each(items):
            tasks.add(task := asyncio.create_task(work(index, item)))
            task.add_done_callback(ended.put_nowait)
            index += 1
            if not index % STARTS_PER_PASS:
                await asyncio.sleep(0)
            await room.acquire()

    feeder = asyncio.create_task(feed())
    feeder.add_done_callback(lambda _: ended.put_nowait(None))
    try:
        while tasks or not feeder.done():
            if task := await ended.get():
                tasks.remove(task)
                room.release()
                yield task.result()
        feeder.result()
    finally:
        for unfinished in (feeder, *tasks):
            unfinished.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(feeder, *tasks, return_exceptions=True)


async def _each(items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
