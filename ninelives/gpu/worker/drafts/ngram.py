"""Drafts by lookup: whatever followed when the log last ended as it does now."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Generic
from weakref import WeakKeyDictionary

from ninelives.gpu.worker.drafts.interface import Column
from ninelives.gpu.worker.drafts.pace import Pace
from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.work import RowState
from ninelives.kernels.interface import T
from ninelives.models.interface import Batch
from ninelives.specs.speculation import Speculation

_WIDTH = 4  # bytes in a token


class Haystack:
    """A log as bytes, which Python searches at the speed of C, and with no index to build."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def find(self, log: Sequence[int], shortest: int, longest: int) -> tuple[int, int]:
        """Return the length of the longest ending that the log holds earlier too, and the latest position
        that follows it there. The length is 0 if there is none. The log may only have grown since last time.
        """
        self._bytes += array("I", log[len(self._bytes) // _WIDTH :]).tobytes()
        found, before = (0, 0), len(log) - 1
        for length in range(shortest, min(longest, len(log) - 1) + 1):
            # A longer match ends with a shorter one, so it cannot lie later.
            before = self._latest(self._bytes[-_WIDTH * length :], before)
            if not before:
                break
            found = length, before
        return found

    def _latest(self, needle: bytearray, end: int) -> int:
        at = self._bytes.rfind(needle, 0, _WIDTH * end)
        while at > 0 and at % _WIDTH:  # it straddles tokens
            at = self._bytes.rfind(needle, 0, at + len(needle) - 1)
        return 0 if at < 0 else (at + len(needle)) // _WIDTH


class NgramDrafter(Generic[T]):
    """A draft's kind is the length of the match before it. A guess is free, so all of them are judged."""

    def __init__(self, speculation: Speculation, pace: Pace) -> None:
        self._shortest, self._longest = speculation.shortest_match, speculation.longest_match
        self._pace = pace
        self._haystacks: WeakKeyDictionary[Lease, Haystack] = WeakKeyDictionary()
        self._guesses: list[tuple[RowState, list[int], list[int]]] = []

    def initialise(self, sources: Mapping[int, int]) -> None:
        """A lookup keeps nothing in slots."""

    def propose(self, rows: Sequence[RowState]) -> list[Column[T]]:
        self._guesses = []
        if not self._pace.has_room(rows):
            return []  # a lookup reads the whole log, which a full batch of long ones would feel
        for row in rows:
            lease = row.lease
            if not (row.allowance and lease.may_draft):
                continue
            haystack = self._haystacks.setdefault(lease, Haystack())
            length, start = haystack.find(lease.tokens, self._shortest, self._longest)
            if length:
                # A match near the end is a loop, which the guesses go round again.
                guesses = list(islice(cycle(lease.tokens[start : start + row.allowance]), row.allowance))
                kinds = [min(length + index, self._longest) for index in range(row.allowance)]
                self._guesses.append((row, kinds, guesses))
        counts = self._pace.choose(rows, {row: kinds for row, kinds, _ in self._guesses})
        for row, _, guesses in self._guesses:
            row.drafts = guesses[: counts[row]]
        return []

    def learn(self, rows: Sequence[RowState], batch: Batch[T], hidden: T) -> None:
        while self._guesses:
            self._pace.judge(*self._guesses.pop())
