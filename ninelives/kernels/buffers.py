"""Owns the arrays behind every `ForwardBatch`, and writes to them what has changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from ninelives.kernels import draw
from ninelives.kernels.batch import (
    Array,
    BatchShape,
    ForwardBatch,
    Ints,
    LeaseArrays,
    Scores,
    StepInputs,
    StepOutputs,
)
from ninelives.kernels.draw import Mask, SamplingRow
from ninelives.kernels.interface import Arrays
from ninelives.specs.rounding import cdiv

MAX_KEPT_SHAPES = 64  # beside those of graphs; a recording on the CPU lasts as long as its batch
_ALIGNMENT = 4  # values; Triton compiles a kernel anew for a pointer that is no multiple of 16 bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchLimits:
    seats: int
    tokens: int  # in a step
    length: int  # positions stay below this
    page_size: int
    vocab_size: int
    drafts: int = 0  # in a row
    logprobs: int = 0
    has_saves: bool = False
    has_window_table: bool = False  # otherwise the groups with a window use the page table
    has_rope_axes: bool = False

    @property
    def picks(self) -> int:
        return min(self.tokens, self.seats * (1 + self.drafts))


class NewLease(NamedTuple):
    seat: int
    tokens: Sequence[int]
    prompt_length: int
    computed: int
    sampling: SamplingRow


# The fields of a row, as `StepInputs` has them. Its count and its picks include its drafts.
SEAT, COUNT, DRAFTS, START, REACH, SLOT, PICKS, LOGPROBS = range(8)
BatchRow = tuple[int, int, int, int, int, int, int, int]
Save = tuple[int, int, int]
"""A row, a position within its reach, and the slot that gets the state after so many tokens."""


class BatchBuffers:
    def __init__(self, arrays: Arrays, limits: BatchLimits) -> None:
        seats, vocab, picks, zeros = limits.seats, limits.vocab_size, limits.picks, arrays.zeros
        self.limits = limits
        self._arrays = arrays
        self._table_width = cdiv(limits.length, limits.page_size)
        table = zeros((seats, self._table_width), np.int32)
        self.leases = LeaseArrays(
            tokens=zeros((seats, limits.length + 1 + limits.drafts), np.int32),
            lengths=zeros((seats,), np.int32),
            computed=zeros((seats,), np.int32),
            page_table=table,
            window_table=zeros((seats, self._table_width), np.int32) if limits.has_window_table else table,
            int_settings=zeros((seats, draw.INT_SETTINGS), np.int64),
            float_settings=zeros((seats, draw.FLOAT_SETTINGS), np.float64),
            token_counts=zeros((seats, vocab), np.int32),
            bias=zeros((seats, vocab), np.float32),
        )
        self._pages, self._window_pages = table.reshape(-1), self.leases.window_table.reshape(-1)
        largest = BatchShape(min(seats, limits.tokens), limits.tokens, picks, 1, 0, is_decode=False)
        self._host = np.zeros(_total(self._input_sizes(largest)), np.int32)
        self._inputs = zeros(self._host.shape, np.int32)
        self._outputs = zeros((_total(self._output_sizes(largest)),), np.int32)
        self._derived = zeros((_total(_derived_sizes(largest)),), np.int32)
        self._masks = zeros((picks, cdiv(vocab, 32)), np.int32)
        self._scores = self.new_scores(picks)
        # A step's and its draft batch's. They are 0 for text, and so only steps with pictures write them.
        counts = (limits.tokens, largest.rows) if limits.has_rope_axes else ()
        self.rope_offsets = [zeros((count, 3), np.int32) for count in counts]
        self._host_range = np.arange(limits.tokens, dtype=np.int32)
        self._range, self._previous = map(arrays.send, (self._host_range, (self._host_range - 1).clip(0)))
        self._batches: dict[BatchShape, ForwardBatch] = {}  # the least recently used comes first
        self._padded_batches: dict[BatchShape, ForwardBatch] = {}

    def new_scores(self, count: int) -> Scores:
        shape = (count, 1 + self.limits.logprobs)
        return Scores(self._arrays.zeros(shape, np.int32), self._arrays.zeros(shape, np.float32))

    def open(self, leases: Sequence[NewLease]) -> None:
        """Write each lease to its seat."""
        arrays, held = self._arrays, self.leases
        for lease in leases:
            tokens = np.array(lease.tokens, np.int32)
            arrays.write(held.tokens[lease.seat], tokens)
            if lease.sampling.is_penalised or lease.sampling.min_length > len(tokens):
                self._write_counts(lease, tokens)
            if lease.sampling.is_biased:
                self._write_bias(lease)
        seats = np.array([lease.seat for lease in leases], np.int64)
        settings = [lease.sampling for lease in leases]
        arrays.scatter(held.lengths, seats, np.array([len(lease.tokens) for lease in leases], np.int32))
        arrays.scatter(held.computed, seats, np.array([lease.computed for lease in leases], np.int32))
        arrays.scatter(held.int_settings, seats, np.array([one.int_settings() for one in settings], np.int64))
        arrays.scatter(
            held.float_settings, seats, np.array([one.float_settings() for one in settings], float)
        )

    def add_pages(
        self, additions: Sequence[tuple[int, int, Sequence[int]]], *, in_window: bool = False
    ) -> None:
        """Each addition is a seat, a place in its table, and the pages from there on."""
        places: list[int] = []
        for seat, count, pages in additions:
            first = seat * self._table_width + count
            places += range(first, first + len(pages))
        numbers = np.fromiter(chain.from_iterable(pages for _, _, pages in additions), np.int32)
        self._arrays.scatter(
            self._window_pages if in_window else self._pages, np.array(places, np.int64), numbers
        )

    def fill(self, shape: BatchShape, table: Ints, saves: Sequence[Save] = ()) -> ForwardBatch:
        """Write a step's inputs from its `row_table`. The shape may be larger than the table's own."""
        batch, size = self.batch(shape), _total(self._input_sizes(shape))
        host = batch.host
        seats, counts, drafts, starts, reaches, slots, picks, logprobs = table
        rows = len(seats)
        ends = counts.cumsum()
        pick_ends = picks.cumsum()
        self._host[:size] = -1
        if rows < shape.rows:
            host.seats[:] = host.planned_counts[:] = host.drafts[:] = host.planned_starts[:] = 0
        host.seats[:rows], host.planned_counts[:rows], host.drafts[:rows] = seats, counts, drafts
        host.planned_starts[:rows], host.reaches[:rows], host.slots[:rows] = starts, reaches, slots
        host.query_starts[:rows] = ends - counts
        host.first_picks[:rows] = np.where(picks, pick_ends - picks, -1)
        token_rows = self._host_range[:rows].repeat(counts)
        shifts = (ends - pick_ends).repeat(picks)
        host.token_rows[: len(token_rows)] = token_rows
        host.picks[: len(shifts)] = self._host_range[: len(shifts)] + shifts
        host.logprobs[: len(shifts)] = logprobs.repeat(picks)
        for row, position, slot in saves:
            host.saves[host.query_starts[row] + row * self.limits.drafts + position - 1 - starts[row]] = slot
        self._arrays.write(self._inputs, self._host[:size])
        return batch

    def set_masks(self, batch: ForwardBatch, masks: dict[int, Mask]) -> None:
        """Give these picks of a filled batch their masks."""
        if masks:
            batch.host.mask_rows[list(masks)] = self._host_range[: len(masks)]
            self._arrays.write(batch.masks, np.stack(list(masks.values())))
            self._arrays.write(batch.inputs.mask_rows, batch.host.mask_rows)

    def packed_outputs(self, shape: BatchShape) -> Array:
        return self._outputs[: _total(self._output_sizes(shape))]

    def unpack_outputs(self, shape: BatchShape, packed: Array) -> StepOutputs:
        return StepOutputs(*_cut(packed, self._output_sizes(shape)))

    def batch(self, shape: BatchShape) -> ForwardBatch:
        """A decode step's batch is kept, and with it all that was planned or recorded for its shape."""
        if not shape.is_decode:
            return self._new_batch(shape)
        kept = self._padded_batches if shape.is_padded else self._batches
        batch = kept[shape] = kept.pop(shape) if shape in kept else self._new_batch(shape)
        if len(self._batches) > MAX_KEPT_SHAPES:
            del self._batches[next(iter(self._batches))]
        return batch

    def _new_batch(self, shape: BatchShape) -> ForwardBatch:
        counts, tokens, positions, save_slots, pick_seats, pick_positions, last_tokens = _cut(
            self._derived, _derived_sizes(shape)
        )
        batch = ForwardBatch(
            shape=shape,
            max_drafts=self.limits.drafts,
            leases=self.leases,
            inputs=StepInputs(*_cut(self._inputs, self._input_sizes(shape))),
            host=StepInputs(*_cut(self._host, self._input_sizes(shape))),
            outputs=self.unpack_outputs(shape, self._outputs),
            masks=self._masks,
            scores=Scores(*(array[: shape.picks] for array in self._scores)),
            counts=counts,
            tokens=tokens,
            positions=positions,
            save_slots=save_slots,
            pick_seats=pick_seats,
            pick_positions=pick_positions,
            last_tokens=last_tokens,
            previous_tokens=self._previous[: shape.tokens],
            rope_offsets=self.rope_offsets[0][: shape.tokens] if self.rope_offsets else None,
        )
        return replace(batch, draft=self._draft_batch(batch)) if shape.drafts else batch

    def _draft_batch(self, batch: ForwardBatch) -> ForwardBatch:
        """It borrows the step's own arrays, which are prepared only after the drafts are made."""
        rows = batch.shape.rows

        def one_token_each(inputs: StepInputs, each: Array) -> StepInputs:
            return inputs._replace(
                query_starts=each,
                planned_counts=inputs.drafts,
                token_rows=each,
                saves=each[:0],
                first_picks=each,
                picks=each,
            )

        return replace(
            batch,
            shape=batch.shape._replace(tokens=rows, picks=rows, longest=1, drafts=0, is_decode=True),
            inputs=one_token_each(batch.inputs, self._range[:rows]),
            host=one_token_each(batch.host, self._host_range[:rows]),
            tokens=batch.tokens[:rows],
            positions=batch.positions[:rows],
            rope_offsets=self.rope_offsets[1][:rows] if self.rope_offsets else None,
            plans={},
        )

    def _input_sizes(self, shape: BatchShape) -> list[int]:
        saves = shape.tokens + shape.rows * self.limits.drafts if self.limits.has_saves else 0
        return [*[shape.rows] * 8, shape.tokens, saves, *[_pick_room(shape)] * 3]

    def _output_sizes(self, shape: BatchShape) -> list[int]:
        return [*[shape.rows] * 4, shape.rows * self.limits.drafts, _pick_room(shape)]

    def _write_counts(self, lease: NewLease, tokens: Ints) -> None:
        counts = np.bincount(tokens[lease.prompt_length :], minlength=self.limits.vocab_size)
        counts[tokens[: lease.prompt_length]] |= draw.IN_PROMPT
        counts[list(lease.sampling.stops)] |= draw.IS_STOP
        row, seen = self.leases.token_counts[lease.seat], np.flatnonzero(counts)
        self._arrays.fill(row, 0)
        self._arrays.scatter(row, seen, counts[seen].astype(np.int32))

    def _write_bias(self, lease: NewLease) -> None:
        sampling, row, limit = lease.sampling, self.leases.bias[lease.seat], 2 * draw.LOGIT_LIMIT
        tokens = list(dict.fromkeys(sampling.allowed or sampling.bias))
        bias = np.clip([sampling.bias.get(token, 0.0) for token in tokens], -limit, limit)
        self._arrays.fill(row, -np.inf if sampling.allowed else 0)
        self._arrays.scatter(row, np.array(tokens, np.int64), bias.astype(np.float32))


def row_table(rows: Sequence[BatchRow]) -> Ints:
    """Return the rows' fields, each as an array."""
    return np.fromiter(chain.from_iterable(rows), np.int32, 8 * len(rows)).reshape(-1, 8).T.copy()


def shape_of(table: Ints) -> BatchShape:
    sums = table.sum(1).tolist()
    largest = table.max(1).tolist()
    rows = table.shape[1]
    is_decode = sums[COUNT] - sums[DRAFTS] == rows
    return BatchShape(rows, sums[COUNT], sums[PICKS], largest[COUNT], largest[DRAFTS], is_decode)


def _pick_room(shape: BatchShape) -> int:
    """A draft batch has a pick for every row."""
    return max(shape.picks, shape.rows)


def _derived_sizes(shape: BatchShape) -> list[int]:
    return [shape.rows, *[shape.tokens] * 3, *[_pick_room(shape)] * 2, shape.rows]


def _total(sizes: Sequence[int]) -> int:
    return sum(size + -size % _ALIGNMENT for size in sizes)


def _cut(buffer: Array, sizes: Sequence[int]) -> list[Array]:
    views, start = [], 0
    for size in sizes:
        views.append(buffer[start : start + size])
        start += size + -size % _ALIGNMENT
    return views
