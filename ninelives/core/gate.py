"""Says which requests may run, while the engine is paused or changes its weights."""

import asyncio
from collections.abc import Set

from ninelives.errors import EngineBusy
from ninelives.lifecycle.queue_timeout import MAX_PAUSED_S


class Gate:
    """The cores hold the requests that it does not let through. New calls wait before it."""

    def __init__(self) -> None:
        self.is_open = True
        self.is_draining = False  # so the calls that are bound to the weights still run
        self._passing: Set[int] = frozenset()
        self._opened = asyncio.Event()
        self._clock = asyncio.get_running_loop().time
        self._paused_at = self._paused_s = 0.0

    def lets(self, request: int, *, is_suspect: bool) -> bool:
        """Whether a request may run though the gate is not open.

        A drain lets a suspect through, because no other request runs until it has been replayed.
        """
        return self.is_draining and (is_suspect or request in self._passing)

    def paused_s(self) -> float:
        """For how long, in all, it has not been open."""
        return self._paused_s + (0.0 if self.is_open else self._clock() - self._paused_at)

    def open(self) -> None:
        self._paused_s, self.is_open, self.is_draining = self.paused_s(), True, False
        self._opened.set()

    def drain(self, passing: Set[int]) -> None:
        self.shut()
        self.is_draining, self._passing = True, passing

    def shut(self) -> None:
        if self.is_open:
            self._paused_at = self._clock()
        self.is_open = self.is_draining = False
        self._opened.clear()

    async def wait(self, queue_timeout_s: float) -> None:
        """Until it is open. Raises EngineBusy."""
        try:
            async with asyncio.timeout(timeout_s := queue_timeout_s + MAX_PAUSED_S):
                while not self.is_open:
                    await self._opened.wait()
        except TimeoutError:
            raise EngineBusy(f"The engine was paused for {timeout_s:g} s; try again later.") from None
