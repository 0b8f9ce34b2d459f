"""Spreads a burst of work over passes of the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable


class Turns:
    """First come, first served, and only so many in a pass.

    The loop reads its sockets only between passes. A step that woke all its readers at once, or a crowd that
    arrived at once, would keep a worker's result unread, and the worker idle, until the last had been served.
    A pass also runs the tasks that were woken before it handles any socket, so every second one is left free.
    """

    def __init__(self, per_pass: int) -> None:
        self._per_pass = per_pass
        self._queue: deque[Callable[[], object]] = deque()  # about one entry for each open call
        self._is_serving = False

    def call(self, wake: Callable[[], object]) -> None:
        """`wake` must not raise, or ask for a turn."""
        if not self._is_serving:
            self._is_serving = True
            asyncio.get_running_loop().call_soon(self._serve)
        self._queue.append(wake)

    async def wait(self) -> None:
        """A waiter that is cancelled leaves the queue, since clients can hang up faster than turns come."""
        turn = asyncio.Event()
        self.call(turn.set)
        try:
            await turn.wait()
        finally:
            if not turn.is_set():
                self._queue.remove(turn.set)

    def _serve(self) -> None:
        for _ in range(min(self._per_pass, len(self._queue))):
            self._queue.popleft()()
        self._is_serving = bool(self._queue)
        if self._is_serving:
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, self._serve)
