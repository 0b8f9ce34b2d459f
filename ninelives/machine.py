"""What this process may use of the machine: threads, memory, address space and a folder for caches."""

import math
import os
import resource
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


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


def default_host_budget_bytes() -> int:
    """An eighth of the memory. The rest is for the workers, and for what no client can make grow."""
    total = min([int(psutil.virtual_memory().total), *memory_limits()])
    return min(max(total // 8, 256 << 20), 8 << 30)


def cache_folder() -> Path:
    """The folder for compiled kernels and other caches. Raises RuntimeError if there is no home folder."""
    if chosen := os.environ.get("NINELIVES_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ninelives"


def write_cached(path: Path, data: bytes) -> None:
    """Write a file of the cache, so that a reader sees all of it or none. A cache that fails is left out."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(data)
            draft.replace(path)


def cpu_limits() -> Iterator[int]:
    """Yield the CPU quota, in whole cores, of each cgroup that sets one."""
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0] > 0:
            yield math.ceil(quota[0] / quota[1])


def memory_limits() -> Iterator[int]:
    """Yield the memory limit, in bytes, of each cgroup that sets one."""
    for folder in _cgroup_folders("memory"):
        yield from _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")


def address_limit_bytes() -> int | None:
    """The limit of `ulimit -v`, which applies to each process by itself."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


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
