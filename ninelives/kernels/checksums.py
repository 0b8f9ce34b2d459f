"""What every backend's checksums have in common.

Each cell of a page, and each snapshot, has a checksum of 32 bits beside it: a hash of its values, plus a
*label* that says what it should be. So whole values in the wrong place are caught too. A cell's label is of
its token and position, and a snapshot's of its position. The hash is a backend's own, as the layout is.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.uint32]

TOKEN_FACTOR, POSITION_FACTOR, LABEL_OFFSET = 0x2545F491, 0x6C8E9CF5, 0x1B873593


def cell_labels(tokens: Sequence[int] | NDArray[np.int32], start: int = 0) -> Labels:
    positions = np.arange(start, start + len(tokens))
    labels = np.asarray(tokens, np.int64) * TOKEN_FACTOR + positions * POSITION_FACTOR + LABEL_OFFSET
    return labels.astype(np.uint32)


def snapshot_label(position: int) -> int:
    return (position * POSITION_FACTOR + LABEL_OFFSET) % 2**32
