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
from ninelives.messages.steps import CompileGrammar, Opening, Plan, Row
from ninelives.scheduler.sequence import Sequence

MAX_ADMISSIONS_PER_STEP = 64  # keeps a step's cost independent of the queue's length
MAX_ADMITTED_TOKENS = 1 << 16  # likewise, since a log is hashed and sent whole even if it is cached
MAX_COMPILING = 16  # grammars that the worker compiles beside its steps, for requests that wait
MAX_GRAMMARS_PER_STEP = 4  # with nothing running, a step waits for its own grammars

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
        self._compiling: dict[int, Sequence] = {}  # by lease
        self._undrafted: set[int] = set()  # requests that a draft may have made non-finite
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
                self._undrafted.difference_update(message.requests)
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

    def compiling(self) -> list[int]:
        """The requests whose grammars the worker may be working on."""
        return [sequence.request for sequence in self._compiling.values()]

    def _enqueue(self, job: Job) -> None:
        if job.request in self._by_request:
            raise InvariantError(f"request {job.request} was submitted twice")
        sequence = Sequence(job, next(self._lease_ids), by_priority=self._policy.by_priority)
        sequence.drafts = 0 if job.request in self._undrafted else self._policy.drafts
        self._by_request[job.request] = self._by_lease[sequence.lease] = sequence
        insort(self._waiting, sequence, key=_rank)

    def _drop(self, sequence: Sequence, *, corrupt: bool = False) -> Release:
        del self._by_request[sequence.request], self._by_lease[sequence.lease]
        _remove(self._running if sequence.last_step else self._waiting, sequence)
        self._compiling.pop(sequence.lease, None)
        if sequence.is_known_to_worker:
            self._closings.append(sequence.lease)
        return Release(self._epoch, sequence.lease, sequence.last_step, corrupt)

    def _reserve(self) -> list[Message]:
        """Share out the next step's tokens, and ask the pool for the pages that this takes."""
        if self._reserving or self._steps_in_flight >= self._policy.max_steps_in_flight:
            return []
        # Rows of one token go first, so that a long prompt never starves the streams.
        extensions, prefills = [], []
        for sequence in self._running:
            if sequence.length - sequence.planned > 1:
                prefills.append(sequence)
            elif sequence.length < sequence.max_length:
                extensions.append(sequence.extend_lease(sequence.length))
        del extensions[self.step_tokens :]
        spare = self.step_tokens - len(extensions)
        prefill_budget = self._policy.prefill_budget if extensions else None
        for sequence in prefills:
            if not spare or (prefill_budget and prefill_budget.is_spent):
                break
            end = min(sequence.length, sequence.planned + spare)
            if prefill_budget:
                end, prefill_budget = prefill_budget.take(sequence.planned, end)
            extensions.append(sequence.extend_lease(end))
            spare -= end - sequence.planned
        max_new = min(self._policy.max_running - len(self._running), spare, MAX_ADMISSIONS_PER_STEP)
        new_leases = self._new_leases(max_new) if self._admitting else []
        if not extensions and not new_leases:
            return []
        self._reserving = True
        return [Reserve(self._epoch, extensions, new_leases, spare, self._may_chunk(), prefill_budget)]

    def _new_leases(self, max_new: int) -> list[OpenLease]:
        """While others run, a request whose grammar is not compiled yet lets the next ones pass."""
        new_leases: list[OpenLease] = []
        tokens = grammars = 0
        for sequence in self._waiting[: MAX_ADMISSIONS_PER_STEP + MAX_COMPILING]:
            if (
                len(new_leases) >= max_new
                or tokens >= MAX_ADMITTED_TOKENS
                or grammars >= MAX_GRAMMARS_PER_STEP
            ):
                break
            if sequence.awaits_grammar and self._running:
                continue
            new_leases.append(sequence.open_lease())
            tokens += sequence.length
            grammars += sequence.awaits_grammar
        return new_leases

    def _compile_ahead(self) -> tuple[CompileGrammar, ...]:
        """Choose the grammars of the requests that are next for a seat."""
        seats, chosen = min(self._policy.max_running - len(self._running), MAX_ADMISSIONS_PER_STEP), []
        for sequence in self._waiting[: seats + MAX_COMPILING]:
            if sequence.awaits_grammar and not sequence.is_known_to_worker:
                if len(self._compiling) == MAX_COMPILING:
                    break
                self._compiling[sequence.lease] = sequence
                chosen.append(sequence.compile_grammar())
        return tuple(chosen)

    def _may_chunk(self) -> bool:
        """Whatever the policy, a prompt is cut if no step could hold it, as when memory has run short."""
        if self._policy.chunks_prompts or not self._waiting:
            return True
        return len(self._waiting[0].tokens) > self.step_tokens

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
                self._compiling.pop(row.lease, None)
                openings.append(sequence.admit(row.start, *slots.get(row.lease, ())))
                events.append(Admission(sequence.request, row.start, self._policy.replica))
            sequence.launch(row, self._step)
            requests.append(sequence.request)
        closings, self._closings = self._closings, []
        plan = Plan(self._epoch, self._step, closings, openings, rows, self._compile_ahead())
        return Launch(self._epoch, plan, requests)

    def _retire(self, retired: Retired) -> list[Message]:
        self._steps_in_flight -= 1
        plan, page_size, by_lease = retired.launch.plan, self._policy.page_size, self._by_lease
        releases: list[Message] = []
        commits: list[Commit] = []
        outputs: list[RequestEvent] = []
        for lease in retired.compiled:
            if compiled := self._compiling.pop(lease, None):
                compiled.awaits_grammar = False
        for row, result in zip(plan.rows, retired.results, strict=True):
            sequence = by_lease.get(row.lease)
            if sequence is None:
                continue  # its request ended, or was preempted, while the step was in flight
            if result.fault == "draft failed":
                self._undrafted.add(sequence.request)
                releases.append(self._drop(sequence))
                outputs.append(Recall(sequence.request, "preempted", "a row with drafts was not finite"))
                continue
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
