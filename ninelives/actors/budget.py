"""Limits on how often a supervisor may do something drastic."""

from collections import deque


class RestartBudget:
    """So many restarts in a row, then the supervisor escalates."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.spent = 0

    def try_spend(self) -> bool:
        if self.spent >= self.limit:
            return False
        self.spent += 1
        return True

    def refill(self, at_least: int | None = None) -> None:
        """Give all the restarts back, or only as many as leave `at_least` of them."""
        self.spent = 0 if at_least is None else min(self.spent, self.limit - at_least)


class RateLimit:
    """So many events in any window of time."""

    def __init__(self, limit: int, window_s: float) -> None:
        self._times: deque[float] = deque(maxlen=limit)
        self._window_s = window_s

    def is_reached(self, now: float) -> bool:
        return len(self._times) == self._times.maxlen and now - self._times[0] < self._window_s

    def record(self, now: float) -> None:
        self._times.append(now)
