"""Tells the kernel's out-of-memory killer from any other sender of SIGKILL."""

import signal
from contextlib import suppress
from pathlib import Path
from time import monotonic

from ninelives.messages.workers import WorkerLost

LOSS = WorkerLost("worker crashed", "the kernel killed it for want of memory")

# A container's own count, under either version of cgroups, and then the machine's.
COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat")
RECOUNT_S = 1.0


class OomWatcher:
    """The count is shared with other processes, so a kill that this one has outlived must not count."""

    def __init__(self) -> None:
        self._outlived = self._latest = count_kills()
        self._due = monotonic() + RECOUNT_S

    def note_alive(self) -> None:
        """The process sent a message. That may predate a count taken now, so it clears the count before."""
        if (now := monotonic()) >= self._due:
            self._outlived, self._latest, self._due = self._latest, count_kills(), now + RECOUNT_S

    def explains(self, code: int) -> bool:
        return code == -signal.SIGKILL and count_kills() > self._outlived


def count_kills() -> int:
    """If this has risen when a worker is killed, a request may be to blame. 0 where nobody counts."""
    for counter in COUNTERS:
        with suppress(OSError, ValueError):
            for line in Path(counter).read_text().splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
    return 0
