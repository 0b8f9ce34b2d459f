"""What the pool has lent to one request."""

from collections import deque
from dataclasses import dataclass

from ninelives.blocks.slots import LeaseSlots
from ninelives.blocks.windows import LeaseWindow
from ninelives.messages.prompt_key import PromptKey


@dataclass(slots=True)
class Lease:
    key: PromptKey  # of its log when it opened
    pages: list[int]
    peak_pages: int  # the most that it may hold
    committed_pages: int  # those at its start that are computed, and known to the cache
    digest: bytes  # of the last committed page
    slots: LeaseSlots | None  # None for a model with no recurrent state
    window: LeaseWindow | None  # None for a model with no pool of window pages
    pending: deque[bytes]  # the pages of its log that it has yet to commit, if pages alone make a hit
    request: int = 0
    cached_tokens: int = 0  # of its hit
    last_step: int = 0  # set on release
