"""Host memory, as the CPU backends reserve and fill it."""

import contextlib
import mmap
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE_BYTES = 2 << 20


def reserve(size_bytes: int) -> NDArray[np.uint8]:
    """Return page-aligned zeros that cost nothing until touched, on huge pages where they fill one."""
    alignment = HUGE_PAGE_BYTES if size_bytes >= HUGE_PAGE_BYTES else mmap.PAGESIZE
    try:
        pages = mmap.mmap(-1, size_bytes + alignment, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise MemoryError(f"the system refused {size_bytes:,} bytes") from None
    if alignment == HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(pages, np.uint8)
    lead = -whole.ctypes.data % alignment
    return whole[lead : lead + size_bytes]


def initialise_slots(pool: NDArray[np.uint8], sources: Mapping[int, int]) -> None:
    """Fill rows of `pool` from other rows as they were before, or with zeros for the source -1."""
    moves = {slot: source for slot, source in sources.items() if slot != source}
    rescued = {source: pool[source].copy() for source in set(moves.values()) if source in moves}
    for slot, source in moves.items():
        pool[slot] = 0 if source < 0 else rescued.get(source, pool[source])
