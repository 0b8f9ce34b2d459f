"""A deadline that is cheap to push back."""

import asyncio
from collections.abc import Callable
from weakref import WeakMethod

GRACE_S = 0.05


def weakly(method: Callable[[], None]) -> Callable[[], None]:
    """For an owner that comes and goes with each call. A cycle would leave it to the collector's pauses."""
    reference = WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive()

    return call


class Deadline:
    """Calls `expire` once, unless it is set again or cleared in time.

    When the time is up, the loop may be what stalled, with the awaited news unread in a socket. So the
    deadline lets the loop run for a moment more before it expires.
    """

    def __init__(self, expire: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._expire = expire
        self._due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_set(self) -> bool:
        return self._timer is not None

    def set(self, delay_s: float) -> None:
        self._due = self._loop.time() + delay_s
        if self._timer is None or self._timer.when() > self._due:
            self.clear()
            self._timer = self._loop.call_at(self._due, self._check, self._due, False)

    def clear(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check(self, due: float, graced: bool) -> None:
        if self._due != due:
            self._timer = self._loop.call_at(self._due, self._check, self._due, False)
        elif not graced:
            self._timer = self._loop.call_later(GRACE_S, self._check, due, True)
        else:
            self._timer = None
            self._expire()
