"""Tells a broken machine from a run of poison requests, since both restart a core again and again.

Every restart spends the budget, and a step that shows the machine to work refills it. Restarts that a request
seems to explain are forgiven only once CONTROL has got through. On a machine that fails every step, one
innocent request after another would otherwise take the blame.
"""

from ninelives.actors.budget import RestartBudget
from ninelives.actors.deadline import Deadline
from ninelives.messages.requests import Job
from ninelives.messages.steps import Sampling

MAX_RESTARTS = 5  # in a row, with no useful step
CONTROL_TRIES = 2  # restarts left after a conviction, so that one stray kill then does not end the core
CALM_S = 60.0  # an idle worker that lives this long has done all that was asked of it

# A request that nobody sent, and that is known to be harmless. Real ids start at 1.
CONTROL = Job(0, 0, tokens=(0,), prompt_length=1, max_length=2, score_from=1, sampling=Sampling(), salt="")


class Trust:
    """What has happened since one replica's machine was last seen to work."""

    def __init__(self) -> None:
        self.convicts: list[Job] = []  # they were innocent, if the machine turns out to be at fault
        self._budget = RestartBudget(MAX_RESTARTS)
        self._is_explained = False
        self._calm = Deadline(self.restore)

    @property
    def restarts(self) -> int:
        return self._budget.spent

    def try_restart(self) -> bool:
        return self._budget.try_spend()

    def note_conviction(self) -> None:
        self._budget.refill(at_least=CONTROL_TRIES)

    def note_explanation(self) -> None:
        """A request that may have caused the restarts is gone."""
        self._is_explained = True

    def wants_control(self) -> bool:
        """Whether CONTROL should run next. An explanation lapses once there is no restart to explain."""
        self._is_explained &= self._budget.spent > 0
        return self._is_explained

    def note_idleness(self, *, is_idle: bool) -> None:
        """Idle means that the worker is up, and has nothing to do."""
        if not is_idle:
            self._calm.clear()
        elif self._budget.spent and not self._calm.is_set:
            self._calm.set(CALM_S)

    def restore(self) -> None:
        """The machine has been seen to work."""
        self._budget.refill()
        self.convicts.clear()
        self._is_explained = False  # or a fault in releasing CONTROL would have it run again, without end
