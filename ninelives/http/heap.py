"""Keeps the server's resident memory close to what it has in use."""

import asyncio
import ctypes
import platform

import psutil

from ninelives.actors.memory import MIB, MemoryBudget

TRIM_DELAY_S = 0.02  # what was charged is freed a moment after its charge
TRIM_ABOVE = 0.25  # of the budget, in growth since the start
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def return_freed_memory(budget: MemoryBudget) -> None:
    """glibc would keep what is freed, while the next client's large blocks are mapped afresh."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc, process, loop = ctypes.CDLL(None), psutil.Process(), asyncio.get_running_loop()
    for option, value in ((_M_MMAP_THRESHOLD, MIB), (_M_TRIM_THRESHOLD, 4 * MIB), (_M_ARENA_MAX, 2)):
        libc.mallopt(option, value)
    libc.malloc_trim(0)
    most_bytes = process.memory_info().rss + TRIM_ABOVE * budget.limit_bytes
    is_due = False

    def trim() -> None:
        nonlocal is_due
        is_due = False
        if process.memory_info().rss > most_bytes:
            libc.malloc_trim(0)

    def schedule() -> None:
        nonlocal is_due
        if not is_due:
            is_due = True
            loop.call_later(TRIM_DELAY_S, trim)

    budget.on_much_freed = schedule
