"""The scheduler actor. It chooses the rows of each step, and whom to preempt when pages run out."""

from bisect import bisect_left, insort
from itertools import count
from operator import attrgetter

import msgspec

from ninelives.errors import InvariantError
from ninelives.messages.base import Message
from ninelives.messages.requests import (
    Admission,
    Deliver,
    Job,
    Output,
    Recall,
    RequestEvent,
    Submit,
    Withdraw,
)
from ninelives.messages.scheduling import (
    Commit,
    Launch,
    OpenLease,
    PrefillBudget,
    Release,
    Reserve,
    Reserved,
    Retire,
    Retired,
    Revoked,
)
from ninelives.messages.steps import Opening, Plan, Row
from ninelives.scheduler.sequence import Sequence

MAX_ADMISSIONS_PER_STEP = 64  # keeps a step's cost independent of the queue's length
MAX_ADMITTED_TOKENS = 1 << 16  # likewise, since a log is hashed and sent whole even if it is cached
MAX_GRAMMARS_PER_STEP = 4  # the worker compiles each, while every other row waits

_rank = attrgetter("rank")


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """What stays the same for the life of a scheduler."""

    max_running: int
    max_steps_in_flight: int
    page_size: int
    by_priority: bool
    drafts: int = 0  # the most draft tokens in one row
    chunks_prompts: bool = True
    prefill_budget: PrefillBudget | None = None  # for the steps that also decode
    replica: int = 0  # reported in each `Admission`


