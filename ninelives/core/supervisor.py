"""The core's supervisor. Whatever breaks, it starts a new epoch and has the requests submit their logs."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Literal

from ninelives.actors.deadline import Deadline
from ninelives.actors.report import describe
from ninelives.config.resolve import Deployment
from ninelives.core.epoch import ActorClasses, Epoch
from ninelives.core.gate import Gate
from ninelives.core.incidents import Incidents
from ninelives.core.quarantine import Quarantine
from ninelives.core.recovery import HEALTH_CHECK_JOB, MAX_RESTARTS, Decision, Recovery
from ninelives.core.request_table import RequestTable
from ninelives.core.step_deadline import StepDeadline, Watchdog
from ninelives.gpu.supervisor import WorkerSupervisor
from ninelives.messages.base import CoreMessage, Message
from ninelives.messages.reports import Incident, SpansEncoded
from ninelives.messages.requests import (
    Admission,
    ClearCache,
    CoreFailed,
    Deliver,
    GateMoved,
    Job,
    Output,
    Recall,
    Stalled,
    Submit,
    TakeoverOverdue,
    Withdraw,
)
from ninelives.messages.steps import OutOfMemory, Plan, StepResult
from ninelives.messages.workers import WorkerLost, WorkerReady
from ninelives.specs.device import CUDA_BACKENDS

TAKEOVER_S = 2.0  # for a standby to clear the suspects, before requests move to other replicas

CoreState = Literal["starting", "serving", "recovering", "sleeping", "stuck", "failed"]


class Core:
    """One replica. After a fault it replaces `epoch`, and does what `Recovery` decides."""

    def __init__(
        self,
        replica: int,
        deployment: Deployment,
        worker_supervisor: WorkerSupervisor,
        quarantine: Quarantine,
        post: Callable[[Message], None],  # brings a message back to `handle`, from the event loop
        actor_classes: ActorClasses,
        gate: Gate,
    ) -> None:
        self.replica = replica
        self.worker_supervisor = worker_supervisor
        self.table = RequestTable()
        self.restarts: Counter[str] = Counter()
        self._deployment = deployment
        self._actor_classes = actor_classes
        self._gate = gate
        self.post = post
        self._clock = asyncio.get_running_loop().time
        self._recovery = Recovery(
            replica, self.table, quarantine, deployment.worker.max_step_tokens, self._clock
        )
        self.isolator = self._recovery.isolator
        self._restart_policy = self._recovery.restart_policy
        self._step_limit = self._recovery.step_limit
        self._incidents = Incidents(replica, self._clock)
        self._deadline = StepDeadline(
            deployment.step_timeout_s,
            self._clock,
            is_fixed=deployment.is_step_timeout_fixed,
            compiles=deployment.worker.kernels in CUDA_BACKENDS,
        )
        self._watchdog = Watchdog(self._deadline, self._clock, lambda: post(Stalled()))
        self._takeover = Deadline(lambda: post(TakeoverOverdue()))
        self._phase: Literal["starting", "up", "down", "sleeping", "failed"] = "starting"
        self._down_since = self._clock()
        self._recovery_limit_s = deployment.step_timeout_s
        self._effects: list[Message] = []
        self.epoch = self._make_epoch(1)

    @property
    def state(self) -> CoreState:
        if self._phase == "up":
            return "serving" if self.isolator.suspect is None else "recovering"
        if self._phase == "down":
            return "stuck" if self._clock() - self._down_since > self._recovery_limit_s else "recovering"
        return self._phase

    @property
    def is_accepting(self) -> bool:
        """Whether a new request would go straight to the scheduler, and not be held."""
        return self._phase == "up" and not self.epoch.runs_health_check and self.isolator.suspect is None

    @property
    def is_taking_over(self) -> bool:
        """Whether its requests should stay, because a standby that has their pages is about to serve.

        They also stay while it sleeps or has just woken, since all replicas do that together.
        """
        return self._takeover.is_set or self._phase == "sleeping"

    @property
    def has_failed(self) -> bool:
        return self._phase == "failed"

    @property
    def running(self) -> int:
        return self.table.running

    @property
    def restarts_in_a_row(self) -> int:
        return self._restart_policy.restarts

    def open_incidents(self) -> list[Incident]:
        return [incident for _, incident in self._incidents.open]

    def put_on_trial(self, predecessor: "Core | None") -> None:
        """Call it before the worker starts. The counts go on from those of the core that it replaces."""
        self._restart_policy.put_on_trial()
        if predecessor:
            self.restarts = predecessor.restarts + Counter(["worker"])
            self.epoch = self._make_epoch(predecessor.epoch.number + 1)

    def leave(self) -> list[Message]:
        """Stop serving, and hand the requests back. To the router, it is then like one that gave up."""
        recalls = self._start_afresh()
        self.close()
        return [recalls, *self._incidents.close(recovered=True)]

    def sleep(self) -> list[Message]:
        """End its workers, and forget what they computed. It holds its requests until `wake`."""
        recalls, self._phase = self._start_afresh(), "sleeping"
        self._set_timers()
        self.worker_supervisor.close()
        return [recalls, *self._close_idle_incidents()]

    def wake(self, worker_supervisor: WorkerSupervisor) -> None:
        """Go on with these workers, as after a fault. Never call it within an exchange."""
        self.worker_supervisor, self._phase, self._down_since = worker_supervisor, "down", self._clock()
        self._takeover.set(TAKEOVER_S)
        worker_supervisor.end_trial(self.post)

    def migrate(self, request: int, target: "Core") -> None:
        """Pass on its fault record, so that what kills one replica is a suspect when it kills the next."""
        if record := self.isolator.records.get(request):
            target.isolator.records[request] = record
        self._forget(request)

    def close(self) -> None:
        self._phase = "failed"
        self._set_timers()
        self.worker_supervisor.close()

    def handle(self, message: Message) -> list[Message]:
        """The next plan leaves for the worker in here, before any of the effects reaches a request."""
        if self._phase == "failed" and not isinstance(message, Submit | Withdraw):
            return []  # it still holds new requests, until the router moves them
        match message:
            case Submit():
                self._receive(message.jobs)
            case Withdraw():
                self._withdraw(message)
            case StepResult() | OutOfMemory():
                self._on_reply(message)
            case WorkerReady():
                self._on_ready(message)
            case WorkerLost():
                self._replace_worker(message)
            case Stalled():
                self._on_stall()
            case GateMoved():
                self._recall([one for one in self.table.scheduled if not self._may_run(one)], "paused")
            case ClearCache():
                self._effects.append(self._start_afresh())
        epoch = None
        while epoch is not self.epoch:  # scheduling may itself end an epoch; the restart budget bounds that
            epoch = self.epoch
            self._schedule_held()
        self._set_timers()
        effects, self._effects = self._effects, []
        return effects

    # Serving

    def _on_ready(self, ready: WorkerReady) -> None:
        if self._phase == "starting":  # a reload may take twice as long as the first load did
            self._recovery_limit_s += 2 * (self._clock() - self._down_since)
        self._phase = "up"
        self._deadline.note_new_worker(ready.canary_s)
        if not ready.has_old_pools and (old := self.epoch).cache_epoch < old.number:
            self.epoch = self._make_epoch(old.number)  # no plan has had this number
            self.epoch.follows_oom = old.follows_oom

    def _receive(self, jobs: list[Job]) -> None:
        for job in jobs:
            if refusal := self._recovery.on_submit(job):
                self._effects.append(Deliver([refusal]))
            else:
                self.table.add(job)

    def _withdraw(self, message: Withdraw) -> None:
        for request in message.requests:
            if job := self.table.jobs.get(request):
                self._effects += self._recovery.on_withdraw(self.epoch, job, is_excused=message.is_excused)
            self._forget(request)
        if self._phase != "failed":
            self._run(message)

    def _forget(self, request: int) -> None:
        self.table.remove(request)
        self._recovery.forget(request)

    def _on_reply(self, reply: CoreMessage) -> None:
        """Take the worker's answer to a plan. Even a stale one shows that the worker has not hung."""
        if self._watchdog.is_set:
            self._watchdog.restart()
        if reply.epoch != self.epoch.number:
            return
        if isinstance(reply, StepResult):
            if unretired := self.epoch.gpu.unretired:
                self._deadline.note_step(unretired[0].plan, reply.elapsed_s)
            self._run(reply)
        else:
            self._shrink_steps()

    def _schedule_held(self) -> None:
        """Schedule every held request or, once the device is empty, the health check or a suspect alone."""
        if self._phase != "up" or self.epoch.runs_health_check:
            return
        table, suspect = self.table, self.isolator.suspect
        is_empty = not table.scheduled and not self.epoch.gpu.unretired
        if self._restart_policy.needs_health_check() and is_empty:
            self.epoch.runs_health_check = True
            self._run(Submit([HEALTH_CHECK_JOB]))
        elif suspect is None and table.held and (requests := list(filter(self._may_run, table.held))):
            self.epoch.owes_step |= is_empty
            self._run(Submit(table.schedule(requests)))
        elif suspect in table.held and is_empty and self._may_run(suspect):
            self._run(Submit(table.schedule([suspect])))

    def _may_run(self, request: int) -> bool:
        return self._gate.is_open or self._gate.lets(request, is_suspect=request == self.isolator.suspect)

    def _recall(self, requests: list[int], cause: Literal["solo replay passed", "paused"]) -> None:
        """All that they have computed stays in the cache."""
        if requests:
            for request in requests:
                self.table.note_recall(request)
            self._effects.append(Deliver([Recall(request, cause) for request in requests]))
            self._run(Withdraw(requests, will_return=True))

    def _start_afresh(self) -> Deliver:
        """Begin an epoch with an empty cache, though nothing has failed."""
        recalled = self.table.recall_all()
        self.epoch = self._make_epoch(self.epoch.number + 1)
        return Deliver([Recall(request, "preempted") for request in recalled])

    def _run(self, message: Message) -> None:
        """The exception boundary around the scheduler, the pool and the GPU-step actor."""
        suspect = self.isolator.suspect
        try:
            for effect in self.epoch.mailbox.exchange(message):
                if isinstance(effect, Plan):
                    self.epoch.owes_step = False
                    self.worker_supervisor.send(effect)
                elif isinstance(effect, Deliver):
                    if self._observe(effect) and suspect is None:
                        self._note_useful_step()
                    self._effects.append(effect)
                elif isinstance(effect, SpansEncoded):
                    self._effects.append(effect)
        except Exception as error:
            self._rebuild("core raised", describe(error))
            return
        if self.epoch.runs_health_check and not self._restart_policy.restarts:
            self.epoch.runs_health_check = False
            self._run(Withdraw([HEALTH_CHECK_JOB.request]))
        elif suspect in self.table.scheduled and suspect != self.isolator.suspect:
            self._recall([suspect], "solo replay passed")

    def _observe(self, delivery: Deliver) -> bool:
        """Read a delivery on its way to the requests. Return whether it brings any of them a token."""
        has_tokens, has_records = bool(delivery.tokens), bool(self.isolator.records)
        for request, position, _ in delivery.tokens if has_records else ():
            self._recovery.on_output(request, position)
        for event in delivery.events:
            if isinstance(event, Output):
                if event.request == HEALTH_CHECK_JOB.request:
                    self._restart_policy.reset()
                    continue
                has_tokens = has_tokens or bool(event.result.tokens)
                if has_records:
                    self._recovery.on_output(event.request, event.end)
            elif isinstance(event, Admission):
                self.table.note_admission(event.request)
            elif isinstance(event, Recall):
                self.table.note_recall(event.request)
        return has_tokens

    def _note_useful_step(self) -> None:
        """It gave a token, and not to a suspect that ran alone."""
        if self._restart_policy.restarts:
            self._restart_policy.reset()
        self._deadline.note_useful_step()
        self._step_limit.note_useful_step()
        self.epoch.scheduler.step_tokens = self._step_limit.step_tokens
        if self._incidents.open:
            self._effects += self._incidents.close(recovered=True)

    def _set_timers(self) -> None:
        """The watchdog runs while there is work. Without a worker, its supervisor has the deadlines."""
        is_up, epoch = self._phase == "up", self.epoch
        requests = self.table.jobs if self._gate.is_open else self.table.scheduled
        has_work = bool(requests or epoch.gpu.unretired or epoch.runs_health_check or epoch.owes_step)
        if not (is_up and has_work):
            self._watchdog.clear()
        elif not self._watchdog.is_set:
            self._watchdog.restart()
        if self.is_accepting or self.has_failed:
            self._takeover.clear()
        self._restart_policy.note_idleness(is_idle=is_up and not has_work)
        if is_up and not has_work:
            epoch.withdrawn.clear()
            self._effects += self._close_idle_incidents()

    def _close_idle_incidents(self) -> list[Incident]:
        """A pause may hold requests that have yet to pass a fault."""
        return [] if self.isolator.records else self._incidents.close(recovered=True)

    # Recovering, by the rules of core/recovery.py

    def _shrink_steps(self) -> None:
        """A step ran out of memory. Nobody is blamed, unless no smaller step is possible."""
        # A span that cannot be cut makes a step larger than any limit.
        tokens = min(self.epoch.gpu.unretired[0].plan.tokens, self._step_limit.step_tokens)
        if tokens <= 1:
            self.worker_supervisor.abandon(
                WorkerLost("worker crashed", "it ran out of memory on a step of one token")
            )
            return
        self._recovery.on_out_of_memory(self.epoch, tokens)
        self._new_epoch("out of memory", f"a step of {tokens} tokens did not fit")
        self.epoch.follows_oom = True

    def _on_stall(self) -> None:
        allowed_s = self._watchdog.expired_s(launch.plan for launch in self.epoch.gpu.unretired)
        if allowed_s is None:
            return
        detail = f"no step retired for {round(allowed_s, 2):g} s"
        if self.epoch.gpu.unretired:
            self._deadline.note_alarm()
            may_be_slow = allowed_s < self._deadline.limit_s
            self.worker_supervisor.abandon(WorkerLost("worker hung", detail, may_be_slow))
        else:
            self._rebuild("core stalled", detail)

    def _replace_worker(self, loss: WorkerLost) -> None:
        if self._phase == "starting":
            self._give_up(
                loss.detail if loss.is_startup_error else f"The worker did not start: {loss.detail}."
            )
            return
        if self._phase == "up":
            self._phase, self._down_since = "down", self._clock()
        decision = self._recovery.on_worker_lost(
            self.epoch,
            from_outside=loss.cause == "worker killed",
            is_recovering=bool(self._incidents.open),
            may_be_slow=loss.may_be_slow,
            is_hang=loss.cause == "worker hung",
            is_cheap=loss.cause == "worker crashed" and self.worker_supervisor.has_standby,
        )
        self._recover(loss.cause, loss.detail, decision, keeps_cache=self._deployment.worker.device.outlives)
        if not self.has_failed:
            self.restarts["worker"] += 1
            if self.worker_supervisor.has_standby and len(self._incidents.open) == 1:
                self._takeover.set(TAKEOVER_S)
            self.worker_supervisor.start()

    def _rebuild(self, cause: str, detail: str) -> None:
        """The scheduler or the pool failed. The worker and its weights stay."""
        self._recover(cause, detail, self._recovery.on_core_error(self.epoch, self._deployment.max_running))
        if not self.has_failed:
            self.restarts["core"] += 1

    def _recover(self, cause: str, detail: str, decision: Decision, *, keeps_cache: bool = False) -> None:
        if decision.poison:
            self._effects.append(Deliver([*decision.poison]))
        self._new_epoch(cause, detail, keeps_cache=keeps_cache)
        self._effects += decision.leavers
        for poison in decision.poison:
            self._forget(poison.request)
        if decision.gives_up:
            summary = f"gave up after {MAX_RESTARTS} restarts with no useful step ({cause}: {detail})"
            self._give_up(f"Replica {self.replica} {summary}.")

    def _make_epoch(self, number: int, predecessor: Epoch | None = None) -> Epoch:
        step_tokens = self._step_limit.step_tokens
        return Epoch(number, self._deployment, step_tokens, self._actor_classes, self.replica, predecessor)

    def _new_epoch(self, cause: str, detail: str, *, keeps_cache: bool = False) -> None:
        recalled, number = self.table.recall_all(), self.epoch.number + 1
        try:
            self.epoch = self._make_epoch(number, self.epoch if keeps_cache else None)
        except Exception as error:
            self.epoch = self._make_epoch(number)
            detail += f"; the prefix cache was dropped, since {describe(error)}"
        self._watchdog.clear()
        self._effects.append(Deliver([Recall(request, "recovery") for request in recalled]))
        self._effects += self._incidents.add(cause, detail, recalled)

    def _give_up(self, reason: str) -> None:
        self._effects.append(self._recovery.on_give_up())
        self._effects += self._incidents.close(recovered=False)
        self._effects.append(CoreFailed(self.replica, reason, at_start=self._phase == "starting"))
        self.close()
