"""Messages to the recorder, which keeps the metrics and the log."""

import time
from itertools import count
from typing import Literal

import msgspec

from ninelives.messages.base import Message

MAX_NAMED_REQUESTS = 256
CAUSES = (
    "worker killed", "worker crashed", "worker hung", "worker failed to start", "spare lost", "out of memory",
    "core raised", "core stalled", "replica gave up", "lease revoked", "cache spoilt",
    "request failed", "request quarantined", "request turned away",
)  # fmt: skip

_INCIDENT_IDS = count(1)


class Progress(Message, frozen=True):
    """What one delivery changed."""

    prompt_tokens: int
    cached_tokens: int
    ttfts_s: list[float]
    inter_token_latencies_s: list[float]
    preempted: int
    resumed: int
    output_tokens: int
    drafts: list[tuple[int, int]]  # for each row that verified some: how many, and how many it accepted
    replica: int = 0
    prefilled_tokens: int = 0  # prompt tokens, as their chunks are computed


class SpansEncoded(Message, frozen=True):
    """What one plan did for pictures."""

    replica: int
    encoded: int
    cache_hits: int


class Arrived(Message, frozen=True):
    """One choice of one prompt. The choices of a prompt have consecutive numbers."""

    request: int
    label: str  # the client's own id for the call
    sample: int
    samples: int
    prompt_tokens: int
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    trace_headers: tuple[tuple[str, str], ...]
    tenant: str = ""


class Ended(Message, frozen=True):
    arrived: Arrived
    reason: Literal["stop", "length", "abort", "error"]
    cached_tokens: int
    output_tokens: int
    queued_s: float
    prefill_s: float
    decode_s: float
    replica: int = 0
    is_last_choice: bool = True  # no other choice of its prompt is still open


class Interrupted(Message, frozen=True):
    """To the request supervisor, as an incident begins: all the requests that it pauses."""

    incident: int
    requests: list[int]


class Incident(Message, frozen=True, array_like=False, tag=False):
    """One fault, sent once it is over. It never holds a user's text or tokens."""

    cause: str
    detail: str
    requests: list[int]  # the first that it touched
    recovery_s: float | None = 0.0  # None while the engine has not recovered
    unix_time: float = msgspec.field(default_factory=time.time)
    replica: int = 0
    requests_touched: int = 0  # all of them
    id: int = msgspec.field(default_factory=_INCIDENT_IDS.__next__)  # as a call's log line names it

    def __post_init__(self) -> None:
        """A fault under a full queue touches thousands of requests, and every status repeats it."""
        msgspec.structs.force_setattr(self, "requests_touched", self.requests_touched or len(self.requests))
        msgspec.structs.force_setattr(self, "requests", self.requests[:MAX_NAMED_REQUESTS])
