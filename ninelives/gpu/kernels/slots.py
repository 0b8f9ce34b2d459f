"""The bytes of a state pool in host memory, which every CPU backend initialises in the same way."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray


def initialise_slots(pool: NDArray[np.uint8], sources: Mapping[int, int]) -> None:
    """Fill rows of `pool` from other rows as they were before, or with zeros for the source -1."""
    moves = {slot: source for slot, source in sources.items() if slot != source}
    rescued = {source: pool[source].copy() for source in set(moves.values()) if source in moves}
    for slot, source in moves.items():
        pool[slot] = 0 if source < 0 else rescued.get(source, pool[source])
