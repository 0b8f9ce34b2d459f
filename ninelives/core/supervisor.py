"""The core's supervisor. Whatever breaks, it starts a new epoch and has the requests submit their logs."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Literal

from ninelives.actors.budget import RestartBudget
from ninelives.actors.deadline import Deadline
from ninelives.actors.report import describe
from ninelives.config.resolve import Deployment
from ninelives.core.epoch import Cast, Epoch
from ninelives.core.incidents import Incidents
from ninelives.core.inquest import Inquest, Span
from ninelives.core.quarantine import Quarantine, are_twins
from ninelives.core.throttle import Throttle
from ninelives.gpu.keeper import WorkerKeeper
from ninelives.messages.base import CoreMessage, Message
from ninelives.messages.reports import Incident
from ninelives.messages.requests import (
    Admission,
    Conviction,
    CoreFailed,
    Deliver,
    Job,
    Output,
    Recall,
    RequestEvent,
    Stalled,
    Submit,
    Withdraw,
)
from ninelives.messages.steps import OutOfMemory, Plan, Sampling, StepResult
from ninelives.messages.workers import WorkerLost, WorkerReady
from ninelives.scheduler.scheduler import MAX_ADMISSIONS_PER_STEP

MAX_RESTARTS = 5  # in a row, with no useful step
CONTROL_TRIES = 2  # restarts left after a conviction, so that one stray kill then is not the last straw
CALM_S = 60.0  # an idle worker that lives this long has done all that was asked of it

# A request that nobody sent, and that is known to be harmless. Real ids start at 1.
CONTROL = Job(0, 0, tokens=(0,), prompt_length=1, max_length=2, score_from=1, sampling=Sampling(), salt="")

CoreState = Literal["starting", "serving", "recovering", "stuck", "failed"]


class Core:
    """A request is in the lobby, or with the scheduler, or on its way back from a recall."""

    def __init__(
        self,
        replica: int,
        deployment: Deployment,
        keeper: WorkerKeeper,
        quarantine: Quarantine,
        post: Callable[[Message], None],
        cast: Cast,
    ) -> None:
        self.replica = replica
        self.restarts: Counter[str] = Counter()
        self._deployment = deployment
        self.keeper = keeper
        self._quarantine = quarantine
        self._cast = cast
        self._clock = asyncio.get_running_loop().time
        self._incidents = Incidents(replica, self._clock)
        self._throttle = Throttle(deployment.worker.max_step_tokens)
        self.epoch = Epoch(1, deployment, self._throttle.step_tokens, cast)
        self.jobs: dict[int, Job] = {}  # of every live request, as last submitted
        self.lobby: dict[int, Job] = {}
        self._scheduled: dict[int, None] = {}
        self.waiting: dict[int, None] = {}  # those of the scheduled that hold no lease
        self.inquest = Inquest(quarantine, replica)
        self._convicts: list[Job] = []  # since the last step that showed the machine to work
        self._budget = RestartBudget(MAX_RESTARTS)
        self._is_explained = False  # a request that may have caused the last restarts is gone
        self._control_epoch = 0  # in which CONTROL is running, if it is
        self._shortage_epoch = 0  # the last that began because memory ran out
        self._watchdog = Deadline(lambda: post(Stalled()))
        self._calm = Deadline(self._trust_machine)
        self._phase: Literal["starting", "up", "down", "failed"] = "starting"
        self._down_since = self._clock()
        self._recovery_limit_s = deployment.step_timeout_s
        self._effects: list[Message] = []

    @property
    def state(self) -> CoreState:
        if self._phase == "up":
            return "serving" if self.inquest.suspect is None else "recovering"
        if self._phase == "down":
            return "stuck" if self._clock() - self._down_since > self._recovery_limit_s else "recovering"
        return self._phase

    @property
    def is_open(self) -> bool:
        """Whether a request would be let in now."""
        return self._phase == "up" and self._control_epoch != self.epoch.number and not self.inquest.suspect

    @property
    def has_failed(self) -> bool:
        return self._phase == "failed"

    @property
    def running(self) -> int:
        return len(self._scheduled) - len(self.waiting)

    @property
    def restarts_in_a_row(self) -> int:
        return self._budget.spent

    def open_incidents(self) -> list[Incident]:
        return [incident for _, incident in self._incidents.open]

    def hand_over(self, request: int, heir: "Core") -> None:
        """Pass on its strike, so that what kills one replica is a suspect when it kills the next."""
        if record := self.inquest.records.get(request):
            heir.inquest.records[request] = record
        self._forget(request)

    def close(self) -> None:
        self._phase = "failed"
        self._watchdog.clear()
        self._calm.clear()
        self.keeper.close()

    def handle(self, message: Message) -> list[Message]:
        """The next plan leaves for the worker in here, before any of the effects reaches a request."""
        if self._phase == "failed" and not isinstance(message, Submit | Withdraw):
            return []  # the lobby stays open, and the router empties it
        match message:
            case Submit():
                self._receive(message.jobs)
            case Withdraw():
                self._withdraw(message.requests)
            case StepResult() | OutOfMemory():
                self._hear(message)
            case WorkerReady():
                if self._phase == "starting":  # a reload may take twice as long as the first load did
                    self._recovery_limit_s += 2 * (self._clock() - self._down_since)
                self._phase = "up"
            case WorkerLost():
                self._replace_worker(message)
            case Stalled():
                self._break_stall()
        epoch = None
        while epoch is not self.epoch:  # admission itself may end an epoch; the budget bounds that
            epoch = self.epoch
            self._admit()
        self._settle()
        effects, self._effects = self._effects, []
        return effects

    def _receive(self, jobs: list[Job]) -> None:
        for job in jobs:
            if self._quarantine.is_barred(job, self._clock()):
                self._effects.append(Deliver([Conviction(job.request, proven=True, is_repeat=True)]))
            else:
                self.jobs[job.request] = self.lobby[job.request] = job
                self.inquest.see(job)

    def _withdraw(self, requests: list[int]) -> None:
        for request in requests:
            if job := self.jobs.get(request):
                self._see_off(job)
            self._forget(request)
        if self._phase != "failed":
            self._run(Withdraw(requests))

    def _see_off(self, job: Job) -> None:
        """A client that gives up on a poison request is likely to send it again."""
        if (record := self.inquest.records.get(job.request)) and record.stays:
            self._quarantine.confine(job, self.replica, self._clock())
        else:
            self.epoch.note_departure(job)

    def _forget(self, request: int) -> None:
        for place in (self.jobs, self.lobby, self._scheduled, self.waiting):
            place.pop(request, None)
        self._is_explained |= self.inquest.forget(request)

    def _hear(self, reply: CoreMessage) -> None:
        if self._watchdog.is_set:
            self._watchdog.set(self._deployment.step_timeout_s)
        if reply.epoch != self.epoch.number:
            return
        if isinstance(reply, StepResult):
            self._run(reply)
            return
        rows = self.epoch.gpu.unretired[0].plan.rows
        tokens = sum(row.end - row.start + row.drafts for row in rows)
        if tokens == 1:
            self.keeper.abandon(WorkerLost("worker crashed", "it ran out of memory on a step of one token"))
            return
        self._throttle.shrink(tokens)
        spans = self.epoch.spans()
        self.inquest.detain(self._live(spans))
        self._confine_departed(spans)
        self._new_epoch("out of memory", f"a step of {tokens} tokens did not fit")
        self._shortage_epoch = self.epoch.number

    def _admit(self) -> None:
        """Let the lobby in: everyone, or the suspect alone once the device is empty.

        Restarts that a request seems to explain are forgiven only if CONTROL gets through. On a machine that
        fails every step, one innocent request after another would otherwise take the blame.
        """
        if self._phase != "up" or self._control_epoch == self.epoch.number:
            return
        suspect, is_empty = self.inquest.suspect, not self._scheduled and not self.epoch.gpu.unretired
        self._is_explained &= self._budget.spent > 0
        if self._is_explained and is_empty:
            self._control_epoch = self.epoch.number
            self._run(Submit([CONTROL]))
            return
        if suspect is None and self.lobby:
            jobs, self.lobby = list(self.lobby.values()), {}
        elif suspect in self.lobby and is_empty:
            jobs = [self.lobby.pop(suspect)]
        else:
            return
        for job in jobs:
            self._scheduled[job.request] = self.waiting[job.request] = None
        self._run(Submit(jobs))

    def _run(self, message: Message) -> None:
        """The exception boundary around the scheduler, the pool and the GPU-step actor."""
        suspect = self.inquest.suspect
        try:
            for effect in self.epoch.mailbox.exchange(message):
                if isinstance(effect, Plan):
                    self.keeper.send(effect)
                elif isinstance(effect, Deliver):
                    self._observe(effect.events, is_probe=suspect is not None)
                    self._effects.append(effect)
        except Exception as error:
            self._rebuild("core raised", describe(error))
            return
        if self._control_epoch == self.epoch.number and not self._budget.spent:
            self._control_epoch = 0
            self._run(Withdraw([CONTROL.request]))
        elif suspect in self._scheduled and suspect != self.inquest.suspect:
            del self._scheduled[suspect]
            self._effects.append(Deliver([Recall(suspect, "probe passed")]))
            self._run(Withdraw([suspect]))

    def _observe(self, events: list[RequestEvent], *, is_probe: bool) -> None:
        is_useful, has_records = False, bool(self.inquest.records)
        for event in events:
            if isinstance(event, Output) and event.request == CONTROL.request:
                self._trust_machine()
            elif isinstance(event, Output):
                is_useful = is_useful or bool(event.result.tokens)
                if has_records and self.inquest.has_passed(event.request, event.end):
                    self.inquest.forget(event.request)
            elif isinstance(event, Admission):
                self.waiting.pop(event.request, None)
                if self.replica:
                    events[events.index(event)] = Admission(event.request, event.cached_tokens, self.replica)
            elif isinstance(event, Recall):
                self._scheduled.pop(event.request, None)
                self.waiting.pop(event.request, None)
        if is_useful and not is_probe:
            if self._budget.spent:
                self._trust_machine()
            self._throttle.note_useful_step()
            self.epoch.scheduler.step_tokens = self._throttle.step_tokens
            if self._incidents.open:
                self._effects += self._incidents.close(recovered=True)

    def _trust_machine(self) -> None:
        self._budget.refill()
        self._convicts.clear()

    def _settle(self) -> None:
        """Set the timers for what the core now waits on."""
        if self._phase != "up":
            self._watchdog.clear()
            self._calm.clear()
            return
        if self.jobs or self.epoch.gpu.unretired or self._control_epoch == self.epoch.number:
            self._calm.clear()
            if not self._watchdog.is_set:
                self._watchdog.set(self._deployment.step_timeout_s)
            return
        self._watchdog.clear()
        self.epoch.departed.clear()
        self._effects += self._incidents.close(recovered=True)
        if self._budget.spent and not self._calm.is_set:
            self._calm.set(CALM_S)

    def _break_stall(self) -> None:
        detail = f"no step retired for {self._deployment.step_timeout_s:g} s"
        if self.epoch.gpu.unretired:
            self.keeper.abandon(WorkerLost("worker hung", detail))
        else:
            self._rebuild("core stalled", detail)

    def _replace_worker(self, loss: WorkerLost) -> None:
        if self._phase == "starting":
            is_sentence = loss.detail.endswith(".")
            self._give_up(loss.detail if is_sentence else f"The worker did not start: {loss.detail}.")
            return
        if self._phase == "up":
            self._phase, self._down_since = "down", self._clock()
        from_outside, spans = loss.cause == "worker killed", self.epoch.spans()
        if from_outside and self._shortage_epoch == self.epoch.number and self._incidents.open:
            # A rank that runs out alone takes its group along. The halving of the step bounds these restarts.
            self.inquest.detain(self._live(spans))
            self._new_epoch(loss.cause, loss.detail)
        elif not self._blame(loss.cause, loss.detail, spans, from_outside, at_once=not from_outside):
            return
        self.restarts["worker"] += 1
        self.keeper.start()

    def _rebuild(self, cause: str, detail: str) -> None:
        """The worker and its weights stay. A request can matter as it runs, nears admission or arrives."""
        requests = sorted(self._scheduled, key=lambda request: (self.jobs[request].priority, request))
        near = self._deployment.max_running + MAX_ADMISSIONS_PER_STEP
        by_age = sorted(requests)
        implicated = dict.fromkeys(requests[:near] + by_age[:near] + by_age[-MAX_ADMISSIONS_PER_STEP:])
        if self._blame(cause, detail, implicated, from_outside=False, at_once=False):
            self.restarts["core"] += 1

    def _blame(
        self, cause: str, detail: str, spans: dict[int, Span], from_outside: bool, *, at_once: bool
    ) -> bool:
        """Start a new epoch, and charge the fault to the suspects and the budget. Return whether to go on."""
        suspect, conviction = self.inquest.suspect, None
        is_lone = list(spans) == [suspect]
        if suspect is not None and is_lone:
            job = self.jobs[suspect]
            conviction = self.inquest.judge(job, spans[suspect], self._clock(), from_outside=from_outside)
        self._is_explained |= not spans.keys() <= self.jobs.keys()
        at_once = at_once or self._budget.spent > 0  # a second fault with no useful step in between
        may_leave = from_outside and not at_once
        self.inquest.implicate(self._live(spans), at_once=at_once, may_leave=may_leave)
        if not may_leave:
            self._confine_departed(spans)
        condemned = self._condemn(conviction) if conviction else []
        self._new_epoch(cause, detail)
        for request in condemned:
            self._forget(request)
        is_being_judged = conviction or (is_lone and not from_outside)  # which takes three crashes at most
        if not self._budget.try_spend() and not is_being_judged:
            is_alone = self._deployment.settings.data_parallel_size == 1
            story = f"gave up after {MAX_RESTARTS} restarts with no useful step ({cause}: {detail})"
            self._give_up(f"The engine {story}." if is_alone else f"Replica {self.replica} {story}.")
        if conviction:
            self._budget.refill(at_least=CONTROL_TRIES)
        return self._phase != "failed"

    def _live(self, spans: dict[int, Span]) -> dict[int, Span]:
        return {request: span for request, span in spans.items() if request in self.jobs}

    def _confine_departed(self, spans: dict[int, Span]) -> None:
        for _, job in self.epoch.departed:
            if job.request in spans:
                self._quarantine.confine(job, self.replica, self._clock())

    def _condemn(self, conviction: Conviction) -> list[int]:
        """Its twins share its fate, or each would crash a worker in its turn. Return them all."""
        convict = self.jobs[conviction.request]
        if conviction.proven:
            self._convicts.append(convict)
        else:
            self._quarantine.confine(convict, self.replica, self._clock())
        twins = [job for job in self.jobs.values() if job is not convict and are_twins(job, convict)]
        repeats = [Conviction(job.request, conviction.proven, is_repeat=True) for job in twins]
        self._effects.append(Deliver([conviction, *repeats]))
        return [job.request for job in (convict, *twins)]

    def _new_epoch(self, cause: str, detail: str) -> None:
        touched, self._scheduled, self.waiting = list(self._scheduled), {}, {}
        self.epoch = Epoch(self.epoch.number + 1, self._deployment, self._throttle.step_tokens, self._cast)
        self._watchdog.clear()
        self._effects.append(Deliver([Recall(request, "recovery") for request in touched]))
        self._effects += self._incidents.add(cause, detail, touched)

    def _give_up(self, reason: str) -> None:
        """A machine that fails every step convicts the innocent, so its last verdicts are void."""
        for convict in self._convicts:
            self._quarantine.pardon(convict)
        self._effects += self._incidents.close(recovered=False)
        self._effects.append(CoreFailed(self.replica, reason, at_start=self._phase == "starting"))
        self.close()
