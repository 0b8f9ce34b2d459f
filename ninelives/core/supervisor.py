"""The core's supervisor. Whatever breaks, it starts a new epoch and has the requests submit their logs."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Literal

import msgspec

from ninelives.actors.budget import RestartBudget
from ninelives.actors.deadline import Deadline
from ninelives.actors.report import describe
from ninelives.config.resolve import Deployment
from ninelives.core.epoch import Cast, Epoch
from ninelives.core.inquest import Inquest, Span
from ninelives.core.throttle import Throttle
from ninelives.gpu.keeper import WorkerKeeper
from ninelives.messages.base import CoreMessage, Message
from ninelives.messages.reports import Incident
from ninelives.messages.requests import (
    Conviction,
    Deliver,
    GaveUp,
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
MAX_OPEN_INCIDENTS = 32

# A request that nobody sent, and that is known to be harmless. Real ids start at 1.
CONTROL = Job(0, 0, tokens=(0,), prompt_length=1, max_length=2, score_from=1, sampling=Sampling(), salt="")

CoreState = Literal["starting", "serving", "recovering", "stuck", "failed"]


class Core:
    """A request is in the lobby, or with the scheduler, or on its way back from a recall."""

    accepts = (Submit, Withdraw, StepResult, OutOfMemory, WorkerReady, WorkerLost, Stalled)

    def __init__(
        self, deployment: Deployment, keeper: WorkerKeeper, post: Callable[[Message], None], cast: Cast
    ) -> None:
        self.restarts: Counter[str] = Counter()
        self._open_incidents: list[tuple[float, Incident]] = []
        self._deployment = deployment
        self._keeper = keeper
        self._cast = cast
        self._clock = asyncio.get_running_loop().time
        self._throttle = Throttle(deployment.worker.max_step_tokens)
        self.epoch = Epoch(1, deployment, self._throttle.step_tokens, cast)
        self._jobs: dict[int, Job] = {}  # of every live request, as last submitted
        self._lobby: dict[int, Job] = {}
        self._scheduled: dict[int, None] = {}
        self._inquest = Inquest()
        self._budget = RestartBudget(MAX_RESTARTS)
        self._is_explained = False  # a request that may have caused the last restarts is gone
        self._control_epoch = 0  # in which CONTROL is running, if it is
        self._watchdog = Deadline(lambda: post(Stalled()))
        self._calm = Deadline(self._budget.refill)
        self._phase: Literal["starting", "up", "down", "failed"] = "starting"
        self._down_since = self._clock()
        self._recovery_limit_s = deployment.step_timeout_s
        self._effects: list[Message] = []

    @property
    def state(self) -> CoreState:
        if self._phase == "up":
            return "serving" if self._inquest.suspect is None else "recovering"
        if self._phase == "down":
            return "stuck" if self._clock() - self._down_since > self._recovery_limit_s else "recovering"
        return self._phase

    @property
    def restarts_in_a_row(self) -> int:
        return self._budget.spent

    def open_incidents(self) -> list[Incident]:
        return [incident for _, incident in self._open_incidents]

    def close(self) -> None:
        self._phase = "failed"
        self._watchdog.clear()
        self._calm.clear()
        self._keeper.close()

    def handle(self, message: Message) -> list[Message]:
        """The next plan leaves for the worker in here, before any of the effects reaches a request."""
        if self._phase == "failed":
            return []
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
            if self._inquest.is_quarantined(job, self._clock()):
                self._effects.append(Deliver([Conviction(job.request, proven=True, is_repeat=True)]))
            else:
                self._jobs[job.request] = self._lobby[job.request] = job
                self._inquest.see(job)

    def _withdraw(self, requests: list[int]) -> None:
        for request in requests:
            self._forget(request)
        self._run(Withdraw(requests))

    def _forget(self, request: int) -> None:
        for place in (self._jobs, self._lobby, self._scheduled):
            place.pop(request, None)
        self._is_explained |= self._inquest.forget(request)

    def _hear(self, reply: CoreMessage) -> None:
        if self._watchdog.is_set:
            self._watchdog.set(self._deployment.step_timeout_s)
        if reply.epoch != self.epoch.number:
            return
        if isinstance(reply, StepResult):
            self._run(reply)
            return
        rows = self.epoch.gpu.unretired[0].plan.rows
        tokens = sum(row.end - row.start for row in rows)
        if tokens == 1:
            self._keeper.abandon(WorkerLost("worker crashed", "it ran out of memory on a step of one token"))
            return
        self._throttle.shrink(tokens)
        self._new_epoch("out of memory", f"a step of {tokens} tokens did not fit")

    def _admit(self) -> None:
        """Let the lobby in: everyone, or the suspect alone once the device is empty.

        Restarts that a request seems to explain are forgiven only if CONTROL gets through. On a machine that
        fails every step, one innocent request after another would otherwise take the blame.
        """
        if self._phase != "up" or self._control_epoch == self.epoch.number:
            return
        suspect, is_empty = self._inquest.suspect, not self._scheduled and not self.epoch.gpu.unretired
        self._is_explained &= self._budget.spent > 0
        if self._is_explained and is_empty:
            self._control_epoch = self.epoch.number
            self._run(Submit([CONTROL]))
            return
        if suspect is None and self._lobby:
            jobs, self._lobby = list(self._lobby.values()), {}
        elif suspect in self._lobby and is_empty:
            jobs = [self._lobby.pop(suspect)]
        else:
            return
        self._scheduled.update(dict.fromkeys(job.request for job in jobs))
        self._run(Submit(jobs))

    def _run(self, message: Message) -> None:
        """The exception boundary around the scheduler, the pool and the GPU-step actor."""
        suspect = self._inquest.suspect
        try:
            for effect in self.epoch.mailbox.exchange(message):
                if isinstance(effect, Plan):
                    self._keeper.send(effect)
                elif isinstance(effect, Deliver):
                    self._observe(effect.events, is_probe=suspect is not None)
                    self._effects.append(effect)
        except Exception as error:
            self._rebuild("core raised", describe(error))
            return
        if self._control_epoch == self.epoch.number and not self._budget.spent:
            self._control_epoch = 0
            self._run(Withdraw([CONTROL.request]))
        elif suspect in self._scheduled and suspect != self._inquest.suspect:
            del self._scheduled[suspect]
            self._effects.append(Deliver([Recall(suspect, "probe passed")]))
            self._run(Withdraw([suspect]))

    def _observe(self, events: list[RequestEvent], *, is_probe: bool) -> None:
        is_useful, has_records = False, self._inquest.has_records
        for event in events:
            if isinstance(event, Output) and event.request == CONTROL.request:
                self._budget.refill()
            elif isinstance(event, Output):
                is_useful = is_useful or bool(event.result.tokens)
                if has_records and self._inquest.has_passed(event.request, event.end):
                    self._inquest.forget(event.request)
            elif isinstance(event, Recall):
                self._scheduled.pop(event.request, None)
        if is_useful and not is_probe:
            self._budget.refill()
            self._throttle.note_useful_step()
            self.epoch.scheduler.step_tokens = self._throttle.step_tokens
            self._close_incidents(recovered=True)

    def _settle(self) -> None:
        """Set the timers for what the core now waits on."""
        if self._phase != "up":
            self._watchdog.clear()
            self._calm.clear()
            return
        if self._jobs or self.epoch.gpu.unretired or self._control_epoch == self.epoch.number:
            self._calm.clear()
            if not self._watchdog.is_set:
                self._watchdog.set(self._deployment.step_timeout_s)
            return
        self._watchdog.clear()
        self._close_incidents(recovered=True)
        if self._budget.spent and not self._calm.is_set:
            self._calm.set(CALM_S)

    def _break_stall(self) -> None:
        detail = f"no step retired for {self._deployment.step_timeout_s:g} s"
        if self.epoch.gpu.unretired:
            self._keeper.abandon(WorkerLost("worker hung", detail))
        else:
            self._rebuild("core stalled", detail)

    def _replace_worker(self, loss: WorkerLost) -> None:
        if self._phase == "starting":
            is_sentence = loss.detail.endswith(".")
            self._give_up(loss.detail if is_sentence else f"The worker did not start: {loss.detail}.")
            return
        if self._phase == "up":
            self._phase, self._down_since = "down", self._clock()
        from_outside = loss.cause == "worker killed"
        if self._blame(loss.cause, loss.detail, self.epoch.spans(), from_outside, at_once=not from_outside):
            self.restarts["worker"] += 1
            self._keeper.start()

    def _rebuild(self, cause: str, detail: str) -> None:
        """The worker and its weights stay. A request can matter as it runs, nears admission or arrives."""
        requests = sorted(self._scheduled, key=lambda request: (self._jobs[request].priority, request))
        near = self._deployment.max_running + MAX_ADMISSIONS_PER_STEP
        by_age = sorted(requests)
        implicated = dict.fromkeys(requests[:near] + by_age[:near] + by_age[-MAX_ADMISSIONS_PER_STEP:])
        if self._blame(cause, detail, implicated, from_outside=False, at_once=False):
            self.restarts["core"] += 1

    def _blame(
        self, cause: str, detail: str, spans: dict[int, Span], from_outside: bool, *, at_once: bool
    ) -> bool:
        """Start a new epoch, and charge the fault to the suspects and the budget. Return whether to go on."""
        suspect, conviction = self._inquest.suspect, None
        is_lone = list(spans) == [suspect]
        if suspect is not None and is_lone:
            job = self._jobs[suspect]
            conviction = self._inquest.judge(job, spans[suspect], self._clock(), from_outside=from_outside)
        self._is_explained |= not spans.keys() <= self._jobs.keys()
        at_once = at_once or self._budget.spent > 0  # a second fault with no useful step in between
        self._inquest.implicate({r: span for r, span in spans.items() if r in self._jobs}, at_once=at_once)
        if conviction:
            self._effects.append(Deliver([conviction]))
        self._new_epoch(cause, detail)
        if conviction:
            self._forget(conviction.request)
        is_being_judged = conviction or (is_lone and not from_outside)  # which takes three crashes at most
        if not self._budget.try_spend() and not is_being_judged:
            self._give_up(
                f"The engine gave up after {MAX_RESTARTS} restarts with no useful step ({cause}: {detail})."
            )
        if conviction:
            self._budget.refill(at_least=CONTROL_TRIES)
        return self._phase != "failed"

    def _new_epoch(self, cause: str, detail: str) -> None:
        touched, self._scheduled = list(self._scheduled), {}
        self.epoch = Epoch(self.epoch.number + 1, self._deployment, self._throttle.step_tokens, self._cast)
        self._watchdog.clear()
        self._effects.append(Deliver([Recall(request, "recovery") for request in touched]))
        if len(self._open_incidents) >= MAX_OPEN_INCIDENTS:
            self._close_incidents(recovered=False)
        self._open_incidents.append((self._clock(), Incident(cause, detail, touched, recovery_s=None)))

    def _close_incidents(self, *, recovered: bool) -> None:
        for began, incident in self._open_incidents:
            recovery_s = self._clock() - began if recovered else None
            self._effects.append(msgspec.structs.replace(incident, recovery_s=recovery_s))
        self._open_incidents.clear()

    def _give_up(self, reason: str) -> None:
        self.close()
        self._close_incidents(recovered=False)
        self._effects.append(GaveUp(reason))
