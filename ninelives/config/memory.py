"""How much memory there is to plan with."""

import msgspec
import psutil

from ninelives.config.gpus import visible_gpus
from ninelives.machine import address_limit_bytes, memory_limits

GIB = 1 << 30


class Memory(msgspec.Struct, frozen=True):
    total_bytes: int
    available_bytes: int
    is_dedicated: bool = False  # a device that serves this model and nothing else
    reserved_bytes: int | None = None  # what a worker takes beside its weights and pools, if measured
    outlives: bool = True  # a worker, unless the self-check has found that it cannot


def machine_memory(workers: int = 1) -> Memory:
    """Return the machine's memory, or less if a container or the workers' address spaces allow less."""
    counts = psutil.virtual_memory()
    total = min([counts.total, *memory_limits()])
    available = min(counts.available, total - psutil.Process().memory_info().rss)
    if address_bytes := address_limit_bytes():
        available = min(available, workers * address_bytes)
    return Memory(total, max(available, 0))


def gpu_memory(count: int) -> Memory | None:
    """The size of the least of the first GPUs, if the driver tells it."""
    gpus = visible_gpus()[:count]
    size = min((gpu.total_bytes for gpu in gpus), default=0)
    return Memory(size, size, is_dedicated=True) if size else None


def format_bytes(size: int) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(size) >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} bytes"
