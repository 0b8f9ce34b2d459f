"""The request supervisor: one exception boundary for each request, and one exit path for all of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from ninelives.actors.report import describe
from ninelives.errors import (
    EngineBusy,
    EngineFailed,
    InvalidRequest,
    NinelivesError,
    RequestFailed,
    RequestQuarantined,
)
from ninelives.lifecycle.reports import DeliveryStats, ending
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.states import ENDED, Move, State, after
from ninelives.lifecycle.validation import ValidRequest
from ninelives.messages.base import Message
from ninelives.messages.reports import Ended, Incident
from ninelives.messages.requests import (
    Deliver,
    GaveUp,
    Job,
    Output,
    PoisonDetected,
    Recall,
    Refusal,
    RequestEvent,
    Submit,
    Withdraw,
)
from ninelives.text.tokenizer import Tokenizer

MAX_HELD_VALUES = 1 << 25  # token ids in all open requests; about 1.3 GiB of Python integers


@dataclass(slots=True)
class _Call:
    id: int  # its first request's
    tenant: str


class RequestSupervisor:
    """It numbers the requests and bounds how many are open. Only it tells a core to submit or withdraw."""

    accepts = (Deliver, GaveUp)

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
        self._limit = limit
        self._clock = clock
        self._actor = actor
        self._ids = count(1)
        self._live: dict[int, Request] = {}
        self._calls: dict[int, _Call] = {}  # by each live request
        self._shares_prefixes = shares_prefixes
        self._states: Counter[State] = Counter()
        self._held_values = 0
        self._closed_because: str | None = None

    def counts(self) -> dict[str, int]:
        """Requests by state. The ended states count all that ever ended."""
        return {state.value: self._states[state] for state in State}

    def begin_preparing(self) -> None:
        """Hold a place for a call whose input is still being tokenized."""
        self._check_room(1)
        self._states[State.PREPARING] += 1

    def end_preparing(self) -> None:
        self._states[State.PREPARING] -= 1

    def spawn(self, valids: Sequence[ValidRequest], tenant: str = "") -> tuple[list[Request], Submit]:
        """Start all of these, or none."""
        if len(valids) > self._limit:
            raise InvalidRequest(f"n makes {len(valids)} choices; this engine holds {self._limit}.", "n")
        self._check_room(len(valids))
        values = sum(valid.held_values for valid in valids)
        if self._live and self._held_values + values > MAX_HELD_VALUES:
            raise EngineBusy(f"The open requests hold over {MAX_HELD_VALUES} token ids; try again shortly.")
        requests = [self._actor(next(self._ids), valid, self._tokenizer, self._clock()) for valid in valids]
        call = _Call(requests[0].id, tenant)
        submit = Submit([self._job(request, call) for request in requests])
        for request in requests:
            request.state = after(request.state, Move.SUBMIT)
            self._live[request.id], self._calls[request.id] = request, call
        self._states[State.QUEUED] += len(requests)
        self._held_values += values
        return requests, submit

    def stop(self, requests: Iterable[Request], error: NinelivesError | None = None) -> list[Message]:
        """Cancel these requests, or fail them with `error`. Those that have ended are left alone."""
        live = [request for request in requests if request.id in self._live]
        effects: list[Message] = [self._end(request, request.state, error) for request in live]
        return [Withdraw([request.id for request in live]), *effects] if live else []

    def handle(self, message: Message) -> list[Message]:
        match message:
            case Deliver():
                return self._deliver(message.events)
            case GaveUp():
                self._closed_because = self._closed_because or message.reason
                return self.stop(list(self._live.values()), EngineFailed(message.reason))
        return []

    def _job(self, request: Request, call: _Call) -> Job:
        job = request.job()
        key = job.key if self._shares_prefixes else replace(job.key, tenant=call.tenant)
        return replace(job, key=key, tenant=call.tenant, call=call.id)

    def _check_room(self, wanted: int) -> None:
        if self._closed_because:
            raise EngineFailed(self._closed_because)
        if len(self._live) + self._states[State.PREPARING] + wanted > self._limit:
            raise EngineBusy(f"The engine is at its limit of {self._limit} open requests; try again shortly.")

    def _deliver(self, events: list[RequestEvent]) -> list[Message]:
        now, stats = self._clock(), DeliveryStats()
        reports: list[Message] = []
        ended: list[int] = []
        jobs: dict[int, Job] = {}  # of the recalled, which go straight back
        fast_latencies_s: list[float] = []
        running, replica = State.RUNNING, 0
        for event in events:
            request = self._live.get(event.request)
            if request is None:
                continue
            before, error = request.state, None
            try:
                if type(event) is Output and (latency_s := request.try_fast_path(event, now)) is not None:
                    fast_latencies_s.append(latency_s)
                    replica = request.replica
                    request.on_change()
                    continue
                length = len(request.tokens)
                stats.note(request, event, now)
                request.handle(event, now)
                stats.output_tokens += len(request.tokens) - length
                if before is running and request.state is running:  # output, and no move
                    request.on_change()
                    continue
                if isinstance(event, Recall):
                    jobs[request.id] = self._job(request, self._calls[request.id])
            except Exception as exception:
                error = _as_failure(exception)
                reports += _incidents(event, exception, request.replica)
            else:
                if isinstance(event, Recall) and event.cause == "lease revoked":
                    reports.append(Incident(event.cause, event.detail, [request.id], replica=request.replica))
            if error or request.state in ENDED:
                ended.append(request.id)
                jobs.pop(request.id, None)
                reports.append(self._end(request, before, error))
            else:
                self._states[before] -= 1
                self._states[request.state] += 1
        if fast_latencies_s:
            stats.note_fast_path(fast_latencies_s, replica)
        to_cores: list[Message] = [Withdraw(ended)] if ended else []
        if jobs:
            to_cores.append(Submit(list(jobs.values())))
        return [*to_cores, stats.progress(), *reports]

    def _end(self, request: Request, before: State, error: NinelivesError | None) -> Ended:
        """The one exit. It calls none of the request's own code, which may be what failed."""
        del self._live[request.id], self._calls[request.id]
        self._held_values -= request.valid.held_values
        if error or request.state is not State.FINISHED:
            request.state = after(before, Move.FAIL if error else Move.CANCEL)
            request.error, request.finish_reason = error, None
        self._states[before] -= 1
        self._states[request.state] += 1
        request.on_change()
        return ending(request, self._clock())


def _as_failure(exception: Exception) -> NinelivesError:
    if isinstance(exception, RequestFailed | EngineBusy | InvalidRequest):
        return exception.with_traceback(None)
    return RequestFailed(f"An internal error ended this request: {type(exception).__name__}.")


def _incidents(event: RequestEvent, exception: Exception, replica: int) -> list[Incident]:
    if isinstance(exception, InvalidRequest) or (isinstance(event, PoisonDetected) and event.is_duplicate):
        return []
    if isinstance(event, Refusal):
        cause, detail = "request turned away", "its replica gave up while it was a suspect"
    elif isinstance(event, PoisonDetected):
        cause = "request quarantined" if isinstance(exception, RequestQuarantined) else "request turned away"
        detail = "it crashed the core while it ran alone"
    else:
        cause = "request failed"
        detail = str(exception) if isinstance(exception, RequestFailed) else describe(exception)
    return [Incident(cause, detail, [event.request], replica=replica)]
