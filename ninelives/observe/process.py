"""The process_ metrics of the host, under the names that Prometheus' own clients give them."""

import resource
import time

import psutil

from ninelives.observe.exposition import Family

MAX_AGE_S = 1.0  # counting the open files takes longer the more there are, and balancers scrape often

FAMILIES = (
    Family("process_cpu_seconds_total", "counter", "The host's processor time. Workers do not count."),
    Family("process_resident_memory_bytes", "gauge", "Its resident memory."),
    Family("process_virtual_memory_bytes", "gauge", "Its address space."),
    Family("process_start_time_seconds", "gauge", "When it started, in Unix time."),
    Family("process_open_fds", "gauge", "Its open files and sockets."),
    Family("process_max_fds", "gauge", "The limit on those."),
)


class ProcessMetrics:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._text = ""
        self._read_at = -MAX_AGE_S

    def render(self) -> str:
        if (now := time.monotonic()) - self._read_at >= MAX_AGE_S:
            process, memory = self._process, self._process.memory_info()
            max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            values = time.process_time(), memory.rss, memory.vms, process.create_time(), process.num_fds()
            self._text = "".join(map(Family.render_one, FAMILIES, (*values, max_files)))
            self._read_at = now
        return self._text
