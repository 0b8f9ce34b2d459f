"""Within a core: the scheduler, the block pool and the GPU-step actor."""

import math

from ninelives.messages.base import CoreMessage, Record
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.requests import Hints
from ninelives.messages.steps import Plan, Row, StepResult

MIN_CHUNK = 8  # tokens; fewer would take as long, which is the time to read the weights

# The scheduler and the block pool


class PrefillBudget(Record, frozen=True):
    """The FLOPs that one step may still spend on prefill while decoding requests wait for it."""

    flops_left: float
    per_token: float
    per_context: float  # for each position before a token

    @property
    def is_spent(self) -> bool:
        return self.flops_left <= 0

    def take(self, start: int, end: int) -> tuple[int, "PrefillBudget"]:
        """Cut a chunk where the budget runs out. Return its end, and the budget left after it."""
        first, growth = self.per_token + self.per_context * start, self.per_context
        # A chunk of n tokens costs n * first + n * n * growth / 2.
        affordable = 2 * self.flops_left / (first + math.sqrt(first * first + 2 * growth * self.flops_left))
        count = min(end - start, max(MIN_CHUNK, math.ceil(affordable)))
        flops_left = self.flops_left - count * (first + count * growth / 2)
        return start + count, PrefillBudget(flops_left, self.per_token, growth)


class ExtendLease(Record, frozen=True):
    """Hold at least the pages for `end` tokens, and `slack` more, so that a row can run from `start`.

    The row ends earlier if window pages are too few for the whole chunk.
    """

    lease: int
    start: int
    end: int
    slack: int = 0
    drafts: int = 0  # granted from the budget and the pages that nobody else needs


class OpenLease(Record, frozen=True):
    """Open a lease, if the pool has room for the log as it stands."""

    lease: int
    key: PromptKey
    max_length: int
    max_cached: int  # a hit must stop here
    prompt_length: int = 0
    hints: Hints = Hints()
    request: int = 0


class Reserve(CoreMessage, frozen=True):
    """The scheduler asks for all that one step needs. The pool always answers with `Reserved`."""

    extensions: list[ExtendLease]
    new_leases: list[OpenLease]  # opened in order, and only if every extension is granted
    spare_tokens: int  # the step's token budget that is left for new leases, and then for drafts
    may_chunk: bool = True  # otherwise a new lease waits for a step that holds its whole log
    # The prefill budget left after the running requests. None if no request is decoding.
    prefill_budget: PrefillBudget | None = None
    promised_pages: int = 0  # that running prompts need after this step, and no new lease may count on


class Reserved(CoreMessage, frozen=True):
    rows: list[Row]  # the extensions that were granted, then the first rows of new leases
    short: bool  # some extension cannot be granted, even once the draining pages are back
    slots: dict[int, tuple[int, int]]  # for a new lease with recurrent state: `Opening`'s slot and snapshot
    # The first new lease that must wait, and the pages, if any, that it lacks beside the draining ones.
    refused: tuple[int, int] | None = None
    # If it is window pages that are lacking: the most tokens of one log that they hold. Otherwise 0.
    window_tokens: int = 0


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
    """This step is over: what it computed may be cached, and what drained for it may be lent again."""

    step: int
    commits: list[Commit]


class Release(CoreMessage, frozen=True):
    """The lease is no longer needed. An unknown one is legal."""

    lease: int
    last_step: int  # the lease drains until this step has retired
    evicts_pages: bool = False  # from the prefix index, as they are corrupt or are not to be shared
    spoilt_from: int | None = None  # those of its hit do, from this position on; see `RowResult`
    tail: tuple[int, ...] = ()  # the computed tokens after its last commit, if its request will come back


# The scheduler and the GPU-step actor


class Launch(CoreMessage, frozen=True):
    plan: Plan
    requests: list[int]  # the owner of each row


class Retired(CoreMessage, frozen=True):
    launch: Launch
    result: StepResult
