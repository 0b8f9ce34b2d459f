"""What this process may use of the machine: threads, memory and a folder for caches."""

import contextlib
import mmap
import os
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from ninelives.config.quotas import cpu_limits, memory_limits

HUGE_PAGE_BYTES = 2 << 20


def thread_count() -> int:
    """The least of the affinity mask, the cgroup's quota and OMP_NUM_THREADS."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += cpu_limits()
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        limits.append(int(asked))
    return min(limits)


def available_bytes() -> int:
    """An upper bound on the memory that this process can still fill."""
    return min([int(psutil.virtual_memory().available), *memory_limits()])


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


def cache_folder() -> Path:
    """Raises RuntimeError for a user with no home folder."""
    if chosen := os.environ.get("NINELIVES_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ninelives"
