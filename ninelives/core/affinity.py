"""The router's guess at what one replica's prefix cache holds: whatever was last sent there."""

from collections import OrderedDict
from itertools import takewhile

from ninelives.specs.capacity import Capacity

MIN_BLOCK_TOKENS = 16


def block_tokens(capacity: Capacity) -> int:
    return max(capacity.page_size, MIN_BLOCK_TOKENS)


class Affinity:
    """It records a prefix when a request is routed. The pool indexes one only once it is computed.

    It takes `PromptKey.page_hashes`, since a collision costs only a worse route.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._block_tokens = block_tokens(capacity)
        self._limit = capacity.num_pages * capacity.page_size // self._block_tokens
        self._hashes: OrderedDict[int, None] = OrderedDict()  # the first is forgotten first
        self._epoch = 0

    def cached_tokens(self, hashes: list[int], epoch: int) -> int:
        if epoch != self._epoch:
            return 0
        return self._block_tokens * sum(1 for _ in takewhile(self._hashes.__contains__, hashes))

    def note(self, hashes: list[int], epoch: int) -> None:
        if epoch != self._epoch:  # the cache went with the old pool
            self._hashes, self._epoch = OrderedDict(), epoch
        for page_hash in reversed(hashes):  # so that a prefix outlives what follows it
            self._hashes[page_hash] = None
            self._hashes.move_to_end(page_hash)
        while len(self._hashes) > self._limit:
            self._hashes.popitem(last=False)
