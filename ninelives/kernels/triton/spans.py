"""A step's spans as arrays, from which the kernels' tables are made without a loop over tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.draw import Ids
from ninelives.kernels.interface import Span

Table = NDArray[np.int32]


class Extents(NamedTuple):
    rows: Ids  # where each span begins in the batch
    starts: Ids
    counts: Ids


def extents(spans: Sequence[Span]) -> Extents:
    starts = np.array([span.start for span in spans], np.int64)
    counts = np.array([span.end for span in spans], np.int64) - starts
    return Extents(offsets(counts), starts, counts)


def offsets(counts: Ids) -> Ids:
    """Where each run begins, when runs of these lengths lie end to end."""
    return np.cumsum(counts) - counts


def cut(counts: Ids, size: int) -> tuple[Ids, Ids]:
    """Cut runs into pieces of at most `size`. Return each piece's run, and where in that run it begins."""
    pieces = -(-counts // size)
    runs = np.repeat(np.arange(len(counts)), pieces)
    return runs, (np.arange(len(runs)) - offsets(pieces)[runs]) * size


def table(*columns: Ids) -> Table:
    """Set columns side by side. A kernel skips an entry whose count is zero, so zeros pad a table."""
    return np.stack(columns, 1).astype(np.int32)
