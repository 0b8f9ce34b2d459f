"""What the actors and the worker say to one another.

Messages are frozen structs. They are encoded only on their way to and from a worker. A position is an
index into a request's token log, which is its prompt followed by its output.
"""

from typing import Literal

import msgspec


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A part of a message."""


class Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Whatever a mailbox or a worker's socket carries."""


class CoreMessage(Message, frozen=True):
    """A message within one core. It is dropped if its epoch has passed."""

    epoch: int


# What a request asks for, and what it gets


class Sampling(Record, frozen=True):
    """How to pick tokens. Every value was validated, and a token can always be picked."""

    seed: int = 0  # in [0, 2**64)
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off; otherwise below the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # counts prompt and output
    presence_penalty: float = 0.0  # counts output
    frequency_penalty: float = 0.0  # counts output
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] = ()  # empty allows all
    stop_token_ids: tuple[int, ...] = ()  # never picked before `min_tokens` tokens are out
    min_tokens: int = 0
    logprobs: int | None = None  # how many alternatives to report for each output token
    prompt_logprobs: int | None = None  # the same for each prompt token


class Score(Record, frozen=True):
    """The model's raw opinion of one position, before temperature, bias and penalties."""

    logprob: float  # of the token that stands there
    rank: int  # of that token; the likeliest has rank 1
    top_ids: list[int]  # likeliest first
    top_logprobs: list[float]


# Host to worker, and back


class Opening(Record, frozen=True):
    """All that a worker must know of a lease. It comes once, in the plan of the lease's first row."""

    lease: int
    tokens: tuple[int, ...]  # the log so far
    prompt_length: int
    sampling: Sampling
    score_from: int  # the first prompt position that still needs a score; `prompt_length` for none


class Row(Record, frozen=True):
    """Compute the positions `start` to `end` of a lease, `end` excluded.

    A lease's first row starts after its cached prefix, and each later one where the last ended. A row that
    reaches the end of the log samples a token. The worker appends that token to its own copy of the log,
    so the next row can be planned before the host has seen it.
    """

    lease: int
    start: int
    end: int
    new_pages: tuple[int, ...]  # extends the lease's page table; the first row's include the cached ones


class Plan(CoreMessage, frozen=True):
    """One step. The first plan of a new epoch makes the worker forget every lease."""

    step: int
    closings: list[int]  # leases to forget first; unknown ones are legal
    openings: list[Opening]
    rows: list[Row]


class RowResult(Record, frozen=True):
    token: int | None = None  # None unless the row reached the end of the log
    score: Score | None = None  # of `token`, if asked for
    prompt_scores: list[Score] | None = None  # of the wanted positions in (start, end]
    fault: Literal["non-finite logits", "no token to pick"] | None = None  # the lease's later rows repeat it


class StepResult(CoreMessage, frozen=True):
    step: int
    rows: list[RowResult]  # in the plan's order
