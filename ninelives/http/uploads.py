"""Takes in large calls a little at a time, so that reading them holds up no stream and no probe."""

import asyncio
from collections import deque
from collections.abc import Callable

READ_BYTES = 1 << 16  # the most at a time
# This much of each call is read without waiting for a turn. As a rule it holds the API key.
FREE_BYTES = 1 << 13
PAUSE_S = 0.002  # between reads, while a worker needs the same cores


class Uploads:
    """One connection reads in each pass of the event loop. Tenants take turns, as do their connections."""

    def __init__(self, must_rest: Callable[[], bool]) -> None:
        self._must_rest = must_rest
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[str, deque[Callable[[], None]]] = {}  # one entry for each connection at most

    def wait_for_turn(self, tenant: str, read: Callable[[], None]) -> None:
        if not self._waiting:
            self._schedule()
        self._waiting.setdefault(tenant, deque()).append(read)

    def _schedule(self) -> None:
        self._loop.call_later(PAUSE_S if self._must_rest() else 0, self._give_turn)

    def _give_turn(self) -> None:
        line = self._waiting.pop(tenant := next(iter(self._waiting)))
        read = line.popleft()
        if line:
            self._waiting[tenant] = line
        if self._waiting:
            self._schedule()
        read()
