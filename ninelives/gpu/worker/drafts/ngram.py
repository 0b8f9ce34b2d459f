"""Drafts by lookup: whatever followed when the log last ended as it does now.

The device looks at the end of each step, so the next one's drafts are in place before the host has seen a
token. The host goes by the last match that it knows of, which on a GPU is a step old.
"""

from collections.abc import Mapping, Sequence
from typing import Generic

import numpy as np

from ninelives.gpu.worker.drafts.policy import NO_DRAFT, DraftPolicy
from ninelives.kernels.batch import ForwardBatch, Ints, StepOutputs
from ninelives.kernels.buffers import COUNT, DRAFTS, PICKS, SEAT
from ninelives.kernels.interface import Kernels, T
from ninelives.specs.speculation import Speculation
from ninelives.specs.worker import WorkerSpec


class NgramDrafter(Generic[T]):
    """A draft's kind is the length of the match before it. A guess is free, so all of them are recorded."""

    def __init__(self, spec: WorkerSpec, speculation: Speculation, kernels: Kernels[T]) -> None:
        seats = spec.device.max_leases
        self._shortest, self._longest = speculation.shortest_match, speculation.longest_match
        self._kernels = kernels
        self._policy = DraftPolicy(spec.device.step_cost_tokens, seats, 1 + self._longest)
        self._depths = np.arange(speculation.drafts, dtype=np.int32)
        self._matches = np.zeros(seats, np.int32)  # as of the last step that was learned from
        self._guesses = np.zeros((seats, speculation.drafts), np.int32)

    def open(self, number: int, seats: Sequence[int], sources: Mapping[int, int]) -> None:
        self._policy.open(number, seats)
        self._matches[seats] = 0

    def choose(self, table: Ints) -> tuple[Ints, Ints | None]:
        seats, tokens = table[SEAT], int(table[COUNT].sum())
        allowed = table[DRAFTS] * (self._matches[seats] > 0)
        if not (allowed.any() and self._policy.has_room(tokens)):
            return np.zeros_like(allowed), None
        kinds = np.minimum(self._matches[seats, None] + self._depths, self._longest)
        offer = np.where(self._depths < allowed[:, None], kinds, NO_DRAFT)
        return self._policy.choose(tokens, seats, offer), offer

    def learn(self, number: int, table: Ints, offer: Ints | None, outputs: StepOutputs) -> None:
        rows = np.flatnonzero(self._policy.is_same_lease(number, table[SEAT]))
        seats = table[SEAT, rows]
        if offer is not None:
            picks = (table[PICKS].cumsum() - table[PICKS])[rows, None] + self._depths
            is_seen = self._depths < outputs.num_sampled[rows, None]
            is_hit = outputs.sampled.take(picks, mode="clip") == self._guesses[seats]
            self._policy.record(seats, np.where(is_seen, offer[rows], NO_DRAFT), is_hit)
        self._matches[seats] = outputs.matches[rows]
        self._guesses[seats] = outputs.guesses.reshape(-1, len(self._depths))[rows]

    def propose(self, batch: ForwardBatch) -> None:
        """The step before has done it."""

    def observe(self, batch: ForwardBatch, hidden: T) -> None:
        self._kernels.match_ngrams(batch, self._shortest, self._longest)
