"""Tells a broken machine from a run of poison requests, since both restart a core again and again.

Every restart spends the budget, and a step that shows the machine to work refills it. Restarts that a request
seems to explain are forgiven only once HEALTH_CHECK_JOB has passed. On a machine that fails every step,
one innocent request after another would otherwise take the blame.
"""

from ninelives.actors.budget import RestartBudget
from ninelives.actors.deadline import Deadline
from ninelives.messages.requests import Job
from ninelives.messages.steps import Sampling

MAX_RESTARTS = 5  # in a row, with no useful step
HEALTH_CHECK_TRIES = 2  # restarts left after a quarantine, so that one stray kill is not fatal
IDLE_RESET_S = 60.0  # an idle worker that lives this long has done all that was asked of it

# A request that nobody sent, and that is known to be harmless. Real ids start at 1.
HEALTH_CHECK_JOB = Job(
    0, 0, tokens=(0,), prompt_length=1, max_length=2, score_from=1, sampling=Sampling(), salt=""
)


class RestartPolicy:
    """What has happened since one replica's machine was last seen to work."""

    def __init__(self) -> None:
        self.quarantined: list[Job] = []  # they were innocent, if the machine turns out to be at fault
        self._budget = RestartBudget(MAX_RESTARTS)
        self._suspect_is_gone = False
        self._idle_deadline = Deadline(self.reset)

    @property
    def restarts(self) -> int:
        return self._budget.spent

    def try_restart(self) -> bool:
        return self._budget.try_spend()

    def note_poison(self) -> None:
        self._budget.refill(at_least=HEALTH_CHECK_TRIES)

    def note_suspect_gone(self) -> None:
        """A request that may have caused the restarts is gone."""
        self._suspect_is_gone = True

    def needs_health_check(self) -> bool:
        """Whether HEALTH_CHECK_JOB should run next. It is needed only while restarts are counted."""
        self._suspect_is_gone &= self._budget.spent > 0
        return self._suspect_is_gone

    def note_idleness(self, *, is_idle: bool) -> None:
        """Idle means that the worker is up, and has nothing to do."""
        if not is_idle:
            self._idle_deadline.clear()
        elif self._budget.spent and not self._idle_deadline.is_set:
            self._idle_deadline.set(IDLE_RESET_S)

    def reset(self) -> None:
        """The machine has been seen to work."""
        self._budget.refill()
        self.quarantined.clear()
        self._suspect_is_gone = False  # or a fault in releasing the health check would rerun it without end
