"""The scheduler actor. It chooses the rows of each step, and whom to preempt for a seat or for pages."""

from collections import deque
from itertools import count
from math import ceil

import msgspec

from ninelives.errors import InvariantError
from ninelives.messages.base import Message
from ninelives.messages.requests import (
    Admission,
    Deliver,
    Job,
    NextToken,
    Output,
    Recall,
    RequestEvent,
    Submit,
    Withdraw,
)
from ninelives.messages.scheduling import (
    Commit,
    ExtendLease,
    Launch,
    Release,
    Reserve,
    Reserved,
    Retire,
    Retired,
    Revoked,
)
from ninelives.messages.steps import CompileGrammar, Fault, Opening, Plan, Row, RowResult, StepResult
from ninelives.scheduler.adapters import AdapterSlots, Pace
from ninelives.scheduler.encoder import Encoder
from ninelives.scheduler.grammar_budget import GrammarBudget, excess_s
from ninelives.scheduler.pacing import TimeShares
from ninelives.scheduler.policy import Policy
from ninelives.scheduler.sequence import Sequence
from ninelives.scheduler.step_budget import fitting, in_turns, note_prefills, share_tokens
from ninelives.scheduler.tenants import Tenants

MAX_ADMITTED_TOKENS = 1 << 16  # in a step, since a log is hashed and sent whole even if it is cached
MAX_COMPILING = 16  # grammars that the worker compiles beside its steps, for requests that wait
MAX_GRAMMARS_PER_STEP = 4  # with nothing running, a step waits for its own grammars
MAX_PREEMPTIONS_PER_STEP = 8  # for seats


