"""Tells the kernel's out-of-memory killer from any other sender of SIGKILL."""

from contextlib import suppress
from pathlib import Path

from ninelives.messages.workers import WorkerLost

LOSS = WorkerLost("worker crashed", "the kernel killed it for want of memory")

# A container's own count, under either version of cgroups, and then the machine's.
COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat")


def count_kills() -> int:
    """If this has risen when a worker is killed, a request may be to blame. 0 where nobody counts."""
    for counter in COUNTERS:
        with suppress(OSError, ValueError):
            for line in Path(counter).read_text().splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
    return 0
