"""A row while the worker computes it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ninelives.gpu.worker.lease import Lease
from ninelives.kernels.draw import Ids
from ninelives.kernels.interface import Kernels, Span, T
from ninelives.messages.steps import Fault, RowResult, Score
from ninelives.models.interface import Batch


@dataclass(slots=True, eq=False)
class RowState:
    """The log's positions `start` to `end`, then the drafts. Its result takes shape here."""

    lease: Lease
    start: int
    end: int
    allowance: int = 0  # of drafts
    drafts: list[int] = field(default_factory=list)
    offset: int = 0  # position p lies in the batch's row p + offset
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    fault: Fault | None = None

    @property
    def computed(self) -> int:
        """The end of the positions that stand: the row's own, and the accepted drafts'."""
        return self.start if self.fault else self.end + max(len(self.tokens) - 1, 0)

    def saves_until(self, position: int) -> list[tuple[int, int]]:
        return [save for save in self.lease.saves if save[0] <= position]

    def span(self, end: int) -> Span:
        return Span(self.start, end, self.lease.pages.values, self.lease.slot, self.saves_until(end))

    def result(self) -> RowResult:
        if self.fault:
            return RowResult(fault=self.fault)
        return RowResult(
            tuple(self.tokens), tuple(self.scores), self.prompt_scores or None, drafted=len(self.drafts)
        )


def gather(rows: Sequence[RowState], kernels: Kernels[T]) -> Batch[T]:
    """Lay the rows end to end, and give each its `offset`."""
    tokens: list[int] = []
    positions: list[int] = []
    spans = []
    for row in rows:
        lease, end = row.lease, row.end + len(row.drafts)
        row.offset = len(tokens) - row.start
        tokens += lease.tokens[row.start : row.end] + row.drafts
        positions += range(row.start, end)
        spans.append(
            Span(row.start, end, lease.pages.values, lease.slot, is_tentative=True)
            if row.drafts
            else row.span(end)
        )
    return Batch(kernels.ids(as_ids(tokens)), as_ids(positions), spans)


def as_ids(values: Iterable[int]) -> Ids:
    return np.fromiter(values, np.int64)
