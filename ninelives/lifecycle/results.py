"""What a caller receives."""

from typing import Any, Literal

import msgspec

from ninelives.parsers.base import ToolCall as ToolCall


class Logprob(msgspec.Struct, frozen=True, gc=False):
    """A token and its log probability: the model's raw one, unless `logprobs_mode` says otherwise."""

    token_id: int
    piece: bytes  # may be part of a character
    logprob: float
    rank: int  # the likeliest token has rank 1
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


class Delta(msgspec.Struct, kw_only=True):
    """What one choice has added since its last delta. Deltas add up to the choice.

    A choice gives all its reasoning, then its text, then its tool calls one by one. Any text that the
    model wrote between or after the calls comes last, in the final delta. Harmony's messages come in the
    order in which the model wrote them, and that order holds only within each delta.
    """

    index: int  # of the choice: the prompt's index times n, plus the sample's
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = []
    token_ids: list[int] = []
    logprobs: list[Logprob] = []  # one for each token, if asked for
    prompt_logprobs: list[Logprob] = []  # from the prompt's second token on; all come before any output
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None  # set on the choice's last delta
    stop_reason: str | int | None = None  # the request's own stop string or token, if one ended it
    weight_version: str = ""  # of the weights that made it, which are the same for a whole call


class Choice(Delta, kw_only=True):
    """One whole answer to one prompt."""

    prompt_token_ids: list[int] = []  # the choices of one prompt share this list


class Usage(msgspec.Struct, frozen=True):
    """The tokens of a call, over all its choices."""

    prompt_tokens: int  # each prompt counts once, whatever n is
    completion_tokens: int
    cached_tokens: int  # among the prompt tokens: those that the prefix cache held
    reasoning_tokens: int = 0  # among the completion tokens


class Result(Choice, kw_only=True):
    """The first choice, with all the choices beside it."""

    choices: list[Choice]
    usage: Usage


class Timings(msgspec.Struct):
    """Where a call's time went, once it has ended. With several choices, the times are of the last to end."""

    queue_s: float = 0.0
    prefill_s: float = 0.0
    decode_s: float = 0.0
    paused_s: float = 0.0  # by a preemption or a fault, up to its next token; not part of the other three
    incidents: list[int] = []  # the ids of those that touched it


class OpenRequest(msgspec.Struct, frozen=True, kw_only=True):
    """A request that waits or runs. It holds no text but the client's own id for the call."""

    id: int
    call: int  # the id of its call's first request
    request_id: str
    tenant: str
    state: str
    replica: int | None  # None while it is queued
    prompt_tokens: int
    output_tokens: int
    age_s: float


class Rendered(msgspec.Struct, frozen=True):
    """A call that is ready to run: `generate(token_ids, **options)` gives the same answer."""

    token_ids: list[int]
    options: dict[str, Any]