class Scheduler:
    """A step is made in one exchange: `Reserve` to the pool, `Reserved` back, `Launch` to the device."""

    accepts = (Submit, Withdraw, Reserved, Revoked, Retired)

    def __init__(self, epoch: int, policy: Policy, step_tokens: int) -> None:
        self.step_tokens = step_tokens
        self._epoch = epoch
        self._policy = policy
        self._lease_ids = count(1)
        self._by_request: dict[int, Sequence] = {}
        self._by_lease: dict[int, Sequence] = {}
        self._waiting: list[Sequence] = []  # both lists are sorted by rank
        self._running: list[Sequence] = []
        self._closings: list[int] = []  # leases that the next plan tells the worker to forget
        self._step = 0
        self._steps_in_flight = 0
        self._reserving = False  # a `Reserve` has yet to be answered
        self._admitting = True  # false from a preemption until its victim has its place in the queue again

    def handle(self, message: Message) -> list[Message]:
        effects: list[Message] = []
        match message:
            case Submit():
                self._admitting = True
                for job in message.jobs:
                    self._enqueue(job)
            case Withdraw():
                self._admitting = True
                for request in message.requests:
                    if sequence := self._by_request.get(request):
                        effects.append(self._drop(sequence))
            case Revoked():
                if sequence := self._by_lease.get(message.lease):
                    recall = Recall(sequence.request, "lease revoked", message.reason)
                    effects = [self._drop(sequence), Deliver([recall])]
            case Retired():
                effects = self._retire(message)
            case Reserved():
                self._reserving = False
                effects = self._launch(message)
                if not effects:
                    return []  # the pool has nothing to give until a step retires or a request leaves
        return effects + self._reserve()

    def _enqueue(self, job: Job) -> None:
        if job.request in self._by_request:
            raise InvariantError(f"request {job.request} was submitted twice")
        sequence = Sequence(job, next(self._lease_ids), by_priority=self._policy.by_priority)
        self._by_request[job.request] = self._by_lease[sequence.lease] = sequence
        insort(self._waiting, sequence, key=_rank)

    def _drop(self, sequence: Sequence, *, corrupt: bool = False) -> Release:
        del self._by_request[sequence.request], self._by_lease[sequence.lease]
        if sequence.last_step:  # it has run, so the worker knows its lease
            _remove(self._running, sequence)
            self._closings.append(sequence.lease)
        else:
            _remove(self._waiting, sequence)
        return Release(self._epoch, sequence.lease, sequence.last_step, corrupt)

    def _reserve(self) -> list[Message]:
        """Share out the next step's tokens, and ask the pool for the pages that this takes."""
        if self._reserving or self._steps_in_flight >= self._policy.max_steps_in_flight:
            return []
        # Rows of one token go first, so that a long prompt never starves the streams.
        extensions, prefills, drafts = [], [], self._policy.drafts
        for sequence in self._running:
            if sequence.length - sequence.planned > 1:
                prefills.append(sequence)
            elif sequence.length < sequence.max_length:
                extensions.append(sequence.extend_lease(sequence.length, drafts))
        del extensions[self.step_tokens :]
        spare = self.step_tokens - len(extensions)
        prefill_budget = self._policy.prefill_budget if extensions else None
        for sequence in prefills:
            if not spare or (prefill_budget and prefill_budget.is_spent):
                break
            end = min(sequence.length, sequence.planned + spare)
            if prefill_budget:
                end, prefill_budget = prefill_budget.take(sequence.planned, end)
            extensions.append(sequence.extend_lease(end, drafts))
            spare -= end - sequence.planned
        max_new = min(self._policy.max_running - len(self._running), spare, MAX_ADMISSIONS_PER_STEP)
        new_leases = self._new_leases(max_new) if self._admitting else []
        if not extensions and not new_leases:
            return []
        self._reserving = True
        return [Reserve(self._epoch, extensions, new_leases, spare, self._may_chunk(), prefill_budget)]

    def _new_leases(self, max_new: int) -> list[OpenLease]:
        new_leases, tokens, grammars = [], 0, 0
        for sequence in self._waiting[:max_new]:
            new_leases.append(sequence.open_lease())
            tokens += sequence.length
            grammars += bool((grammar := sequence.job.sampling.grammar) and grammar.spec)
            if tokens >= MAX_ADMITTED_TOKENS or grammars >= MAX_GRAMMARS_PER_STEP:
                break
        return new_leases

    def _may_chunk(self) -> bool:
        """Whatever the policy, a prompt is cut if no step could hold it, as when memory has run short."""
        if self._policy.chunks_prompts or not self._waiting:
            return True
        return len(self._waiting[0].job.tokens) > self.step_tokens

    def _launch(self, reserved: Reserved) -> list[Message]:
        effects: list[Message] = []
        events: list[RequestEvent] = []
        if reserved.short and (victim := self._victim()):
            self._admitting = False
            effects.append(self._drop(victim))
            events.append(Recall(victim.job.request, "preempted"))
        if rows := [row for row in reserved.rows if row.lease in self._by_lease]:
            effects.append(self._plan(rows, reserved.slots, events))
        if events:
            effects.append(Deliver(events))
        return effects

    def _victim(self) -> Sequence | None:
        """Preempt the last in rank, but never the oldest, so that some request always finishes."""
        if any(sequence.is_finishing for sequence in self._running):
            return None  # pages are about to come back
        oldest = min(self._running, key=lambda sequence: sequence.request, default=None)
        return next((sequence for sequence in reversed(self._running) if sequence is not oldest), None)

    def _plan(self, rows: list[Row], slots: dict[int, tuple[int, int]], events: list[RequestEvent]) -> Launch:
        self._step += 1
        self._steps_in_flight += 1
        openings: list[Opening] = []
        requests = []
        for row in rows:
            sequence = self._by_lease[row.lease]
            if not sequence.last_step:  # its first row
                _remove(self._waiting, sequence)
                insort(self._running, sequence, key=_rank)
                openings.append(sequence.admit(row.start, *slots.get(row.lease, ())))
                events.append(Admission(sequence.request, row.start, self._policy.replica))
            sequence.launch(row, self._step)
            requests.append(sequence.request)
        closings, self._closings = self._closings, []
        return Launch(self._epoch, Plan(self._epoch, self._step, closings, openings, rows), requests)

    def _retire(self, retired: Retired) -> list[Message]:
        self._steps_in_flight -= 1
        plan, page_size = retired.launch.plan, self._policy.page_size
        releases: list[Message] = []
        commits: list[Commit] = []
        outputs: list[RequestEvent] = []
        for row, result in zip(plan.rows, retired.results, strict=True):
            sequence = self._by_lease.get(row.lease)
            if sequence is None:
                continue  # its request ended, or was preempted, while the step was in flight
            tokens = result.tokens
            outputs.append(Output(sequence.request, sequence.known if tokens else row.end, result))
            if result.fault:
                releases.append(self._drop(sequence, corrupt=result.fault == "non-finite logits"))
                continue
            computed = sequence.retire(row, tokens)
            if computed - sequence.committed >= page_size:
                commits.append(sequence.commit(computed, page_size))
        return [Retire(self._epoch, plan.step, commits), *releases, Deliver(outputs)]


def _remove(ranked: list[Sequence], sequence: Sequence) -> None:
    del ranked[bisect_left(ranked, sequence.rank, key=_rank)]
