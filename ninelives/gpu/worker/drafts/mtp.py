"""Drafts from the checkpoint's own head.

An entry pairs a token with the hidden state before it, and lies at the token's position, so a cached page
depends on its prefix alone. The one hidden state that a lease's next entry needs is kept beside its
recurrent state, slot for slot, and is saved and restored with it. The head samples with the request's own
noise, so it tends to pick what the model will, at any temperature.
"""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Generic

import numpy as np

from ninelives.gpu.worker.drafts.interface import Column
from ninelives.gpu.worker.drafts.pace import Pace
from ninelives.gpu.worker.setup import LoadedModel
from ninelives.gpu.worker.work import RowState, as_ids
from ninelives.kernels.interface import Span, T
from ninelives.models.interface import Batch, DraftHead
from ninelives.specs.worker import WorkerSpec

HEAD_SHARE = 0.1  # one layer and the output matrix, as a share of the model's cost
_KIND = 0  # `Pace` keeps a record for each kind of draft, and the head makes only one kind


class MtpDrafter(Generic[T]):
    def __init__(self, spec: WorkerSpec, loaded: LoadedModel[T], head: DraftHead[T], pace: Pace) -> None:
        self._loaded = loaded
        self._head = head
        self._pace = pace
        self._blank = spec.num_slots  # `_last` has a hidden state for each slot, and this row of zeros
        with loaded.kernels.guard():
            self._last = loaded.kernels.upload(
                np.zeros((spec.num_slots + 1, spec.model.hidden_size), np.float32)
            )

    def initialise(self, sources: Mapping[int, int]) -> None:
        kernels, rows = (
            self._loaded.kernels,
            as_ids(self._blank if one < 0 else one for one in sources.values()),
        )
        kernels.put(self._last, as_ids(sources), kernels.take(self._last, rows))

    def propose(self, rows: Sequence[RowState]) -> list[Column[T]]:
        kernels, drafting, columns = self._loaded.kernels, self._choose(rows), list[Column[T]]()
        if not drafting:
            return columns
        tokens = kernels.ids(as_ids(row.lease.tokens[-1] for row in drafting))
        hidden = kernels.take(self._last, as_ids(row.lease.slot for row in drafting))
        for ahead in range(len(drafting[0].drafts)):
            if len(drafting[-1].drafts) <= ahead:
                drafting = [row for row in drafting if len(row.drafts) > ahead]
                tokens, hidden = (kernels.take(both, np.arange(len(drafting))) for both in (tokens, hidden))
            spans = [Span(row.start + ahead, row.end + ahead, row.lease.pages.values) for row in drafting]
            batch = Batch(tokens, as_ids(span.start for span in spans), spans)
            hidden = self._head.predict(batch, hidden, self._loaded.pools)
            draws = [row.lease.draw(ahead) for row in drafting]
            tokens = kernels.sample(self._loaded.model.logits(hidden), draws)
            columns.append(Column(drafting, tokens))
        return columns

    def learn(self, rows: Sequence[RowState], batch: Batch[T], hidden: T) -> None:
        """Write the step's entries from the model's own states, over those made from guesses."""
        kernels = self._loaded.kernels
        previous = kernels.take(hidden, np.maximum(np.arange(len(batch.positions)) - 1, 0))
        carried = kernels.take(self._last, as_ids(row.lease.slot for row in rows))
        kernels.put(previous, as_ids(row.offset + row.start for row in rows), carried)
        self._head.remember(batch, previous, self._loaded.pools)
        kept = {
            slot: row.offset + position - 1
            for row in rows
            if not row.fault
            for position, slot in (*row.saves_until(row.computed), (row.computed, row.lease.slot))
        }
        if kept:
            kernels.put(self._last, as_ids(kept), kernels.take(hidden, as_ids(kept.values())))
        for row in rows:
            self._pace.judge(row, repeat(_KIND), row.drafts)

    def _choose(self, rows: Sequence[RowState]) -> list[RowState]:
        """Give the rows their placeholders, and return those that have some, the longest first."""
        allowed = [row for row in rows if row.allowance and row.lease.may_draft]
        counts = self._pace.choose(rows, {row: repeat(_KIND, row.allowance) for row in allowed}, HEAD_SHARE)
        for row in allowed:
            row.drafts = [0] * counts[row]
        if idle := [row.lease for row in allowed if not row.drafts]:
            self._pace.fade(idle, _KIND)
        return sorted((row for row in allowed if row.drafts), key=lambda row: -len(row.drafts))
