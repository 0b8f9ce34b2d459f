"""The core's supervisor. Whatever breaks, it starts a new epoch and has the requests submit their logs."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Literal

from ninelives.actors.deadline import Deadline
from ninelives.actors.report import describe
from ninelives.config.resolve import Deployment
from ninelives.core.epoch import Cast, Epoch
from ninelives.core.incidents import Incidents
from ninelives.core.inquest import Inquest, Span
from ninelives.core.quarantine import Quarantine
from ninelives.core.roster import Roster
from ninelives.core.throttle import Throttle
from ninelives.core.trust import CONTROL, MAX_RESTARTS, Trust
from ninelives.gpu.supervisor import WorkerSupervisor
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
from ninelives.messages.steps import OutOfMemory, Plan, StepResult
from ninelives.messages.workers import WorkerLost, WorkerReady
from ninelives.scheduler.scheduler import MAX_ADMISSIONS_PER_STEP

CoreState = Literal["starting", "serving", "recovering", "stuck", "failed"]


class Core:
    """One replica. Only `epoch` is replaced after a fault.

    The roster knows where each request is, the inquest which of them may be to blame, and the trust whether
    the machine is.
    """

    def __init__(
        self,
        replica: int,
        deployment: Deployment,
        worker_supervisor: WorkerSupervisor,
        quarantine: Quarantine,
        post: Callable[[Message], None],  # brings a message back to `handle`, from the event loop
        cast: Cast,
    ) -> None:
        self.replica = replica
        self.worker_supervisor = worker_supervisor
        self.roster = Roster()
        self.inquest = Inquest(quarantine, replica)
        self.restarts: Counter[str] = Counter()
        self._deployment = deployment
        self._quarantine = quarantine
        self._cast = cast
        self._clock = asyncio.get_running_loop().time
        self._trust = Trust()
        self._incidents = Incidents(replica, self._clock)
        self._throttle = Throttle(deployment.worker.max_step_tokens)
        self._watchdog = Deadline(lambda: post(Stalled()))
        self._phase: Literal["starting", "up", "down", "failed"] = "starting"
        self._down_since = self._clock()
        self._recovery_limit_s = deployment.step_timeout_s
        self._effects: list[Message] = []
        self.epoch = self._make_epoch(1)

    @property
    def state(self) -> CoreState:
        if self._phase == "up":
            return "serving" if self.inquest.suspect is None else "recovering"
        if self._phase == "down":
            return "stuck" if self._clock() - self._down_since > self._recovery_limit_s else "recovering"
        return self._phase

    @property
    def is_open(self) -> bool:
        """Whether a request would pass the lobby now."""
        return self._phase == "up" and not self.epoch.runs_control and self.inquest.suspect is None

    @property
    def has_failed(self) -> bool:
        return self._phase == "failed"

    @property
    def running(self) -> int:
        return self.roster.running

    @property
    def restarts_in_a_row(self) -> int:
        return self._trust.restarts

    def open_incidents(self) -> list[Incident]:
        return [incident for _, incident in self._incidents.open]

    def hand_over(self, request: int, heir: "Core") -> None:
        """Pass on its strike, so that what kills one replica is a suspect when it kills the next."""
        if case := self.inquest.cases.get(request):
            heir.inquest.cases[request] = case
        self._forget(request)

    def close(self) -> None:
        self._phase = "failed"
        self._set_timers()
        self.worker_supervisor.close()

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
        while epoch is not self.epoch:  # scheduling may itself end an epoch; the restart budget bounds that
            epoch = self.epoch
            self._schedule_lobby()
        self._set_timers()
        effects, self._effects = self._effects, []
        return effects

    # Serving

    def _receive(self, jobs: list[Job]) -> None:
        for job in jobs:
            if self._quarantine.is_barred(job, self._clock()):
                self._effects.append(Deliver([Conviction(job.request, proven=True, is_repeat=True)]))
            else:
                self.roster.add(job)
                self.inquest.see(job)

    def _withdraw(self, requests: list[int]) -> None:
        for request in requests:
            if job := self.roster.jobs.get(request):
                if self.inquest.is_detained(request):  # its client is likely to send it again
                    self._quarantine.confine(job, self.replica, self._clock())
                else:
                    self.epoch.note_departure(job)
            self._forget(request)
        if self._phase != "failed":
            self._run(Withdraw(requests))

    def _forget(self, request: int) -> None:
        self.roster.remove(request)
        if self.inquest.forget(request):
            self._trust.note_explanation()

    def _hear(self, reply: CoreMessage) -> None:
        """Take the worker's answer to a plan. Even a stale one shows that the worker has not hung."""
        if self._watchdog.is_set:
            self._watchdog.set(self._deployment.step_timeout_s)
        if reply.epoch != self.epoch.number:
            return
        if isinstance(reply, StepResult):
            self._run(reply)
        else:
            self._shrink_steps()

    def _schedule_lobby(self) -> None:
        """Give the scheduler everyone or, once the device is empty, CONTROL or the suspect alone."""
        if self._phase != "up" or self.epoch.runs_control:
            return
        roster, suspect = self.roster, self.inquest.suspect
        is_empty = not roster.scheduled and not self.epoch.gpu.unretired
        if self._trust.wants_control() and is_empty:
            self.epoch.runs_control = True
            self._run(Submit([CONTROL]))
        elif suspect is None and roster.lobby:
            self.epoch.owes_step |= is_empty
            self._run(Submit(roster.schedule(list(roster.lobby))))
        elif suspect in roster.lobby and is_empty:
            self._run(Submit(roster.schedule([suspect])))

    def _run(self, message: Message) -> None:
        """The exception boundary around the scheduler, the pool and the GPU-step actor."""
        suspect = self.inquest.suspect
        try:
            for effect in self.epoch.mailbox.exchange(message):
                if isinstance(effect, Plan):
                    self.epoch.owes_step = False
                    self.worker_supervisor.send(effect)
                elif isinstance(effect, Deliver):
                    if self._observe(effect.events) and suspect is None:
                        self._note_useful_step()
                    self._effects.append(effect)
        except Exception as error:
            self._rebuild("core raised", describe(error))
            return
        if self.epoch.runs_control and not self._trust.restarts:
            self.epoch.runs_control = False
            self._run(Withdraw([CONTROL.request]))
        elif suspect in self.roster.scheduled and suspect != self.inquest.suspect:
            self.roster.note_recall(suspect)
            self._effects.append(Deliver([Recall(suspect, "probe passed")]))
            self._run(Withdraw([suspect]))

    def _observe(self, events: list[RequestEvent]) -> bool:
        """Read a delivery on its way to the requests. Return whether it brings any of them a token."""
        has_tokens, has_cases, control = False, bool(self.inquest.cases), CONTROL.request
        for event in events:
            if isinstance(event, Output):
                if event.request == control:
                    self._trust.restore()
                    continue
                has_tokens = has_tokens or bool(event.result.tokens)
                if has_cases and self.inquest.has_passed(event.request, event.end):
                    self.inquest.forget(event.request)
            elif isinstance(event, Admission):
                self.roster.note_admission(event.request)
            elif isinstance(event, Recall):
                self.roster.note_recall(event.request)
        return has_tokens

    def _note_useful_step(self) -> None:
        """It gave a token, and not to a suspect that ran alone."""
        if self._trust.restarts:
            self._trust.restore()
        self._throttle.note_useful_step()
        self.epoch.scheduler.step_tokens = self._throttle.step_tokens
        if self._incidents.open:
            self._effects += self._incidents.close(recovered=True)

    def _set_timers(self) -> None:
        """The watchdog runs while there is work. Without a worker, its supervisor has the deadlines."""
        is_up, epoch = self._phase == "up", self.epoch
        has_work = bool(self.roster.jobs or epoch.gpu.unretired or epoch.runs_control or epoch.owes_step)
        if not (is_up and has_work):
            self._watchdog.clear()
        elif not self._watchdog.is_set:
            self._watchdog.set(self._deployment.step_timeout_s)
        self._trust.note_idleness(is_idle=is_up and not has_work)
        if is_up and not has_work:
            epoch.departed.clear()
            self._effects += self._incidents.close(recovered=True)

    # Recovering

    def _shrink_steps(self) -> None:
        """A step ran out of memory. Nobody is blamed, unless no smaller step is possible."""
        rows = self.epoch.gpu.unretired[0].plan.rows
        tokens = sum(row.end - row.start + row.drafts for row in rows)
        if tokens == 1:
            self.worker_supervisor.abandon(
                WorkerLost("worker crashed", "it ran out of memory on a step of one token")
            )
            return
        self._throttle.shrink(tokens)
        spans = self.epoch.spans()
        self.inquest.detain(self._live(spans))
        self._confine_departed(spans)
        self._new_epoch("out of memory", f"a step of {tokens} tokens did not fit")
        self.epoch.follows_shortage = True

    def _break_stall(self) -> None:
        detail = f"no step retired for {self._deployment.step_timeout_s:g} s"
        if self.epoch.gpu.unretired:
            self.worker_supervisor.abandon(WorkerLost("worker hung", detail))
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
        if from_outside and self.epoch.follows_shortage and self._incidents.open:
            # A rank that runs out alone takes its group along. The halving of the step bounds these restarts.
            self.inquest.detain(self._live(spans))
            self._new_epoch(loss.cause, loss.detail)
        else:
            self._blame(loss.cause, loss.detail, spans, from_outside=from_outside, at_once=not from_outside)
        if not self.has_failed:
            self.restarts["worker"] += 1
            self.worker_supervisor.start()

    def _rebuild(self, cause: str, detail: str) -> None:
        """The scheduler or the pool failed. The worker and its weights stay.

        A request can matter to them as it runs, nears admission or arrives, so the middle of a long queue is
        not implicated.
        """
        by_age = sorted(self.roster.scheduled)
        by_priority = sorted(by_age, key=lambda request: self.roster.jobs[request].priority)
        near = self._deployment.max_running + MAX_ADMISSIONS_PER_STEP
        implicated = dict.fromkeys(by_priority[:near] + by_age[:near] + by_age[-MAX_ADMISSIONS_PER_STEP:])
        self._blame(cause, detail, implicated, from_outside=False, at_once=False)
        if not self.has_failed:
            self.restarts["core"] += 1

    def _blame(
        self, cause: str, detail: str, spans: dict[int, Span], *, from_outside: bool, at_once: bool
    ) -> None:
        """Charge a fault to the requests in `spans` and to the machine. Start a new epoch, or give up."""
        jobs, suspect, conviction = self.roster.jobs, self.inquest.suspect, None
        was_alone = list(spans) == [suspect]
        if suspect is not None and was_alone:
            span = spans[suspect]
            conviction = self.inquest.judge(jobs[suspect], span, self._clock(), from_outside=from_outside)
        if not spans.keys() <= jobs.keys():
            self._trust.note_explanation()
        at_once = at_once or self._trust.restarts > 0  # a second fault with no useful step in between
        may_leave = from_outside and not at_once
        self.inquest.implicate(self._live(spans), at_once=at_once, may_leave=may_leave)
        if not may_leave:
            self._confine_departed(spans)
        convicted = self._convict(conviction) if conviction else []
        self._new_epoch(cause, detail)
        for request in convicted:
            self._forget(request)
        may_restart = self._trust.try_restart()
        is_on_trial = was_alone and not from_outside  # which is let finish, as it takes three crashes at most
        if conviction:
            self._trust.note_conviction()
        elif not may_restart and not is_on_trial:
            is_only = self._deployment.settings.data_parallel_size == 1
            story = f"gave up after {MAX_RESTARTS} restarts with no useful step ({cause}: {detail})"
            self._give_up(f"The engine {story}." if is_only else f"Replica {self.replica} {story}.")

    def _convict(self, conviction: Conviction) -> list[int]:
        """Tell the convict and its twins, and return them all."""
        if conviction.proven:
            self._trust.convicts.append(self.roster.jobs[conviction.request])
        convictions = self.inquest.extend_to_twins(conviction, self.roster.jobs)
        self._effects.append(Deliver([*convictions]))
        return [one.request for one in convictions]

    def _live(self, spans: dict[int, Span]) -> dict[int, Span]:
        return {request: span for request, span in spans.items() if request in self.roster.jobs}

    def _confine_departed(self, spans: dict[int, Span]) -> None:
        for _, job in self.epoch.departed:
            if job.request in spans:
                self._quarantine.confine(job, self.replica, self._clock())

    def _make_epoch(self, number: int) -> Epoch:
        return Epoch(number, self._deployment, self._throttle.step_tokens, self._cast, self.replica)

    def _new_epoch(self, cause: str, detail: str) -> None:
        recalled = self.roster.recall_all()
        self.epoch = self._make_epoch(self.epoch.number + 1)
        self._watchdog.clear()
        self._effects.append(Deliver([Recall(request, "recovery") for request in recalled]))
        self._effects += self._incidents.add(cause, detail, recalled)

    def _give_up(self, reason: str) -> None:
        """A machine that fails every step convicts the innocent, so its last convictions are void."""
        for convict in self._trust.convicts:
            self._quarantine.pardon(convict)
        self._effects += self._incidents.close(recovered=False)
        self._effects.append(CoreFailed(self.replica, reason, at_start=self._phase == "starting"))
        self.close()
