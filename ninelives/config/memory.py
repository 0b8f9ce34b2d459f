"""How much memory there is to plan with."""

from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from ninelives.config.cards import visible_cards

GIB = 1 << 30


class Memory(msgspec.Struct, frozen=True):
    total_bytes: int
    available_bytes: int
    is_dedicated: bool = False  # a device that serves this model and nothing else
    reserved_bytes: int | None = None  # what a worker takes beside its weights and pools, if measured


def machine_memory() -> Memory:
    """By the machine's count, or by the container's if that is lower."""
    counts = psutil.virtual_memory()
    total, available = counts.total, counts.available
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    return Memory(total, min(available, total - psutil.Process().memory_info().rss))


def card_memory(count: int) -> Memory | None:
    """The size of the least of the first cards, if the driver tells it."""
    cards = visible_cards()[:count]
    size = min((card.total_bytes for card in cards), default=0)
    return Memory(size, size, is_dedicated=True) if size else None


def format_bytes(size: int) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(size) >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} bytes"
