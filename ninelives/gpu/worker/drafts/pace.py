"""Decides how many drafts pay for themselves.

A step of a few tokens costs what reading the weights does, and a step of many costs their arithmetic. In
units of one token's arithmetic, hypot(`step_cost_tokens`, tokens) fits both ends and the knee. The drafts are
taken, likeliest first, for as long as they raise the tokens expected for each unit. So a lone stream drafts
on long odds, and a full batch hardly at all. No clock is read, because all ranks must decide alike.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.work import RowState

DRAFT_COST = 0.25  # beyond its token: its own logits, draw and attention
FIRST_CHANCE = 0.9  # of a kind of draft that nobody has tried
PRIOR_TRIES = 2.0  # the weight of that chance in the worker's record, and of that record in a lease's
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
        self._step_cost_tokens = step_cost_tokens
        self._worker: defaultdict[int, _Record] = defaultdict(_Record)
        self._leases: WeakKeyDictionary[Lease, defaultdict[int, _Record]] = WeakKeyDictionary()

    def has_room(self, rows: Sequence[RowState]) -> bool:
        """Whether even a certain draft would pay in this step."""
        tokens = sum(row.end - row.start for row in rows)
        return (tokens + 1) / (self._cost(tokens + 1) + DRAFT_COST) > tokens / self._cost(tokens)

    def choose(
        self, rows: Sequence[RowState], offers: Mapping[RowState, Iterable[int]], head_share: float = 0.0
    ) -> Counter[RowState]:
        """Return how many drafts each row should verify. `offers` has the kind of each that it could.

        `head_share` is the cost of a pass that makes drafts, as a share of the model's own.
        """
        drafts = [draft for row, kinds in offers.items() for draft in self._chances(row, kinds)]
        drafts.sort(key=lambda draft: -draft[0])
        tokens = sum(row.end - row.start for row in rows)
        expected, extra, passes = float(tokens), 0.0, Counter[int]()
        best, best_count = tokens / self._cost(tokens), 0
        for count, (chance, depth, _) in enumerate(drafts, 1):
            passes[depth] += 1
            expected += chance
            extra += DRAFT_COST + head_share * (self._cost(passes[depth]) - self._cost(passes[depth] - 1))
            if (rate := expected / (self._cost(tokens + count) + extra)) > best:
                best, best_count = rate, count
        return Counter(row for _, _, row in drafts[:best_count])

    def judge(self, row: RowState, kinds: Iterable[int], guesses: Sequence[int]) -> None:
        """Record the guesses against the row's tokens, up to the first miss."""
        records = self._records(row.lease)
        for kind, guess, token in zip(kinds, guesses, row.tokens, strict=False):
            records[kind].update(LEASE_MEMORY, guess == token, 1)
            self._worker[kind].update(WORKER_MEMORY, guess == token, 1)
            if guess != token:
                return

    def fade(self, leases: Iterable[Lease], kind: int) -> None:
        """For a drafter that learns only by trying: an old record wears off, and it tries again."""
        for record in (self._worker[kind], *(self._records(lease)[kind] for lease in leases)):
            record.update(FADING, 0, 0)

    def _cost(self, tokens: int) -> float:
        return math.hypot(self._step_cost_tokens, tokens) if tokens else 0.0

    def _chances(self, row: RowState, kinds: Iterable[int]) -> Iterator[tuple[float, int, RowState]]:
        """A draft is accepted only if all before it are."""
        records, chance = self._records(row.lease), 1.0
        for depth, kind in enumerate(kinds):
            chance *= records[kind].chance(self._worker[kind].chance(FIRST_CHANCE))
            yield chance, depth, row

    def _records(self, lease: Lease) -> defaultdict[int, _Record]:
        if lease not in self._leases:
            self._leases[lease] = defaultdict(_Record)
        return self._leases[lease]
