"""What a step does to the batch and the logs around its forward pass, a row at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ninelives.kernels.batch import ForwardBatch, Ints
from ninelives.kernels.draw import IS_PENALISED


class LiveRow(NamedTuple):
    row: int
    seat: int
    tokens: slice  # of the batch
    start: int
    end: int


def live_rows(batch: ForwardBatch) -> Iterator[LiveRow]:
    for row in np.flatnonzero(batch.counts).tolist():
        seat, first = int(batch.inputs.seats[row]), int(batch.inputs.query_starts[row])
        start, count = int(batch.outputs.starts[row]), int(batch.counts[row])
        yield LiveRow(row, seat, slice(first, first + count), start, start + count)


def prepare(batch: ForwardBatch, ahead: int) -> None:
    inputs, leases, starts = batch.inputs, batch.leases, batch.outputs.starts
    starts[:] = leases.computed[inputs.seats] + ahead
    counts = np.minimum(inputs.planned_counts - ahead, inputs.reaches - starts)
    batch.counts[:] = counts.clip(0, batch.shape.longest)
    batch.outputs.faults[:] = batch.tokens[:] = 0
    batch.positions[:] = batch.save_slots[:] = batch.pick_seats[:] = -1
    for row, seat, tokens, start, end in live_rows(batch):
        batch.tokens[tokens] = leases.tokens[seat, start:end]
        batch.positions[tokens] = range(start, end)
        if len(inputs.saves):
            first = tokens.start + row * batch.max_drafts + max(start - inputs.planned_starts[row], 0)
            batch.save_slots[tokens] = inputs.saves[first : first + end - start]
    for pick, token in enumerate(inputs.picks[: batch.shape.picks].tolist()):
        if token >= 0 and batch.positions[token] >= 0:
            batch.pick_seats[pick] = inputs.seats[inputs.token_rows[token]]
            batch.pick_positions[pick] = batch.positions[token] + 1


def accept(batch: ForwardBatch) -> None:
    """A row that fails moves on all the same, with token 0, so that it starts where the host expects."""
    inputs, outputs, leases = batch.inputs, batch.outputs, batch.leases
    outputs.num_sampled[:] = batch.last_tokens[:] = 0
    for row, seat, tokens, start, end in live_rows(batch):
        drafts = min(int(inputs.drafts[row]), end - start - 1)
        kept = end - start - drafts
        log = leases.tokens[seat]
        length = int(leases.lengths[seat])
        if (first := int(inputs.first_picks[row])) >= 0:
            picked, count = outputs.sampled[first : first + 1 + drafts], 1
            while count <= drafts and picked[count - 1] == log[length + count - 1] and picked[count] >= 0:
                count += 1
            outputs.faults[row] = outputs.faults[row] or min(picked[0], 0)
            log[length : length + count] = picked[:count].clip(0)
            if leases.int_settings[seat, IS_PENALISED]:
                np.add.at(leases.token_counts[seat], log[length : length + count], 1)
            leases.lengths[seat], outputs.num_sampled[row], kept = length + count, count, kept + count - 1
        leases.computed[seat], batch.last_tokens[row] = start + kept, tokens.start + kept - 1
        batch.save_slots[tokens][kept:] = -1


def append_drafts(batch: ForwardBatch) -> None:
    for row, seat, _, _, end in live_rows(batch):
        batch.leases.tokens[seat, end] = max(batch.outputs.sampled[row], 0)


def match_ngrams(batch: ForwardBatch, shortest: int, longest: int) -> None:
    """The guesses go round a match near the end as a loop. With no match, they repeat the last token."""
    outputs, count = batch.outputs, batch.max_drafts
    outputs.matches[:] = 0
    for row in np.flatnonzero(outputs.num_sampled).tolist():
        seat = batch.inputs.seats[row]
        log, length = batch.leases.tokens[seat], int(batch.leases.lengths[seat])
        outputs.matches[row], after = _latest_longest_match(log[:length], shortest, longest)
        guesses = log[after + np.arange(count) % (length - after)]
        log[length : length + count] = outputs.guesses[row * count : (row + 1) * count] = guesses


def _latest_longest_match(log: Ints, shortest: int, longest: int) -> tuple[int, int]:
    """Return the length of the longest ending that the log also holds earlier, and the position after."""
    for size in range(min(longest, len(log) - 1), shortest - 1, -1):
        windows = np.lib.stride_tricks.sliding_window_view(log[:-1], size)
        if len(found := np.flatnonzero((windows == log[-size:]).all(1))):
            return size, int(found[-1]) + size
    return 0, len(log) - 1
