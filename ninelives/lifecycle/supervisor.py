"""The request supervisor: one exception boundary for each request, and one exit path for all of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from ninelives.actors.report import describe
from ninelives.errors import (
    EngineBusy,
    EngineFailed,
    InvalidRequest,
    NinelivesError,
    RequestAborted,
    RequestFailed,
    RequestQuarantined,
    WeightsChanged,
)
from ninelives.lifecycle.adapters import LoraAdapter
from ninelives.lifecycle.calls import Call, RequestProgress
from ninelives.lifecycle.reports import DeliveryStats, ending
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.results import OpenRequest, Timings
from ninelives.lifecycle.states import ENDED, Move, State, after
from ninelives.lifecycle.tenants import SHARED_SUSPICION, CrashLimiter, Places
from ninelives.lifecycle.validation import ValidRequest
from ninelives.messages.base import Message
from ninelives.messages.reports import Ended, Incident, Interrupted
from ninelives.messages.requests import (
    Deliver,
    GaveUp,
    Job,
    NextToken,
    PoisonDetected,
    Recall,
    Refusal,
    RequestEvent,
    StrikesRevoked,
    Submit,
    SuspectLeft,
    Withdraw,
)
from ninelives.messages.weights import WeightVersion
from ninelives.text.tokenizer import Tokenizer


@dataclass(slots=True)
class _Outcome:
    """What one delivery leads to."""

    now: float
    stats: DeliveryStats = field(default_factory=DeliveryStats)
    reports: list[Message] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)
    jobs: dict[int, Job] = field(default_factory=dict)  # of the recalled, which go straight back
    poison_calls: dict[Call, None] = field(default_factory=dict)


class RequestSupervisor:
    """It numbers the requests and bounds how many are open. Only it tells a core to submit or withdraw."""

    accepts = (Deliver, Interrupted, SuspectLeft, StrikesRevoked, GaveUp)

    def __init__(
        self,
        tokenizer: Tokenizer,
        limit: int,
        clock: Callable[[], float],
        actor: type[Request] = Request,
        *,
        shares_prefixes: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self.places = Places(limit)
        self._crash_limiter = CrashLimiter()
        self._clock = clock
        self._actor = actor
        self._ids = count(1)
        self._live: dict[int, Request] = {}
        self._progress: dict[int, RequestProgress] = {}  # of the live requests
        self._timings = WeakKeyDictionary[Request, Timings]()  # by a call's first request
        self._shares_prefixes = shares_prefixes
        self._states: Counter[State] = Counter()
        self._closed_because: str | None = None
        self.weights = WeightVersion()  # of new calls

    def counts(self) -> dict[str, int]:
        """Requests by state. The ended states count all that ever ended."""
        return {state.value: self._states[state] for state in State}

    def count(self, state: State) -> int:
        return self._states[state]

    def new_group(self) -> int:
        """A number for several calls that the scheduler is to take for one."""
        return next(self._ids)

    def open_requests(self) -> list[OpenRequest]:
        now = self._clock()
        return [
            OpenRequest(
                id=request.id,
                call=progress.call.id,
                request_id=request.valid.label,
                tenant=progress.call.tenant,
                state=request.state.value,
                replica=request.replica if request.state is State.RUNNING else None,
                prompt_tokens=len(request.valid.prompt),
                output_tokens=len(request.tokens),
                age_s=round(now - request.arrived_at, 3),
            )
            for request, progress in zip(self._live.values(), self._progress.values(), strict=True)
        ]

    def adapters(self, state: State | None = None) -> list[LoraAdapter]:
        """One for each open request that has one, or for each of those in this state."""
        live = (request for request in self._live.values() if state in (None, request.state))
        return [request.valid.adapter for request in live if request.valid.adapter]

    def timings(self, first: Request) -> Timings:
        """Of the call that this request is the first of. They are filled in as its requests end."""
        return self._timings[first]

    def begin_preparing(self, tenant: str) -> None:
        """Hold a place for a call whose input is still being tokenized. Nobody gives way to it yet."""
        self._victims(tenant, 1)
        self.places.take(tenant, 1)
        self._states[State.PREPARING] += 1

    def end_preparing(self, tenant: str) -> None:
        self.places.take(tenant, -1)
        self._states[State.PREPARING] -= 1

    def make_room(self, tenant: str, wanted: int) -> list[Message]:
        """Before `spawn`: end the calls that must give way to so many new requests, or refuse those."""
        if wanted > (limit := self.places.limit):
            raise InvalidRequest(f"n makes {wanted} choices; this engine holds {limit}.", "n")
        return self._stop_calls(self._victims(tenant, wanted), self.places.full())

    def spawn(
        self, valids: Sequence[ValidRequest], tenant: str = "", replayed: Sequence[Request] = ()
    ) -> tuple[list[Request], Submit]:
        """Start all of these, or none. `replayed` are their actors if a record has made those already."""
        now = self._clock()
        for request in replayed:
            request.id, request.arrived_at, request.last_token_at = next(self._ids), now, now
        requests = [*replayed] or [self._actor(next(self._ids), one, self._tokenizer, now) for one in valids]
        for request in requests:
            request.weights, request.is_bound = self.weights, bool(replayed)
        live = [request for request in requests if not request.finish_reason]
        call = Call(requests[0].id, tenant, {request.id: request for request in live})
        submit = Submit([self._job(request, call) for request in live])
        for request in live:
            request.state = after(request.state, Move.SUBMIT)
            self._live[request.id], self._progress[request.id] = request, RequestProgress(call)
        self._timings[requests[0]] = call.timings
        if live:
            self._states[State.QUEUED] += len(live)
            self.places.take(tenant, len(live))
            self.places.add_call(call)
        return requests, submit

    def abort(self, request: int) -> list[Message]:
        """End the whole call of this request. Nothing comes of one that is not open."""
        calls = [self._progress[request].call] if request in self._live else []
        return self._stop_calls(calls, RequestAborted("An operator aborted this request."))

    def stop(self, requests: Iterable[Request], error: NinelivesError | None = None) -> list[Message]:
        """Cancel these requests, or fail them with `error`. Those that have ended are left alone."""
        live = [request for request in requests if request.id in self._live]
        effects: list[Message] = [self._end(request, request.state, error) for request in live]
        is_excused = isinstance(error, RequestAborted | WeightsChanged)
        withdraw = Withdraw([request.id for request in live], is_excused=is_excused)
        return [withdraw, *effects] if live else []

    def calls(self) -> list[Call]:
        return list(dict.fromkeys(progress.call for progress in self._progress.values()))

    def change_weights(self, weights: WeightVersion) -> list[Message]:
        """While no request runs. The calls that are bound to the old weights end, and the rest begin anew."""
        error = WeightsChanged(
            f"The weights were replaced before this call had finished; send it again to use {weights.name}."
        )
        ended = self._stop_calls([call for call in self.calls() if call.is_bound], error)
        self.weights = weights
        for request in self._live.values():
            request.weights = weights
        return [*ended, Deliver([Recall(request, "paused") for request in self._live])]

    def limit_places(self, limit: int) -> None:
        self.places.limit = limit
        self.places.on_change()

    def handle(self, message: Message) -> list[Message]:
        match message:
            case Deliver():
                return self._deliver(message)
            case Interrupted():
                for request in message.requests:
                    if progress := self._progress.get(request):
                        progress.call.note_incident(message.incident)
            case SuspectLeft():
                share = 1.0 if message.was_alone else SHARED_SUSPICION
                return self._add_strike(message.tenant, self._clock(), share)
            case StrikesRevoked():
                for tenant in message.tenants:
                    self._crash_limiter.revoke(tenant)
            case GaveUp():
                self._closed_because = self._closed_because or message.reason
                return self.stop(list(self._live.values()), EngineFailed(message.reason))
        return []

    def _job(self, request: Request, call: Call) -> Job:
        job = request.job()
        key = job.key if self._shares_prefixes else replace(job.key, tenant=call.tenant)
        return replace(job, key=key, tenant=call.tenant, call=request.valid.group or call.id)

    def _victims(self, tenant: str, wanted: int) -> list[Call]:
        if self._closed_because:
            raise EngineFailed(self._closed_because)
        if refusal := self._crash_limiter.refusal(tenant, self._clock()):
            raise copy(refusal)  # one that this frame holds would make a cycle with its traceback
        return self.places.victims(tenant, wanted)

    def _stop_calls(self, calls: Iterable[Call], error: NinelivesError) -> list[Message]:
        return self.stop([request for call in calls for request in call.live.values()], error)

    def _add_strike(self, tenant: str, now: float, share: float = 1.0) -> list[Message]:
        """A tenant that has reached its crash limit loses its open calls too, as they may be more poison."""
        self._crash_limiter.record(tenant, now, share)
        refusal = self._crash_limiter.refusal(tenant, now)
        return self._stop_calls(self.places.calls_of(tenant), refusal) if refusal else []

    def _deliver(self, delivery: Deliver) -> list[Message]:
        outcome = _Outcome(self._clock())
        self._deliver_tokens(delivery.tokens, outcome)
        for event in delivery.events:
            if request := self._live.get(event.request):
                self._deliver_event(request, event, outcome)
        to_cores: list[Message] = [Withdraw(outcome.ended)] if outcome.ended else []
        if outcome.jobs:
            to_cores.append(Submit(list(outcome.jobs.values())))
        for call in outcome.poison_calls:
            outcome.reports += self._add_strike(call.tenant, outcome.now)
        return [*to_cores, outcome.stats.progress(), *outcome.reports]

    def _deliver_tokens(self, tokens: Iterable[NextToken], outcome: _Outcome) -> None:
        live, now, replica = self._live, outcome.now, 0
        latencies_s: list[float] = []
        for number, position, token in tokens:
            if (request := live.get(number)) is None:
                continue
            before, replica = request.state, request.replica
            try:
                latencies_s.append(request.add_token(position, token, now))
                if len(request.tokens) >= request.wake_at:
                    request.on_change()
            except Exception as exception:
                self._fail(request, before, exception, None, outcome)
            else:
                if request.finish_reason:
                    self._end_in_delivery(request, before, None, outcome)
        outcome.stats.note_tokens(latencies_s, replica)

    def _deliver_event(self, request: Request, event: RequestEvent, outcome: _Outcome) -> None:
        before, length, progress = request.state, len(request.tokens), self._progress[request.id]
        stats, now = outcome.stats, outcome.now
        try:
            stats.note(request, event, now)
            stats.prefilled_tokens += progress.note(request, event, now)
            request.handle(event, now)
            stats.output_tokens += len(request.tokens) - length
            if before is request.state is State.RUNNING:  # output, and no move
                request.on_change()
                return
            if isinstance(event, Recall):
                outcome.jobs[request.id] = self._job(request, progress.call)
        except Exception as exception:
            if isinstance(event, PoisonDetected) and not event.is_duplicate:
                outcome.poison_calls[progress.call] = None
            self._fail(request, before, exception, event, outcome)
            return
        if isinstance(event, Recall) and event.cause in ("lease revoked", "cache spoilt"):
            incident = Incident(event.cause, event.detail, [request.id], replica=request.replica)
            self._report(request, incident, outcome)
        if request.state in ENDED:
            self._end_in_delivery(request, before, None, outcome)
        else:
            self._states[before] -= 1
            self._states[request.state] += 1

    def _fail(
        self, request: Request, before: State, cause: Exception, event: RequestEvent | None, outcome: _Outcome
    ) -> None:
        error = _as_failure(cause)
        if incident := _incident(request, event, cause):
            self._report(request, incident, outcome)
        self._end_in_delivery(request, before, error, outcome)

    def _report(self, request: Request, incident: Incident, outcome: _Outcome) -> None:
        outcome.reports.append(incident)
        self._progress[request.id].call.note_incident(incident.id)

    def _end_in_delivery(
        self, request: Request, before: State, error: NinelivesError | None, outcome: _Outcome
    ) -> None:
        outcome.ended.append(request.id)
        outcome.jobs.pop(request.id, None)
        outcome.reports.append(self._end(request, before, error))

    def _end(self, request: Request, before: State, error: NinelivesError | None) -> Ended:
        """The one exit. It calls none of the request's own code, which may be what failed."""
        progress = self._progress.pop(request.id)
        call, now = progress.call, self._clock()
        del self._live[request.id], call.live[request.id]
        self.places.take(call.tenant, -1)
        if not call.live:
            self.places.remove_call(call)
        if error or request.state is not State.FINISHED:
            request.state = after(before, Move.FAIL if error else Move.CANCEL)
            request.error, request.finish_reason = error, None
        self._states[before] -= 1
        self._states[request.state] += 1
        request.on_change()
        ended, timings = ending(request, call, now), call.timings
        progress.resume(request, now)
        timings.queue_s = ended.queued_s
        timings.prefill_s = ended.prefill_s - progress.paused_in_prefill_s
        timings.decode_s = ended.decode_s - progress.paused_in_decode_s
        timings.paused_s = progress.paused_in_prefill_s + progress.paused_in_decode_s
        return ended


def _as_failure(exception: Exception) -> NinelivesError:
    if isinstance(exception, RequestFailed | EngineBusy | InvalidRequest):
        return exception.with_traceback(None)
    return RequestFailed(f"An internal error ended this request: {type(exception).__name__}.")


def _incident(request: Request, event: RequestEvent | None, exception: Exception) -> Incident | None:
    if isinstance(exception, InvalidRequest) or (isinstance(event, PoisonDetected) and event.is_duplicate):
        return None
    replica = event.replica if isinstance(event, Refusal | PoisonDetected) else request.replica
    if isinstance(event, Refusal):
        cause, detail = "request turned away", "its replica gave up while it was a suspect"
    elif isinstance(event, PoisonDetected):
        cause = "request quarantined" if isinstance(exception, RequestQuarantined) else "request turned away"
        detail = "it caused a fault while it ran alone"
    else:
        cause = "request failed"
        detail = str(exception) if isinstance(exception, RequestFailed) else describe(exception)
    return Incident(cause, detail, [request.id], replica=replica)
