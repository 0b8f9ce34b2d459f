"""Decode steps, written down once for each shape, and the table through which their kernels find the batch.

Python takes about a millisecond to queue a pass, during which memory stands idle. A batch of one shape always
has the same addresses, so its recording is queued whole and unchanged.
"""

from collections.abc import Callable

import numpy as np

from ninelives.kernels.batch import BatchShape, ForwardBatch
from ninelives.kernels.cpu.stream import Recording, Rows, Stream


class Recordings:
    """For one rank alone: a collective waits for the queue in mid-pass."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def shape_for(self, shape: BatchShape) -> BatchShape:
        return shape

    def run(self, batch: ForwardBatch, work: Callable[[ForwardBatch], Rows]) -> Rows:
        if not batch.shape.is_decode:
            return work(batch)
        if (key := (self, work.__name__)) not in batch.plans:
            batch.plans[key] = self._stream.record(lambda: work(batch))
        recording: Recording = batch.plans[key]
        self._stream.replay(recording)
        return recording.result


def describe(batch: ForwardBatch, stream: Stream) -> int:
    """Return the address of the batch's table, whose words `encoding` names. An empty array's is 0."""
    if describe not in batch.plans:
        shape, leases = batch.shape, batch.leases
        sizes = [shape.rows, shape.tokens, shape.picks, shape.longest, batch.max_drafts]
        widths = [array.shape[1] for array in (leases.tokens, leases.page_table, batch.masks)]
        arrays = [*leases, *batch.inputs, *batch.outputs, batch.masks, batch.counts, batch.tokens]
        arrays += [
            batch.positions,
            batch.save_slots,
            batch.pick_seats,
            batch.pick_positions,
            batch.last_tokens,
        ]
        table = np.array([*sizes, *widths, *(one.ctypes.data if one.size else 0 for one in arrays)], np.int64)
        batch.plans[describe] = (table, arrays), table.ctypes.data
    referents, address = batch.plans[describe]
    stream.retain(referents)
    return int(address)
