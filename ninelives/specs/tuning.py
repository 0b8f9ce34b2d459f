"""The kernels that may serve a heavy operation on a GPU, and the sizes at which they are timed."""

import bisect

import msgspec

TUNED_ROWS = (1, 16, 64, 256, 1024, 4096)
"""A kernel is chosen for each of these numbers of rows. It also serves those down to the number before."""

PREFILL_ATTENTION, DECODE_ATTENTION, EXPERTS = "prefill attention", "decode attention", "experts"


class Candidate(msgspec.Struct, frozen=True):
    """One kernel for one operation, at one shape and one of TUNED_ROWS."""

    operation: str
    shape: str
    rows: int
    kernel: str
    layout: str = ""  # weights are held once, so one shape's kernels must agree on this
    time_ns: int = 0  # once it has been timed


def tuned_rows(rows: int) -> int:
    """Return the one of TUNED_ROWS whose kernel serves so many rows."""
    return TUNED_ROWS[min(bisect.bisect_left(TUNED_ROWS, rows), len(TUNED_ROWS) - 1)]


def fewest_rows(tuned: int) -> int:
    """Return the fewest rows that are served by the kernel for `tuned`."""
    return 1 + max((rows for rows in TUNED_ROWS if rows < tuned), default=0)
