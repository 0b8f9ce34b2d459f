"""Knows the position of the state in each slot. A wrong state raises nothing by itself, so it is checked."""

from collections import Counter
from collections.abc import Sequence

from ninelives.gpu.worker.lease import Lease
from ninelives.messages.steps import Row

Saves = Sequence[tuple[int, int]]


class SlotTags:
    def __init__(self) -> None:
        self._positions: dict[int, int] = {}
        self._owners: dict[int, int] = {}  # the lease whose live state a slot holds

    def problem(self, rows: Sequence[tuple[Row, Lease]]) -> str | None:
        """Say why these rows cannot run as one step, if they cannot."""
        written: Counter[int] = Counter()
        for row, lease in rows:
            if lease.slot >= 0 and not lease.is_over:
                if problem := self._start_problem(row, lease):
                    return f"lease {row.lease} starts at {lease.start_of(row)}, but {problem}"
                written.update([lease.slot, *(slot for _, slot in (*lease.saves, *row.saves))])
        twice = [slot for slot, count in written.items() if count > 1]
        return f"slot {twice[0]} is written twice" if twice else None

    def record(self, lease: Lease, end: int, saves: Saves) -> None:
        if lease.slot >= 0:
            self._positions[lease.slot], self._owners[lease.slot] = end, lease.id
        for position, slot in saves:
            self._positions[slot] = position
            self._owners.pop(slot, None)

    def forget(self, lease: Lease, saves: Saves) -> None:
        """Mark what a failed row was to write as holding nothing."""
        for slot in (lease.slot, *(slot for _, slot in saves)):
            self._positions.pop(slot, None)
            self._owners.pop(slot, None)

    def _start_problem(self, row: Row, lease: Lease) -> str | None:
        is_first = lease.end is None
        if is_first and lease.snapshot < 0:
            return "has no snapshot" if row.start else None
        slot = lease.snapshot if is_first else lease.slot
        position = self._positions.get(slot)
        if position is None:
            return f"slot {slot} holds no state"
        if position != lease.start_of(row):
            return f"slot {slot} holds the state at {position}"
        if not is_first and self._owners.get(slot) != lease.id:
            return f"slot {slot} was overwritten"
        return None
