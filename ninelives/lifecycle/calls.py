"""What is known of a call beside its requests' logs: whose it is, and where its time went."""

from dataclasses import dataclass, field

from ninelives.lifecycle.request import Request
from ninelives.lifecycle.results import Timings
from ninelives.lifecycle.states import State
from ninelives.messages.requests import Admission, Output, Recall, RequestEvent

MAX_INCIDENTS = 16  # that a call names


@dataclass(eq=False, slots=True)
class Call:
    id: int  # its first request's
    tenant: str
    live: dict[int, Request]
    timings: Timings = field(default_factory=Timings)
    has_begun: bool = False

    @property
    def is_bound(self) -> bool:
        """Whether it must end on the weights that it has. Any other may still be given new ones."""
        return self.has_begun or any(request.is_bound for request in self.live.values())

    def note_incident(self, incident: int) -> None:
        incidents = self.timings.incidents
        if incident not in incidents and len(incidents) < MAX_INCIDENTS:
            incidents.append(incident)


@dataclass(slots=True)
class RequestProgress:
    """One open request's place in its call, its prefill and its pauses."""

    call: Call
    prefilled: int = 0  # the position that its prefill has reached
    paused_at: float | None = None
    paused_in_prefill_s: float = 0.0
    paused_in_decode_s: float = 0.0

    def note(self, request: Request, event: RequestEvent, now: float) -> int:
        """Call it before the request handles the event. Returns how many prompt tokens were computed."""
        is_decoding = request.first_token_at is not None
        if isinstance(event, Recall) and request.state is State.RUNNING and self.paused_at is None:
            self.paused_at = request.last_token_at if is_decoding else now  # a hang is noticed late
        elif isinstance(event, Admission):
            self.call.has_begun, self.prefilled = True, event.cached_tokens
            if not is_decoding:
                self.resume(request, now)
        elif isinstance(event, Output):
            if event.result.tokens:
                self.resume(request, now)
            if not is_decoding:
                before, self.prefilled = self.prefilled, event.end
                return max(0, event.end - before)
        return 0

    def resume(self, request: Request, now: float) -> None:
        if self.paused_at is None:
            return
        if request.first_token_at is None:
            self.paused_in_prefill_s += now - self.paused_at
        else:
            self.paused_in_decode_s += now - self.paused_at
        self.paused_at = None
