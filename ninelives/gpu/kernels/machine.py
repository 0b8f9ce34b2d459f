"""What this process may use of the machine: threads, memory and a folder for caches."""

import contextlib
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

HUGE_PAGE_BYTES = 2 << 20
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def thread_count() -> int:
    """The least of the affinity mask, the cgroup's quota and OMP_NUM_THREADS."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0] > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        limits.append(int(asked))
    return min(limits)


def available_bytes() -> int:
    """An upper bound on the memory that this process can still fill."""
    limits = [int(psutil.virtual_memory().available)]
    for folder in _cgroup_folders("memory"):
        limits += _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
    return min(limits)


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


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield this process's group and its ancestors, under either version of cgroups."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            relative = Path(group.lstrip("/"))
            yield from (root / part for part in (relative, *relative.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Read the files' integers. An absent file or the word "max" means no limit, and gives none."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []
