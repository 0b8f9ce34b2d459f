"""Makes a `ForwardBatch` of given rows, so that one kernel can be run without a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ninelives.kernels.batch import BatchShape, ForwardBatch, MediaRows
from ninelives.kernels.buffers import BatchBuffers, BatchLimits, NewLease, Save, row_table, shape_of
from ninelives.kernels.draw import SamplingRow
from ninelives.kernels.interface import Kernels


@dataclass(frozen=True, slots=True)
class Span:
    """The positions `start` to `end` of one lease. The last `drafts` of them follow its log."""

    start: int
    end: int
    pages: Sequence[int] = ()
    slot: int = -1
    saves: Sequence[tuple[int, int]] = ()  # positions, each with the slot that gets the state there
    drafts: int = 0
    tokens: Sequence[int] = ()  # the log and the drafts; zeros if empty
    prompt_length: int = 1
    sampling: SamplingRow = field(default_factory=SamplingRow)
    logprobs: int = -1


class Batches:
    """A batch lasts until the next is made."""

    def __init__(self, kernels: Kernels[Any], limits: BatchLimits) -> None:
        self.kernels = kernels
        self.buffers = BatchBuffers(kernels, limits)

    def make(self, spans: Sequence[Span], padded: BatchShape | None = None) -> ForwardBatch:
        """Return it prepared. It has the spans' own shape, unless a graph's is given."""
        buffers, leases, rows = self.buffers, [], []
        saves: list[Save] = []
        seats = range(buffers.limits.seats - 1, -1, -1)
        for index, (seat, span) in enumerate(zip(seats, spans, strict=False)):
            tokens, count = span.tokens or [0] * span.end, span.end - span.start
            self.kernels.write(buffers.leases.tokens[seat], np.array(tokens, np.int32))
            leases.append(
                NewLease(
                    seat, tokens[: span.end - span.drafts], span.prompt_length, span.start, span.sampling
                )
            )
            rows.append(
                (seat, count, span.drafts, span.start, span.end, span.slot, 1 + span.drafts, span.logprobs)
            )
            saves += ((index, *save) for save in span.saves)
        buffers.open(leases)
        buffers.add_pages([(seat, 0, span.pages) for seat, span in zip(seats, spans, strict=False)])
        table = row_table(rows)
        batch = buffers.fill(padded or shape_of(table), table, saves)
        self.kernels.prepare(batch)
        return batch


def with_spans(kernels: Kernels[Any], batch: ForwardBatch, visible_ends: Sequence[int]) -> ForwardBatch:
    """Give the batch as much of its media as attention reads."""
    ends = np.array(visible_ends, np.int32)
    places = np.flatnonzero(ends).astype(np.int32)
    return replace(batch, media=MediaRows(kernels.send(places), (), kernels.send(ends)))


def graph_shape(rows: int, drafts: int) -> BatchShape:
    """The shape of a graph in which every row has room for its drafts."""
    tokens = rows * (1 + drafts)
    return BatchShape(rows, tokens, tokens, 1 + drafts, drafts, is_decode=True, is_padded=True)
