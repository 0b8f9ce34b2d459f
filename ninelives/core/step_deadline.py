"""How long a core waits for its worker before it calls that a hang."""

from collections import deque
from collections.abc import Callable, Iterable

from ninelives.actors.deadline import Deadline
from ninelives.messages.steps import Plan

FLOOR_S = 15.0
MARGIN = 10.0  # over what such a step has taken
COMPILE_S = 120.0  # more on a GPU, for a size of step that this worker has not run yet
DECAY = 0.99  # of the slowest time of a size, at each further step of that size
CONTEXT_TOKENS = 2048  # at which attention is taken to cost as much as the rest of a token
CANARY_WORK = 4.0
WIDENED_S = 600.0  # each alarm doubles the deadline for so long
WIDENING_IN_A_ROW = 2.5  # and this much more, until a step is useful again


class StepDeadline:
    """It follows the times of steps, by the log2 of their work. A new size is scaled from the others.

    It cannot tell a hang from a slow step. So an alarm widens it, and only the limit can prove poison.
    """

    def __init__(self, limit_s: float, clock: Callable[[], float], *, is_fixed: bool, compiles: bool) -> None:
        self.limit_s = limit_s
        self.least_s = limit_s if is_fixed else min(FLOOR_S, limit_s)
        self._clock = clock
        self._compiles = compiles
        self._slowest_s: dict[int, float] = {}
        self._compiled: set[int] = set()
        self._alarms: deque[float] = deque(maxlen=16)  # more would be past any limit
        self._alarms_in_a_row = 0

    def note_new_worker(self, canary_s: float) -> None:
        self._compiled.clear()
        self._slowest_s.setdefault(_size(CANARY_WORK), canary_s)

    def note_step(self, plan: Plan, elapsed_s: float) -> None:
        if not plan.rows:
            return
        size = _size(_work(plan))
        self._compiled.add(size)
        self._slowest_s[size] = max(elapsed_s, DECAY * self._slowest_s.get(size, 0.0))

    def note_useful_step(self) -> None:
        self._alarms_in_a_row = 0

    def note_alarm(self) -> None:
        self._alarms.append(self._clock())
        self._alarms_in_a_row = min(self._alarms_in_a_row + 1, len(self._alarms))

    def for_plans(self, plans: Iterable[Plan]) -> float:
        """For an answer to the first of the steps in flight, which may wait for all of them."""
        sizes = [_size(_work(plan)) for plan in plans]
        allowed_s = max(MARGIN * sum(map(self._expected_s, sizes)), self.least_s)
        allowed_s += COMPILE_S * (self._compiles and not self._compiled.issuperset(sizes))
        recent = sum(moment > self._clock() - WIDENED_S for moment in self._alarms)
        return min(allowed_s * 2.0**recent * WIDENING_IN_A_ROW**self._alarms_in_a_row, self.limit_s)

    def _expected_s(self, size: int) -> float:
        if size in self._slowest_s:
            return self._slowest_s[size]
        return min(
            (time_s * 2.0 ** max(size - known, 0) for known, time_s in self._slowest_s.items()), default=0
        )


class Watchdog:
    """It calls `alarm` when the least deadline has passed, so that the true one is seldom worked out."""

    def __init__(self, deadline: StepDeadline, clock: Callable[[], float], alarm: Callable[[], None]) -> None:
        self._deadline = deadline
        self._clock = clock
        self._timer = Deadline(alarm)
        self._since = 0.0

    @property
    def is_set(self) -> bool:
        return self._timer.is_set

    def restart(self) -> None:
        self._since = self._clock()
        self._timer.set(self._deadline.least_s)

    def clear(self) -> None:
        self._timer.clear()

    def expired_s(self, plans: Iterable[Plan]) -> float | None:
        """After an alarm: the deadline of these steps if it has passed. Otherwise it waits for the rest."""
        allowed_s = self._deadline.for_plans(plans)
        if (left_s := self._since + allowed_s - self._clock()) <= 0:
            return allowed_s
        self._timer.set(left_s)
        return None


def _work(plan: Plan) -> float:
    """In tokens."""
    rows = sum([(row.end - row.start) * (CONTEXT_TOKENS + row.end) for row in plan.rows]) / CONTEXT_TOKENS
    return rows + sum([encode.work for encode in plan.encodes])


def _size(work: float) -> int:
    return int(work).bit_length()
