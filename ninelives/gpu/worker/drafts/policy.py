"""Decides how many drafts pay for themselves.

A step of a few tokens costs what reading the weights does, and a step of many costs their arithmetic. In
units of one token's arithmetic, hypot(`step_cost_tokens`, tokens) fits both ends and the knee. The drafts are
taken, likeliest first, for as long as they raise the tokens expected for each unit. So a lone stream drafts
on long odds, and a full batch hardly at all. No clock is read, because all ranks must decide alike.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.batch import Ints

DRAFT_COST = 0.25  # beyond its token: its own logits, sampling and attention
FIRST_RATE = 0.9  # of acceptance, for a kind of draft that nobody has tried
PRIOR_TRIES = 2.0  # the weight of that rate in the worker's record, and of that record in a lease's
LEASE_MEMORY, WORKER_MEMORY = 0.9, 0.99  # what is left of a record after one more try
IDLE_MEMORY = 0.98  # and after a step without one
NO_DRAFT = -1

_Flags = NDArray[np.bool_]


class DraftPolicy:
    """A drafter sorts its drafts into kinds, and each kind has a record of hits and tries.

    An *offer* is [rows, drafts]: the kind of each draft that a row could verify, and after those NO_DRAFT.
    """

    def __init__(self, step_cost_tokens: int, seats: int, kinds: int) -> None:
        self._step_cost_tokens = step_cost_tokens
        self._worker = np.zeros((2, kinds))
        self._leases = np.zeros((2, seats, kinds))
        self._opened_at = np.zeros(seats, np.int64)

    def open(self, number: int, seats: Sequence[int]) -> None:
        self._leases[:, seats], self._opened_at[seats] = 0, number

    def is_same_lease(self, number: int, seats: Ints) -> _Flags:
        """Whether each seat still has the lease that it had at that launch."""
        return self._opened_at[seats] <= number

    def has_room(self, tokens: int) -> bool:
        """Whether even a certain draft would pay in a step of so many tokens."""
        return bool((tokens + 1) / (self._cost(tokens + 1) + DRAFT_COST) > tokens / self._cost(tokens))

    def choose(self, tokens: int, seats: Ints, offer: Ints, head_share: float = 0.0) -> Ints:
        """Return how many drafts each row should verify.

        `head_share` is the cost of a pass that makes drafts, as a share of the model's own.
        """
        prior = _rate(self._worker, FIRST_RATE)[offer]
        rates = _rate(self._leases[:, seats[:, None], offer], prior)
        probs = (rates * (offer != NO_DRAFT)).cumprod(1).ravel()  # a draft needs all those before it
        order = (-probs).argsort(kind="stable")[: np.count_nonzero(probs)]
        rows, depths = np.divmod(order, offer.shape[1])
        counts = np.arange(1, len(order) + 1)
        cost = self._cost(tokens + counts) + DRAFT_COST * counts
        if head_share:
            passes = (depths[:, None] == np.arange(offer.shape[1])).cumsum(0)  # the rows of each, so far
            cost += head_share * (self._cost(passes) * (passes > 0)).sum(1)
        yields = np.append(tokens / self._cost(tokens), (tokens + probs[order].cumsum()) / cost)
        return np.bincount(rows[: yields.argmax()], minlength=len(seats)).astype(np.int32)

    def record(self, seats: Ints, offer: Ints, is_hit: _Flags) -> None:
        """Record the offered drafts of each row, up to its first miss."""
        is_open = offer != NO_DRAFT
        is_open[:, 1:] &= is_hit[:, :-1].cumprod(1, np.bool_)
        for depth in np.flatnonzero(is_open.any(0)).tolist():
            tried = is_open[:, depth]
            places = (slice(None), seats[tried], offer[tried, depth])
            self._leases[places] = LEASE_MEMORY * self._leases[places] + 1
            self._leases[(0, *places[1:])] -= ~is_hit[tried, depth]
        # The worker's record takes a step's tries as if its hits were spread evenly among them.
        tries, hits = (
            np.bincount(offer[is_open], own, self._worker.shape[1]) for own in (None, is_hit[is_open])
        )
        left = WORKER_MEMORY**tries
        per_try = [hits, tries] / np.maximum(tries, 1)
        self._worker = left * self._worker + per_try * (1 - left) / (1 - WORKER_MEMORY)

    def decay(self, seats: Ints) -> None:
        """Let old records wear off, so that a drafter that learns only by trying tries again."""
        self._worker *= IDLE_MEMORY
        self._leases[:, seats] *= IDLE_MEMORY

    def _cost(self, tokens: int | NDArray[np.int64]) -> NDArray[np.float64]:
        return np.hypot(self._step_cost_tokens, tokens)


def _rate(record: NDArray[np.float64], prior: NDArray[np.float64] | float) -> NDArray[np.float64]:
    hits, tries = record[:1], record[1:]
    return ((hits + PRIOR_TRIES * prior) / (tries + PRIOR_TRIES)).squeeze(0)
