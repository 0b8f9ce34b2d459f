"""Decides how many drafts pay for themselves.

A step costs a fixed amount, for reading the weights, plus one unit a token. A draft pays if its chance of
being accepted, for each unit that it costs, beats the tokens a unit that the step yields without it. So a
lone stream drafts on long odds, and a full batch only on near certainty. No clock is read, because the
ranks of a group must decide alike.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.work import Work

HOPE = 0.9  # the chance of a kind of draft that nobody has tried
PRIOR_TRIES = 2.0  # the weight of that hope in the worker's record, and of that record in a lease's
LEASE_MEMORY, WORKER_MEMORY = 0.9, 0.99  # what is left of a record after one more try
FADING = 0.98  # and after a step without one


@dataclass(slots=True)
class _Record:
    hits: float = 0.0
    tries: float = 0.0

    def chance(self, prior: float) -> float:
        return (self.hits + PRIOR_TRIES * prior) / (self.tries + PRIOR_TRIES)

    def update(self, memory: float, hits: int, tries: int) -> None:
        self.hits, self.tries = memory * self.hits + hits, memory * self.tries + tries


class Pace:
    """A drafter sorts its drafts into kinds, and each kind has a record of its own."""

    def __init__(self, step_cost_tokens: int) -> None:
        self.step_cost_tokens = step_cost_tokens
        self._worker: defaultdict[int, _Record] = defaultdict(_Record)
        self._leases: WeakKeyDictionary[Lease, defaultdict[int, _Record]] = WeakKeyDictionary()

    def plain_yield(self, rows: Sequence[Work]) -> float:
        tokens = sum(row.end - row.start for row in rows)
        return tokens / (self.step_cost_tokens + tokens)

    def count(self, lease: Lease, kinds: Iterable[int], least_chance: float) -> int:
        """How many of these drafts, in a row, are all accepted with at least that chance."""
        records, chance, count = self._records(lease), 1.0, 0
        for kind in kinds:
            chance *= records[kind].chance(self._worker[kind].chance(HOPE))
            if chance < least_chance:
                break
            count += 1
        return count

    def judge(self, row: Work, kinds: Iterable[int], guesses: Sequence[int]) -> None:
        """Record the guesses against the row's tokens, up to the first miss."""
        records = self._records(row.lease)
        for kind, guess, token in zip(kinds, guesses, row.tokens, strict=False):
            records[kind].update(LEASE_MEMORY, guess == token, 1)
            self._worker[kind].update(WORKER_MEMORY, guess == token, 1)
            if guess != token:
                return

    def fade(self, leases: Iterable[Lease], kind: int) -> None:
        """For a drafter that learns only by trying: an old verdict wears off, and it tries again."""
        for record in (self._worker[kind], *(self._records(lease)[kind] for lease in leases)):
            record.update(FADING, 0, 0)

    def _records(self, lease: Lease) -> defaultdict[int, _Record]:
        if lease not in self._leases:
            self._leases[lease] = defaultdict(_Record)
        return self._leases[lease]
