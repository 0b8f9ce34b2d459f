"""What the actors and the worker say to one another.

Messages are frozen structs. They are encoded only on their way to and from a worker. A position is an
index into a request's token log, which is its prompt followed by its output.
"""

import time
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
    slot: int = -1  # holds the lease's live recurrent state; -1 for a model with none
    # A slot with the state after exactly the first row's `start` tokens, copied into `slot` before that row.
    # -1 zeroes `slot`, and the row starts at 0. All of a plan's copies read before any slot is written.
    checkpoint: int = -1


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
    # (position, slot) pairs, rising, with start < position <= end. The slot gets the state after `position`
    # tokens.
    saves: tuple[tuple[int, int], ...] = ()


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


class OutOfMemory(CoreMessage, frozen=True):
    """A step ran out of memory. The worker lives, and ignores the rest of the epoch."""


class Load(Message, frozen=True):
    spec: bytes  # an encoded WorkerSpec


class Starting(Message, frozen=True):
    """The heartbeat of a worker that is importing, compiling or loading."""

    done_bytes: int
    total_bytes: int


class Loaded(Message, frozen=True):
    canary: list[float]  # logprobs of a fixed input, which every later worker must repeat


class Dying(Message, frozen=True):
    """A worker's last words."""

    reason: str


ToWorker = Load | Plan
FromWorker = Starting | Loaded | StepResult | OutOfMemory | Dying


# The keeper of the workers to its core


class Exited(Message, frozen=True):
    code: int  # negative for a signal


class WorkerReady(Message, frozen=True):
    pass


class WorkerLost(Message, frozen=True):
    cause: Literal["worker killed", "worker crashed", "worker hung", "worker failed to start"]
    detail: str


# Requests to a core


class Hints(Record, frozen=True):
    """Where later prompts are expected to leave this one, so that state is worth saving. 0 is unknown."""

    anchor: int = 0  # the conversation's next turn
    preamble: int = 0  # other conversations with the same system prompt


class Job(Record, frozen=True):
    """A request as it stands now: all that a core needs to carry on with it."""

    request: int  # ids rise with arrival
    priority: int
    tokens: tuple[int, ...]
    prompt_length: int
    max_length: int  # of the log
    score_from: int
    sampling: Sampling
    salt: str
    hints: Hints = Hints()


class Submit(Message, frozen=True):
    jobs: list[Job]


class Withdraw(Message, frozen=True):
    """Forget these requests and release their leases. Unknown ones are legal."""

    requests: list[int]


class Stalled(Message, frozen=True):
    """The core's watchdog ran out."""


# A core to requests


class Admission(Record, frozen=True):
    request: int
    cached_tokens: int


class Output(Record, frozen=True):
    request: int
    end: int  # the row's end, which is the position of its token
    result: RowResult


class Recall(Record, frozen=True):
    """The core has dropped the request and its lease. It must submit itself again, from its log."""

    request: int
    cause: Literal["preempted", "lease revoked", "recovery", "probe passed"]
    detail: str = ""


class Conviction(Record, frozen=True):
    """The request crashes the core. Unless that is `proven`, it is only turned away for now."""

    request: int
    proven: bool
    is_repeat: bool = False  # of a request convicted before, so that this one cost no crash


RequestEvent = Admission | Output | Recall | Conviction


class Deliver(Message, frozen=True):
    events: list[RequestEvent]


class GaveUp(Message, frozen=True):
    reason: str


# The scheduler and the block pool


class Want(Record, frozen=True):
    """Hold at least the pages for `end` tokens, so that a row can run from `start`."""

    lease: int
    start: int
    end: int


class Application(Record, frozen=True):
    """Open a lease, if the pool has room for the log as it stands."""

    lease: int
    tokens: tuple[int, ...]
    max_length: int
    max_cached: int  # a hit must stop here
    salt: str
    prompt_length: int = 0
    hints: Hints = Hints()


class Reserve(CoreMessage, frozen=True):
    wants: list[Want]
    applications: list[Application]  # in order, and only if every want is met
    spare_tokens: int  # what the step's budget leaves for the applications


class Reserved(CoreMessage, frozen=True):
    rows: list[Row]  # the wants that were met, then the first rows of new leases
    short: bool  # some want cannot be met, even once the draining pages are back
    slots: dict[int, tuple[int, int]]  # for a new lease with recurrent state: `Opening`'s slot and checkpoint


class Revoked(CoreMessage, frozen=True):
    """The pool refused an illegal operation on this lease, and changed nothing."""

    lease: int
    reason: str


class Commit(Record, frozen=True):
    """Whole pages of computed tokens, following the lease's last commit or its hit."""

    lease: int
    start: int
    tokens: list[int]


class Retire(CoreMessage, frozen=True):
    step: int
    commits: list[Commit]


class Release(CoreMessage, frozen=True):
    lease: int
    last_step: int  # the lease drains until this step has retired
    spoiled: bool = False  # its pages leave the prefix index


# The scheduler and the GPU-step actor


class Launch(CoreMessage, frozen=True):
    plan: Plan
    requests: list[int]  # the owner of each row


class Retired(CoreMessage, frozen=True):
    launch: Launch
    results: list[RowResult]


# To whoever keeps the metrics and the log


class Progress(Message, frozen=True):
    """What one delivery changed."""

    prompt_tokens: int
    cached_tokens: int
    first_token_waits_s: list[float]
    token_gaps_s: list[float]
    preempted: int
    resumed: int


class Ended(Message, frozen=True):
    reason: Literal["stop", "length", "abort", "error"]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    max_tokens: int
    queued_s: float
    prefill_s: float
    decode_s: float


class Incident(Message, frozen=True, array_like=False, tag=False):
    """One fault, sent once it is over. It never holds a user's text or tokens."""

    cause: str
    detail: str
    requests: list[int]  # those it touched
    recovery_s: float | None = 0.0  # None while the engine has not recovered
    unix_time: float = msgspec.field(default_factory=time.time)
