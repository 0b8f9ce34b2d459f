"""What a replica does after a fault, and why. `Core` and `Router` carry out what is decided here.

A request's log is on the host, so every recovery is the same: the core starts a new epoch, and its requests
submit their logs again. After a worker's death they find all that they had computed in the prefix cache. That
would loop for ever if a request or the machine caused the fault. These rules find out which, and keep the
other requests going meanwhile. `Recovery` applies them.

1. Which request did it? (`CrashIsolator`) Errors surface late, so every request in flight is charged with
   the fault. A hang makes them suspects at once, and so does a crash that no standby takes over from. Any
   other fault does only if it is the request's second, or follows a restart with no useful step since. Each
   suspect is replayed alone while the others are held, and is cleared when it passes the position of the
   fault. One that crashes alone twice at one position, or three times anywhere, is poison. There is no
   bisection: a solo replay that passes costs a step or two, and one that fails costs a worker. A hang may
   be only a slow step, so it counts as poison only when the deadline has widened to its limit.

2. Will it come back? (`Quarantine`) A duplicate differs from a request only in its seed, as a retry or
   another choice does. Poison fails with its duplicates, and every replica refuses them for an hour. In a
   flood of poison, proof costs too many workers, so a suspect is then turned away at its first solo crash.
   A suspect that leaves unproven counts against its tenant, once for each crash, or leaving would be free.
   One that an operator or an update ends is excused.

3. May it change replica? Poison must not spread, so the router keeps to these rules:
   - The choices of one prompt move together, and never while a step that names one of them is in flight.
   - A request that may have caused a fault is pinned to its replica until it is cleared, and its duplicates
     go there too. If its client leaves first, they still do for ten minutes, because a retry is likely.
   - After a first kill from outside, every request may move. It takes its fault record along, so a second
     kill makes it a suspect, and its duplicates follow it.

4. Is the machine broken? (`RestartPolicy`) A useful step yields a token outside a solo replay. After five
   restarts without one, the replica gives up. Poison causes restarts too, but on a machine that fails every
   step, one innocent request after another would look like poison. So restarts are forgiven only when a
   harmless health check passes, and a replica that gives up lifts the quarantines since its last useful step.

5. Was the step too large? (`StepTokenLimit`) Running out of memory is no request's fault, and spends no
   restart. The step's token limit is halved and grows back slowly. The requests in flight are pinned until
   they pass, since one of them may fit in no step: a step of one token that does not fit counts as a crash.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ninelives.actors.budget import RestartBudget
from ninelives.actors.deadline import Deadline
from ninelives.core.epoch import Epoch, RowRange
from ninelives.core.isolator import CrashIsolator
from ninelives.core.quarantine import Quarantine
from ninelives.core.request_table import RequestTable
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.requests import Job, PoisonDetected, StrikesRevoked, SuspectLeft
from ninelives.messages.steps import Sampling
from ninelives.scheduler.policy import MAX_ADMISSIONS_PER_STEP

MAX_RESTARTS = 5  # in a row, with no useful step
HEALTH_CHECK_TRIES = 2  # restarts left after a quarantine, so that one stray kill is not fatal
IDLE_RESET_S = 60.0  # an idle worker that lives this long has done all that was asked of it

MIN_GROWTH_STEPS = 32
MAX_GROWTH_STEPS = 1 << 16

# A request that nobody sent, and that is known to be harmless. Real ids start at 1.
HEALTH_CHECK_JOB = Job(
    0, 0, PromptKey((0,)), prompt_length=1, max_length=2, score_from=1, sampling=Sampling()
)


class Decision(NamedTuple):
    """What a core must do about a fault, besides starting a new epoch."""

    poison: list[PoisonDetected]  # the requests to fail
    gives_up: bool
    leavers: Sequence[SuspectLeft] = ()


class Recovery:
    """One replica's recovery state. It outlives every epoch."""

    def __init__(
        self,
        replica: int,
        table: RequestTable,
        quarantine: Quarantine,
        step_tokens: int,
        clock: Callable[[], float],
    ) -> None:
        self.isolator = CrashIsolator(quarantine, replica)
        self.restart_policy = RestartPolicy()
        self.step_limit = StepTokenLimit(step_tokens)
        self._replica = replica
        self._table = table
        self._quarantine = quarantine
        self._clock = clock
        self._unproven: dict[int, SuspectLeft] = {}  # by the requests in flight at the latest crash

    def on_submit(self, job: Job) -> PoisonDetected | None:
        """Return a refusal if the request is a duplicate of a quarantined one."""
        if self._quarantine.is_blocked(job, self._clock()):
            return PoisonDetected(job.request, confirmed=True, is_duplicate=True)
        self.isolator.note_submission(job)
        return None

    def on_withdraw(self, epoch: Epoch, job: Job, *, is_excused: bool = False) -> list[SuspectLeft]:
        if is_excused:
            self._unproven.pop(job.request, None)
        if not self.isolator.is_pinned(job.request):
            epoch.note_withdrawal(job, is_excused)
            return []
        self._quarantine.pin_to_replica(job, self._replica, self._clock())
        return self._count_leavers([job.request])

    def on_output(self, request: int, end: int) -> None:
        """A request that has been through a step again has not left unproven, even if it ends now."""
        self._unproven.pop(request, None)
        if self.isolator.has_passed(request, end):
            self.isolator.forget(request)

    def forget(self, request: int) -> None:
        """The request has ended, or moved to another replica."""
        if self.isolator.forget(request):
            self.restart_policy.note_suspect_gone()

    def on_out_of_memory(self, epoch: Epoch, step_tokens: int) -> None:
        in_flight = epoch.in_flight()
        self.step_limit.shrink(step_tokens)
        self.isolator.pin_to_replica(self._live(in_flight))
        self._pin_withdrawn(epoch, in_flight)

    def on_worker_lost(
        self,
        epoch: Epoch,
        *,
        from_outside: bool,
        is_recovering: bool,
        may_be_slow: bool = False,
        is_hang: bool = False,
        is_cheap: bool = False,
    ) -> Decision:
        in_flight = epoch.in_flight()
        if is_hang and not may_be_slow:
            self.isolator.confirm_hang()
        at_once = not from_outside and not (is_cheap and len(in_flight) > 1)
        if from_outside and epoch.follows_oom and is_recovering:
            # A rank that runs out alone takes its group along. The halving of the step bounds these restarts.
            self.isolator.pin_to_replica(self._live(in_flight))
            return Decision([], gives_up=False)
        decision = self._charge(
            epoch, in_flight, from_outside=from_outside, at_once=at_once, may_be_slow=may_be_slow
        )
        if from_outside or may_be_slow or decision.poison:
            return decision
        jobs = {one.job.request: one.job for one in epoch.withdrawn} | self._table.jobs
        tenants = {request: jobs[request].tenant for request in in_flight if request in jobs}
        was_alone = len(set(tenants.values())) == 1
        excused = {one.job.request for one in epoch.withdrawn if one.is_excused}
        self._unproven = {
            request: SuspectLeft(tenant, was_alone)
            for request, tenant in tenants.items()
            if request not in excused
        }
        return decision._replace(leavers=self._count_leavers(tenants.keys() - self._table.jobs.keys()))

    def on_core_error(self, epoch: Epoch, max_running: int) -> Decision:
        """The scheduler or the pool raised or stalled, so there is no step to look at.

        A request can matter to them as it runs, nears admission or arrives, so the middle of a long queue is
        not charged.
        """
        by_age = sorted(self._table.scheduled)
        by_priority = sorted(by_age, key=lambda request: self._table.jobs[request].priority)
        near = max_running + MAX_ADMISSIONS_PER_STEP
        charged = dict.fromkeys(by_priority[:near] + by_age[:near] + by_age[-MAX_ADMISSIONS_PER_STEP:])
        return self._charge(epoch, charged, from_outside=False, at_once=False)

    def on_give_up(self) -> StrikesRevoked:
        for job in self.restart_policy.quarantined:
            self._quarantine.unblock(job)
        return StrikesRevoked([job.tenant for job in self.restart_policy.quarantined])

    def _charge(
        self,
        epoch: Epoch,
        in_flight: dict[int, RowRange],
        *,
        from_outside: bool,
        at_once: bool,
        may_be_slow: bool = False,
    ) -> Decision:
        """Charge a fault to these requests and to the machine."""
        isolator, policy, jobs = self.isolator, self.restart_policy, self._table.jobs
        suspect, poison = isolator.suspect, None
        was_alone = list(in_flight) == [suspect]
        if suspect is not None and was_alone:
            rows, now = in_flight[suspect], self._clock()
            if may_be_slow:
                isolator.record_solo_alarm(jobs[suspect], rows)
            else:
                poison = isolator.record_solo_crash(jobs[suspect], rows, now, from_outside=from_outside)
        if not in_flight.keys() <= jobs.keys():
            policy.note_suspect_gone()
        at_once |= policy.restarts > 0
        may_leave = from_outside and not at_once
        isolator.record_fault(self._live(in_flight), at_once=at_once, may_leave=may_leave)
        if not may_leave:
            self._pin_withdrawn(epoch, in_flight)
        may_restart = policy.try_restart()
        if poison:
            policy.note_poison(jobs[poison.request], confirmed=poison.confirmed)
            return Decision(isolator.with_duplicates(poison, jobs), gives_up=False)
        # A suspect that crashes alone may overrun the restart budget, as MAX_SOLO_CRASHES bounds it.
        is_solo_crash = was_alone and not from_outside
        return Decision([], gives_up=not may_restart and not is_solo_crash)

    def _count_leavers(self, requests: Iterable[int]) -> list[SuspectLeft]:
        leavers = list(
            dict.fromkeys(self._unproven[one] for one in sorted(requests) if one in self._unproven)
        )
        self._unproven = {request: one for request, one in self._unproven.items() if one not in leavers}
        return leavers

    def _live(self, in_flight: dict[int, RowRange]) -> dict[int, RowRange]:
        return {request: rows for request, rows in in_flight.items() if request in self._table.jobs}

    def _pin_withdrawn(self, epoch: Epoch, in_flight: dict[int, RowRange]) -> None:
        for _, job, _ in epoch.withdrawn:
            if job.request in in_flight:
                self._quarantine.pin_to_replica(job, self._replica, self._clock())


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

    def note_poison(self, job: Job, *, confirmed: bool) -> None:
        if confirmed:
            self.quarantined.append(job)
        self._budget.refill(at_least=HEALTH_CHECK_TRIES)

    def note_suspect_gone(self) -> None:
        """A request that may have caused the restarts is gone."""
        self._suspect_is_gone = True

    def put_on_trial(self) -> None:
        """The replica is new or has given up before, so it must pass a health check before it serves."""
        self._budget.try_spend()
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


class StepTokenLimit:
    """The most tokens in a step. It is halved when a step runs out of memory, and grows back slowly."""

    def __init__(self, step_tokens: int) -> None:
        self.step_tokens = step_tokens
        self._full = step_tokens
        self._growth_steps = MIN_GROWTH_STEPS  # useful steps before the budget doubles
        self._useful_steps = 0
        self._has_grown = False

    def shrink(self, failed_tokens: int) -> None:
        if self._has_grown:  # growing was a mistake, and each one costs a recompute
            self._growth_steps = min(2 * self._growth_steps, MAX_GROWTH_STEPS)
        self.step_tokens = max(1, min(self.step_tokens, failed_tokens) // 2)
        self._useful_steps, self._has_grown = 0, False

    def note_useful_step(self) -> None:
        self._useful_steps += 1
        if self.step_tokens < self._full and self._useful_steps >= self._growth_steps:
            self.step_tokens = min(2 * self.step_tokens, self._full)
            self._useful_steps, self._has_grown = 0, True
        elif self._useful_steps >= 2 * self._growth_steps:  # the full budget has held
            self._growth_steps, self._has_grown = MIN_GROWTH_STEPS, False
