"""The router's guess at what one replica's prefix cache holds: whatever was last sent there."""

from collections import OrderedDict
from itertools import takewhile

from ninelives.messages.requests import Job
from ninelives.specs.capacity import Capacity

MIN_BLOCK_TOKENS = 16


def block_tokens(capacity: Capacity) -> int:
    return max(capacity.page_size, MIN_BLOCK_TOKENS)


def prefix_keys(job: Job, size: int) -> list[int]:
    """One for each whole block of the log. A collision costs only a worse route, so a cheap hash will do."""
    key, tokens = hash(job.salt), job.tokens
    return [key := hash((key, tokens[end - size : end])) for end in range(size, len(tokens) + 1, size)]


class Affinity:
    """It records a prefix when a request is routed. The pool indexes one only once it is computed."""

    def __init__(self, capacity: Capacity) -> None:
        self._block_tokens = block_tokens(capacity)
        self._limit = capacity.num_pages * capacity.page_size // self._block_tokens
        self._keys: OrderedDict[int, None] = OrderedDict()  # the first is forgotten first
        self._epoch = 0

    def cached_tokens(self, keys: list[int], epoch: int) -> int:
        if epoch != self._epoch:
            return 0
        return self._block_tokens * sum(1 for _ in takewhile(self._keys.__contains__, keys))

    def note(self, keys: list[int], epoch: int) -> None:
        if epoch != self._epoch:  # the cache went with the old pool
            self._keys, self._epoch = OrderedDict(), epoch
        for key in reversed(keys):  # so that a prefix outlives what follows it
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._limit:
            self._keys.popitem(last=False)
