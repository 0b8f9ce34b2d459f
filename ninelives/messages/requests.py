"""Between the requests and a core."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from ninelives.messages.adapters import Factors
from ninelives.messages.base import Message, Record
from ninelives.messages.media import Pixels
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.steps import RowResult, Sampling

# Requests to a core


class Hints(Record, frozen=True):
    """Where later prompts are expected to leave this one, so that state is worth saving. 0 is unknown."""

    anchor: int = 0  # the conversation's next turn
    preamble: int = 0  # other conversations with the same system prompt


class Job(Record, frozen=True):
    """A request as it stands now: all that a core needs to carry on with it."""

    request: int  # ids rise with arrival
    priority: int
    key: PromptKey  # its tokens are the log
    prompt_length: int
    max_length: int  # of the log
    score_from: int  # the first prompt position that still needs a score; `prompt_length` for none
    sampling: Sampling
    hints: Hints = Hints()
    replica: int | None = None  # the one that the client asked for
    session: str = ""  # requests that share one prefer the same replica
    tenant: str = ""
    call: int = 0  # the id of the call's first request
    pair_start: int = 0  # as in `Opening`
    pixels: Pixels = msgspec.field(default_factory=dict)  # of the key's media
    factors: tuple[Factors, ...] = ()  # of the key's adapter, which all its jobs share


class Submit(Message, frozen=True):
    """Queue these requests, which are new or were recalled."""

    jobs: list[Job]


class Withdraw(Message, frozen=True):
    """Forget these requests and release their leases. Unknown ones are legal."""

    requests: list[int]
    will_return: bool = False  # so all that they have computed is worth keeping
    is_excused: bool = False  # an operator or an update ended them, so a suspect among them has not fled


class Stalled(Message, frozen=True):
    """The core's watchdog ran out."""


class TakeoverOverdue(Message, frozen=True):
    """A core is still not serving, so the router should look at its requests again."""


class GateMoved(Message, frozen=True):
    """Other requests than before may run."""


class ClearCache(Message, frozen=True):
    """Forget all that was computed. The running requests compute it again."""


# A core to requests


class Admission(Record, frozen=True):
    """The request holds a lease, and its first row is on its way."""

    request: int
    cached_tokens: int
    replica: int = 0


class Output(Record, frozen=True):
    """A retired row that is more than a `NextToken`, or the first of its lease to have a token."""

    request: int
    end: int  # where the row truly ended, which is the position of its first token
    result: RowResult


class Recall(Record, frozen=True):
    """The core has dropped the request and its lease. It must submit itself again, from its log."""

    request: int
    cause: Literal["preempted", "lease revoked", "cache spoilt", "recovery", "solo replay passed", "paused"]
    detail: str = ""


class PoisonDetected(Record, frozen=True):
    """The request crashes the core. It is quarantined if that is `confirmed`, and else may be retried."""

    request: int
    confirmed: bool
    is_duplicate: bool = False  # of a known poison request, so that this one cost no crash
    replica: int = 0  # that it crashed, perhaps before it heard of its admission there


class Refusal(Record, frozen=True):
    """No replica may run the request, though it has not been found at fault."""

    request: int
    reason: str
    replica: int  # that gave up


RequestEvent = Admission | Output | Recall | PoisonDetected | Refusal

NextToken = tuple[int, int, int]
"""A request, a position and the token there. That is all that most decode rows give."""


class Deliver(Message, frozen=True):
    events: list[RequestEvent]
    tokens: Sequence[NextToken] = ()  # they come before the events


class CoreFailed(Message, frozen=True):
    """To the router: one replica has given up."""

    replica: int
    reason: str
    at_start: bool


class SuspectLeft(Message, frozen=True):
    """A request that may have crashed a worker was withdrawn before it could be replayed alone."""

    tenant: str
    was_alone: bool  # no other tenant had a request in the steps of the crash


class StrikesRevoked(Message, frozen=True):
    """A replica's machine was at fault, so these strikes do not count against their tenants."""

    tenants: list[str]  # one for each


class GaveUp(Message, frozen=True):
    """The engine has ended, or was closed. Every open request fails for this reason."""

    reason: str
