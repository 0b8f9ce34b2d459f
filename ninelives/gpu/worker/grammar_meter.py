"""Measures what one lease's matchers cost, for the scheduler's budgets. llguidance reports neither figure."""

import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import psutil

from ninelives.messages.steps import GrammarCost

# The heap is the whole process's. This bounds what a call is charged for another thread's allocations.
MAX_BYTES_PER_S = 2e9

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class GrammarMeter:
    def __init__(self) -> None:
        self.spent_s = 0.0  # since the last report
        self._slowest_s = 0.0
        self._size_bytes = 0

    def run(
        self, call: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        """Charge for one call into llguidance. The bytes that it returns are no part of the matcher."""
        before, start = _heap_bytes(), time.thread_time()
        result = call(*args, **kwargs)
        seconds = time.thread_time() - start
        grown = _heap_bytes() - before - (len(result) if isinstance(result, bytes) else 0)
        most = int(seconds * MAX_BYTES_PER_S) + max(self._size_bytes, 0)  # a table doubles in no time
        self._size_bytes += min(max(grown, -most), most)
        self.spent_s, self._slowest_s = self.spent_s + seconds, max(self._slowest_s, seconds)
        return result

    def forget_time(self) -> None:
        self.spent_s = self._slowest_s = 0.0

    def report(self, lease: int) -> GrammarCost:
        cost = GrammarCost(lease, self.spent_s, self._slowest_s, max(self._size_bytes, 0))
        self.forget_time()
        return cost


def _heap_bytes() -> int:
    heap = psutil.heap_info()
    return heap.heap_used + heap.mmap_used
