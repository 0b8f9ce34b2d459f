"""Lets calls wait for room in a full engine: each tenant's in order, and the tenant with the least first.

A call that waits holds no place, and the engine frees places whether or not anyone reads. Memory is
different, as a stream keeps its log until it is left. So a call that finds no memory lets go of all that it
has and tries again, while fewer requests are let in, and gives up once nothing runs that could free any.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import TypeVar

from ninelives.actors.memory import Account, MemoryBudget
from ninelives.errors import EngineBusy, NoRoom
from ninelives.lifecycle.states import State
from ninelives.lifecycle.supervisor import RequestSupervisor

T = TypeVar("T")
Line = OrderedDict[int, asyncio.Event]  # by ticket

FIRST_RETRY_S, LAST_RETRY_S = 0.01, 0.5
SLOW_GROWTH = 1 / 8  # of a place for each request that finishes, while half the budget is in use
STUCK_S = 3.0  # for other tasks to read the streams that have ended

_HELD_BY_STREAMS = (
    "The host's memory budget is used up, and no request runs that could free any; leave the streams that "
    "have ended, or raise --host-memory-budget."
)


class WaitingLine:
    """Only a call whose account may wait comes to stand in it. The line is as long as its callers make it."""

    def __init__(
        self,
        requests: RequestSupervisor,
        budget: MemoryBudget,
        timeout_s: float,
        paused_s: Callable[[], float],
    ) -> None:
        self._requests, self._places, self._budget = requests, requests.places, budget
        self._timeout_s, self._paused_s = timeout_s, paused_s
        self._tickets = count()
        self._arrived: dict[str, Line] = {}  # by tenant
        self._prepared = Line()  # they have had their turn, and need more than the one place that it gave
        self._retrying = 0
        self._shortages = budget.shortages
        self._memory_cap: tuple[float, int] | None = None  # so many places, when so many had finished
        self._places.on_change = self._wake_first

    async def wait_to_prepare(self, account: Account) -> None:
        """Return when one place is free and it is this call's. Take it before the next `await`."""
        if account.may_wait and (self._prepared or self._arrived or not self._fits(1)):
            line = self._arrived.setdefault(account.tenant, Line())
            await self._wait(line, 1, account)

    async def wait_to_submit(self, account: Account, wanted: int) -> None:
        """Likewise, for all the requests of a call that is prepared."""
        if account.may_wait and wanted <= self._places.limit and not self._fits(wanted):
            async with account.interruptible():
                await self._wait(self._prepared, wanted, account)
        account.gives_way = False

    def watch(self) -> Callable[[], bool]:
        """A test of whether a request runs, or since the last test one has finished or there was a pause."""
        seen = self._finished(), self._paused_s()

        def is_moving() -> bool:
            nonlocal seen
            before, seen = seen, (self._finished(), self._paused_s())
            return before != seen or bool(self._requests.count(State.RUNNING))

        return is_moving

    async def keep_trying(self, attempt: Callable[[], Awaitable[T]], reset: Callable[[], bool]) -> T:
        """Repeat what finds no room. `reset` frees what it held, and says whether it may be repeated."""
        clock, is_moving = asyncio.get_running_loop().time, self.watch()
        delay_s, moved_at, is_retrying = FIRST_RETRY_S, 0.0, False
        try:
            while True:
                shortages = self._budget.shortages
                try:
                    return await attempt()
                except NoRoom as error:
                    if not reset():
                        raise
                    reason = str(error)
                if is_moving() or self._requests.count(State.QUEUED) or not is_retrying:
                    moved_at = clock()
                elif shortages != self._budget.shortages and clock() - moved_at > STUCK_S:
                    raise EngineBusy(_HELD_BY_STREAMS)
                elif clock() - moved_at > self._timeout_s:
                    raise EngineBusy(reason)
                self._retrying += not is_retrying
                is_retrying = True
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, LAST_RETRY_S)
        finally:
            self._retrying -= is_retrying

    async def run_piece(self, account: Account, wanted: int, attempt: Callable[[], Awaitable[T]]) -> T:
        """Run `wanted` inputs of a server's list, and try again while the queue has too few places for them.

        A few lists fill the queue, and each leaves it soon. They do not stand in line, where they would hold
        up other tenants. A single input, a shortage of memory and the queue's timeout still raise NoRoom.
        """
        clock = asyncio.get_running_loop().time
        due, shortages = clock() + self._timeout_s, self._budget.shortages

        async def attempt_if_it_fits() -> T:
            self._places.victims(account.tenant, wanted)  # it raises before anything is tokenized
            return await attempt()

        def may_repeat() -> bool:
            return wanted > 1 and not account.error and shortages == self._budget.shortages and clock() < due

        return await self.keep_trying(attempt_if_it_fits, may_repeat)

    async def _wait(self, line: Line, wanted: int, account: Account) -> None:
        ticket, turn, is_moving = next(self._tickets), asyncio.Event(), self.watch()
        line[ticket] = turn
        try:
            while self._first() is not turn or not self._fits(wanted):
                turn.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._timeout_s):
                        await turn.wait()
                if not turn.is_set() and not is_moving():
                    waited = f"The call waited {self._timeout_s:g} s in the queue"
                    raise EngineBusy(f"{waited}, and no request ran; try again later.")
        finally:
            del line[ticket]
            if not line and line is not self._prepared:
                del self._arrived[account.tenant]
            self._wake_first()

    def _first(self) -> asyncio.Event | None:
        line = self._prepared
        if not line and self._arrived:
            held = self._places.held_by
            line = min(self._arrived.items(), key=lambda one: (held(one[0]), next(iter(one[1]))))[1]
        return next(iter(line.values()), None)

    def _wake_first(self) -> None:
        """It looks for itself whether it fits, and then wakes the next."""
        if (self._prepared or self._arrived) and (turn := self._first()):
            turn.set()

    def _fits(self, wanted: int) -> bool:
        return self._places.taken + wanted <= self._most_places() or not self._places.taken

    def _most_places(self) -> float:
        """A shortage of memory halves the open requests, and their number grows again as they finish.

        Without that, calls that outgrow the budget together would evict one another for ever.
        """
        finished, limit = self._finished(), self._places.limit
        if self._shortages != self._budget.shortages:
            self._shortages, self._memory_cap = self._budget.shortages, (self._places.taken // 2, finished)
        if self._memory_cap is None:
            return limit
        places, finished_then = self._memory_cap
        if not self._retrying:
            is_roomy = self._budget.used_bytes < self._budget.limit_bytes / 2
            places += (finished - finished_then) * (1 if is_roomy else SLOW_GROWTH)
        is_idle = not (self._places.taken or self._retrying or self._prepared or self._arrived)
        self._memory_cap = None if is_idle or places >= limit else (places, finished)
        return min(places, limit)

    def _finished(self) -> int:
        return self._requests.count(State.FINISHED)
