"""Keeps the server's resident memory close to what it has in use."""

import asyncio
import ctypes
import gc
import platform

import psutil

from ninelives.actors.memory import MIB, MemoryBudget

TRIM_DELAY_S = 0.02  # what was charged is freed a moment after its charge
# Trimming begins when the growth that nothing is charged for passes this share of the budget.
TRIM_ABOVE = 0.1
COLLECT_S = 2.0  # between collections of cycles, as closed connections leave them
# The pause is also at least this many times as long as the last collection took.
COLLECT_REST = 50
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def return_freed_memory(budget: MemoryBudget) -> None:
    """Make glibc give freed memory back.

    It would otherwise keep that, while it maps the next client's large blocks afresh.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc, process, loop = ctypes.CDLL(None), psutil.Process(), asyncio.get_running_loop()
    for option, value in ((_M_MMAP_THRESHOLD, MIB), (_M_TRIM_THRESHOLD, 4 * MIB), (_M_ARENA_MAX, 2)):
        libc.mallopt(option, value)
    libc.malloc_trim(0)
    most_bytes = process.memory_info().rss + TRIM_ABOVE * budget.limit_bytes
    is_due, may_collect_at = False, 0.0

    def is_over() -> bool:
        return bool(process.memory_info().rss > most_bytes + budget.used_bytes)

    def trim() -> None:
        nonlocal is_due, may_collect_at
        is_due = False
        if is_over():
            libc.malloc_trim(0)
        if is_over() and (began := loop.time()) >= may_collect_at:
            gc.collect()
            libc.malloc_trim(0)
            may_collect_at = began + max(COLLECT_S, COLLECT_REST * (loop.time() - began))

    def schedule() -> None:
        nonlocal is_due
        if not is_due:
            is_due = True
            loop.call_later(TRIM_DELAY_S, trim)

    budget.on_much_moved = schedule
