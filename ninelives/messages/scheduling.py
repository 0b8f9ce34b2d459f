"""Within a core: the scheduler, the block pool and the GPU-step actor."""

from ninelives.messages.base import CoreMessage, Record
from ninelives.messages.requests import Hints
from ninelives.messages.steps import Plan, Row, RowResult

# The scheduler and the block pool


class Want(Record, frozen=True):
    """Hold at least the pages for `end` tokens, and `slack` more, so that a row can run from `start`."""

    lease: int
    start: int
    end: int
    slack: int = 0
    drafts: int = 0  # granted from the budget and the pages that nobody else needs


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
    spare_tokens: int  # what the step's budget leaves for the applications, and then for drafts
    may_chunk: bool = True  # otherwise an application waits for a step that holds its whole log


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
