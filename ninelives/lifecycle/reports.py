"""What the request supervisor tells the recorder."""

from typing import Literal

from ninelives.errors import RequestAborted
from ninelives.lifecycle.calls import Call
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.states import State
from ninelives.messages.reports import Arrived, Ended, Progress
from ninelives.messages.requests import Output, Recall, RequestEvent


class DeliveryStats:
    """Sums up one delivery, which comes from one replica, so that the metrics cost one message a step."""

    def __init__(self) -> None:
        self.output_tokens = self.prefilled_tokens = 0
        self._prompt_tokens = self._cached_tokens = 0
        self._preempted = self._resumed = self._replica = 0
        self._ttfts_s: list[float] = []
        self._inter_token_latencies_s: list[float] = []
        self._drafts: list[tuple[int, int]] = []

    def note(self, request: Request, event: RequestEvent, now: float) -> None:
        """Call it before the request handles the event."""
        if isinstance(event, Output):
            self._replica = request.replica
        if isinstance(event, Output) and event.result.tokens:
            if event.result.drafted:
                self._drafts.append((event.result.drafted, len(event.result.tokens) - 1))
            if request.first_token_at is not None:
                self._inter_token_latencies_s.append(now - request.last_token_at)
                return
            self._prompt_tokens += len(request.valid.prompt)
            self._cached_tokens += request.cached_tokens
            if request.valid.max_tokens:
                self._ttfts_s.append(now - request.arrived_at)
        elif isinstance(event, Recall) and request.state is State.RUNNING:
            self._replica = request.replica
            self._preempted += event.cause == "preempted"
            self._resumed += event.cause in ("recovery", "lease revoked")

    def note_tokens(self, latencies_s: list[float], replica: int) -> None:
        """Count the delivery's `NextToken`s, given their inter-token latencies."""
        self.output_tokens += len(latencies_s)
        self._inter_token_latencies_s += latencies_s
        self._replica = replica

    def progress(self) -> Progress:
        return Progress(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            ttfts_s=self._ttfts_s,
            inter_token_latencies_s=self._inter_token_latencies_s,
            preempted=self._preempted,
            resumed=self._resumed,
            output_tokens=self.output_tokens,
            drafts=self._drafts,
            replica=self._replica,
            prefilled_tokens=self.prefilled_tokens,
        )


def arrival(request: Request, tenant: str) -> Arrived:
    valid, sampling = request.valid, request.valid.sampling
    return Arrived(
        request=request.id,
        label=valid.label,
        sample=valid.sample,
        samples=valid.samples,
        prompt_tokens=len(valid.prompt),
        max_tokens=valid.max_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        trace_headers=valid.trace_headers,
        tenant=tenant,
    )


def ending(request: Request, call: Call, now: float) -> Ended:
    """The request must have left `call.live`. A choice that a record had finished was never in it."""
    first_choice = request.id - request.valid.sample
    admitted = now if request.admitted_at is None else request.admitted_at
    first = now if request.first_token_at is None else request.first_token_at
    unfinished: Literal["error", "abort"] = (
        "abort" if isinstance(request.error, RequestAborted | None) else "error"
    )
    return Ended(
        arrived=arrival(request, call.tenant),
        reason=request.finish_reason or unfinished,
        cached_tokens=request.cached_tokens,
        output_tokens=len(request.tokens),
        queued_s=admitted - request.arrived_at,
        prefill_s=first - admitted,
        decode_s=now - first,
        replica=request.replica,
        is_last_choice=call.live.keys().isdisjoint(range(first_choice, first_choice + request.valid.samples)),
    )