class Scheduler:
    """A step is made in one exchange: `Reserve` to the pool, `Reserved` back, `Launch` to the device.

    The pool is asked only about the rows that concern it. The others decode in the middle of a page.
    """

    accepts = (Submit, Withdraw, Reserved, Revoked, Retired)
    adapter_pace = Pace()

    def __init__(self, epoch: int, policy: Policy, step_tokens: int) -> None:
        self.step_tokens = step_tokens
        self._epoch = epoch
        self._policy = policy
        self._lease_ids = count(1)
        self._by_request: dict[int, Sequence] = {}
        self._by_lease: dict[int, Sequence] = {}
        self._tenants = Tenants(by_priority=policy.by_priority, in_turns=policy.keeps_rows_whole)
        self._running = self._tenants.running
        self._time_shares = TimeShares(self._tenants)
        self._grammar_budget = GrammarBudget()
        self._encoder = Encoder(policy.encoder, policy.replica)
        self._adapters = AdapterSlots(policy.adapter_slots, self.adapter_pace)
        self._closings: list[int] = []  # leases that the next plan tells the worker to forget
        self._compiling: dict[int, Sequence] = {}  # by lease
        self._undrafted: set[int] = set()  # requests that a draft may have made non-finite
        self._gave_way: set[int] = set()  # requests that were preempted for a newcomer's pages
        self._line: list[Sequence] = []  # the first waiting requests, as of the last `Reserve`
        self._owed: Sequence | None = None  # others were preempted for its pages, so it is first in line
        self._refused: Sequence | None = None  # the pool made it wait, so no tokens are kept for it
        self._step = 0
        self._in_flight: deque[list[Sequence]] = deque()  # the owner of each row
        self._decoding: list[Sequence] = []  # the rows of the next step that its `Reserve` leaves out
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
                self._gave_way.difference_update(message.requests)
                for request in message.requests:
                    self._adapters.unpark(request)
                    if sequence := self._by_request.get(request):
                        effects.append(
                            self._suspend(sequence) if message.will_return else self._drop(sequence)
                        )
            case Revoked():
                if sequence := self._by_lease.get(message.lease):
                    recall = Recall(sequence.request, "lease revoked", message.reason)
                    effects = [self._drop(sequence), Deliver([recall])]
            case Retired():
                effects = self._retire(message)
            case Reserved():
                self._reserving, was_refused = False, self._refused
                effects = self._launch(message)
                if not effects and self._refused in (None, was_refused):
                    return []  # the pool has nothing to give until a step retires or a request leaves
        return effects + self._reserve()

    def compiling_or_loading(self) -> list[int]:
        """The requests whose grammars or adapters the worker may be working on."""
        sent_for = self._adapters.sent_for(self._step - len(self._in_flight))
        return [sequence.request for sequence in self._compiling.values()] + sent_for

    def suspend_all(self) -> list[Release]:
        """The worker is dead. This scheduler gets no further message."""
        return [self._suspend(sequence) for sequence in list(self._running.values())]

    def _enqueue(self, job: Job) -> None:
        if job.request in self._by_request:
            raise InvariantError(f"request {job.request} was submitted twice")
        if job.key.adapter and self._adapters.park(job):
            return
        sequence = Sequence(job, next(self._lease_ids), self._tenants.call_of(job, self._step))
        sequence.drafts = 0 if job.request in self._undrafted else self._policy.drafts
        sequence.has_given_way = job.request in self._gave_way
        self._by_request[job.request] = self._by_lease[sequence.lease] = sequence
        self._tenants.enqueue(sequence)
        if job.key.adapter:
            self._adapters.add(sequence)

    def _drop(self, sequence: Sequence, *, corrupt: bool = False, spoilt_from: int | None = None) -> Release:
        del self._by_request[sequence.request], self._by_lease[sequence.lease]
        self._tenants.remove(sequence)
        if sequence.job.key.adapter:
            self._adapters.remove(sequence)
        self._compiling.pop(sequence.lease, None)
        self._grammar_budget.forget(sequence)
        self._encoder.forget(sequence, corrupt=corrupt)
        if sequence.call.number not in self._tenants.calls:
            self._grammar_budget.close(sequence.call)
        if sequence.is_known_to_worker:
            self._closings.append(sequence.lease)
        evicts_pages = corrupt or not self._policy.shares_pages
        return Release(self._epoch, sequence.lease, sequence.last_step, evicts_pages, spoilt_from)

    def _suspend(self, sequence: Sequence) -> Release:
        return msgspec.structs.replace(self._drop(sequence), evicts_pages=False, tail=sequence.tail())

    def _preempt(self, victims: list[Sequence]) -> list[Message]:
        recalls: list[RequestEvent] = [Recall(victim.request, "preempted") for victim in victims]
        return [*map(self._drop, victims), Deliver(recalls)] if victims else []

    @property
    def _free_seats(self) -> int:
        """Every running request must fit a step with a token of its own."""
        return min(self._policy.max_running, self.step_tokens) - len(self._running)

    def _reserve(self) -> list[Message]:
        """Share out the next step's seats and tokens, and ask the pool for the pages that this takes."""
        if self._reserving or len(self._in_flight) >= self._policy.max_steps_in_flight:
            return []
        effects = self._turn_adapters() if self._adapters.parked else []
        ready = self._next_in_line()
        running = self._next_rows(ready)
        starting = self._unhindered(ready)
        if self._admitting and starting and not self._free_seats:
            effects += self._preempt(self._tenants.seat_victims(starting[:MAX_PREEMPTIONS_PER_STEP]))
            running = [one for one in running if one.lease in self._running] if effects else running
        starting = self._first_admissions(starting) if self._admitting else []
        has_room = starting and starting[0] is not self._refused
        step_tokens = self.step_tokens
        if self._policy.chunks_prompts:
            step_tokens = self._time_shares.step_tokens(step_tokens)
        if step_tokens < self.step_tokens:
            running = in_turns(running, step_tokens * 3 // 4)  # the rest is for newcomers
        self._decoding, extensions, spare, budget = share_tokens(
            running, starting if has_room else [], step_tokens, self._policy
        )
        if not (self._decoding or extensions or starting or self._adapters.is_sending):
            return effects
        self._reserving = True
        # Whatever the policy, a prompt is cut if no step could hold it, as when memory has run short.
        may_chunk = self._policy.chunks_prompts or any(one.length > self.step_tokens for one in starting[:1])
        if self._policy.keeps_rows_whole:
            may_chunk, spare = False, max(spare, starting[0].length)
            starting = fitting(starting, spare)
        new_leases = [
            sequence.open_lease(shares_pages=self._policy.shares_pages) for sequence in starting[:spare]
        ]
        promised = self._promised_pages(extensions) if new_leases else 0
        return [*effects, Reserve(self._epoch, extensions, new_leases, spare, may_chunk, budget, promised)]

    def _turn_adapters(self) -> list[Message]:
        """Requests that leave a slot may leave it idle, and then it is given at once."""
        effects: list[Message] = []
        while True:
            turn = self._adapters.take_turns(self._step, next(iter(self._line), None))
            effects += [*map(self._drop, turn.unqueued), *self._preempt(turn.preempted)]
            for job in (*turn.ready, *(sequence.job for sequence in turn.unqueued)):
                self._enqueue(job)
            if not (turn.unqueued or turn.preempted):
                return effects

    def _promised_pages(self, extensions: list[ExtendLease]) -> int:
        """Prompts take turns, so a new one could take the pages that a running one was admitted for."""
        ends, size = {one.lease: one.end for one in extensions}, self._policy.page_size
        prefills = (one for one in self._running.values() if not (one.output or one.is_decoding))
        return sum(
            ceil(one.length / size) - ceil(ends.get(one.lease, one.planned) / size) for one in prefills
        )

    def _next_in_line(self) -> list[Sequence]:
        """While others run, a request whose grammar is not compiled yet lets the next ones pass."""
        line = self._tenants.next_in_line(min(self._free_seats, self._policy.max_admissions) + MAX_COMPILING)
        if (owed := self._owed) and owed.lease in self._by_lease and not owed.last_step:
            line = [owed, *(sequence for sequence in line if sequence is not owed)]
        self._line = line
        line = self._encoder.without_followers(line)
        return [sequence for sequence in line if not (sequence.awaits_grammar and self._running)]

    def _next_rows(self, ready: list[Sequence]) -> list[Sequence]:
        """The running requests that may have a row. Nobody sits out unless someone gains by it."""
        everyone = self._encoder.runnable(list(self._running.values()), self.step_tokens)
        if all(one.is_finishing for one in self._unhindered(everyone)) and not self._can_start(ready):
            self._time_shares.release()
            if all(one.is_finishing for one in self._unhindered(everyone)):
                self._grammar_budget.forgive()
        return self._unhindered(everyone)

    def _can_start(self, ready: list[Sequence]) -> bool:
        """Whether the next step may have a newcomer, while a tenant sits out."""
        first = self._unhindered(ready)[:1] if self._time_shares.holds_a_tenant and self._admitting else []
        if not first or first[0] is self._refused:
            return False
        return bool(self._free_seats or self._tenants.seat_victims(first))

    def _unhindered(self, sequences: list[Sequence]) -> list[Sequence]:
        """Leave out those that must sit out this step, because they have been slowing others."""
        return self._grammar_budget.affordable(self._time_shares.unheld(sequences))

    def _first_admissions(self, sequences: list[Sequence]) -> list[Sequence]:
        chosen: list[Sequence] = []
        tokens = grammars = 0
        for sequence in sequences[: min(self._free_seats, self._policy.max_admissions)]:
            if tokens >= MAX_ADMITTED_TOKENS or grammars >= MAX_GRAMMARS_PER_STEP:
                break
            chosen.append(sequence)
            sequence.call.turn = sequence.call.turn or self._step + 1
            tokens += sequence.length
            grammars += sequence.awaits_grammar
        return chosen

    def _compile_ahead(self) -> tuple[CompileGrammar, ...]:
        """Choose the grammars of the requests that are next for a seat."""
        chosen = []
        for sequence in self._line:
            if sequence.awaits_grammar and not sequence.is_known_to_worker:
                if len(self._compiling) == MAX_COMPILING:
                    break
                self._compiling[sequence.lease] = sequence
                chosen.append(sequence.compile_grammar())
        return tuple(chosen)

    def _launch(self, reserved: Reserved) -> list[Message]:
        effects = self._preempt(self._victims(reserved))
        by_lease = self._by_lease
        decoding = [one for one in self._decoding if one.lease in by_lease]
        granted = [row for row in reserved.rows if row.lease in by_lease]
        self._decoding = []
        if decoding or granted or self._adapters.is_sending:
            admissions: list[RequestEvent] = []
            effects.append(self._plan(decoding, granted, reserved.slots, admissions))
            if admissions:
                effects.append(Deliver(admissions))
            effects += self._encoder.report()
        return effects

    def _victims(self, reserved: Reserved) -> list[Sequence]:
        """Choose who gives up pages, for a running request that has run out or for a newcomer."""
        lease, pages = reserved.refused or (0, 0)
        self._refused = self._by_lease.get(lease)
        if self._refused and not pages:
            self._encoder.note_wait(self._refused)
        newcomer = self._refused if pages else None
        if not (reserved.short or newcomer) or any(one.is_finishing for one in self._running.values()):
            return []  # if one is finishing, pages are about to come back
        if newcomer:
            missing_tokens = pages * self._policy.page_size
            if victims := self._tenants.page_victims(newcomer, missing_tokens, reserved.window_tokens):
                self._owed = newcomer
                self._gave_way.update(victim.request for victim in victims)
            return victims
        if victim := self._tenants.shortage_victim(reserved.window_tokens):
            self._admitting = False
        return [victim] if victim else []

    def _plan(
        self,
        decoding: list[Sequence],
        granted: list[Row],
        slots: dict[int, tuple[int, int]],
        events: list[RequestEvent],
    ) -> Launch:
        step = self._step = self._step + 1
        rows = [sequence.decode(step) for sequence in decoding] + granted
        openings: list[Opening] = []
        sequences, prefills = decoding, {}
        for row in granted:
            sequence = self._by_lease[row.lease]
            if row.start < len(sequence.tokens):
                prefills[sequence] = row.end - row.start or (sequence.spans.work if sequence.spans else 1)
                if not sequence.last_step:  # its first row
                    self._tenants.admit(sequence)
                    self._compiling.pop(row.lease, None)
                    media = self._encoder.admit(sequence, row.start)
                    openings.append(
                        sequence.admit(row.start, self._policy.page_size, media, *slots.get(row.lease, ()))
                    )
                    events.append(Admission(sequence.request, row.start, self._policy.replica))
            sequence.launch(row, self._step)
            sequences.append(sequence)
        if self._adapters.is_used:  # the kernels take neighbouring rows of one adapter together
            rows = sorted(rows, key=lambda row: self._by_lease[row.lease].job.key.adapter)
            sequences = [self._by_lease[row.lease] for row in rows]
        note_prefills(list(prefills), self._step)
        self._in_flight.append(sequences)
        self._time_shares.launch(sequences, prefills)
        closings, self._closings = self._closings, []
        evictions, encodes = self._encoder.plan(prefills)
        plan = Plan(
            self._epoch,
            self._step,
            closings,
            openings,
            rows,
            self._compile_ahead(),
            evictions=evictions,
            encodes=encodes,
            adapter_pieces=self._adapters.pieces(self._step),
        )
        return Launch(self._epoch, plan, [sequence.request for sequence in sequences])

    def _retire(self, retired: Retired) -> list[Message]:
        plan, answer, sequences = retired.launch.plan, retired.result, self._in_flight.popleft()
        elapsed_s = max(answer.elapsed_s - excess_s(answer.grammar_costs), 0.0)
        self._time_shares.retire(elapsed_s)
        for lease in answer.compiled:
            if compiled := self._compiling.pop(lease, None):
                compiled.awaits_grammar = False
        page_size, by_lease = self._policy.page_size, self._by_lease
        releases: list[Message] = []
        commits: list[Commit] = []
        events: list[RequestEvent] = []
        tokens: list[NextToken] = []
        for sequence, row, result in zip(sequences, plan.rows, answer.rows, strict=True):
            if row.lease not in by_lease:
                continue  # its request ended, or was preempted, while the step was in flight
            if result.fault:
                release, event = self._drop_faulty(sequence, row, result)
                releases.append(release)
                events.append(event)
            elif sequence.output and result.tokens and not (sequence.drafts or result.scores):
                (token,) = result.tokens
                tokens.append((sequence.request, row.end, token))
                sequence.add_token(token)
                if not row.end % page_size:
                    commits.append(sequence.commit(page_size))
            else:
                events.append(sequence.report(row, result))
                sequence.retire(row, result.tokens)
                if sequence.computed - sequence.committed >= page_size:
                    commits.append(sequence.commit(page_size))
        for sequence, fault in self._charge_grammars(elapsed_s, answer):
            events.append(Output(sequence.request, sequence.known, RowResult(fault=fault)))
            releases.append(self._drop(sequence))
        return [Retire(self._epoch, plan.step, commits), *releases, Deliver(events, tokens)]

    def _drop_faulty(self, sequence: Sequence, row: Row, result: RowResult) -> tuple[Release, RequestEvent]:
        """The request is computed again if the fault is not its own, and otherwise fails."""
        if result.fault in ("draft failed", "mask skipped"):
            if result.fault == "draft failed":
                self._undrafted.add(sequence.request)
            return self._drop(sequence), Recall(sequence.request, "preempted", result.fault)
        if result.fault == "cache spoilt":
            detail = f"its cached prefix failed its check at position {result.spoilt_from}"
            recall = Recall(sequence.request, "cache spoilt", detail)
            return self._drop(sequence, spoilt_from=result.spoilt_from), recall
        return self._drop(sequence, corrupt=result.fault == "non-finite logits"), sequence.report(row, result)

    def _charge_grammars(self, others_s: float, result: StepResult) -> list[tuple[Sequence, Fault]]:
        costs = [(one, cost) for cost in result.grammar_costs if (one := self._by_lease.get(cost.lease))]
        return self._grammar_budget.record(others_s, costs)
